#include "runner/shape.h"

#include "platform/error.h"
#include "platform/util.h"

#include <inttypes.h>
#include <stdio.h>
#include <strings.h>

#define REQUEST_BYTES (64 * MIB)
#define REQUEST_BLOCKS 131072
#define PRESET_TOKENS 2048
/* Keeps the table of block numbers that a draw shuffles small. */
#define MOST_BLOCKS (4 * MIB)

/* 16-bit values; K and V count as separate layers. */
const struct preset presets[] = {
    {"llama3-8b", "Llama 3 8B, 16-token blocks", 32 * KIB, 64, 16},
    {"llama3-8b-page1", "Llama 3 8B, one token a block", 2 * KIB, 64, 1},
    {"llama3-70b-tp4", "Llama 3 70B, one of 4 ranks", 8 * KIB, 160, 16},
    {"llama3-70b-tp8", "Llama 3 70B, one of 8 ranks", 4 * KIB, 160, 16},
    {"deepseek-v3", "DeepSeek-V3 latent cache, 64-token blocks", 72 * KIB, 61, 64},
    {"gpt2", "GPT-2, 128-token blocks", 192 * KIB, 24, 128},
    {0},
};

uint64_t shape_layer_blocks(const struct shape *shape, uint64_t pool_size)
{
    return MIN(pool_size / shape->block_size, MOST_BLOCKS) / shape->layers;
}

/* A request takes a quarter of the pool at most, or its blocks would hardly be scattered. */
static tl_status fit(struct shape *shape, uint64_t pool_size)
{
    uint64_t available = shape_layer_blocks(shape, pool_size);
    if (!available)
        return FAIL(TL_ERR_INVALID,
                    "a pool of %" PRIu64 " bytes is too small for blocks of %" PRIu64
                    "; raise --pool",
                    pool_size, shape->block_size);
    shape->blocks_per_layer = MAX(MIN(shape->blocks_per_layer, available / 4), 1);
    return TL_OK;
}

tl_status shape_of_size(struct shape *shape, uint64_t block_size, uint64_t pool_size)
{
    if (!block_size)
        return FAIL(TL_ERR_INVALID, "a block has at least one byte");
    *shape = (struct shape){block_size, 1, MIN(REQUEST_BYTES / block_size, REQUEST_BLOCKS)};
    return fit(shape, pool_size);
}

tl_status shape_of_preset(struct shape *shape, const char *name, uint64_t pool_size)
{
    for (const struct preset *preset = presets; preset->name; preset++) {
        if (strcasecmp(name, preset->name) != 0)
            continue;
        *shape = (struct shape){preset->block_size, preset->layers,
                                PRESET_TOKENS / preset->tokens_per_block};
        snprintf(shape->preset, sizeof shape->preset, "%s", preset->name);
        return fit(shape, pool_size);
    }
    return FAIL(TL_ERR_INVALID, "there is no preset '%s'; --help lists them", name);
}
