/* What a packed stream sends: its bytes, and the grants and credits for the other direction. */
#include "platform/copy.h"
#include "platform/vector.h"
#include "rdma/stream.h"

static void drop_first_chunk(tl_stream *stream)
{
    chunk_release(stream->chunks, &stream->chunks);
    stream->chunk_count--;
    stream->is_blocked = false;
}

/* ---- Messages ---- */

/* What one message says, apart from its bytes of the stream. */
struct notices {
    uint8_t writes, grants, *end;
    uint8_t bytes[TL_MAX_RDMA_MESSAGE - MAX_INLINE - MESSAGE_HEADER_SIZE];
};

static void announce_writes(tl_stream *stream, struct notices *notices)
{
    for (struct chunk *first; (first = stream->chunks) && first->state == CHUNK_LANDED;) {
        write_u32(&notices->end, first->size | (first->is_tainted ? TAINTED : 0));
        notices->writes++;
        drop_first_chunk(stream);
    }
}

/* A stream that holds a buffer gets that one again soon. One that holds none must not wait for
 * other streams, whose peers may be frozen. */
static bool may_wait_for(tl_stream *stream, const struct buffer_pool *pool, unsigned held)
{
    stream->awaits_pool |= pool->is_wanted;
    return pool->is_wanted || held;
}

static void grant_buffers(tl_stream *stream, struct notices *notices)
{
    struct buffer_pool *pool = &stream->streams->receiving[stream->worker->number];
    for (; stream->grants_owed && stream->buffers_held < DEPTH; stream->grants_owed--) {
        struct buffer *buffer = buffer_pool_take(pool);
        if (!buffer && may_wait_for(stream, pool, stream->buffers_held))
            return;
        notices->grants++;
        buffer_describe(buffer, &notices->end);
        if (buffer) {

            DL_APPEND(stream->granted, buffer);
            stream->buffers_held++;
        }
    }
}

/* The next bytes of the stream, if they can go in a message. */
static struct iovec inline_bytes(const tl_stream *stream)
{
    const struct chunk *first = stream->chunks;
    size_t room = MIN(INLINE_WINDOW - stream->inline_unconsumed, MAX_INLINE);
    if (!first)
        return (struct iovec){stream->held, stream->held_size <= room ? stream->held_size : 0};
    bool is_ready = first->state == GRANT_DENIED && first != stream->filling;
    size_t size = MIN(first->size - first->sent, MAX_INLINE);
    return (struct iovec){first->buffer->bytes + first->sent, is_ready && size <= room ? size : 0};
}

/* False if there was nothing to say. */
static bool send_message(tl_stream *stream)
{
    struct notices notices;
    notices.writes = notices.grants = 0;
    notices.end = notices.bytes;
    announce_writes(stream, &notices);
    grant_buffers(stream, &notices);
    struct iovec data = inline_bytes(stream);
    size_t notices_size = (size_t)(notices.end - notices.bytes);
    /* One ask can wait for the message that announces an earlier chunk. */
    bool must_ask = stream->asks_owed > (stream->chunk_count > 1);
    if (!notices_size && !data.iov_len && !must_ask && !stream->owes_message &&
        stream->credit_owed < INLINE_WINDOW / 2)
        return false;
    uint8_t *next = port_send(stream->channel, MESSAGE_HEADER_SIZE + notices_size + data.iov_len);
    if (!next) {
        stream_fail(stream, TL_ERR_DISCONNECTED, "out of memory for a message");
        return false;
    }
    write_u64(&next, stream->peer_id);
    write_u32(&next, stream->messages_sent++);
    write_u32(&next, stream->credit_owed);
    write_u16(&next, stream->asks_owed);
    write_u8(&next, notices.writes);
    write_u8(&next, notices.grants);
    write_bytes(&next, notices.bytes, notices_size);
    write_bytes(&next, data.iov_base, data.iov_len);
    stream->credit_owed = stream->asks_owed = 0;
    stream->owes_message = false;
    if (!data.iov_len)
        return true;
    stream->inline_unconsumed += data.iov_len;
    stream->is_blocked = false;
    if (!stream->chunks)
        stream->held_size = 0;
    else if ((stream->chunks->sent += data.iov_len) == stream->chunks->size)
        drop_first_chunk(stream);
    return true;
}

/* Messages go first: a software provider copies a write's bytes as it is posted. */
void stream_pump(tl_stream *stream)
{
    if (!stream->channel || stream->failure || stream->suspicion)
        return;
    while (send_message(stream))
        continue;
    chunks_post(stream);
    worker_flush(stream->worker);
    if (stream->channel->has_failed)
        stream_suspect(stream, stream->channel->error);
}

/* ---- Packing ---- */

/* Moves the held bytes into a new chunk. False if the stream has to do without for now. */
static bool start_chunk(tl_stream *stream)
{
    struct buffer_pool *pool = &stream->streams->sending[stream->worker->number];
    struct chunk *chunk =
        stream->chunk_count < DEPTH ? chunk_new(stream, pool, &stream->chunks) : NULL;
    if (!chunk)
        return false;
    memcpy(chunk->buffer->bytes, stream->held, chunk->size = stream->held_size);
    stream->held_size = 0;
    stream->chunk_count++;
    stream->asks_owed++;
    stream->filling = chunk;
    return true;
}

/* Starts a chunk, or else empties `held`. Takes the lock. False if there is no room either way.
 */
static bool make_room(tl_stream *stream)
{
    context_lock(stream->context);
    bool may_hold = false;
    if (stream->channel && !start_chunk(stream))
        may_hold = !may_wait_for(stream, &stream->streams->sending[stream->worker->number],
                                 stream->chunk_count);
    /* A wake-up during the pump clears this again. */
    stream->is_blocked = !stream->filling;
    stream_pump(stream);
    bool has_room = stream->filling || (may_hold && stream->held_size < MAX_INLINE);
    context_unlock(stream->context);
    return has_room;
}

static void append(char *bytes, size_t *size, size_t capacity, tl_vector *from)
{
    struct iovec part;
    tl_vector space = vector_of(&part, bytes + *size, capacity - *size);
    *size += copy_vector(&space, from, SIZE_MAX);
}

void stream_send(tl_stream *stream, tl_vector *from)
{
    while (from->bytes && !stream->is_over) {
        if (!stream->filling && stream->held_size + from->bytes > MAX_INLINE && !make_room(stream))
            return;
        struct chunk *chunk = stream->filling;
        if (!chunk) {
            append(stream->held, &stream->held_size, MAX_INLINE, from);
            continue;
        }
        append(chunk->buffer->bytes, &chunk->size, BUFFER_SIZE, from);
        if (chunk->size == BUFFER_SIZE) {
            stream->filling = NULL;
            stream->has_sealed = true;
            stream->is_due = true;
        }
    }
    vector_consume(from, from->bytes);
}

/* A turn that has filled one buffer is likely to be followed by one that fills the next. */
void stream_seal_if_idle(tl_stream *stream)
{
    if (!stream->has_sealed)
        stream->filling = NULL;
    stream->has_sealed = false;
}
