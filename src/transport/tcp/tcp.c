/* The TCP transport.
 *
 * The kernel pays for each iovec, and cannot prefetch across them. So small blocks and headers are
 * packed through a buffer by our copy kernels, and larger blocks go to and from the kernel in
 * place where that proves faster.
 *
 * Events are edge-triggered: `readable` and `writable` stay true until a call comes up short.
 */
#include "platform/copy.h"
#include "platform/error.h"
#include "platform/pages.h"
#include "platform/util.h"
#include "platform/vector.h"
#include "transport/builtin.h"
#include "transport/tcp/endpoints.h"
#include "transport/tcp/socket.h"
#include "transport/trial.h"

#include <errno.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>

#define OUT_SIZE (512 * KIB)
#define IN_SIZE (256 * KIB)
#define TRIAL_BLOCK (4 * KIB) /* the least mean size */
#define TRIAL_PAYLOAD (128 * KIB)
#define SAMPLE_BYTES MIB
/* In a payload that is too short to time. One that is sent is always packed, with its headers. */
#define RECEIVE_IN_PLACE_FROM (16 * KIB)
#define READ_AHEAD (8 * KIB)
#define SMALL_READ KIB
#define PARTS_PER_CALL 256

struct buffer {
    size_t start, end;
    char *bytes;
};

/* Whether blocks go in place, in one direction. */
struct placing {
    struct trial trials[3]; /* by their mean size */
    struct trial *current;  /* NULL while nothing is being timed */
    bool in_place;
    size_t bytes;
    int64_t time;
};

struct tl_stream {
    int socket;
    int64_t long_round_trip;
    bool readable, writable;
    bool closing;    /* the end is queued behind the data, and no further event will say so */
    int send_error;  /* kept for `receive` to report */
    bool is_one_way; /* the last read was small, and nothing has been sent since */
    size_t peeked;   /* bytes that we have, but that are still in the socket */
    bool peek_is_fresh;
    struct buffer out, in;
    struct placing sending, receiving;
    const tl_tls *tls;
    tl_tls_link *link; /* if set, everything passes through it, from and to the buffers */
};

static void tune_for_link(const tl_stream *stream)
{
    union ip_address peer = {0};
    bool is_loopback = getpeername(stream->socket, &peer.any, &(socklen_t){sizeof peer}) == 0 &&
                       address_is_loopback(&peer);
    /* Loopback has no congestion to control, and the pacing of an algorithm such as BBR only costs.
     */
    if (is_loopback)
        setsockopt(stream->socket, IPPROTO_TCP, TCP_CONGESTION, "reno", strlen("reno"));
    /* One lost acknowledgement can stop a short link for a whole timeout, by default 200 ms. */
    else if (!stream->long_round_trip)
        socket_set(stream->socket, IPPROTO_TCP, TCP_RTO_MIN_US, SHORT_LINK_RTO_US);
}

static tl_status tcp_open(int socket, bool dialled, tl_stream **result)
{
    (void)dialled;
    tl_stream *stream = malloc(sizeof *stream);
    char *buffers = stream ? pages_allocate(OUT_SIZE + IN_SIZE) : NULL;
    if (!buffers) {
        free(stream);
        return FAIL_NO_MEMORY("a stream");
    }
    *stream = (tl_stream){.socket = socket,
                          .long_round_trip = tcp_socket_long_round_trip(socket),
                          .readable = true,
                          .writable = true,
                          .out.bytes = buffers,
                          .in.bytes = buffers + OUT_SIZE};
    tcp_set_options(socket);
    tune_for_link(stream);
    *result = stream;
    return TL_OK;
}

/* Where nothing flows back to carry it, the kernel sends an acknowledgement from inside the read
 * that empties the socket, which delays a notification by a third. So such a read only peeks, and
 * the bytes are taken out a turn later. */
static void discard_peeked(tl_stream *stream)
{
    char sink[SMALL_READ + READ_AHEAD]; /* Linux writes nothing here, but sanitizers think so */
    if (stream->peeked)
        recv(stream->socket, sink, stream->peeked, MSG_DONTWAIT | MSG_TRUNC);
    stream->peeked = 0;
}

static void tcp_close(tl_stream *stream)
{
    discard_peeked(stream);
    if (stream->link)
        stream->tls->close(stream->link);
    pages_free(stream->out.bytes, OUT_SIZE + IN_SIZE);
    free(stream);
}

static void tcp_encrypt(tl_stream *stream, const tl_tls *tls, tl_tls_link *link)
{
    stream->tls = tls;
    stream->link = link;
}

static bool tcp_is_down(tl_stream *stream)
{
    return tcp_socket_is_down(stream->socket);
}

static bool tcp_wake(tl_stream *stream, uint32_t events)
{
    stream->closing |= (events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR)) != 0;
    stream->readable |= (events & EPOLLIN) || stream->closing;
    stream->writable |= (events & (EPOLLOUT | EPOLLHUP | EPOLLERR)) != 0;
    return true;
}

static size_t held(const struct buffer *buffer)
{
    return buffer->end - buffer->start;
}

