/* The gather kernel's logic. It compiles as CUDA, as HIP, and as C for the host's emulation.
 *
 * Each block takes an equal stretch of the list, in runs. The list lies across PCIe, so a run is
 * fetched as neighbouring words, a run ahead of the copy. A run is split into tiles, each of which
 * a warp holds in its registers at once; that keeps 64 KiB in flight on a multiprocessor, and
 * spreads even a short list over enough warps to fill PCIe.
 */
#pragma once

#include "memory/device/segment.h"

#include <towline/device/copy.h>

#define RUN_SEGMENTS 32u
#define SEGMENT_WORDS (sizeof(struct segment) / sizeof(tl_u64))
#define RUN_WORDS (RUN_SEGMENTS * SEGMENT_WORDS) /* a block has at least as many threads */
#define TILE_BYTES 4096u

union gather_run {
    struct segment segments[RUN_SEGMENTS];
    tl_u64 words[RUN_WORDS];
};

/* This thread's word of the run that begins at `first`. */
TL_DEVICE tl_u64 gather_fetch(const struct segment *list, tl_u32 first, tl_u32 end, tl_u32 rank)
{
    bool has_word = rank < RUN_WORDS && first + rank / SEGMENT_WORDS < end;
    return has_word ? ((const tl_u64 *)(list + first))[rank] : 0;
}

/* All first tiles are dealt out before any second one, so that short segments leave no warp idle.
 */
TL_DEVICE void gather_copy_run(const union gather_run *run, tl_u32 length)
{
    tl_group warp = tl_warp_group();
    tl_u32 warps = tl_group_warps(tl_block_group());
    TL_NO_UNROLL
    for (tl_u32 tile = warp.place; tile < length * (SEGMENT_BYTES / TILE_BYTES); tile += warps) {
        const struct segment *segment = &run->segments[tile % length];
        tl_u32 offset = tile / length * TILE_BYTES;
        if (offset < segment->size)
            tl_copy(warp, (void *)(segment->to + offset), (const void *)(segment->from + offset),
                    tl_min(segment->size - offset, TILE_BYTES));
    }
}

/* `runs` is the block's own. Using the two in turn makes one barrier a run enough. */
TL_DEVICE void gather(const struct segment *list, tl_u32 count, union gather_run runs[2])
{
    tl_group block = tl_block_group();
    tl_share share = tl_group_share(block, count);
    tl_u32 first = (tl_u32)share.begin, end = (tl_u32)share.end;
    tl_u64 word = gather_fetch(list, first, end, block.rank);
    TL_NO_UNROLL
    for (tl_u32 turn = 0; first < end; first += RUN_SEGMENTS, turn ^= 1) {
        if (block.rank < RUN_WORDS)
            runs[turn].words[block.rank] = word;
        tl_group_sync(block);
        word = gather_fetch(list, first + RUN_SEGMENTS, end, block.rank);
        gather_copy_run(&runs[turn], (tl_u32)tl_min(end - first, RUN_SEGMENTS));
    }
}
