/* The emulation's side of towline/device/port.h, which includes this. */
#pragma once

#include <sched.h>
#include <stdbool.h>

#define TL_DEVICE static inline
#define TL_KERNEL
#define TL_UNROLL
#define TL_NO_UNROLL

/* UBSan checks the alignment, without which a GPU would fault. */
typedef struct __attribute__((aligned(16), may_alias)) tl_word {
    tl_u32 x, y, z, w;
} tl_word;

tl_u32 tl_thread_index(void);
tl_u32 tl_block_size(void);
tl_u32 tl_block_index(void);
tl_u32 tl_block_count(void);
void tl_block_sync(void);
tl_scratch *tl_block_scratch(void);

tl_u32 tl_warp_size(void);
void tl_warp_sync(tl_u32 lanes);
tl_u64 tl_warp_first(tl_u32 lanes, tl_u64 value);
bool tl_warp_all(tl_u32 lanes, bool holds);
tl_u32 tl_warp_swap(tl_u32 lanes, tl_u32 value, tl_u32 mask);

tl_u64 tl_nanoseconds(void);

#define tl_load_relaxed(word) __atomic_load_n(word, __ATOMIC_RELAXED)
#define tl_load_acquire(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define tl_store_release(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define tl_add_release(word, value) ((void)__atomic_fetch_add(word, value, __ATOMIC_RELEASE))
#define tl_fetch_add_on_gpu(word, value) __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL)
#define tl_fetch_add_in_block tl_fetch_add_on_gpu
#define tl_load_in_block tl_load_acquire
#define tl_await_words(words, count) ((void)0)
#define tl_drain_stores() ((void)0)
#define tl_pause() ((void)sched_yield())
