/* The records on a packed stream's socket, and what they say of the NICs.
 *
 * Silence or an error over RDMA may mean a dead peer, a frozen one, or a fault of the NICs. Only a
 * peer that runs answers a PROBE, so the NICs are blamed only while probes are answered.
 */
#include "loop/watchdog.h"
#include "platform/text.h"
#include "rdma/stream.h"

#include <errno.h>

#define RECORD_HEADER_SIZE 3
/* How long messages get to catch up with the socket's end, when some are known to be missing and
 * when the peer has died. */
#define END_WAIT (500 * MILLISECOND)
#define DEATH_WAIT (2 * MILLISECOND)

enum record { RECORD_OFFER = 1, RECORD_PROBE, RECORD_ECHO, RECORD_FAILED, RECORD_END };

/* Called without the lock. Records are few and small, so the socket has room unless it is broken,
 * which the next read reports. */
static void write_record(int socket, enum record type, const void *body, size_t size)
{
    uint8_t header[RECORD_HEADER_SIZE], *next = header;
    write_u8(&next, type);
    write_u16(&next, size);
    struct iovec parts[] = {{header, sizeof header}, {(void *)body, size}};
    if (sendmsg(socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = 2},
                MSG_DONTWAIT | MSG_NOSIGNAL) != (ssize_t)(sizeof header + size))
        shutdown(socket, SHUT_WR);
}

static void send_record(tl_stream *stream, enum record type, const void *body, size_t size)
{
    context_unlock(stream->context);
    write_record(stream->socket, type, body, size);
    context_lock(stream->context);
}

void stream_send_end(tl_stream *stream, uint32_t messages)
{
    uint8_t body[4], *next = body;
    write_u32(&next, messages);
    write_record(stream->socket, RECORD_END, body, sizeof body);
}

/* ---- Addresses ---- */

static void send_offer(tl_stream *stream)
{
    const struct worker *worker = stream->worker;
    const tl_rdma_blob *address = &worker->all->backend.traits[worker->number].address;
    uint8_t body[9 + TL_MAX_RDMA_BLOB], *next = body;
    write_u64(&next, stream->id);
    write_u8(&next, worker->number);
    write_bytes(&next, address->bytes, address->size);
    stream->has_offered = true;
    send_record(stream, RECORD_OFFER, body, (size_t)(next - body));
}

/* Clusters wire the NICs of one number together, so the target takes the dialler's number. */
static void take_offer(tl_stream *stream, struct reader *body)
{
    struct workers *workers = &stream->streams->workers;
    stream->peer_id = read_u64(body);
    unsigned nic = read_u8(body);
    if (stream->channel || !body->left) {
        stream_fail(stream, TL_ERR_PROTOCOL, "it sent a malformed address");
        return;
    }
    stream->worker = stream->worker ?: &workers->at[nic % workers_count(workers)];
    if (!(stream->channel = port_open(stream->worker, true, body->next, body->left)))
        stream_fail(stream, TL_ERR_DISCONNECTED, "out of memory for a channel");
    stream->is_blocked = false;
}

/* ---- Faults ---- */

void stream_probe(tl_stream *stream)
{
    if (stream->awaits_echo)
        return;
    stream->probe_is_due = true;
    stream_wake(stream);
}

void stream_suspect(tl_stream *stream, const char *reason)
{
    stream->suspicion = stream->suspicion ?: reason;
    stream->probe_is_due = true;
    stream_wake(stream);
}

static void send_sign_of_life(tl_stream *stream, enum record type)
{
    stream->owes_message = true;
    send_record(stream, type, &(uint8_t){stream->worker->is_in_slow_turn}, 1);
}

static void blame_nics(tl_stream *stream, const char *reason)
{
    const struct worker *worker = stream->worker;
    stream_fail(stream, TL_ERR_UNREACHABLE, "%s, on %s of '%s'", reason,
                worker->all->backend.nics.at[worker->number].name, stream->context->name);
    send_record(stream, RECORD_FAILED, stream->reason, strlen(stream->reason));
}

/* The peer runs. It sends a message with each PROBE and each ECHO, so one should arrive too, unless
 * either end's worker is held up in a slow call. */
