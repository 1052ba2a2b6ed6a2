/* A request is what one transfer moves: a list of blocks at each end. */
#pragma once

#include "runner/plan.h"
#include "runner/pool.h"

struct block_list {
    const struct pool *pool;
    uint64_t start, block_size, count;
    /* Blocks that lie in order from `start` have a descriptor each, as in nixlbench. */
    struct descriptor *descriptors;
    /* Random blocks are chosen by number from a layout of all the blocks from `start` on. */
    uint32_t *numbers;
    tl_layout *all_blocks;
};

struct bench_request {
    struct block_list ends[2]; /* by role */
    tl_layout *layouts[2];     /* by role */
    tl_transfer *transfer;
    int64_t posted_at;
};

/* These two replace the contents of a list, which begins as zeros. */
tl_status block_list_in_order(struct block_list *list, const struct pool *pool, uint64_t start,
                              struct step step);
/* Chooses among the `size` bytes from `start`. One seed gives the same blocks in every process. */
tl_status block_list_draw(struct block_list *list, const struct pool *pool, uint64_t start,
                          uint64_t size, const struct shape *shape, uint64_t seed);
void block_list_clear(struct block_list *list);

/* The offset of a block in the list's pool. */
static inline uint64_t block_list_offset(const struct block_list *list, size_t index)
{
    return list->start + (list->numbers ? list->numbers[index] : index) * list->block_size;
}

tl_status bench_request_make_layouts(struct bench_request *request);
/* Makes the transfer, and the layouts unless the request has them. */
tl_status bench_request_prepare(struct bench_request *request, enum operation operation);
void bench_request_release(struct bench_request *request, bool keeps_layouts);

/* Prepares and posts each request, and then waits for each and releases it. */
tl_status bench_requests_move(struct bench_request *requests, size_t count,
                              enum operation operation);
