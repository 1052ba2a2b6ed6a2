#include "shape.h"

#include "platform/error.h"
#include "platform/util.h"

#include <inttypes.h>
#include <stdlib.h>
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

static uint64_t layer_blocks(const struct shape *shape, uint64_t pool_size)
{
    return MIN(pool_size / shape->block_size, MOST_BLOCKS) / shape->layers;
}

/* A request takes a quarter of the pool at most, or its blocks would hardly be scattered. */
static tl_status fit(struct shape *shape, uint64_t pool_size)
{
    uint64_t available = layer_blocks(shape, pool_size);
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
    *shape = (struct shape){NULL, block_size, 1, MIN(REQUEST_BYTES / block_size, REQUEST_BLOCKS)};
    return fit(shape, pool_size);
}

tl_status shape_of_preset(struct shape *shape, const char *name, uint64_t pool_size)
{
    for (const struct preset *preset = presets; preset->name; preset++) {
        if (strcasecmp(name, preset->name) != 0)
            continue;
        *shape = (struct shape){preset->name, preset->block_size, preset->layers,
                                PRESET_TOKENS / preset->tokens_per_block};
        return fit(shape, pool_size);
    }
    return FAIL(TL_ERR_INVALID, "there is no preset '%s'; --help lists them", name);
}

tl_run shape_run(const struct shape *shape, uint64_t pool_size)
{
    return (tl_run){.size = shape->block_size,
                    .stride = shape->block_size,
                    .count = layer_blocks(shape, pool_size) * shape->layers};
}

static void choose(uint32_t *chosen, uint32_t *deck, const struct shape *shape, uint64_t available,
                   uint64_t seed)
{
    for (uint32_t i = 0; i < available; i++)
        deck[i] = i;
    for (uint64_t i = 0; i < MIN(shape->blocks_per_layer, available); i++) {
        uint64_t pick = i + random_at(seed, i) % (available - i);
        for (uint64_t layer = 0; layer < shape->layers; layer++)
            chosen[layer * shape->blocks_per_layer + i] =
                (uint32_t)(layer * available + deck[pick]);
        deck[pick] = deck[i];
    }
}

tl_status draw_create(struct draw *draw, const struct shape *shape, uint64_t pool_size,
                      uint64_t seed)
{
    uint64_t available = layer_blocks(shape, pool_size);
    size_t count = shape_blocks(shape);
    uint32_t *numbers = malloc((2 * count + available) * sizeof *numbers);
    if (!numbers)
        return FAIL_NO_MEMORY("block numbers");
    *draw = (struct draw){numbers, numbers + count, count};
    choose(draw->source, numbers + 2 * count, shape, available, 2 * seed);
    choose(draw->destination, numbers + 2 * count, shape, available, 2 * seed + 1);
    return TL_OK;
}

void draw_destroy(struct draw *draw)
{
    free(draw->source);
}

void draw_shift(uint32_t *numbers, size_t count, uint64_t blocks)
{
    for (size_t i = 0; i < count; i++)
        numbers[i] += (uint32_t)blocks;
}

tl_status draw_post(const struct draw *draw, tl_layout *source, tl_layout *destination,
                    tl_transfer **transfer)
{
    tl_layout *from = NULL, *to = NULL;
    *transfer = NULL;
    tl_status status = tl_layout_select(source, draw->source, draw->count, TL_UINT32, &from);
    if (!status)
        status = tl_layout_select(destination, draw->destination, draw->count, TL_UINT32, &to);
    if (!status)
        status = tl_transfer_create(from, to, transfer);
    tl_layout_release(from);
    tl_layout_release(to);
    return status ? status : tl_transfer_post(*transfer);
}

bool draw_settle(const struct draw *draw, const struct shape *shape, struct pool *destination,
                 uint64_t source_seed)
{
    uint64_t size = shape->block_size;
    bool right = true;
    for (size_t i = 0; i < draw->count; i++)
        right &= pool_settle(destination, draw->destination[i] * size, size, source_seed,
                             draw->source[i] * size);
    return right;
}
