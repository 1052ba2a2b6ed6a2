/* Descriptors that a forked child must not keep.
 *
 * A child that held our sockets would hide this process's death from its peers, and could use its
 * epoll sets. So each descriptor is recorded as it is opened, and closed in every child.
 */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <sys/types.h>

/* Makes `call`, which returns a new close-on-exec descriptor or -1, with forks held off. The call
 * must not block: it runs under a mutex that is also taken under an agent's lock. */
#define FD_OPEN(call) (fd_begin_open(), fd_finish_open(call))

void fd_begin_open(void);
int fd_finish_open(int fd);

/* FD_OPEN for a call that may hang on a disk. Not for use under an agent's lock. */
#define FD_OPEN_BLOCKING(call) (fd_delay_forks(), fd_finish_blocking_open(call))

int fd_finish_blocking_open(int fd);

/* Opens and records a pair of sockets that keep messages whole. False with errno. */
bool fd_open_pair(int ends[2]);

/* Closes a recorded descriptor and sets it to -1. Ignores -1, and keeps errno. No mutex is held
 * during close(), so a close that hangs delays no other thread. */
void fd_close(int *fd);

/* Bracket a call in which a library opens or closes descriptors, together with their fd_adopt() or
 * fd_disown(). A fork waits for the bracket to end, but only briefly. Brackets do not nest. */
void fd_delay_forks(void);
void fd_allow_forks(void);
/* Records a descriptor that a library has opened. False if out of memory. */
bool fd_adopt(int fd);
/* Forgets a descriptor that a library is about to close. Ignores -1. */
void fd_disown(int fd);

/* Gives the numbers that the next `count` descriptors will have unless another thread comes first,
 * and returns how many of them the process may open. The rest are -1. */
size_t fd_forecast(int *numbers, size_t count);

/* The soft limit on descriptors, as `ulimit -n` prints. */
size_t fd_limit(void);

/* Whether the process is within a few descriptors of its limit. Keeps errno. */
bool fd_is_scarce(void);

static inline bool fd_is_shortage(int error)
{
    return error == EMFILE || error == ENFILE;
}

#define FD_SHORTAGE \
    "the process is out of file descriptors (Too many open files); close some, or raise ulimit -n"

/* Differs between a process and the children that it forked after its first FD_OPEN. */
unsigned fd_fork_generation(void);

/* One message on a Unix socket, with a descriptor or -1. Neither call waits. The descriptor that
 * arrives is recorded. */
bool fd_send_message(int socket, const void *message, size_t size, int fd);
ssize_t fd_receive_message(int socket, void *message, size_t room, int *fd);
/* As fd_receive_message(), but leaves the message queued. Fails with EMFILE if the process has no
 * room for the message's descriptor. */
ssize_t fd_peek_message(int socket, void *message, size_t room, int *fd);

/* An eventfd, used as a flag that is readable while raised. */
int flag_open(void);
void flag_set(int fd, bool raised);
