/* Pieces of a few bytes, as in a transpose, cost more to list than to copy. So they are never
 * listed: a request names whole tiles (shape.h), and their owner packs them into a staging buffer,
 * or unpacks them from it, a matrix at a time. */
#pragma once

#include "layout/grid.h"
#include "platform/util.h"

#define STAGING_BYTES (512 * KIB)

/* The inside of every tile in a list. Each entry of that list has the tile's origin, and how many
 * of its bytes to take. */
struct tiling {
    uint64_t size; /* of a piece */
    unsigned rank;
    struct axis axes[TL_MAX_AXES]; /* without ids */
    uint64_t start;                /* the byte from which the first tile is taken */
};

static inline struct grid tiling_grid(const struct tiling *tiling)
{
    return (struct grid){tiling->size, tiling->rank, tiling->axes};
}

/* How far a tile's pieces lie before and after its origin. False if the numbers overflow, or a tile
 * has fewer bytes than the list takes. */
bool tiling_measure(const struct tiling *tiling, const struct pieces *tiles, uint64_t *before,
                    uint64_t *after);

/* The tiles have been measured, and lie in usable memory. False if that is file-backed, and a page
 * of it could not be had. */
bool tiling_copy(const struct tiling *tiling, const struct pieces *tiles, char *staging, bool packs,
                 bool is_file_backed);