static void drop_front(struct buffer *buffer, size_t size)
{
    buffer->start += size;
    if (buffer->start == buffer->end)
        buffer->start = buffer->end = 0;
}

/* Appends the front of `vector` to `parts`, and returns how many bytes that is. */
static size_t take_parts(const tl_vector *vector, struct iovec *parts, size_t *count)
{
    size_t bytes = 0;
    for (size_t i = 0; i < MIN(vector->count, PARTS_PER_CALL); i++) {
        parts[(*count)++] = vector->next[i];
        bytes += vector->next[i].iov_len;
    }
    return bytes;
}

static void fail_sending(tl_stream *stream, int error)
{
    stream->send_error = error;
    shutdown(stream->socket, SHUT_RDWR);
    tcp_wake(stream, EPOLLHUP);
}

static void transmit_encrypted(tl_stream *stream)
{
    struct iovec part;
    short awaited;
    tl_vector plain = vector_of(&part, stream->out.bytes + stream->out.start, held(&stream->out));
    tl_status status = stream->tls->send(stream->link, &plain, &awaited);
    drop_front(&stream->out, held(&stream->out) - plain.bytes);
    stream->writable = !status;
    if (status < 0)
        fail_sending(stream, EPIPE);
}

/* One system call, for what is held back and then the front of `from`. */
static void transmit(tl_stream *stream, tl_vector *from)
{
    if (stream->link) {
        transmit_encrypted(stream);
        return;
    }
    struct iovec parts[1 + PARTS_PER_CALL];
    size_t buffered = held(&stream->out), count = 1;
    parts[0] = (struct iovec){stream->out.bytes + stream->out.start, buffered};
    size_t offered = buffered + take_parts(from, parts, &count);
    int flags = MSG_DONTWAIT | MSG_NOSIGNAL;
    stream->is_one_way = false;
    ssize_t sent = count == 1
                       ? send(stream->socket, parts[0].iov_base, buffered, flags)
                       : sendmsg(stream->socket,
                                 &(struct msghdr){.msg_iov = parts, .msg_iovlen = count}, flags);
    if (sent >= 0) {
        drop_front(&stream->out, MIN((size_t)sent, buffered));
        vector_consume(from, MIN((size_t)sent - MIN((size_t)sent, buffered), from->bytes));
        stream->writable = (size_t)sent == offered;
    } else if (errno == EAGAIN) {
        stream->writable = false;
    } else if (errno != EINTR) {
        fail_sending(stream, errno);
    }
}

/* A fault inside a socket call would cost the whole stream, so a file's pages are always packed. */
static bool suits_socket(const tl_vector *blocks, size_t least_mean_size)
{
    return !blocks->is_file_backed && blocks->bytes >= blocks->count * least_mean_size;
}

/* Gives the time at which a call that counts for a sample begins, or 0. */
static int64_t placing_begin(struct placing *placing, const tl_stream *stream,
                             const tl_vector *blocks)
{
    if (blocks->bytes < TRIAL_PAYLOAD || stream->link || !suits_socket(blocks, TRIAL_BLOCK))
        return 0;
    struct trial *trial = &placing->trials[suits_socket(blocks, 4 * TRIAL_BLOCK) +
                                           suits_socket(blocks, 32 * TRIAL_BLOCK)];
    if (placing->current != trial) {
        placing->current = trial;
        placing->in_place = trial_takes_second(trial, 100);
        placing->bytes = 0;
        placing->time = 0;
    }
    return clock_now();
}

static void placing_end(struct placing *placing, int64_t start, size_t bytes)
{
    if (!start)
        return;
    placing->time += clock_now() - start;
    if ((placing->bytes += bytes) < SAMPLE_BYTES)
        return;
    trial_record(placing->current, placing->in_place, placing->bytes, placing->time);
    placing->current = NULL;
}

static void send_blocks(tl_stream *stream, tl_vector *from, bool in_place)
{
    struct buffer *out = &stream->out;
    while (from->bytes && !stream->send_error) {
        if (!in_place && out->end < OUT_SIZE) {
            struct iovec part;
            tl_vector space = vector_of(&part, out->bytes + out->end, OUT_SIZE - out->end);
            out->end += copy_vector(&space, from, SIZE_MAX);
        } else if (stream->writable) {
            transmit(stream, in_place ? from : &(tl_vector){0});
        } else {
            return;
        }
    }
    vector_consume(from, from->bytes);
}

static void tcp_flush(tl_stream *stream)
{
    if (!stream->peek_is_fresh)
        discard_peeked(stream);
    stream->peek_is_fresh = false;
    while (held(&stream->out) && stream->writable && !stream->send_error)
        transmit(stream, &(tl_vector){0});
}

static void tcp_send(tl_stream *stream, tl_vector *from)
{
    size_t before = from->bytes + held(&stream->out);
    int64_t start = placing_begin(&stream->sending, stream, from);
    send_blocks(stream, from, start && stream->sending.in_place);
    if (start) /* or packing would leave part of its cost out */
        tcp_flush(stream);
    placing_end(&stream->sending, start, before - from->bytes - held(&stream->out));
}

