/* The shape of a request, and its random blocks. A pool is cut into equal layers, and a request
 * takes the same blocks from each, as an engine does from a KV cache. */
#pragma once

#include "pool.h"

struct shape {
    const char *preset; /* NULL for a plain block size */
    uint64_t block_size, layers;
    uint64_t blocks_per_layer; /* in one request */
};

struct preset {
    const char *name, *description;
    uint64_t block_size, layers, tokens_per_block;
};

extern const struct preset presets[]; /* the one after the last has no name */

/* Block numbers on each side. Both processes draw the same ones from the same seed. */
struct draw {
    uint32_t *source, *destination;
    size_t count;
};

tl_status shape_of_size(struct shape *shape, uint64_t block_size, uint64_t pool_size);
tl_status shape_of_preset(struct shape *shape, const char *name, uint64_t pool_size);

static inline uint64_t shape_blocks(const struct shape *shape)
{
    return shape->layers * shape->blocks_per_layer;
}

static inline uint64_t shape_bytes(const struct shape *shape)
{
    return shape_blocks(shape) * shape->block_size;
}

/* Every block of a pool, in order. */
tl_run shape_run(const struct shape *shape, uint64_t pool_size);

tl_status draw_create(struct draw *draw, const struct shape *shape, uint64_t pool_size,
                      uint64_t seed);
void draw_destroy(struct draw *draw);

/* Moves one side of a draw along its pool. */
void draw_shift(uint32_t *numbers, size_t count, uint64_t blocks);

/* Chooses the drawn blocks, and posts their transfer. Release that even if this fails. */
tl_status draw_post(const struct draw *draw, tl_layout *source, tl_layout *destination,
                    tl_transfer **transfer);

/* Checks and restores the drawn blocks of the destination pool. */
bool draw_settle(const struct draw *draw, const struct shape *shape, struct pool *destination,
                 uint64_t source_seed);
