/* A layout is a view of a table of strided runs: all of it, a slice, or a list of block numbers.
 * A shape may narrow each block to a grid of pieces. Neither is ever expanded. Layouts are
 * immutable but for the keys of blocks named by address (region/rebind.h), so reading one needs no
 * lock, and they name regions by key, so they hold no claim on the memory.
 */
#pragma once

#include "layout/shape.h"
#include "layout/tiling.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <towline/towline.h>

#define MIXED_SIZES UINT64_MAX

struct run {
    _Atomic uint64_t key;
    uint64_t address, size, stride;
    uint32_t first, count; /* block numbers */
    uint32_t flags;        /* the region's */
};

/* What a ticket says of its lease, for a table whose addresses are offsets in that lease. */
struct lease_terms {
    uint64_t key; /* 0 in any other table */
    uint64_t grain;
    uint64_t alignment; /* divides the grain, and the offset and size of every block */
    uint32_t rights;
};

struct run_table {
    struct run *runs;
    size_t count, capacity;
    uint64_t blocks;
    uint64_t block_size;     /* or MIXED_SIZES */
    uint32_t blocks_per_run; /* 0 unless all runs are equally long */
    bool has_read_only, has_unshareable, has_lease_only;
    bool lacks_fabric, has_pageable; /* some bytes are not TL_REGION_FABRIC; or pageable */
    int gpu;                         /* of the first bytes that are on one, if `has_gpu` */
    bool has_host, has_gpu, has_other_gpus;
    uint64_t start, end; /* no block lies outside */
    uint64_t
        last_region; /* if all runs were named by address, the owner's latest at the time; or 0 */
    struct lease_terms lease;
};

/* Whose memory or items a layout names. It is the part of a peer that this layer knows. */
struct owner {
    atomic_uint references;
    void (*destroy)(struct owner *owner);
    const char *name;
};

struct tl_layout {
    atomic_uint references;
    struct owner *owner;
    tl_layout *base; /* the layout whose table this one views; NULL if the table is its own */
    struct run_table table;
    struct shape *shape; /* NULL for whole blocks */
    uint64_t blocks, bytes;
    uint64_t block_size; /* the bytes that each stands for, or MIXED_SIZES */
    uint64_t first;
    int64_t step;
    bool is_indexed;
    uint32_t indices[];
};

/* A position in the layout's bytes, taken end to end. */
struct cursor {
    uint64_t block, offset;
};

struct owner *owner_hold(struct owner *owner);
void owner_release(struct owner *owner);

tl_layout *layout_hold(tl_layout *layout);

/* Takes over the table. NULL without memory. */
tl_layout *layout_new(struct owner *owner, const struct run_table *table, size_t index_count);

tl_status layout_with_shape(tl_layout *layout, struct shape *shape, tl_layout **result);

/* Copies a caller's indices, which must be below `limit`. After TL_ERR_RANGE, the caller adds to
 * the message what there was to choose from. */
tl_status indices_narrow(uint32_t *into, const void *indices, size_t count, tl_index_type type,
                         uint32_t limit);

static inline bool layout_is_leased(const tl_layout *layout)
{
    return layout->table.lease.key;
}

/* Returns MIXED_SIZES if the pieces differ. */
static inline uint64_t layout_piece_size(const tl_layout *layout)
{
    return layout->shape ? layout->shape->pieces.size : layout->block_size;
}

/* The table's number for one of the layout's blocks. */
static inline uint32_t layout_number(const tl_layout *layout, uint64_t block)
{
    return layout->is_indexed ? layout->indices[block]
                              : (uint32_t)(layout->first + block * (uint64_t)layout->step);
}

const struct run *run_table_search(const struct run_table *table, uint32_t number,
                                   const struct run *hint);

/* Returns one whole block, whatever the shape. `run` is the run of the previous lookup, or the
 * table's first, and is updated.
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

/* Returns the rest of the piece at the cursor, which may be empty. The cursor is not at the end. */
struct piece layout_peek(const tl_layout *layout, struct cursor cursor, const struct run **run);

/* Moves past all of what layout_peek() gave. */
static inline void layout_pass(const tl_layout *layout, struct cursor *cursor, struct piece piece)
{
    cursor->offset += piece.size;
    if (!layout->shape || cursor->offset == layout->block_size)
        *cursor = (struct cursor){.block = cursor->block + 1};
}

/* Where a byte is, in a layout whose blocks are of one size. */
static inline struct cursor layout_seek(const tl_layout *layout, uint64_t position)
{
    return (struct cursor){position / layout->block_size, position % layout->block_size};
}

/* Whether all the layout's bytes are on the host, or all on one GPU. */
bool layout_is_in_one_place(const tl_layout *layout);

/* Where the next byte is: a GPU's number, or -1. A table of host memory alone needs no next byte.
 */
int layout_gpu(const tl_layout *layout, struct cursor cursor);

/* In the calls below, at least `bytes` remain after the cursor. */

/* How many of the next `bytes` lie within MAX_PIECES pieces, and on the host or on one GPU. Under a
 * lease, the owner's pieces count too. */
uint64_t layout_reach(const tl_layout *layout, struct cursor cursor, uint64_t bytes);

void layout_skip(const tl_layout *layout, struct cursor *cursor, uint64_t bytes);

/* Lists the next `bytes`, which are within reach, with neighbours merged; and moves past them. */
void layout_walk(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                 struct pieces *pieces);

/* Like layout_walk(), but appends to a list that has room, and leaves `pieces->bytes` alone. */
void layout_append(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                   struct pieces *pieces);

/* A lease, or a region that stands in for another, is looked up piece by piece. */
static inline bool layout_may_be_tiled(const tl_layout *layout)
{
    return !layout_is_leased(layout) && !layout->table.last_region && !layout->table.has_gpu;
}

/* Whether the layout's pieces are so small that they are better taken as tiles. */
static inline bool layout_is_tiled(const tl_layout *layout)
{
    const struct shape *shape = layout->shape;
    return shape && shape->bytes && shape->pieces.size < CACHE_LINE &&
           shape->tiles.size >= 8 * shape->pieces.size && layout_may_be_tiled(layout);
}

/* layout_reach() and layout_walk() for a shape that has tiles. `bytes` is not 0. */
uint64_t layout_reach_in_tiles(const tl_layout *layout, struct cursor cursor, uint64_t bytes);
void layout_walk_tiles(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                       struct tiling *tiling, struct pieces *tiles);
