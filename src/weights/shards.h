/* A shard is a box of a named tensor, in some region: the agent's own, a peer's, or a file's. */
#pragma once

#include "agent/service.h"
#include "weights/dtypes.h"

/* In the elements of the full tensor. Only the first `rank` entries are set. */
struct box {
    unsigned rank;
    uint64_t offset[TL_MAX_DIMENSIONS], shape[TL_MAX_DIMENSIONS];
};

struct shard {
    const char *name;
    const uint64_t *full_shape, *offset, *shape;
    const int64_t *strides; /* in bytes */
    tl_region_id region;
    uint64_t start; /* of the first element, in the region */
    char *address;  /* of that element, if it is host memory that cannot raise SIGBUS; or NULL */
    tl_dtype dtype;
    unsigned rank;
    int gpu;         /* or -1 */
    uint32_t source; /* which of a pull's peers or files has it; for the agent's own, its span */
};

struct shards {
    struct shard *at;
    size_t count;
    uint64_t *next_number; /* room for the arrays and names of those still to be added */
    char *next_name;
};

/* Makes room for that many shards, with that many dimensions and bytes of names in all. */
tl_status shards_reserve(struct shards *shards, size_t count, size_t dimensions, size_t name_bytes);
/* Checks everything about the tensor but its memory, and adds a copy of its description. */
tl_status shards_add(struct shards *shards, const tl_tensor *tensor, size_t name_length);
void shards_free(struct shards *shards);

struct box shard_box(const struct shard *shard);
uint64_t box_volume(const struct box *box);
/* Whether the two share an element. */
bool box_meets(const struct box *box, const struct shard *shard);
bool box_is_within(const struct box *box, const struct shard *shard);
/* Cuts a box of several elements in two, along its first dimension that allows it. */
void box_halve(const struct box *box, struct box halves[2]);

#define BOX_TEXT_SIZE (TL_MAX_DIMENSIONS * 44 + 3)

/* "[2, 3]", or with offsets, "[4:6, 0:3]". Returns `text`. */
const char *box_format(unsigned rank, const uint64_t *offset, const uint64_t *shape,
                       char text[BOX_TEXT_SIZE]);
