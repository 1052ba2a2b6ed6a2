/* A packed stream's life, and its table. */
#include "rdma/stream.h"

#include "platform/pages.h"
#include "transport/tcp/socket.h"

#include <stdarg.h>
#include <stdio.h>

void stream_wake(tl_stream *stream)
{
    stream->is_blocked = false;
    atomic_store_explicit(&stream->is_due, true, memory_order_relaxed);
    if (stream->lane)
        task_wake(&stream->lane->task);
}

void stream_fail(tl_stream *stream, tl_status status, const char *format, ...)
{
    if (stream->failure)
        return;
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(stream->reason, sizeof stream->reason, format, arguments);
    va_end(arguments);
    stream->failure = status;
    stream->is_over = true;
    stream_wake(stream);
}

static tl_status open_stream(int socket, bool dialled, tl_stream **result)
{
    uint64_t id;
    tl_status status = system_random(&id, sizeof id);
    if (status)
        return status;
    tl_stream *stream = malloc(sizeof *stream);
    char *held = stream ? pages_allocate(MAX_INLINE) : NULL;
    if (!held) {
        free(stream);
        return FAIL_NO_MEMORY("a stream");
    }
    *stream = (tl_stream){.socket = socket, .dialled = dialled, .id = id, .held = held};
    tcp_set_options(socket);
    *result = stream;
    return TL_OK;
}

void stream_attach(struct streams *streams, struct lane *lane, unsigned nic)
{
    tl_stream *stream = lane->stream;
    stream->streams = streams;
    stream->context = lane->context;
    stream->lane = lane;
    stream->worker = stream->dialled ? &streams->workers.at[nic] : NULL;
    streams->workers.may_be_targets = true;
    lane->task.fed_by_events = false; /* its worker wakes it */
    HASH_ADD(hh, streams->by_id, id, sizeof stream->id, stream);
    if (!HASH_ADDED(stream, hh))
        stream_fail(stream, TL_ERR_DISCONNECTED, "out of memory for a stream");
    stream_wake(stream);
}

void stream_detach(tl_stream *stream)
{
    stream->lane = NULL;
}

static void close_stream(tl_stream *stream)
{
    struct streams *streams = stream->streams;
    if (streams) {
        context_lock(stream->context);
        timer_stop(&stream->context->progress.timers, &stream->end_timer);
        chunks_drop(stream);
        stream_drop_arrivals(stream);
        if (stream->channel)
            stream->channel->is_broken = stream->failure == TL_ERR_UNREACHABLE;
        port_close(stream->channel);
        port_close(stream->endpoint);
        if (HASH_ADDED(stream, hh))
            HASH_DEL(streams->by_id, stream);
        progress_wake_waiters(&stream->context->progress);
        context_unlock(stream->context);
        stream_send_end(stream, stream->messages_sent);
    }
    pages_free(stream->held, MAX_INLINE);
    free(stream);
}

static bool wake(tl_stream *stream, uint32_t events)
{
    if (events)
        stream->socket_is_readable = stream->is_due = true;
    return true;
}

static void flush(tl_stream *stream)
{
    if (!stream->streams || (!stream->is_due && !stream->held_size && !stream->filling))
        return;
    context_lock(stream->context);
    atomic_store_explicit(&stream->is_due, false, memory_order_relaxed);
    stream_tend_socket(stream);
    stream_seal_if_idle(stream);
    stream_pump(stream);
    context_unlock(stream->context);
}

static bool arm(tl_stream *stream, bool for_input, bool for_room)
{
    bool has_input = stream->reading || stream->arrivals || stream->failure;
    return !stream->is_due && !stream->filling && !(for_input && has_input) &&
           !(for_room && !stream->is_blocked);
}

static void trim(tl_stream *stream)
{
    if (!stream->held_size)
        pages_forget(stream->held, MAX_INLINE);
}

static bool is_down(tl_stream *stream)
{
    return tcp_socket_is_down(stream->socket);
}

const tl_transport packed_transport = {
    .size = sizeof(tl_transport),
    .needs_control_stream = true,
    .chunk_bytes = 1 * MIB,
    .open = open_stream,
    .close = close_stream,
    .is_down = is_down,
    .wake = wake,
    .send = stream_send,
    .flush = flush,
    .receive = stream_receive,
    .arm = arm,
    .trim = trim,
};

static void pool_has_grown(struct buffer_pool *pool)
{
    struct streams *streams = CONTAINER_OF(pool->worker->all, struct streams, workers);
    for (tl_stream *stream = streams->by_id; stream; stream = stream->hh.next) {
        if (stream->awaits_pool)
            stream_wake(stream);
        stream->awaits_pool = false;
    }
}

tl_status streams_start(struct streams *streams)
{
    struct workers *workers = &streams->workers;
    workers->received = stream_message_arrived;
    for (unsigned nic = 0; nic < workers_count(workers); nic++) {
        struct worker *worker = &workers->at[nic];
        streams->sending[nic] =
            (struct buffer_pool){worker, &worker->control, 0, -1, pool_has_grown};
        streams->receiving[nic] = streams->sending[nic];
        streams->receiving[nic].rights = TL_RDMA_LOCAL_WRITE | TL_RDMA_REMOTE_WRITE;
    }
    tl_status status = workers_start(workers);
    for (unsigned nic = 0; nic < workers_count(workers); nic++) {
        buffer_pool_init(&streams->sending[nic]);
        buffer_pool_init(&streams->receiving[nic]);
    }
    return status;
}

static bool are_closed(void *streams)
{
    return !((struct streams *)streams)->by_id;
}

void streams_stop(struct streams *streams)
{
    struct workers *workers = &streams->workers;
    progress_sleep(&workers->context->progress, are_closed, streams, NEVER);
    workers_stop(workers);
    slow_thread_stop(&streams->gpu_thread);
    for (struct buffer_pool *pool; (pool = streams->gpu_pools); free(pool)) {
        streams->gpu_pools = pool->next;
        buffer_pool_close(pool);
    }

    for (unsigned nic = 0; nic < workers_count(workers); nic++) {
        buffer_pool_close(&streams->sending[nic]);
        buffer_pool_close(&streams->receiving[nic]);
    }
}
