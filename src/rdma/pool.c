#include "rdma/pool.h"

#include "memory/device/device.h"
#include "platform/pages.h"

#include <stdio.h>

#define LEAST_LIMIT 32
#define KEPT_SPARE 2
#define GPU_SPARE 8
#define TRIM_AFTER (5 * SECOND)
#define RETRY_AFTER (10 * SECOND)

/* ---- Without the lock ---- */

static tl_status allocate(struct buffer *buffer)
{
    int gpu = buffer->pool->gpu;
    if (gpu >= 0 && !buffer->is_on_gpu)
        return device_alloc_pinned(gpu, BUFFER_SIZE, (void **)&buffer->bytes);
    if (gpu >= 0) {
        uint64_t address = 0;
        tl_status status = device_alloc(gpu, BUFFER_SIZE, &address);
        buffer->bytes = (char *)(uintptr_t)address;
        return status;
    }
    if (!(buffer->bytes = pages_allocate(BUFFER_SIZE)))
        return FAIL_NO_MEMORY("a buffer");
    /* A fork must not make the pages copy-on-write under the NIC. */
    madvise(buffer->bytes, BUFFER_SIZE, MADV_DONTFORK);
    return TL_OK;
}

static void free_buffer(struct buffer *buffer)
{
    if (buffer->bytes && buffer->is_on_gpu)
        device_free(buffer->pool->gpu, (uintptr_t)buffer->bytes);
    else if (buffer->bytes && buffer->pool->gpu >= 0)
        device_free_pinned(buffer->pool->gpu, buffer->bytes);
    else if (buffer->bytes)
        pages_free(buffer->bytes, BUFFER_SIZE);
    free(buffer);
}

static tl_status register_buffer(struct buffer *buffer)
{
    const struct buffer_pool *pool = buffer->pool;
    const struct backend *backend = &pool->worker->all->backend;
    tl_status status = buffer->bytes ? TL_OK : allocate(buffer);
    tl_rdma_memory memory = {(uintptr_t)buffer->bytes, BUFFER_SIZE, pool->rights, TL_RDMA_HOST,
                             buffer->is_on_gpu ? pool->gpu : -1};
    tl_rdma_blob key;

    if (status || (status = backend_register(backend, pool->worker->number, &memory, &key,
                                             &buffer->registration)))
        return status;
    if (key.size > MAX_BUFFER_KEY) {
        backend->table->deregister_memory(pool->worker->handle, buffer->registration);
        return FAIL(TL_ERR_UNSUPPORTED, "its %zu-byte key is too long", key.size);
    }
    memcpy(buffer->key, key.bytes, buffer->key_size = key.size);
    return TL_OK;
}

/* ---- On the pool's thread; these drop the lock ---- */

/* Freeing a GPU's memory stalls its kernels, so that is kept for another registration. A software
 * provider checks no key once an operation has begun, so there the addresses of a buffer that a
 * peer may yet use stay reserved. */
static void deregister_retired(struct buffer_pool *pool)
{
    struct workers *all = pool->worker->all;
    for (struct buffer *buffer; (buffer = pool->retired);) {
        DL_DELETE(pool->retired, buffer);
        bool is_kept = pool->gpu >= 0 || (workers_are_software(all) && buffer->is_suspect);
        context_unlock(all->context);
        all->backend.table->deregister_memory(pool->worker->handle, buffer->registration);
        if (!is_kept)
            free_buffer(buffer);
        else if (pool->gpu < 0)
            pages_forget(buffer->bytes, BUFFER_SIZE);
        context_lock(all->context);
        if (is_kept)
            LL_PREPEND(pool->unregistered, buffer);
    }
}

/* Returns a buffer that has no registration, and perhaps no memory. NULL without memory. */
static struct buffer *blank_buffer(struct buffer_pool *pool)
{
    struct buffer *buffer = workers_are_software(pool->worker->all) ? NULL : pool->unregistered;
    if (buffer)
        pool->unregistered = buffer->next;
    else if ((buffer = malloc(sizeof *buffer)))
        *buffer =
            (struct buffer){.pool = pool, .is_on_gpu = pool->gpu >= 0 && !pool->lacks_gpudirect};
    return buffer;
}

