/* Random strided arrays in a pool, with a model of them that shares no code with the library. */
#pragma once

#include "support/fixture.h"

#define ARRAY_RANK 4
#define ARRAY_IDS 64

/* It holds no pointers, so that it can go to a child. No two of its pieces overlap. */
struct array {
    tl_run blocks;
    uint64_t offset, size;
    size_t rank;
    struct array_axis {
        uint64_t count;
        int64_t stride;
        bool has_ids;
        uint16_t ids[ARRAY_IDS];
    } axes[ARRAY_RANK];
};

/* Two arrays with as many bytes, but other pieces, orders and gaps. Each fits in POOL_SIZE. */
void random_arrays(struct array pair[2]);

uint64_t array_bytes(const struct array *array);

/* Where its byte `position` is in the pool. */
uint64_t array_offset(const struct array *array, uint64_t position);

/* Over `blocks`, which were made from `array->blocks`. It is kept until the test ends. */
tl_layout *array_layout(const struct array *array, tl_layout *blocks);
