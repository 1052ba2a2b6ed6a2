/* Registered buffers for the packed path. Each NIC has two pools, which all peers share: one to
 * send from, whose keys never leave the agent, and one that peers write into. */
#pragma once

#include "rdma/worker.h"

#define BUFFER_SIZE MIB
#define MAX_BUFFER_KEY 256

struct buffer {
    struct buffer *prev, *next;
    struct buffer_pool *pool;
    char *bytes;
    void *registration;
    size_t key_size;
    uint8_t key[MAX_BUFFER_KEY];
};

struct buffer_pool {
    struct worker *worker;
    unsigned rights;
    void (*has_grown)(struct buffer_pool *pool); /* or has failed to */

    struct buffer *spare, *retired, *abandoned;
    unsigned count, limit; /* `count` includes the buffers in use, and not the retired ones */
    unsigned spare_count, least_spare; /* the second is since the timer was set */
    int64_t retry_at;                  /* after growing has failed */
    bool is_wanted;
    struct slow_call upkeep;
    struct timer timer;
};

void buffer_pool_init(struct buffer_pool *pool, struct worker *worker, unsigned rights,
                      void (*has_grown)(struct buffer_pool *pool));
/* Frees the buffers, which must all be back. The control thread has stopped. Drops the lock. */
void buffer_pool_close(struct buffer_pool *pool);

/* NULL if there is no spare buffer. If `is_wanted` is then set, `has_grown` follows soon. */
struct buffer *buffer_pool_take(struct buffer_pool *pool);
void buffer_release(struct buffer *buffer);
/* Releases a buffer that a write may yet land in. It is never used again, and its key is revoked.
 */
void buffer_retire(struct buffer *buffer);
