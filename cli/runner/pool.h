/* A pool holds pseudo-random bytes that depend only on its seed and their offset. Any process can
 * therefore check bytes that came from any pool. A check puts the pool's own bytes back, so a
 * transfer that moves nothing never passes on the strength of an earlier transfer. */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

struct pool {
    uint64_t size, seed;
    tl_peer *owner;      /* NULL if this process has no link to the pool */
    tl_region_id region; /* in a store, the first file; 0 for objects */
    char *bytes;         /* NULL unless the pool is in this process's host memory */
    bool is_shareable;
    int gpu;
    uint64_t gpu_address;
    tl_region_id *items; /* a store's files or objects, to which the blocks are dealt in turn */
    size_t item_count;
};

/* These allocate and register a pool that has its size and seed. Only host memory is filled; it has
 * private pages of the smallest size, unless the pool `is_shareable`. */
tl_status pool_allocate(struct pool *pool, tl_agent *agent);
tl_status pool_allocate_on_gpu(struct pool *pool, tl_agent *agent, int gpu);
/* The agent must have been closed. */
void pool_free(struct pool *pool);

/* These write, and compare with, the bytes that belong at `offset` in the pool. */
void pool_generate(const struct pool *pool, uint64_t offset, char *bytes, uint64_t size);
bool pool_matches(const struct pool *pool, uint64_t offset, const char *bytes, uint64_t size);

uint64_t random_at(uint64_t seed, uint64_t position);
