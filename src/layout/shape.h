/* A shape says which bytes of each block a layout stands for, and in what order. It is immutable,
 * lies within the block, and is shared by the layouts that are chosen from one another. */
#pragma once

#include "layout/grid.h"

#include <stdatomic.h>

struct shape {
    atomic_uint references;
    uint64_t offset, bytes;
    uint64_t alignment;  /* divides the offset and the size of every piece */
    bool has_neighbours; /* enough of its ids follow one another to be worth merging */
    struct grid pieces;
    /* `pieces` again, in two parts, for the wire. A tile is what the axes after the last one with
     * ids span; `tiles` says where each begins. */
    struct grid tiles, tile;
    struct axis axes[TL_MAX_AXES];
    uint32_t ids[];
};

struct shape *shape_hold(struct shape *shape);
void shape_release(struct shape *shape);

/* A request holds few rows of a transpose if they are long, and then uses little of each cache line
 * that it touches. If the other side is contiguous and would have shorter rows, this gives the same
 * move with the transpose on that side, as two new layouts; otherwise, or without memory, false. */
bool shapes_swap_transpose(tl_layout *tiled, tl_layout *plain, tl_layout **from_tiled,
                           tl_layout **from_plain);
