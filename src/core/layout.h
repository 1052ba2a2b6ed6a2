/* A layout is a view of a table of strided runs: all of it, a slice, or a list of block numbers.
 * Blocks are never expanded. Layouts are immutable, so reading one needs no lock, and they name
 * regions by key, so they hold no claim on the memory.
 */
#pragma once

#include "core/piece.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <towline/towline.h>

#define MIXED_SIZES UINT64_MAX

struct run {
    uint64_t key, address, size, stride;
    uint32_t first, count; /* block numbers */
    uint32_t flags;        /* the region's */
};

struct run_table {
    struct run *runs;
    size_t count, capacity;
    uint64_t blocks;
    uint64_t block_size;     /* or MIXED_SIZES */
    uint32_t blocks_per_run; /* 0 unless all runs are equally long */
    bool has_read_only, has_unshareable;
    int gpu; /* of the first bytes that are on one, if `has_gpu` */
    bool has_host, has_gpu, has_other_gpus;
};

struct tl_layout {
    atomic_uint references;
    tl_peer *owner;
    tl_layout *base; /* the layout whose table this one views; NULL if the table is its own */
    struct run_table table;
    uint64_t blocks, bytes;
    uint64_t first;
    int64_t step;
    bool is_indexed;
    uint32_t indices[];
};

/* A position in the layout's bytes, taken end to end. */
struct cursor {
    uint64_t block, offset;
};

tl_layout *layout_hold(tl_layout *layout);

/* Takes over the table. NULL without memory. */
tl_layout *layout_new(tl_peer *owner, const struct run_table *table, size_t index_count);

/* The table's number for one of the layout's blocks. */
static inline uint32_t layout_number(const tl_layout *layout, uint64_t block)
{
    return layout->is_indexed ? layout->indices[block]
                              : (uint32_t)(layout->first + block * (uint64_t)layout->step);
}

const struct run *run_table_search(const struct run_table *table, uint32_t number,
                                   const struct run *near);

/* One block, whole. `run` is the run of the previous lookup, or the table's first, and is updated.
 */
static inline struct piece layout_block(const tl_layout *layout, uint64_t block,
                                        const struct run **run)
{
    uint32_t number = layout_number(layout, block);
    if (number - (*run)->first >= (*run)->count)
        *run = run_table_search(&layout->table, number, *run);
    uint64_t address = (*run)->address + (number - (*run)->first) * (*run)->stride;
    return (struct piece){(*run)->key, address, (*run)->size};
}

/* Where the next byte is: a GPU's number, or -1. A table of host memory alone needs no next byte.
 */
int layout_gpu(const tl_layout *layout, struct cursor cursor);

/* In the next three, at least `bytes` remain after the cursor. */

/* How many of the next `bytes` lie within MAX_PIECES blocks, and on the host or on one GPU. */
uint64_t layout_reach(const tl_layout *layout, struct cursor cursor, uint64_t bytes);

void layout_skip(const tl_layout *layout, struct cursor *cursor, uint64_t bytes);

/* Lists the next `bytes`, which are within reach, with neighbours merged; and moves past them. */
void layout_walk(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                 struct pieces *pieces);
