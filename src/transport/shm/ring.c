/* The two byte rings. Positions count bytes from the start of the stream and never wrap.
 *
 * A position is published with a release store after each slice, so that one process unpacks a
 * slice while the other packs the next.
 */
#include "platform/copy.h"
#include "platform/error.h"
#include "platform/vector.h"
#include "transport/shm/stream.h"

#include <sched.h>
#include <sys/mman.h>

#define SLICE (128 * KIB)
#define SHORT_SLICE (16 * KIB)
/* Streaming stores also cost the reader a trip to memory, so they have to win clearly. */
#define STREAMING_PERCENT 125

/* An end that goes to sleep stores its flag and then reads our positions; we store our positions
 * and then read its flag. With full barriers on both sides, at least one sees the other. */
void shm_flush(tl_stream *stream)
{
    uint32_t news = (stream->produced != stream->announced_produced ? SLEEPING_FOR_INPUT : 0) |
                    (stream->consumed != stream->announced_consumed ? SLEEPING_FOR_ROOM : 0);
    if (!news)
        return;
    stream->announced_produced = stream->produced;
    stream->announced_consumed = stream->consumed;
    if (news & SLEEPING_FOR_INPUT)
        atomic_store(&stream->mine->produced, stream->produced);
    if (news & SLEEPING_FOR_ROOM)
        atomic_store(&stream->mine->consumed, stream->consumed);
    if (atomic_load(&stream->theirs->sleeping) & news &&
        atomic_exchange(&stream->theirs->sleeping, 0))
        shm_post(stream, (struct shm_message){.kind = SHM_DOORBELL}, -1);
}

/* The other end's positions are read only when the copies that we hold have run out, which keeps
 * their cache lines from bouncing. */
static size_t room(tl_stream *stream)
{
    if (stream->produced - stream->their_consumed > RING_SIZE - SLICE) {
        uint64_t consumed = atomic_load(&stream->theirs->consumed);
        if (stream->produced - consumed > RING_SIZE)
            stream->violation = "its read position is outside the ring";
        else
            stream->their_consumed = consumed;
    }
    return RING_SIZE - (stream->produced - stream->their_consumed);
}

static size_t arrived(tl_stream *stream)
{
    if (stream->their_produced == stream->consumed) {
        uint64_t produced = atomic_load(&stream->theirs->produced);
        if (produced - stream->consumed > RING_SIZE)
            stream->violation = "its write position is outside the ring";
        else
            stream->their_produced = produced;
    }
    return stream->their_produced - stream->consumed;
}

static tl_vector window(struct iovec parts[2], char *ring, uint64_t position, size_t size)
{
    size_t start = position % RING_SIZE, first = MIN(size, RING_SIZE - start);
    parts[0] = (struct iovec){ring + start, first};
    parts[1] = (struct iovec){ring, size - first};
    return (tl_vector){.next = parts, .count = size > first ? 2 : 1, .bytes = size};
}

/* Between cores that share a cache, ordinary stores are fastest. Between chiplets or sockets, each
 * one must first take its line back from the reader, and streaming stores through memory are more
 * than twice as fast. */
static size_t pack(tl_stream *stream, tl_vector *ring, tl_vector *from, size_t slice)
{
    if (MIN(ring->bytes, from->bytes) < MAX(slice / 2, SHORT_SLICE))
        return copy_vector(ring, from, slice);
    struct trial *trial = &stream->streaming[slice > SHORT_SLICE];
    ring->bulk = trial_takes_second(trial, STREAMING_PERCENT);
    int64_t start = clock_now();
    size_t bytes = copy_vector(ring, from, slice);
    trial_record(trial, ring->bulk, bytes, clock_now() - start);
    return bytes;
}

void shm_send(tl_stream *stream, tl_vector *from)
{
    if (stream->hung_up || stream->violation)
        vector_consume(from, from->bytes);
    /* The reader waits for the first slice, and the writer for the last. */
    size_t slice = from->bulk ? SLICE : from->bytes > SLICE ? SLICE / 2 : SHORT_SLICE;
    for (size_t size; from->bytes && stream->area && (size = room(stream));) {
        struct iovec parts[2];
        tl_vector ring = window(parts, stream->outgoing, stream->produced, size);
        stream->produced += pack(stream, &ring, from, slice);
        if (stream->produced - stream->announced_produced >= slice)
            shm_flush(stream);
    }
}

tl_status shm_receive(tl_stream *stream, tl_vector *into)
{
    for (size_t size; into->bytes && stream->area && (size = arrived(stream));) {
        struct iovec parts[2];
        tl_vector ring = window(parts, stream->incoming, stream->consumed, size);
        stream->consumed += copy_vector(into, &ring, SLICE);
        if (stream->consumed - stream->announced_consumed >= SLICE)
            shm_flush(stream);
    }
    if (stream->violation)
        return FAIL(TL_ERR_PROTOCOL, "%s", stream->violation);
    if (into->bytes && stream->hung_up)
        return FAIL(TL_ERR_DISCONNECTED, "the peer closed it, or died");
    return TL_OK;
}

bool shm_arm(tl_stream *stream, bool for_input, bool for_room)
{
    if (stream->unread_messages || stream->hung_up || stream->violation)
        return false;
    if (!stream->area)
        return true;
    atomic_store(&stream->mine->sleeping,
                 (for_input ? SLEEPING_FOR_INPUT : 0) | (for_room ? SLEEPING_FOR_ROOM : 0));
    return !(for_input && arrived(stream)) && !(for_room && room(stream)) && !stream->violation;
}

bool shm_shares_core(tl_stream *stream)
{
    uint32_t core = (uint32_t)(sched_getcpu() + 1);
    if (!stream->area || !core)
        return false;
    if (atomic_load_explicit(&stream->mine->core, memory_order_relaxed) != core)
        atomic_store_explicit(&stream->mine->core, core, memory_order_relaxed);
    return atomic_load_explicit(&stream->theirs->core, memory_order_relaxed) == core &&
           !atomic_load_explicit(&stream->theirs->sleeping, memory_order_relaxed);
}

/* Each end empties its own ring, which it alone writes. That frees the pages for both. */
void shm_trim(tl_stream *stream)
{
    if (stream->area && atomic_load(&stream->theirs->consumed) == stream->produced)
        madvise(stream->outgoing, RING_SIZE, MADV_REMOVE);
}
