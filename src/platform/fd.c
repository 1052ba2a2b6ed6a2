#include "platform/fd.h"

#include "platform/system.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <unistd.h>

/* How long a fork waits for open brackets. A call that takes longer is taken to hang in the kernel.
 * There, an open has yet to install its descriptor and a close has removed it, so a child does not
 * inherit it. */
#define FORK_TIMEOUT (250 * MILLISECOND)
#define SPARE_DESCRIPTORS 4 /* looking up a name takes three, and then a socket one */

static pthread_once_t handlers_installed = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed;
static unsigned open_brackets, waiting_forks;
static bool *is_ours; /* indexed by descriptor */
static size_t capacity;
static unsigned fork_generation;

static void lock_table(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_table(void)
{
    pthread_mutex_unlock(&lock);
}

static void prepare_fork(void)
{
    int64_t until = clock_now() + FORK_TIMEOUT;
    lock_table();
    waiting_forks++;
    while (open_brackets && clock_now() < until)
        condition_wait(&changed, &lock, until);
}

static void resume_in_parent(void)
{
    waiting_forks--;
    pthread_cond_broadcast(&changed);
    unlock_table();
}

static void close_all_in_child(void)
{
    for (size_t fd = 0; fd < capacity; fd++) {
        if (is_ours[fd])
            close((int)fd);
        is_ours[fd] = false;
    }
    fork_generation++;
    condition_init(&changed);
    open_brackets = waiting_forks = 0;
    unlock_table();
}

static void install_handlers(void)
{
    condition_init(&changed);
    pthread_atfork(prepare_fork, resume_in_parent, close_all_in_child);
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
    lock_table();
}

int fd_finish_open(int fd)
{
    if (fd >= 0 && !record((size_t)fd)) {
        close(fd);
        fd = -1;
        errno = ENOMEM;
    }
    unlock_table();
    return fd;
}

void fd_delay_forks(void)
{
    fd_begin_open();
    while (waiting_forks) /* or a stream of brackets would hold the fork until its timeout */
        pthread_cond_wait(&changed, &lock);
    open_brackets++;
    unlock_table();
}

void fd_allow_forks(void)
{
    lock_table();
    if (!--open_brackets && waiting_forks)
        pthread_cond_broadcast(&changed);
    unlock_table();
}

bool fd_adopt(int fd)
{
    lock_table();
    bool is_recorded = record((size_t)fd);
    unlock_table();
    return is_recorded;
}

void fd_disown(int fd)
{
    lock_table();
    if ((size_t)fd < capacity)
        is_ours[fd] = false;
    unlock_table();
}

int fd_finish_blocking_open(int fd)
{
    int error = errno;
    if (fd >= 0 && !fd_adopt(fd)) {
        close(fd);
        fd = -1;
        error = ENOMEM;
    }
    fd_allow_forks();
    errno = error;
    return fd;
}

/* As fd_delay_forks(), but never waits for a fork, because the caller may hold an agent's lock. */
static void begin_bracket_at_once(void)
{
    fd_begin_open();
    open_brackets++;
    unlock_table();
}

bool fd_open_pair(int ends[2])
{
    begin_bracket_at_once();
    bool is_open = !socketpair(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0, ends);
    if (is_open && !(fd_adopt(ends[0]) && fd_adopt(ends[1]))) {
        fd_disown(ends[0]);
        close(ends[0]);
        close(ends[1]);
        is_open = false;
        errno = ENOMEM;
    }
    fd_allow_forks();
    return is_open;
}

void fd_close(int *fd)
{
    if (*fd < 0)
        return;
    int saved = errno;
    begin_bracket_at_once();
    fd_disown(*fd);
    close(*fd);
    fd_allow_forks();
    *fd = -1;
    errno = saved;
}

size_t fd_forecast(int *numbers, size_t count)
{
    size_t found = 0;
    fd_begin_open();
    while (found < count && (numbers[found] = eventfd(0, EFD_CLOEXEC)) >= 0)
        found++;
    for (size_t i = 0; i < count; i++) {
        if (i < found)
            close(numbers[i]);
        else
            numbers[i] = -1;
    }
    unlock_table();
    return found;
}

bool fd_is_scarce(void)
{
    int numbers[SPARE_DESCRIPTORS], saved = errno;
    bool is_scarce = fd_forecast(numbers, COUNT_OF(numbers)) < COUNT_OF(numbers);
    errno = saved;
    return is_scarce;
}

size_t fd_limit(void)
{
    struct rlimit descriptors = {0};
    getrlimit(RLIMIT_NOFILE, &descriptors);
    return descriptors.rlim_cur;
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

static ssize_t receive(int socket, void *message, size_t room, int *fd, int flags)
{
    union descriptor_space space;
    struct iovec body = {message, room};
    struct msghdr envelope = {.msg_iov = &body,
                              .msg_iovlen = 1,
                              .msg_control = &space,
                              .msg_controllen = CMSG_LEN(sizeof *fd)};
    begin_bracket_at_once();
    ssize_t size = recvmsg(socket, &envelope, MSG_DONTWAIT | MSG_CMSG_CLOEXEC | flags);
    *fd = -1;
    if (size >= 0 && CMSG_FIRSTHDR(&envelope) && space.header.cmsg_type == SCM_RIGHTS &&
        space.header.cmsg_len == CMSG_LEN(sizeof *fd))
        memcpy(fd, CMSG_DATA(&space.header), sizeof *fd);
    *fd = fd_finish_blocking_open(*fd);
    if (size < 0 || *fd >= 0 || !(flags & MSG_PEEK) || !(envelope.msg_flags & MSG_CTRUNC))
        return size;
    errno = EMFILE;
    return -1;
}

ssize_t fd_receive_message(int socket, void *message, size_t room, int *fd)
{
    return receive(socket, message, room, fd, 0);
}

ssize_t fd_peek_message(int socket, void *message, size_t room, int *fd)
{
    return receive(socket, message, room, fd, MSG_PEEK);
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
