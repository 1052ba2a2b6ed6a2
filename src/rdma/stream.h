/* The packed path: a lane's byte stream, carried by one NIC.
 *
 * A few bytes go inside a message. For more, the sender packs a buffer from its pool and asks for a
 * grant. The receiver grants a buffer from its own pool, the sender writes there one-sidedly, and a
 * message then says that the write has landed. So an idle stream holds no buffer. An end that can
 * get none uses messages alone, and no stream ever waits for a buffer that another holds.
 *
 * The socket that the lane was dialled on carries the NICs' addresses, and tells a peer that has
 * died or is frozen from a NIC that fails. docs/protocol.md lays out the messages and records.
 *
 * The lane calls `send`, `flush` and `receive` without the agent's lock, and they take it briefly.
 */
#pragma once

#include "net/lane.h"
#include "rdma/pool.h"

/* The most buffers that a stream holds in each direction. */
#define DEPTH 6
/* The most bytes from messages that the receiver has not consumed. */
#define INLINE_WINDOW (256 * KIB)
#define MESSAGE_HEADER_SIZE 20
#define MAX_INLINE (TL_MAX_RDMA_MESSAGE - 2 * KIB)
#define TAINTED 0x80000000u /* with a write's size: an aborted copy of that write may yet land */

_Static_assert(MESSAGE_HEADER_SIZE + DEPTH * (4 + 10 + MAX_BUFFER_KEY) + MAX_INLINE <=
                   TL_MAX_RDMA_MESSAGE,
               "a message has room for all that it may carry");

/* An agent's packed streams. */
struct streams {
    struct workers workers;
    struct buffer_pool sending[TL_MAX_NICS], receiving[TL_MAX_NICS];
    struct buffer_pool *gpu_pools;
    struct slow_thread gpu_thread; /* a driver may keep an allocation waiting for kernels */
    tl_stream *by_id;
};

/* A buffer, and the one-sided operation that moves its bytes: a stretch of the stream, or a slot.
 */
struct chunk {
    struct chunk *prev, *next;
    tl_stream *stream; /* NULL once it is released, but its operation is still in flight */
    struct buffer *buffer;
    size_t size, sent; /* `sent` counts what has gone in messages, after a denial */
    enum { GRANT_AWAITED, GRANT_DENIED, GRANT_HELD, CHUNK_POSTED, CHUNK_LANDED } state;
    bool is_read;
    bool is_tainted; /* an aborted copy of its operation may yet reach the peer's buffer */
    struct posting posting;
    tl_rdma_operation operation;
    uint8_t key[MAX_BUFFER_KEY];

    void (*landed)(void *owner); /* a slot's */
    void *owner;
};

/* Bytes that have arrived, in a buffer or in a message. */
struct arrival {
    struct arrival *prev, *next;
    const uint8_t *bytes;
    size_t size;
    struct buffer *buffer;
    struct message *message;
    bool is_tainted;
};

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): grouped by who may touch the fields */
struct tl_stream {
    /* These are set before the lane first runs, or by the thread that runs it. */
    struct streams *streams; /* NULL until it is attached */
    struct context *context;
    struct worker *worker; /* NULL at the target until the peer's offer */
    int socket;
    bool dialled;
    uint64_t id, peer_id;

    /* These belong to the thread that runs the lane. */
    char *held; /* bytes for the next message, which come after all chunks */
    size_t held_size;
    struct chunk *filling; /* the last chunk, until it is sealed */
    bool has_sealed;       /* a full one, since the last flush */
    struct arrival *reading;
    size_t read_offset;
    bool has_offered;
    size_t record_size;
    uint8_t record[16 + TL_MAX_RDMA_BLOB];

    /* These are set with the lock, and spare that thread taking it. */
    atomic_bool is_due, has_arrivals, is_over, socket_is_readable;

