/* The life of a stream, and the messages on its Unix socket. */
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/memfd.h"
#include "transport/shm/stream.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/mman.h>
#include <unistd.h>

/* More than a socket holds, so that only a flood is cut short. */
#define MESSAGES_PER_WAKE 1024

bool shm_post(tl_stream *stream, struct shm_message message, int fd)
{
    return fd_send_message(stream->socket, &message, sizeof message, fd);
}

bool shm_pass(tl_stream *stream, int fd)
{
    return shm_post(stream, (struct shm_message){.kind = SHM_PASSED}, fd);
}

int shm_take_passed(tl_stream *stream)
{
    return stream->passed_count ? stream->passed[--stream->passed_count] : -1;
}

/* A descriptor that is not kept looks, to its sender, like one that was closed. */
static void keep_passed(tl_stream *stream, int fd)
{
    int kept = stream->passed_count < COUNT_OF(stream->passed)
                   ? FD_OPEN(fcntl(fd, F_DUPFD_CLOEXEC, 0))
                   : -1;
    if (kept >= 0)
        stream->passed[stream->passed_count++] = kept;
}

static void attach(tl_stream *stream, struct shm_area *area, bool dialled)
{
    stream->area = area;
    stream->mine = &area->ends[!dialled];
    stream->theirs = &area->ends[dialled];
    stream->outgoing = area->rings[!dialled];
    stream->incoming = area->rings[dialled];
}

static void handle_message(tl_stream *stream, const struct shm_message *message, int fd)
{
    if (!stream->area) {
        void *area = memfd_map_untrusted(fd, 0, sizeof *stream->area, true);
        if (area && message->kind == SHM_AREA)
            attach(stream, area, false);
        else
            stream->violation = "its shared memory is not sealed, or cannot be mapped here";
        if (area && !stream->area)
            munmap(area, sizeof *stream->area);
    } else if (message->kind == SHM_LOAN) {
        shm_loan_arrived(stream, message, fd);
    } else if (message->kind == SHM_PASSED) {
        keep_passed(stream, fd);
    } else if (message->kind != SHM_DOORBELL) {
        stream->violation = "it sent an unknown message";
    }
}

/* The stream cannot do without the area, so that message stays queued until its descriptor has
 * room. */
static ssize_t receive_message(const tl_stream *stream, struct shm_message *message, int *fd)
{
    if (stream->area)
        return fd_receive_message(stream->socket, message, sizeof *message, fd);
    ssize_t size = fd_peek_message(stream->socket, message, sizeof *message, fd);
    if (size > 0)
        recv(stream->socket, message, sizeof *message, MSG_DONTWAIT);
    return size;
}

bool shm_wake(tl_stream *stream, uint32_t events)
{
    if (stream->area)
        atomic_store_explicit(&stream->mine->sleeping, 0, memory_order_relaxed);
    stream->unread_messages |= events != 0;
    if (!stream->unread_messages)
        return true;
    for (int turn = 0; turn < MESSAGES_PER_WAKE && stream->unread_messages; turn++) {
        struct shm_message message;
        int fd;
        ssize_t size = receive_message(stream, &message, &fd);
        if (size < 0 && errno == EMFILE) {
            stream->hung_up |= (events & (EPOLLRDHUP | EPOLLHUP)) != 0;
            stream->unread_messages = false;
            return false;
        }
        if (size == sizeof message && !stream->violation)
            handle_message(stream, &message, fd);
        else if (size > 0 && !stream->violation)
            stream->violation = "it sent a short message";
        /* A reset is reported once, ahead of any messages that are still queued. */
        else if (size == 0 || (size < 0 && errno != ECONNRESET && errno != EINTR)) {
            stream->hung_up |= size == 0 || errno != EAGAIN;
            stream->unread_messages = false;
        }
        fd_close(&fd);
    }
    if (stream->area)
        shm_tend_loans(stream);
    return true;
}

static tl_status offer_area(tl_stream *stream)
{
    int fd;
    void *area;
    tl_status status = memfd_create_ring("towline-ring", sizeof *stream->area, &fd, &area);
    if (status)
        return status;
    attach(stream, area, true);
    if (!shm_post(stream, (struct shm_message){.kind = SHM_AREA}, fd))
        status = FAIL(errno == EPIPE || errno == ECONNRESET ? TL_ERR_UNREACHABLE : TL_ERR_SYSTEM,
                      "cannot pass shared memory to the peer: %m");
    fd_close(&fd);
    return status;
}

tl_status shm_open_stream(int socket, bool dialled, tl_stream **result)
{
    tl_stream *stream = calloc(1, sizeof *stream);
    if (!stream)
        return FAIL_NO_MEMORY("a stream");
    stream->socket = socket;
    tl_status status = dialled ? offer_area(stream) : TL_OK;
    int cause = errno;
    if (status)
        shm_close_stream(stream);
    else
        *result = stream;
    errno = cause;
    return status;
}

void shm_close_stream(tl_stream *stream)
{
    shm_end_loans(stream);
    while (stream->passed_count)
        fd_close(&stream->passed[--stream->passed_count]);
    if (stream->area)
        munmap(stream->area, sizeof *stream->area);
    free(stream);
}