static void judge(tl_stream *stream, struct reader *body)
{
    bool is_held_up = read_u8(body) || stream->worker->is_in_slow_turn;
    int64_t now = clock_now();
    int64_t elapsed = is_held_up ? 0 : MIN(now - stream->seen_at, 2 * WATCHDOG_INTERVAL);

    stream->deaf_time = stream->has_heard ? 0 : stream->deaf_time + elapsed;
    stream->stuck_time =
        stream->has_written || !chunks_are_in_flight(stream) ? 0 : stream->stuck_time + elapsed;
    stream->has_heard = stream->has_written = false;
    stream->seen_at = now;
    if (stream->deaf_time >= rdma_patience(stream->context))
        blame_nics(stream, "no message arrives");
    else if (stream->stuck_time >= rdma_patience(stream->context))
        blame_nics(stream, "no operation completes");
}

/* ---- The end ---- */

static void report_end(struct timer *timer)
{
    stream_fail(CONTAINER_OF(timer, tl_stream, end_timer), TL_ERR_DISCONNECTED,
                "the peer closed it, or died");
}

void stream_check_end(tl_stream *stream)
{
    if (stream->has_end && stream->messages_received == stream->last_message)
        report_end(&stream->end_timer);
}

static void await_last_messages(tl_stream *stream)
{
    stream_check_end(stream);
    if (stream->end_timer.fire || stream->failure)
        return;
    stream->end_timer.fire = report_end;
    timer_start(&stream->context->progress.timers, &stream->end_timer,
                clock_now() + (stream->has_end ? END_WAIT : DEATH_WAIT));
    if (stream->worker)
        task_wake(&stream->worker->task);
}

/* ---- Reading ---- */

static void take_record(tl_stream *stream, enum record type, struct reader *body)
{
    if (type == RECORD_OFFER) {
        take_offer(stream, body);
    } else if (type == RECORD_END) {
        stream->has_end = true;
        stream->last_message = read_u32(body);
    } else if (type == RECORD_FAILED && text_is_name((const char *)body->next, body->left)) {
        stream_fail(stream, TL_ERR_UNREACHABLE, "%.*s", (int)body->left, body->next);
    } else if (type == RECORD_PROBE && stream->channel) {
        send_sign_of_life(stream, RECORD_ECHO);
        judge(stream, body);
    } else if (type == RECORD_ECHO && stream->awaits_echo) {
        stream->awaits_echo = false;
        if (stream->suspicion && !stream->probe_is_due)
            blame_nics(stream, stream->suspicion);
        else
            judge(stream, body);
    } else {
        stream_fail(stream, TL_ERR_PROTOCOL, "it sent an unknown record");
    }
}

static void take_records(tl_stream *stream)
{
    while (stream->record_size >= RECORD_HEADER_SIZE && !stream->failure) {
        struct reader reader = {stream->record, stream->record_size};
        enum record type = read_u8(&reader);
        size_t size = read_u16(&reader);
        if (size > sizeof stream->record - RECORD_HEADER_SIZE)
            stream_fail(stream, TL_ERR_PROTOCOL, "it sent a record past the limits");
        const uint8_t *body = read_span(&reader, size);
        if (!body)
            return;
        take_record(stream, type, &(struct reader){body, size});
        memmove(stream->record, reader.next, stream->record_size = reader.left);
    }
}

/* One read for each turn, so that a flood of records cannot keep the thread. */
static void read_socket(tl_stream *stream)
{
    stream->socket_is_readable = false;
    context_unlock(stream->context);
    ssize_t got = recv(stream->socket, stream->record + stream->record_size,
                       sizeof stream->record - stream->record_size, MSG_DONTWAIT);
    bool is_empty = got < 0 && errno == EAGAIN;
    context_lock(stream->context);
    if (got > 0) {
        stream->record_size += (size_t)got;
        stream->socket_is_readable = stream->is_due = true;
        take_records(stream);
    } else if (!is_empty) {
        await_last_messages(stream);
    }
}

void stream_tend_socket(tl_stream *stream)
{
    if (!stream->lane || stream->failure)
        return;
    if (stream->socket_is_readable)
        read_socket(stream);
    if (stream->worker && !stream->has_offered)
        send_offer(stream);
    if (stream->worker && stream->probe_is_due && !stream->awaits_echo) {
        stream->probe_is_due = false;
        stream->awaits_echo = true;
        send_sign_of_life(stream, RECORD_PROBE);
    }
}
