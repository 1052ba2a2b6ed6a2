/* A pool of pseudo-random bytes that depend only on a seed and their offset. Any process can
 * therefore check bytes that came from any pool. Checking puts the pool's own bytes back, so a
 * transfer that moves nothing never passes on the strength of an earlier one. */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

struct pool {
    char *bytes;
    uint64_t size, seed;
    bool shareable;
};

/* Ordinary private pages of the smallest size, unless `shareable`. */
tl_status pool_create(struct pool *pool, uint64_t size, uint64_t seed, bool shareable);
void pool_destroy(struct pool *pool);

/* Puts the pool's own bytes in a range. */
void pool_fill(struct pool *pool, uint64_t offset, uint64_t size);

/* Whether a range holds what the pool of `source_seed` has at `source_offset`; then restores it. */
bool pool_settle(struct pool *pool, uint64_t offset, uint64_t size, uint64_t source_seed,
                 uint64_t source_offset);

bool pool_is_pristine(const struct pool *pool);

/* Unless `right`, the error says that `what` left wrong bytes. */
tl_status check_bytes(bool right, const char *what);

uint64_t random_at(uint64_t seed, uint64_t position);
