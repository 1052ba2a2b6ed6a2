/* Plain loops, which the compiler vectorises for each set of instructions. */
#include "ep/cpu/arithmetic.h"

#define TL_DEVICE_PORT "ep/cpu/port.h"
#include "ep/steps/layout.h"
#include "ep/steps/numerics.h"

#define PAIRS (EP_GROUP / 2)
#define STRETCH ((size_t)32) /* pairs whose sums AVX2 can hold in registers */
#define NAN_BIAS 0x7f

/* Two channels. Rows may have any alignment. */
typedef uint32_t __attribute__((aligned(1), may_alias)) bf16_pair;
typedef uint16_t __attribute__((aligned(1), may_alias)) bf16;
typedef bf16 fp8_pair;

TL_DEVICE void quantise(char *restrict to, uint32_t *scales, const char *restrict from,
                        uint32_t channels, bool rounds)
{
    for (size_t group = 0; group < channels / EP_GROUP; group++) {
        const bf16 *values = (const bf16 *)from + group * EP_GROUP;
        /* The bias takes just the NaNs past the sign bit, so they never count as the largest. */
        int16_t largest = NAN_BIAS;
        for (size_t i = 0; i < EP_GROUP; i++) {
            int16_t size = (int16_t)((values[i] & 0x7fff) + NAN_BIAS);
            largest = (int16_t)MAX(largest, size);
        }
        struct ep_scaling scaling = ep_scaling_for(ep_low((tl_u32)largest - NAN_BIAS), rounds);
        scales[group] = scaling.scale;
        /* In pairs, which halves the shuffling between widths. */
        for (size_t i = 0; i < PAIRS; i++)
            ((fp8_pair *)to)[group * PAIRS + i] =
                (uint16_t)ep_to_e4m3_pair(((const bf16_pair *)values)[i], scaling.multiplier);
    }
}

/* fmaf() without libm, for a factor that has 8 bits. The product is exact in a double; rounding the
 * sum to odd then makes its second rounding harmless. */
TL_DEVICE float fuse_in_doubles(float weight, float value, float addend)
{
    double product = (double)weight * value;
    union {
        double value;
        uint64_t bits;
    } sum = {product + addend};
    double part = sum.value - product, error = (product - (sum.value - part)) + (addend - part);
    if ((error > 0 || error < 0) && !(sum.bits & 1))
        sum.bits += (error > 0) == (sum.value > 0) ? 1 : UINT64_MAX;
    return (float)sum.value;
}

TL_DEVICE float fuse(float weight, tl_u32 bits, float addend, bool has_instruction)
{
    return has_instruction ? __builtin_fmaf(weight, ep_float(bits), addend)
                           : fuse_in_doubles(weight, ep_float(bits), addend);
}

/* The sums start from the first row present. Zeroing them would double the time, because GCC uses a
 * string instruction. */
TL_DEVICE void add_stretch(char *to, const char *const *rows, const float *weights, uint32_t first,
                           uint32_t count, size_t offset, size_t pairs, bool has_fma)
{
    float low[STRETCH], high[STRETCH], weight = weights ? weights[first] : 1;
    const bf16_pair *words = (const bf16_pair *)(rows[first] + offset);
    for (size_t i = 0; i < pairs; i++) {
        low[i] = fuse(weight, ep_low(words[i]), 0, has_fma);
        high[i] = fuse(weight, ep_high(words[i]), 0, has_fma);
    }
    for (uint32_t row = first + 1; row < count; row++) {
        if (!rows[row])
            continue;
        words = (const bf16_pair *)(rows[row] + offset);
        weight = weights ? weights[row] : 1;
        for (size_t i = 0; i < pairs; i++) {
            low[i] = fuse(weight, ep_low(words[i]), low[i], has_fma);
            high[i] = fuse(weight, ep_high(words[i]), high[i], has_fma);
        }
    }
    for (size_t i = 0; i < pairs; i++)
        ((bf16_pair *)(to + offset))[i] = ep_to_bf16_pair(low[i], high[i]);
}

TL_DEVICE void add_rows(char *to, const char *const *rows, const float *weights, uint32_t count,
                        uint32_t size, bool has_fma)
{
    uint32_t first = 0;
    while (first < count && !rows[first])
        first++;
    if (first == count) {
        memset(to, 0, size);
        return;
    }
    size_t offset = 0;
    for (; offset + 4 * STRETCH <= size; offset += 4 * STRETCH)
        add_stretch(to, rows, weights, first, count, offset, STRETCH, has_fma);
    if (offset < size)
        add_stretch(to, rows, weights, first, count, offset, (size - offset) / 4, has_fma);
}

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define ARITHMETIC(name, attributes, condition, has_fma)                                        \
    static bool has_##name(void)                                                                \
    {                                                                                           \
        return condition;                                                                       \
    }                                                                                           \
    attributes static void quantise_##name(char *to, uint32_t *scales, const char *from,        \
                                           uint32_t channels, bool rounds)                      \
    {                                                                                           \
        quantise(to, scales, from, channels, rounds);                                           \
    }                                                                                           \
    attributes static void add_rows_##name(char *to, const char *const *rows,                   \
                                           const float *weights, uint32_t count, uint32_t size) \
    {                                                                                           \
        add_rows(to, rows, weights, count, size, has_fma);                                      \
    }
/* NOLINTEND(bugprone-macro-parentheses) */
#define ENTRY(name) {#name, has_##name, quantise_##name, add_rows_##name}

#if defined(__x86_64__)
ARITHMETIC(avx512, __attribute__((target("avx512f,avx512bw,avx512vl,fma"))),
           __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512vl"), true)
ARITHMETIC(avx2, __attribute__((target("avx2,fma"))),
           __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma"), true)
ARITHMETIC(portable, , true, false)
#else
ARITHMETIC(portable, , true, true)
#endif

const struct arithmetic arithmetics[] = {
#if defined(__x86_64__)
    ENTRY(avx512),
    ENTRY(avx2),
#endif
    ENTRY(portable),
    {0},
};

const struct arithmetic *arithmetic_in_use(void)
{
    const struct arithmetic *arithmetic = arithmetics;
    while (!arithmetic->is_supported())
        arithmetic++;
    return arithmetic;
}