/* One system call into the empty buffer, or into the blocks themselves and then the buffer. Reading
 * a little past what was asked for saves a call for the next header. */
static tl_status fill(tl_stream *stream, tl_vector *into, bool in_place)
{
    struct iovec parts[PARTS_PER_CALL + 1];
    size_t count = 0, direct = in_place ? take_parts(into, parts, &count) : 0;
    size_t ahead = !in_place               ? MIN(into->bytes + READ_AHEAD, IN_SIZE)
                   : direct == into->bytes ? READ_AHEAD
                                           : 0;
    parts[count++] = (struct iovec){stream->in.bytes, ahead};
    discard_peeked(stream);
    int peek = stream->is_one_way && into->bytes < SMALL_READ ? MSG_PEEK : 0;
    ssize_t got =
        in_place ? recvmsg(stream->socket, &(struct msghdr){.msg_iov = parts, .msg_iovlen = count},
                           MSG_DONTWAIT)
                 : recv(stream->socket, stream->in.bytes, ahead, MSG_DONTWAIT | peek);
    if (got > 0) {
        stream->is_one_way = (size_t)got < SMALL_READ;
        stream->peek_is_fresh = peek;
        stream->peeked = peek ? (size_t)got : 0;
        vector_consume(into, MIN((size_t)got, direct));
        stream->in.end = (size_t)got - MIN((size_t)got, direct);
        stream->readable = (size_t)got == direct + ahead || stream->closing;
        return TL_OK;
    }
    if (got < 0 && (errno == EAGAIN || errno == EINTR)) {
        stream->readable = errno == EINTR;
        return TL_OK;
    }
    if (got == 0 && !stream->send_error)
        return FAIL(TL_ERR_DISCONNECTED, "the peer closed it, or died");
    if (got == 0)
        errno = stream->send_error;
    return FAIL(TL_ERR_DISCONNECTED, "%m");
}

/* TLS checks a record before it gives out any of it. A failure that follows some bytes is met again
 * once those have been taken. */
static tl_status fill_decrypted(tl_stream *stream, const tl_vector *into)
{
    struct iovec part;
    short awaited;
    size_t wanted = MIN(into->bytes + READ_AHEAD, IN_SIZE);
    tl_vector space = vector_of(&part, stream->in.bytes, wanted);
    tl_status status = stream->tls->receive(stream->link, &space, &awaited);
    stream->in.end = wanted - space.bytes;
    stream->readable = status != TL_PENDING;
    return status < 0 && !stream->in.end ? FAIL(status, "%s", stream->tls->plugin.last_error())
                                         : TL_OK;
}

static tl_status tcp_receive(tl_stream *stream, tl_vector *into)
{
    size_t before = into->bytes;
    int64_t start = stream->readable ? placing_begin(&stream->receiving, stream, into) : 0;
    bool in_place = start ? stream->receiving.in_place : suits_socket(into, RECEIVE_IN_PLACE_FROM);
    struct buffer *in = &stream->in;
    tl_status status = TL_OK;
    while (into->bytes && !status && (held(in) || stream->readable)) {
        if (held(in)) {
            struct iovec part;
            tl_vector arrived = vector_of(&part, in->bytes + in->start, held(in));
            drop_front(in, copy_vector(into, &arrived, SIZE_MAX));
        } else {
            status = stream->link ? fill_decrypted(stream, into) : fill(stream, into, in_place);
        }
    }
    placing_end(&stream->receiving, start, before - into->bytes);
    return status;
}

static bool tcp_arm(tl_stream *stream, bool for_input, bool for_room)
{
    discard_peeked(stream);
    bool has_input = stream->readable || held(&stream->in);
    bool wants_room = for_room || (held(&stream->out) && !stream->send_error);
    return !(for_input && has_input) && !(wants_room && stream->writable);
}

static int64_t tcp_long_round_trip(tl_stream *stream)
{
    return stream->long_round_trip;
}

static int64_t tcp_refill_delay(tl_stream *stream)
{
    return stream->writable ? 0 : tcp_socket_refill_delay(stream->socket);
}

static void tcp_trim(tl_stream *stream)
{
    if (!held(&stream->out) && !held(&stream->in))
        pages_forget(stream->out.bytes, OUT_SIZE + IN_SIZE);
}

const tl_transport tcp_transport = {
    .size = sizeof(tl_transport),
    .name = "tcp",
    .needs_control_stream = true,
    .default_streams = 4,
    .chunk_bytes = 1 * MIB,
    .window_bytes = 16 * MIB,
    .listen = tcp_listen,
    .find_routes = tcp_find_routes,
    .open = tcp_open,
    .close = tcp_close,
    .encrypt = tcp_encrypt,
    .is_down = tcp_is_down,
    .wake = tcp_wake,
    .send = tcp_send,
    .flush = tcp_flush,
    .receive = tcp_receive,
    .arm = tcp_arm,
    .trim = tcp_trim,
    .long_round_trip = tcp_long_round_trip,
    .refill_delay = tcp_refill_delay,
};
