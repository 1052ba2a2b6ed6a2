#include "rdma/pool.h"

#include "platform/pages.h"

#define LEAST_LIMIT 32
#define KEPT_SPARE 2
#define TRIM_AFTER (5 * SECOND)
#define RETRY_AFTER (10 * SECOND)

/* Called without the lock. */
static tl_status make_buffer(struct buffer_pool *pool, struct buffer **result)
{
    struct buffer *buffer = calloc(1, sizeof *buffer);
    char *bytes = buffer ? pages_allocate(BUFFER_SIZE) : NULL;
    struct backend *backend = &pool->worker->all->backend;
    tl_rdma_memory memory = {(uintptr_t)bytes, BUFFER_SIZE, pool->rights, TL_RDMA_HOST, -1};
    tl_rdma_blob key;
    if (bytes) /* a forked child must not make the parent's pages copy-on-write under the NIC */
        madvise(bytes, BUFFER_SIZE, MADV_DONTFORK);
    tl_status status = bytes ? BACKEND(backend, register_memory, pool->worker->handle, &memory,
                                       &key, &buffer->registration)
                             : FAIL_NO_MEMORY("a buffer");
    if (!status && key.size > MAX_BUFFER_KEY) {
        backend->table->deregister_memory(pool->worker->handle, buffer->registration);
        status = FAIL(TL_ERR_UNSUPPORTED, "its %zu-byte key is too long", key.size);
    }
    if (status) {
        if (bytes)
            pages_free(bytes, BUFFER_SIZE);
        free(buffer);
        return status;
    }
    buffer->pool = pool;
    buffer->bytes = bytes;
    memcpy(buffer->key, key.bytes, buffer->key_size = key.size);
    *result = buffer;
    return TL_OK;
}

static void free_buffer(struct buffer *buffer)
{
    pages_free(buffer->bytes, BUFFER_SIZE);
    free(buffer);
}

/* A software provider checks no key once a write has begun, so there the addresses of a buffer that
 * peers knew stay reserved. Drops the lock. */
static void deregister_retired(struct buffer_pool *pool)
{
    struct workers *all = pool->worker->all;
    bool keeps_addresses = workers_are_software(all) && pool->rights & TL_RDMA_REMOTE_WRITE;
    for (struct buffer *buffer; (buffer = pool->retired);) {
        DL_DELETE(pool->retired, buffer);
        context_unlock(all->context);
        all->backend.table->deregister_memory(pool->worker->handle, buffer->registration);
        bool is_kept = keeps_addresses && buffer->key_size;
        if (is_kept)
            pages_forget(buffer->bytes, BUFFER_SIZE);
        else
            free_buffer(buffer);
        context_lock(all->context);
        if (is_kept)
            LL_PREPEND(pool->abandoned, buffer);
    }
}

static void grow(struct buffer_pool *pool)
{
    struct workers *all = pool->worker->all;
    struct buffer *buffer = NULL;
    context_unlock(all->context);
    tl_status status = make_buffer(pool, &buffer);
    context_lock(all->context);
    pool->is_wanted = false;
    if (!status) {
        pool->count++;
        buffer_release(buffer);
    } else {
        workers_warn_unpinned(all, TL_RDMA_HOST, "a buffer for packing", tl_last_error());
        pool->retry_at = clock_now() + RETRY_AFTER;
    }
    pool->has_grown(pool);
}

static void keep_up(struct slow_call *call)
{
    struct buffer_pool *pool = CONTAINER_OF(call, struct buffer_pool, upkeep);
    deregister_retired(pool);
    if (pool->is_wanted)
        grow(pool);
}

struct buffer *buffer_pool_take(struct buffer_pool *pool)
{
    struct buffer *buffer = pool->spare;
    if (buffer) {
        DL_DELETE(pool->spare, buffer);
        pool->spare_count--;
        pool->least_spare = MIN(pool->least_spare, pool->spare_count);
    } else if (!pool->is_wanted && pool->count < pool->limit && clock_now() >= pool->retry_at) {
        pool->is_wanted = true;
        slow_call_queue(&pool->worker->control, &pool->upkeep);
    }
    return buffer;
}

static void start_timer(struct buffer_pool *pool)
{
    if (pool->spare_count <= KEPT_SPARE || pool->timer.running)
        return;
    pool->least_spare = pool->spare_count;
    timer_start(&pool->worker->all->context->progress.timers, &pool->timer,
                clock_now() + TRIM_AFTER);
}

/* The buffer that was released last is the most likely to be in a cache. */
void buffer_release(struct buffer *buffer)
{
    DL_PREPEND(buffer->pool->spare, buffer);
    buffer->pool->spare_count++;
    start_timer(buffer->pool);
}

void buffer_retire(struct buffer *buffer)
{
    struct buffer_pool *pool = buffer->pool;
    pool->count--;
    DL_APPEND(pool->retired, buffer);
    slow_call_queue(&pool->worker->control, &pool->upkeep);
}

static struct buffer *take_for_good(struct buffer_pool *pool)
{
    struct buffer *buffer = buffer_pool_take(pool);
    buffer->key_size = 0; /* no write is on its way to a spare buffer */
    return buffer;
}

/* Gives back the buffers that have not been needed since the timer was set. */
static void trim(struct timer *timer)
{
    struct buffer_pool *pool = CONTAINER_OF(timer, struct buffer_pool, timer);
    if (!pool->worker->all->running) /* the agent is closing */
        return;
    for (unsigned unused = pool->least_spare; unused > KEPT_SPARE; unused--)
        buffer_retire(take_for_good(pool));
    start_timer(pool);
}

void buffer_pool_init(struct buffer_pool *pool, struct worker *worker, unsigned rights,
                      void (*has_grown)(struct buffer_pool *pool))
{
    /* As much as the NIC moves in about 2 ms. */
    unsigned limit = MAX(worker->all->backend.nics.at[worker->number].gbits / 4, LEAST_LIMIT);
    *pool = (struct buffer_pool){
        worker, rights, has_grown, .limit = limit, .upkeep.run = keep_up, .timer.fire = trim};
}

void buffer_pool_close(struct buffer_pool *pool)
{
    assert(pool->spare_count == pool->count);
    timer_stop(&pool->worker->all->context->progress.timers, &pool->timer);
    DL_CONCAT(pool->retired, pool->spare);
    deregister_retired(pool);
    context_unlock(pool->worker->all->context);
    for (struct buffer *buffer; (buffer = pool->abandoned); free_buffer(buffer))
        pool->abandoned = buffer->next;
    context_lock(pool->worker->all->context);
}
