#include "platform/copy.h"

#include "platform/copy_guarded.h"
#include "platform/copy_loop.h"

#include <stdatomic.h>

/* Below this, setting up a kernel costs more than it saves. */
#define SMALL_COPY 512

#if defined(__x86_64__)
#include <immintrin.h>

#define AVX512 __attribute__((target("avx512f")))
#define AVX2 __attribute__((target("avx2")))

AVX512 ALWAYS_INLINE void store_avx512(char *to, const char *from)
{
    _mm512_store_si512(to, _mm512_loadu_si512(from));
}

AVX512 ALWAYS_INLINE void stream_avx512(char *to, const char *from)
{
    _mm512_stream_si512((void *)to, _mm512_loadu_si512(from));
}

AVX512 static void copy_avx512(tl_vector *to, tl_vector *from, size_t bytes)
{
    if (to->bulk) {
        copy_loop(to, from, bytes, stream_avx512);
        _mm_sfence(); /* streaming stores are not ordered by a later release store */
    } else {
        copy_loop(to, from, bytes, store_avx512);
    }
}

AVX2 ALWAYS_INLINE void store_avx2(char *to, const char *from)
{
    _mm256_store_si256((void *)to, _mm256_loadu_si256((const void *)from));
    _mm256_store_si256((void *)(to + 32), _mm256_loadu_si256((const void *)(from + 32)));
}

AVX2 ALWAYS_INLINE void stream_avx2(char *to, const char *from)
{
    _mm256_stream_si256((void *)to, _mm256_loadu_si256((const void *)from));
    _mm256_stream_si256((void *)(to + 32), _mm256_loadu_si256((const void *)(from + 32)));
}

AVX2 static void copy_avx2(tl_vector *to, tl_vector *from, size_t bytes)
{
    if (to->bulk) {
        copy_loop(to, from, bytes, stream_avx2);
        _mm_sfence();
    } else {
        copy_loop(to, from, bytes, store_avx2);
    }
}

static bool has_avx512(void)
{
    return __builtin_cpu_supports("avx512f");
}

static bool has_avx2(void)
{
    return __builtin_cpu_supports("avx2");
}
#elif defined(__aarch64__)
#include <arm_neon.h>

ALWAYS_INLINE void store_neon(char *to, const char *from)
{
    vst1q_u8_x4((uint8_t *)to, vld1q_u8_x4((const uint8_t *)from));
}

ALWAYS_INLINE void stream_neon(char *to, const char *from)
{
    uint8x16x4_t line = vld1q_u8_x4((const uint8_t *)from);
    __asm__("stnp %q2, %q3, [%1]\n\tstnp %q4, %q5, [%1, #32]"
            : "=m"(*(char(*)[CACHE_LINE])to)
            : "r"(to), "w"(line.val[0]), "w"(line.val[1]), "w"(line.val[2]), "w"(line.val[3]));
}

static void copy_neon(tl_vector *to, tl_vector *from, size_t bytes)
{
    if (to->bulk)
        copy_loop(to, from, bytes, stream_neon);
    else
        copy_loop(to, from, bytes, store_neon);
}
#endif

ALWAYS_INLINE void store_portable(char *to, const char *from)
{
    memmove(__builtin_assume_aligned(to, CACHE_LINE), from, CACHE_LINE);
}

static void copy_portable(tl_vector *to, tl_vector *from, size_t bytes)
{
    copy_loop(to, from, bytes, store_portable);
}

static bool always(void)
{
    return true;
}

const struct copy_kernel copy_kernels[] = {
#if defined(__x86_64__)
    {"avx512", has_avx512, copy_avx512},
    {"avx2", has_avx2, copy_avx2},
#elif defined(__aarch64__)
    {"neon", always, copy_neon},
#endif
    {"portable", always, copy_portable},
    {0},
};

const struct copy_kernel *copy_kernel_in_use(void)
{
    static const struct copy_kernel *_Atomic chosen;
    const struct copy_kernel *kernel = atomic_load_explicit(&chosen, memory_order_relaxed);
    if (!kernel) {
        for (kernel = copy_kernels; !kernel->is_supported();)
            kernel++;
        atomic_store_explicit(&chosen, kernel, memory_order_relaxed);
    }
    return kernel;
}

size_t copy_vector(tl_vector *to, tl_vector *from, size_t limit)
{
    size_t bytes = MIN(limit, MIN(to->bytes, from->bytes));
    if (to->is_file_backed || from->is_file_backed) {
        copy_guarded(to, from, bytes);
        return bytes;
    }
    if (bytes >= SMALL_COPY) {
        copy_kernel_in_use()->copy(to, from, bytes);
        return bytes;
    }
    for (size_t left = bytes; left;) {
        size_t size = MIN(left, MIN(to->next->iov_len, from->next->iov_len));
        memmove(to->next->iov_base, from->next->iov_base, size);
        vector_consume(to, size);
        vector_consume(from, size);
        left -= size;
    }
    return bytes;
}

/* Uses loads, because the processor drops prefetches that come this fast. */
void copy_warm(const tl_vector *vector)
{
    if (vector->is_file_backed)
        return;
    for (const struct iovec *part = vector->next; part < vector->next + vector->count; part++) {
        const char *start = part->iov_base;
        for (size_t at = 0; at < part->iov_len; at += PAGE)
            __builtin_prefetch(start + at);
        for (size_t at = 0; at < part->iov_len; at += CACHE_LINE)
            (void)*(const volatile char *)(start + at);
    }
}