static void grow(struct buffer_pool *pool)
{
    struct workers *all = pool->worker->all;
    struct buffer *buffer = blank_buffer(pool);
    bool is_on_gpu = buffer && buffer->is_on_gpu;
    context_unlock(all->context);
    tl_status status = buffer ? register_buffer(buffer) : FAIL_NO_MEMORY("a buffer");
    char reason[TL_MAX_MESSAGE + 1];
    snprintf(reason, sizeof reason, "%s", status ? tl_last_error() : "");
    if (status && buffer)
        free_buffer(buffer);
    context_lock(all->context);
    if (status) {
        workers_warn_unpinned(all, is_on_gpu, "a buffer for packing", reason);
        pool->lacks_gpudirect |= is_on_gpu;
        pool->retry_at = is_on_gpu ? 0 : clock_now() + RETRY_AFTER;
    } else {
        buffer->is_suspect = false;
        pool->count++;
        buffer_release(buffer);
    }
    /* A GPU's jobs do not wait for a buffer, so theirs are made ahead. */
    pool->is_wanted = pool->gpu >= 0 && pool->spare_count < GPU_SPARE &&
                      pool->count < pool->limit && clock_now() >= pool->retry_at && all->running;
    if (pool->has_grown)
        pool->has_grown(pool);
}

static void keep_up(struct slow_call *call)
{
    struct buffer_pool *pool = CONTAINER_OF(call, struct buffer_pool, upkeep);
    deregister_retired(pool);
    if (pool->is_wanted)
        grow(pool);
    if (pool->is_wanted)
        slow_call_queue(pool->thread, call);
}

/* ---- With the lock ---- */

struct buffer *buffer_pool_take(struct buffer_pool *pool)
{
    struct buffer *buffer = pool->spare;
    if (buffer) {
        DL_DELETE(pool->spare, buffer);
        pool->spare_count--;
        pool->least_spare = MIN(pool->least_spare, pool->spare_count);
    } else if (!pool->is_wanted && pool->count < pool->limit && clock_now() >= pool->retry_at) {
        pool->is_wanted = true;
        slow_call_queue(pool->thread, &pool->upkeep);
    }
    return buffer;
}

static void start_timer(struct buffer_pool *pool)
{
    if (pool->spare_count <= KEPT_SPARE || pool->timer.running || pool->gpu >= 0)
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

static void give_up(struct buffer *buffer)
{
    struct buffer_pool *pool = buffer->pool;
    pool->count--;
    DL_APPEND(pool->retired, buffer);
    slow_call_queue(pool->thread, &pool->upkeep);
}

void buffer_retire(struct buffer *buffer)
{
    buffer->is_suspect = true;
    give_up(buffer);
}

/* Gives back the buffers that have not been needed since the timer was set. */
static void trim(struct timer *timer)
{
    struct buffer_pool *pool = CONTAINER_OF(timer, struct buffer_pool, timer);
    if (!pool->worker->all->running) /* the agent is closing */
        return;
    for (unsigned unused = pool->least_spare; unused > KEPT_SPARE; unused--)
        give_up(buffer_pool_take(pool));
    start_timer(pool);
}

void buffer_pool_init(struct buffer_pool *pool)
{
    /* As much as the NIC moves in about 2 ms; but a GPU's memory is the model's. */
    unsigned gbits = pool->worker->all->backend.nics.at[pool->worker->number].gbits;
    pool->limit = pool->gpu < 0 ? MAX(gbits / 4, LEAST_LIMIT) : LEAST_LIMIT;
    pool->upkeep.run = keep_up;
    pool->timer.fire = trim;
}

void buffer_pool_close(struct buffer_pool *pool)
{
    assert(pool->spare_count == pool->count);
    timer_stop(&pool->worker->all->context->progress.timers, &pool->timer);
    DL_CONCAT(pool->retired, pool->spare);
    deregister_retired(pool);
    context_unlock(pool->worker->all->context);
    for (struct buffer *buffer; (buffer = pool->unregistered); free_buffer(buffer))
        pool->unregistered = buffer->next;
    context_lock(pool->worker->all->context);
}