    /* The rest needs the lock. */
    UT_hash_handle hh;
    struct lane *lane; /* NULL once that is destroyed */
    struct rdma_port *channel, *endpoint;
    bool is_blocked; /* `send` found no room, and nothing has changed since */
    bool awaits_pool;

    struct chunk *chunks, *slots;
    unsigned chunk_count, asks_owed, write_errors;
    uint32_t messages_sent;
    size_t inline_unconsumed;
    bool owes_message;

    uint32_t messages_received;
    struct message *early; /* that have overtaken others */
    size_t early_count;
    struct buffer *granted;
    struct arrival *arrivals;
    unsigned buffers_held, grants_owed;
    size_t inline_held, credit_owed;

    /* stream_socket.c */
    bool probe_is_due, awaits_echo;
    bool has_heard, has_written; /* since the peer last showed that it runs */
    int64_t seen_at, deaf_time, stuck_time;
    const char *suspicion; /* an error that counts once the peer has shown that it runs */
    bool has_end;
    uint32_t last_message;
    struct timer end_timer;
    tl_status failure;
    char reason[256];
};

/* ---- stream.c ---- */

/* The calls of a transport; the caller adds the name and the window. */
extern const tl_transport packed_transport;

/* Starts the workers, which are open, and the pools. Stop them even if this fails. */
tl_status streams_start(struct streams *streams);
/* Waits for the last streams to close, and stops the workers and the pools. Drops the lock. */
void streams_stop(struct streams *streams);

/* Gives a new lane's stream its agent. `nic` counts only at the end that has dialled. */
void stream_attach(struct streams *streams, struct lane *lane, unsigned nic);
void stream_detach(tl_stream *stream);
void stream_wake(tl_stream *stream);
/* Ends the stream. Its lane hears of that once it has read what has arrived. */
PRINTF_LIKE(3) void stream_fail(tl_stream *stream, tl_status status, const char *format, ...);

/* ---- chunks.c ---- */

/* Takes a buffer from the pool, and appends its chunk to the list. NULL if there is none. */
struct chunk *chunk_new(tl_stream *stream, struct buffer_pool *pool, struct chunk **list);
/* Takes the chunk off the list, and frees it once no operation uses it. */
void chunk_release(struct chunk *chunk, struct chunk **list);
void chunks_drop(tl_stream *stream);
/* Gives the chunk the peer's buffer, as buffer_describe() wrote it. False if that is malformed. */
bool chunk_take_grant(struct chunk *chunk, struct reader *grant);
/* Writes a buffer's address and key; or with NULL, a denial. */
void buffer_describe(const struct buffer *buffer, uint8_t **next);
/* Posts the operations that have their grants. */
void chunks_post(tl_stream *stream);
bool chunks_are_in_flight(const tl_stream *stream);

/* ---- stream_send.c ---- */

void stream_send(tl_stream *stream, tl_vector *from);
/* Posts the writes and queues the messages that can go now. */
void stream_pump(tl_stream *stream);
/* Seals the chunk that is being filled, unless more is likely to come at once. */
void stream_seal_if_idle(tl_stream *stream);

/* ---- stream_receive.c ---- */

tl_status stream_receive(tl_stream *stream, tl_vector *into);
void stream_message_arrived(struct workers *workers, struct message *message);
void stream_drop_arrivals(tl_stream *stream);

/* ---- stream_socket.c ---- */

/* Sends and reads the socket's records. Drops the lock. */
void stream_tend_socket(tl_stream *stream);
/* Finds out whether the NICs work. Call it at each tick while the peer owes an answer. */
void stream_probe(tl_stream *stream);
/* Reports an error of the library, which a peer that has died or has closed the stream causes too.
 */
void stream_suspect(tl_stream *stream, const char *reason);
/* Ends a stream whose peer has closed it, if the last message is in. */
void stream_check_end(tl_stream *stream);
/* Tells the peer how many messages to wait for. Called without the lock. */
void stream_send_end(tl_stream *stream, uint32_t messages);
