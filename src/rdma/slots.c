#include "rdma/slots.h"

#include "rdma/stream.h"

static struct buffer_pool *pool_for(struct streams *streams, struct worker *worker, int gpu)
{
    struct buffer_pool *pool = streams->gpu_pools;
    while (pool && (pool->worker != worker || pool->gpu != gpu))
        pool = pool->next;
    if (pool || !(pool = malloc(sizeof *pool)))
        return pool;
    *pool =
        (struct buffer_pool){worker, &streams->gpu_thread,
                             TL_RDMA_LOCAL_WRITE | TL_RDMA_REMOTE_READ | TL_RDMA_REMOTE_WRITE, gpu};
    buffer_pool_init(pool);
    LL_PREPEND(streams->gpu_pools, pool);
    return pool;
}

struct chunk *slot_take(struct lane *lane, int gpu)
{
    tl_stream *stream = lane->stream;
    if (!net_is_upgrade(lane->net, lane->transport) || !stream->worker)
        return NULL;
    struct buffer_pool *pool = pool_for(stream->streams, stream->worker, gpu);
    return pool ? chunk_new(stream, pool, &stream->slots) : NULL;
}

void slot_release(struct chunk *slot, bool may_be_in_use)
{
    slot->buffer->is_suspect = may_be_in_use;
    chunk_release(slot, &slot->stream->slots);
}

char *slot_bytes(const struct chunk *slot)
{
    return slot->buffer->bytes;
}

void slot_offer(const struct chunk *slot, uint8_t **body)
{
    buffer_describe(slot->buffer, body);
}

bool slot_take_offer(struct chunk *slot, struct reader *body)
{
    return chunk_take_grant(slot, body) && slot->state == GRANT_HELD;
}

void slot_move(struct chunk *slot, size_t size, bool is_read, void (*landed)(void *owner),
               void *owner)
{
    slot->size = size;
    slot->is_read = is_read;
    slot->landed = landed;
    slot->owner = owner;
    stream_wake(slot->stream);
}

bool slot_is_tainted(const struct chunk *slot)
{
    return slot->is_tainted;
}
