/* The shape of a request of random blocks. A pool is cut into equal layers, and a request takes the
 * same blocks from each layer, as an engine does from a KV cache. */
#pragma once

#include <towline/towline.h>

struct shape {
    uint64_t block_size, layers;
    uint64_t blocks_per_layer; /* in one request */
    char preset[32];           /* empty for a plain block size */
};

struct preset {
    const char *name, *description;
    uint64_t block_size, layers, tokens_per_block;
};

extern const struct preset presets[]; /* ends with an entry that has no name */

tl_status shape_of_size(struct shape *shape, uint64_t block_size, uint64_t pool_size);
tl_status shape_of_preset(struct shape *shape, const char *name, uint64_t pool_size);

/* The blocks that one layer of a pool has to choose from. */
uint64_t shape_layer_blocks(const struct shape *shape, uint64_t pool_size);

static inline uint64_t shape_blocks(const struct shape *shape)
{
    return shape->layers * shape->blocks_per_layer;
}

static inline uint64_t shape_bytes(const struct shape *shape)
{
    return shape_blocks(shape) * shape->block_size;
}
