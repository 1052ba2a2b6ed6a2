/* A grid is equal pieces along any number of axes, taken in row-major order.
 *
 * Offsets wrap, which is how a stride is negative. So a grid from a peer may name any address, and
 * what it lists is checked piece by piece, like any other list.
 */
#pragma once

#include "layout/piece.h"

#include <stdbool.h>
#include <towline/towline.h>

struct axis {
    uint64_t count, stride; /* the count is never 0 */
    const uint32_t *ids;    /* NULL for 0, 1, 2, ... */
};

struct grid {
    uint64_t size; /* of a piece */
    unsigned rank;
    const struct axis *axes;
};

/* The absolute value of a stride. */
static inline uint64_t magnitude(uint64_t stride)
{
    return stride < -stride ? stride : -stride;
}

static inline uint64_t axis_offset(const struct axis *axis, uint64_t position)
{
    return (axis->ids ? axis->ids[position] : position) * axis->stride;
}

/* The rest of the piece that holds byte `start` of the grid at `origin`. */
struct piece grid_piece(const struct grid *grid, struct piece origin, uint64_t start);

/* Appends `origin.size` bytes, at least one, from byte `start` of the grid at `origin`. False if
 * the list fills up first. */
bool grid_list(const struct grid *grid, struct piece origin, uint64_t start, struct pieces *pieces);
