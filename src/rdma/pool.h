/* Registered buffers for the packed path, which all peers share. Each NIC has a pool to send from,
 * whose keys never leave the agent, a pool that peers write into, and a pool for each GPU's
 * kernels.
 */
#pragma once

#include "rdma/worker.h"

#define BUFFER_SIZE MIB
#define MAX_BUFFER_KEY 256

struct buffer {
    struct buffer *prev, *next;
    struct buffer_pool *pool;
    char *bytes; /* the host cannot touch them if they are on the GPU */
    bool is_on_gpu;
    bool is_suspect; /* a peer may yet use its key */
    void *registration;
    size_t key_size;
    uint8_t key[MAX_BUFFER_KEY];
};

struct buffer_pool {
    /* Its owner sets these. */
    struct worker *worker;
    struct slow_thread *thread; /* that allocates and registers */
    unsigned rights;
    int gpu;                                     /* whose kernels use the buffers, or -1 */
    void (*has_grown)(struct buffer_pool *pool); /* or has failed to; optional */
    struct buffer_pool *next;

    struct buffer *spare, *retired;
    struct buffer *unregistered; /* retired, but not to be freed until the pool closes */
    bool lacks_gpudirect;        /* so a GPU's buffers are pinned host memory */
    unsigned count, limit;       /* `count` includes the buffers in use, and not the retired ones */
    unsigned spare_count, least_spare; /* the second is since the timer was set */
    int64_t retry_at;                  /* after growing has failed */
    bool is_wanted;
    struct slow_call upkeep;
    struct timer timer;
};

void buffer_pool_init(struct buffer_pool *pool);
/* Frees the buffers, which must all be back. Its thread has stopped. Drops the lock. */
void buffer_pool_close(struct buffer_pool *pool);

/* NULL if there is no spare buffer. If `is_wanted` is then set, `has_grown` follows soon. */
struct buffer *buffer_pool_take(struct buffer_pool *pool);
void buffer_release(struct buffer *buffer);
/* Releases a buffer that a peer may yet read or write. Its key is revoked.
 */
void buffer_retire(struct buffer *buffer);
