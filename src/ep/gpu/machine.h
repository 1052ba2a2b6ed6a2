/* What the steps need from a GPU. It compiles as CUDA, as HIP, and as C for the host's emulation.
 */
#pragma once

#include "ep/steps/layout.h"
#include "ep/steps/numerics.h"

#include <towline/device/signals.h>

#define EP_COPY_TILE 4096u
#define EP_HELD_TILE 1024u
#define EP_COMPUTE_TILE 512u
/* Reading back what went to another GPU would cost more than quantising again. */
#define EP_QUANTISES_ONCE false
#define EP_ROWS_IN_FLIGHT 8u
#define EP_RECORDS_IN_FLIGHT 4u
#define EP_THREADS_PER_TOKEN 4u
#define EP_SHARED_CELLS 2048u

#if defined(TL_DEVICE_PORT)
#define ep_set_bits(word, bits) ((void)__atomic_fetch_or(word, bits, __ATOMIC_RELAXED))
#define ep_count_one(count) ((void)__atomic_fetch_add(count, 1, __ATOMIC_RELAXED))
#define ep_fused(a, b, c) __builtin_fmaf(a, b, c)
#define ep_shared_cells() ((tl_u64 *)0)
#else
#define ep_set_bits(word, bits) ((void)atomicOr((tl_u32 *)(word), bits))
#define ep_count_one(count) ((void)atomicAdd(count, 1))
#define ep_fused(a, b, c) fmaf(a, b, c)

/* EP_SHARED_CELLS words of the block's shared memory. Null in the emulation. */
TL_DEVICE tl_u64 *ep_shared_cells(void)
{
    __shared__ tl_u64 cells[EP_SHARED_CELLS];
    return cells;
}
#endif

#define ep_copy tl_copy
#define ep_copy_out(call, ...) tl_copy(__VA_ARGS__)

/* A tile that is read once, to be written to several places. A warp has at least 32 threads. */
struct ep_held {
    tl_word words[EP_HELD_TILE / 16 / 32];
};

TL_DEVICE struct ep_held ep_hold(tl_group warp, const char *from, tl_u32 size)
{
    struct ep_held held = {};
    TL_UNROLL
    for (tl_u32 i = 0; i < EP_HELD_TILE / 16 / 32; i++) {
        if (i * warp.width + warp.rank < size / 16)
            held.words[i] = ((const tl_word *)from)[i * warp.width + warp.rank];
    }
    return held;
}

TL_DEVICE void ep_put(const struct ep_call *call, tl_group warp, char *to,
                      const struct ep_held *held, tl_u32 size)
{
    (void)call;
    TL_UNROLL
    for (tl_u32 i = 0; i < EP_HELD_TILE / 16 / 32; i++) {
        if (i * warp.width + warp.rank < size / 16)
            ((tl_word *)to)[i * warp.width + warp.rank] = held->words[i];
    }
}

TL_DEVICE void ep_publish(const struct ep_context *context, tl_u32 peer, tl_u64 sequence)
{
    tl_store_release(context->pairs[peer].route.out_word, sequence);
}

/* 0 once the peer's sequence number reaches `wanted`; otherwise the state of the lost peer. */
TL_DEVICE tl_u32 ep_await(const struct ep_context *context, tl_u32 peer, tl_u64 wanted,
                          tl_u64 until)
{
    const tl_u64 *word = context->pairs[peer].route.in_word;
    tl_deadline deadline = {until, &context->signals[peer].gone};
    if (tl_signal_wait(tl_thread_group(), word, TL_CMP_GE, wanted, deadline) == TL_DEVICE_OK)
        return 0;
    /* The peer's last message may have arrived just before it left or died. */
    tl_u32 gone = (tl_u32)tl_load_acquire(deadline.abort);
    return tl_load_acquire(word) >= wanted ? 0 : gone ? gone : (tl_u32)EP_TIMED_OUT;
}

/* A thread takes 8 channels, so 16 neighbours share a scale. */
TL_DEVICE void ep_quantise(tl_group warp, char *to, tl_u32 *scales, const char *from,
                           tl_u32 channels, bool rounds)
{
    for (tl_u32 first = 0; first < channels / 8; first += warp.size) {
        tl_u32 index = first + warp.rank;
        tl_word word = {};
        if (index < channels / 8)
            word = ((const tl_word *)from)[index];
        tl_u32 largest = ep_larger(ep_larger(ep_largest_in(word.x), ep_largest_in(word.y)),
                                   ep_larger(ep_largest_in(word.z), ep_largest_in(word.w)));
        TL_UNROLL
        for (tl_u32 distance = 8; distance; distance /= 2)
            largest = ep_larger(largest, tl_warp_swap(warp.size, largest, distance));
        if (index >= channels / 8)
            continue;
        struct ep_scaling scaling = ep_scaling_for(largest, rounds);
        float by = scaling.multiplier;
        tl_u32 low = ep_to_e4m3_pair(word.x, by) | ep_to_e4m3_pair(word.y, by) << 16;
        tl_u32 high = ep_to_e4m3_pair(word.z, by) | ep_to_e4m3_pair(word.w, by) << 16;
        ((tl_u64 *)to)[index] = (tl_u64)high << 32 | low;
        if (index % 16 == 0)
            scales[index / 16] = scaling.scale;
    }
}

TL_DEVICE void ep_add_pair(float *sums, tl_u32 word, float weight)
{
    sums[0] = ep_fused(weight, ep_float(ep_low(word)), sums[0]);
    sums[1] = ep_fused(weight, ep_float(ep_high(word)), sums[1]);
}

/* Sums `size` bytes from `offset` of the rows that are not null. Null weights are all 1. */
TL_DEVICE void ep_add_rows(tl_group warp, char *to, const char *const *rows, const float *weights,
                           tl_u32 count, tl_u32 offset, tl_u32 size)
{
    TL_NO_UNROLL
    for (tl_u32 at = offset + 16 * warp.rank; at < offset + size; at += 16 * warp.size) {
        float sums[8] = {};
        TL_NO_UNROLL
        for (tl_u32 first = 0; first < count; first += EP_ROWS_IN_FLIGHT) {
            tl_word held[EP_ROWS_IN_FLIGHT] = {};
            tl_u32 present = 0;
            TL_UNROLL
            for (tl_u32 i = 0; i < EP_ROWS_IN_FLIGHT; i++) {
                const char *row = first + i < count ? rows[first + i] : 0;
                if (row)
                    held[i] = *(const tl_word *)(row + at);
                present |= (tl_u32)(row != 0) << i;
            }
            TL_UNROLL
            for (tl_u32 i = 0; i < EP_ROWS_IN_FLIGHT; i++) {
                if (!(present >> i & 1))
                    continue;
                float weight = weights ? weights[first + i] : 1.0f;
                ep_add_pair(sums, held[i].x, weight);
                ep_add_pair(sums + 2, held[i].y, weight);
                ep_add_pair(sums + 4, held[i].z, weight);
                ep_add_pair(sums + 6, held[i].w, weight);
            }
        }
        tl_word word = {ep_to_bf16_pair(sums[0], sums[1]), ep_to_bf16_pair(sums[2], sums[3]),
                        ep_to_bf16_pair(sums[4], sums[5]), ep_to_bf16_pair(sums[6], sums[7])};
        *(tl_word *)(to + at) = word;
    }
}
