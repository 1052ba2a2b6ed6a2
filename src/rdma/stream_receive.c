/* What a packed stream receives. */
#include "platform/copy.h"
#include "platform/vector.h"
#include "rdma/stream.h"

/* A library reorders only what it sends at about the same time. */
#define MOST_EARLY 4096

static void free_arrival(tl_stream *stream, struct arrival *arrival)
{
    if (arrival->buffer) {
        (arrival->is_tainted ? buffer_retire : buffer_release)(arrival->buffer);
        stream->buffers_held--;
    } else {
        stream->inline_held -= arrival->size;
        stream->credit_owed += arrival->size;
    }
    free(arrival->message);
    free(arrival);
}

void stream_drop_arrivals(tl_stream *stream)
{
    if (stream->reading)
        free_arrival(stream, stream->reading);
    struct arrival *arrival, *next;
    DL_FOREACH_SAFE (stream->arrivals, arrival, next)
        free_arrival(stream, arrival);
    for (struct buffer *buffer; (buffer = stream->granted); buffer_retire(buffer))
        stream->granted = buffer->next;
    for (struct message *message; (message = stream->early); free(message))
        stream->early = message->next;
}

static bool add_arrival(tl_stream *stream, struct arrival arrival)
{
    struct arrival *copy = malloc(sizeof *copy);
    if (!copy) {
        stream_fail(stream, TL_ERR_DISCONNECTED, "out of memory for a message");
        return false;
    }
    *copy = arrival;
    DL_APPEND(stream->arrivals, copy);
    atomic_store_explicit(&stream->has_arrivals, true, memory_order_relaxed);
    return true;
}

static const char *take_notices(tl_stream *stream, struct reader *reader)
{
    size_t credit = read_u32(reader);
    unsigned asks = read_u16(reader), writes = read_u8(reader), grants = read_u8(reader);
    if (credit > stream->inline_unconsumed || stream->grants_owed + asks > DEPTH)
        return "it went past a window";
    stream->inline_unconsumed -= credit;
    stream->grants_owed += asks;
    for (; writes && !stream->failure; writes--) {
        uint32_t word = read_u32(reader), size = word & ~TAINTED;
        struct buffer *buffer = stream->granted;
        if (!buffer || !size || size > BUFFER_SIZE)
            return "it announced a write that had no grant";
        if (add_arrival(stream, (struct arrival){.bytes = (uint8_t *)buffer->bytes,
                                                 .size = size,
                                                 .buffer = buffer,
                                                 .is_tainted = word & TAINTED}))
            DL_DELETE(stream->granted, buffer);
    }
    for (; grants; grants--) {
        struct chunk *chunk;
        DL_SEARCH_SCALAR(stream->chunks, chunk, state, GRANT_AWAITED);
        if (!chunk || !chunk_take_grant(chunk, reader))
            return "it granted what was not asked for";
    }
    return stream->inline_held + reader->left > INLINE_WINDOW ? "it went past a window" : NULL;
}

static void take_message(tl_stream *stream, struct message *message)
{
    struct reader reader = {message->bytes + 12, message->size - 12};
    const char *violation = stream->failure ? NULL : take_notices(stream, &reader);
    stream->messages_received++;
    if (violation)
        stream_fail(stream, TL_ERR_PROTOCOL, "%s", violation);
    if (reader.left && !stream->failure &&
        add_arrival(stream, (struct arrival){
                                .bytes = reader.next, .size = reader.left, .message = message}))
        stream->inline_held += reader.left;
    else
        free(message);
}

static uint32_t number_of(const struct message *message)
{
    return read_u32(&((struct reader){message->bytes + 8, 4}));
}

/* Returns the next message in order, if that has come. */
static struct message *take_next_early(tl_stream *stream)
{
    struct message *message = stream->early;
    while (message && number_of(message) != stream->messages_received)
        message = message->next;
    if (message) {
        DL_DELETE(stream->early, message);
        stream->early_count--;
    }
    return message;
}

/* A stream's id is random and known to its peer alone, so it also authenticates the message. */
void stream_message_arrived(struct workers *workers, struct message *message)
{
    uint64_t id = read_u64(&((struct reader){message->bytes, message->size}));
    tl_stream *stream;
    HASH_FIND(hh, CONTAINER_OF(workers, struct streams, workers)->by_id, &id, sizeof id, stream);
    if (!stream || !stream->lane || stream->failure || message->size < MESSAGE_HEADER_SIZE) {
        free(message);
        return;
    }
    DL_PREPEND(stream->early, message);
    if (++stream->early_count > MOST_EARLY)
        stream_fail(stream, TL_ERR_UNREACHABLE, "a message was lost");
    for (; (message = take_next_early(stream)); stream->has_heard = true)
        take_message(stream, message);
    stream_check_end(stream);
    stream_wake(stream);
    task_wake_next(&stream->lane->task);
}

/* Frees what has been read, and moves on to the next arrival. Takes the lock. */
static tl_status advance(tl_stream *stream)
{
    context_lock(stream->context);
    if (stream->reading)
        free_arrival(stream, stream->reading);
    if (stream->grants_owed || stream->credit_owed >= INLINE_WINDOW / 2)
        atomic_store_explicit(&stream->is_due, true, memory_order_relaxed);
    stream->read_offset = 0;
    if ((stream->reading = stream->arrivals))
        DL_DELETE(stream->arrivals, stream->reading);
    atomic_store_explicit(&stream->has_arrivals, stream->arrivals, memory_order_relaxed);
    tl_status status = stream->reading ? TL_OK : stream->failure;
    context_unlock(stream->context);
    return status;
}

tl_status stream_receive(tl_stream *stream, tl_vector *into)
{
    while (into->bytes && (stream->reading || stream->has_arrivals || stream->is_over)) {
        const struct arrival *arrival = stream->reading;
        if (!arrival) {
            tl_status status = advance(stream);
            if (status)
                return FAIL(status, "%s", stream->reason);
            continue;
        }
        struct iovec part;
        tl_vector rest = vector_of(&part, arrival->bytes + stream->read_offset,
                                   arrival->size - stream->read_offset);
        stream->read_offset += copy_vector(into, &rest, SIZE_MAX);
        if (!rest.bytes)
            advance(stream);
    }
    return TL_OK;
}
