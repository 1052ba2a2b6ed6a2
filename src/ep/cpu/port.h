/* The device primitives for blocks of one thread, in which most synchronisation falls away. */
#pragma once

#include "platform/util.h"

#include <stdbool.h>

#define TL_DEVICE static inline __attribute__((always_inline))
#define TL_UNROLL
#define TL_NO_UNROLL

typedef struct tl_word {
    tl_u32 x, y, z, w;
} tl_word;

#define tl_thread_index() 0u
#define tl_block_index() current_block.index
#define tl_block_size() 1u
#define tl_block_count() current_block.count
#define tl_warp_size() 1u
#define tl_block_scratch() ((tl_scratch *)block_scratch)
#define tl_block_sync() ((void)0)
#define tl_warp_sync(lanes) ((void)(lanes))
#define tl_warp_first(lanes, value) (value)
#define tl_warp_all(lanes, holds) (holds)
#define tl_warp_swap(lanes, value, mask) (value)
#define tl_nanoseconds() ((tl_u64)clock_now())

#define tl_load_relaxed(word) __atomic_load_n(word, __ATOMIC_RELAXED)
#define tl_load_acquire(word) __atomic_load_n(word, __ATOMIC_ACQUIRE)
#define tl_store_release(word, value) __atomic_store_n(word, value, __ATOMIC_RELEASE)
#define tl_add_release(word, value) ((void)__atomic_fetch_add(word, value, __ATOMIC_RELEASE))
#define tl_fetch_add_on_gpu(word, value) __atomic_fetch_add(word, value, __ATOMIC_ACQ_REL)
#define tl_fetch_add_in_block(word, value) ((*(word) += (value)) - (value))
#define tl_load_in_block tl_load_acquire
#define tl_await_words(words, count) ((void)0)
#define tl_drain_stores() ((void)0)
#define tl_pause() cpu_relax()

static _Thread_local __attribute__((unused)) tl_scratch block_scratch[1];

/* The block that this thread is running. Outside a pool's job it is the grid's only one. */
static _Thread_local __attribute__((unused)) struct grid_position {
    tl_u32 index, count;
} current_block = {0, 1};
