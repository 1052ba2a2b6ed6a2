/* The one-sided operations of a packed stream. */
#include "rdma/stream.h"

#define MOST_ERRORS 3

struct chunk *chunk_new(tl_stream *stream, struct buffer_pool *pool, struct chunk **list)
{
    struct buffer *buffer = buffer_pool_take(pool);
    struct chunk *chunk = buffer ? malloc(sizeof *chunk) : NULL;
    if (!chunk) {
        if (buffer)
            buffer_release(buffer);
        return NULL;
    }
    *chunk = (struct chunk){.stream = stream, .buffer = buffer};
    DL_APPEND(*list, chunk);
    return chunk;
}

static void free_chunk(struct chunk *chunk)
{
    (chunk->buffer->is_suspect ? buffer_retire : buffer_release)(chunk->buffer);
    free(chunk);
}

void chunk_release(struct chunk *chunk, struct chunk **list)
{
    DL_DELETE(*list, chunk);
    chunk->stream = NULL;
    if (chunk->state != CHUNK_POSTED)
        free_chunk(chunk);
}

void chunks_drop(tl_stream *stream)
{
    assert(!stream->slots);
    while (stream->chunks)
        chunk_release(stream->chunks, &stream->chunks);
}

void buffer_describe(const struct buffer *buffer, uint8_t **next)
{
    write_u64(next, buffer ? (uintptr_t)buffer->bytes : 0);
    write_u16(next, buffer ? buffer->key_size : 0);
    if (buffer)
        write_bytes(next, buffer->key, buffer->key_size);
}

bool chunk_take_grant(struct chunk *chunk, struct reader *grant)
{
    uint64_t address = read_u64(grant);
    size_t key_size = read_u16(grant);
    if (key_size > sizeof chunk->key)
        return false;
    read_bytes(grant, chunk->key, key_size);
    if (grant->overrun)
        return false;
    chunk->state = key_size ? GRANT_HELD : GRANT_DENIED;
    chunk->operation = (tl_rdma_operation){chunk->buffer->registration, chunk->key, key_size,
                                           (uintptr_t)chunk->buffer->bytes, address};
    return true;
}

/* An error may be another user's of the same connection, so the chunk is tried on a new one. */
static void operation_ended(struct posting *posting)
{
    struct chunk *chunk = CONTAINER_OF(posting, struct chunk, posting);
    tl_stream *stream = chunk->stream;
    tl_status status = posting->batch.status;
    if (!stream) {
        free_chunk(chunk);
        return;
    }
    chunk->state = status ? GRANT_HELD : CHUNK_LANDED;
    chunk->is_tainted |= status != TL_OK;
    if (!status) {
        stream->write_errors = 0;
        stream->has_written = true;
    } else if (status != TL_ERR_CANCELLED && posting->command.to == stream->endpoint) {
        port_close(stream->endpoint);
        stream->endpoint = NULL;
        if (++stream->write_errors == MOST_ERRORS)
            stream_suspect(stream, posting->batch.reason);
    }
    stream_wake(stream);
    if (!status && chunk->landed && stream->lane && !stream->lane->task.ended)
        chunk->landed(chunk->owner);
}

static void post_all(tl_stream *stream, struct chunk *list)
{
    const struct rdma_port *channel = stream->channel;
    for (struct chunk *at = list; at && at != stream->filling; at = at->next) {
        if (at->state != GRANT_HELD || !at->size)
            continue;
        if (!stream->endpoint)
            stream->endpoint =
                port_open(stream->worker, false, channel->address, channel->address_size);
        if (!stream->endpoint) {
            stream_fail(stream, TL_ERR_DISCONNECTED, "out of memory for an endpoint");
            return;
        }
        at->state = CHUNK_POSTED;
        at->operation.size = at->size;
        at->posting = (struct posting){{&at->operation, 1, !at->is_read}, .ended = operation_ended};
        port_post(stream->endpoint, &at->posting);
    }
}

void chunks_post(tl_stream *stream)
{
    post_all(stream, stream->chunks);
    post_all(stream, stream->slots);
}

bool chunks_are_in_flight(const tl_stream *stream)
{
    const struct chunk *chunk, *slot;
    DL_SEARCH_SCALAR(stream->chunks, chunk, state, CHUNK_POSTED);
    DL_SEARCH_SCALAR(stream->slots, slot, state, CHUNK_POSTED);
    return chunk || slot;
}
