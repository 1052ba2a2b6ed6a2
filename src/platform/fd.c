#include "platform/fd.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

static pthread_once_t handlers_installed = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool *is_ours; /* indexed by descriptor */
static size_t capacity;
static unsigned fork_generation;

static void hold(void)
{
    pthread_mutex_lock(&lock);
}

static void let_go(void)
{
    pthread_mutex_unlock(&lock);
}

static void close_all_in_child(void)
{
    for (size_t fd = 0; fd < capacity; fd++) {
        if (is_ours[fd])
            close((int)fd);
        is_ours[fd] = false;
    }
    fork_generation++;
    let_go();
}

static void install_handlers(void)
{
    pthread_atfork(hold, let_go, close_all_in_child);
}

static bool record(size_t fd)
{
    if (fd >= capacity) {
        size_t larger = 2 * fd + 64;
        bool *grown = realloc(is_ours, larger);
        if (!grown)
            return false;
        memset(grown + capacity, 0, larger - capacity);
        is_ours = grown;
        capacity = larger;
    }
    is_ours[fd] = true;
    return true;
}

void fd_begin_open(void)
{
    pthread_once(&handlers_installed, install_handlers);
    hold();
}

int fd_finish_open(int fd)
{
    if (fd >= 0 && !record((size_t)fd)) {
        close(fd);
        fd = -1;
        errno = ENOMEM;
    }
    let_go();
    return fd;
}

void fd_close(int *fd)
{
    if (*fd < 0)
        return;
    int saved = errno;
    hold();
    is_ours[*fd] = false;
    close(*fd);
    let_go();
    *fd = -1;
    errno = saved;
}

unsigned fd_fork_generation(void)
{
    return fork_generation;
}

/* Alignment leaves room for a second descriptor, which an honest peer never sends. */
union descriptor_space {
    struct cmsghdr header;
    char bytes[CMSG_SPACE(sizeof(int))];
};

bool fd_send_message(int socket, const void *message, size_t size, int fd)
{
    union descriptor_space space = {.bytes = {0}};
    struct iovec body = {(void *)message, size};
    struct msghdr envelope = {.msg_iov = &body, .msg_iovlen = 1};
    if (fd >= 0) {
        envelope.msg_control = &space;
        envelope.msg_controllen = sizeof space;
        space.header.cmsg_level = SOL_SOCKET;
        space.header.cmsg_type = SCM_RIGHTS;
        space.header.cmsg_len = CMSG_LEN(sizeof fd);
        memcpy(CMSG_DATA(&space.header), &fd, sizeof fd);
    }
    return sendmsg(socket, &envelope, MSG_DONTWAIT | MSG_NOSIGNAL) == (ssize_t)size;
}

ssize_t fd_receive_message(int socket, void *message, size_t room, int *fd)
{
    union descriptor_space space;
    struct iovec body = {message, room};
    struct msghdr envelope = {.msg_iov = &body,
                              .msg_iovlen = 1,
                              .msg_control = &space,
                              .msg_controllen = CMSG_LEN(sizeof *fd)};
    ssize_t size = recvmsg(socket, &envelope, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
    *fd = -1;
    if (size >= 0 && CMSG_FIRSTHDR(&envelope) && space.header.cmsg_type == SCM_RIGHTS &&
        space.header.cmsg_len == CMSG_LEN(sizeof *fd))
        memcpy(fd, CMSG_DATA(&space.header), sizeof *fd);
    return size;
}

int flag_open(void)
{
    return FD_OPEN(eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK));
}

void flag_set(int fd, bool raised)
{
    eventfd_t ignored;
    if (raised)
        eventfd_write(fd, 1);
    else
        eventfd_read(fd, &ignored);
}
