/* Loops without branches, which the compiler vectorises for each set of instructions. */
#include "weights/cast.h"

#include "platform/util.h"

#include <stdbool.h>

#define MAGNITUDE 0x7fffffffu
#define INFINITE 0x7f800000u
#define REBIAS ((127u - 15) << 23)
#define LEAST_NORMAL_HALF (113u << 23)
#define PAST_LARGEST_HALF (143u << 23) /* 2^16, which becomes infinity */

typedef uint32_t __attribute__((aligned(1), may_alias)) word;
typedef uint16_t __attribute__((aligned(1), may_alias)) half_word;

union number {
    uint32_t bits;
    float value;
};

ALWAYS_INLINE uint32_t choose(bool condition, uint32_t yes, uint32_t no)
{
    return (yes & -(uint32_t)condition) | (no & ~-(uint32_t)condition);
}

/* Magnitudes are compared as signed numbers, for which AVX2 has an instruction. */
ALWAYS_INLINE bool is_above(uint32_t magnitude, uint32_t bound)
{
    return (int32_t)magnitude > (int32_t)bound;
}

ALWAYS_INLINE uint32_t round_to_bf16(uint32_t bits, uint32_t nan)
{
    return choose(is_above(bits & MAGNITUDE, INFINITE), nan,
                  (bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

ALWAYS_INLINE uint32_t round_to_fp16(uint32_t bits)
{
    uint32_t size = bits & MAGNITUDE;
    uint32_t normal =
        (MIN((int32_t)size, (int32_t)PAST_LARGEST_HALF) - REBIAS + 0xfff + (size >> 13 & 1)) >> 13;
    /* Floats from 0.5 are 2^-24 apart, as fp16's subnormals are, so the addition rounds. */
    union number sum = {.value = (union number){size}.value + 0.5f};
    uint32_t finite = choose(is_above(LEAST_NORMAL_HALF, size), sum.bits - 0x3f000000u, normal);
    return choose(is_above(size, INFINITE), 0x7e00 | (size >> 13 & 0x3ff), finite) |
           (bits >> 16 & 0x8000);
}

ALWAYS_INLINE uint32_t widen_fp16(uint32_t half)
{
    uint32_t size = half & 0x7fff;
    union number subnormal = {.value = (float)(int32_t)size * 0x1p-24f};
    uint32_t special = INFINITE | size << 13 | choose(is_above(size, 0x7c00), 0x400000, 0);
    uint32_t finite = choose(is_above(size, 0x3ff), (size << 13) + REBIAS, subnormal.bits);
    return choose(is_above(size, 0x7bff), special, finite) | (half & 0x8000) << 16;
}

#if defined(__x86_64__)
#define WIDE __attribute__((target("avx2")))
#define HAS_WIDE __builtin_cpu_supports("avx2")
#else
#define WIDE
#define HAS_WIDE false
#endif

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define LOOP(name, attributes, to_type, from_type, expression)                              \
    attributes static void name(void *restrict to, const void *restrict from, size_t count) \
    {                                                                                       \
        for (size_t i = 0; i < count; i++) {                                                \
            uint32_t x = ((const from_type *)from)[i];                                      \
            ((to_type *)to)[i] = (to_type)(expression);                                     \
        }                                                                                   \
    }
/* NOLINTEND(bugprone-macro-parentheses) */
#define CAST(name, ...) LOOP(name, , __VA_ARGS__) LOOP(name##_wide, WIDE, __VA_ARGS__)
#define BOTH(name) {name, name##_wide}

CAST(fp32_to_bf16, half_word, word, round_to_bf16(x, 0xffff))
CAST(fp32_to_fp16, half_word, word, round_to_fp16(x))
CAST(bf16_to_fp32, word, half_word, x << 16)
CAST(bf16_to_fp16, half_word, half_word, round_to_fp16(x << 16))
CAST(fp16_to_fp32, word, half_word, widen_fp16(x))
CAST(fp16_to_bf16, half_word, half_word, round_to_bf16(widen_fp16(x), 0x7fc0))

cast_fn *cast_between(tl_dtype to, tl_dtype from)
{
    static cast_fn *const casts[3][3][2] = {{{NULL}, BOTH(fp32_to_bf16), BOTH(fp32_to_fp16)},
                                            {BOTH(bf16_to_fp32), {NULL}, BOTH(bf16_to_fp16)},
                                            {BOTH(fp16_to_fp32), BOTH(fp16_to_bf16), {NULL}}};
    return casts[from - TL_DTYPE_FLOAT32][to - TL_DTYPE_FLOAT32][HAS_WIDE != 0];
}
