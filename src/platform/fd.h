/* Descriptors that a forked child must not keep.
 *
 * A child that held our sockets would hide this process's death from its peers, and could use its
 * epoll sets. So each descriptor is recorded as it is opened, and closed in every child.
 */
#pragma once

#include <stdbool.h>
#include <sys/types.h>

/* Makes `call`, which returns a new close-on-exec descriptor or -1, with forks held off. */
#define FD_OPEN(call) (fd_begin_open(), fd_finish_open(call))

void fd_begin_open(void);
int fd_finish_open(int fd);

/* Closes a descriptor from FD_OPEN and sets it to -1. Ignores -1, and keeps errno. */
void fd_close(int *fd);

/* Differs between a process and the children that it forked after its first FD_OPEN. */
unsigned fd_fork_generation(void);

/* One message on a Unix socket, with a descriptor or -1. Neither call waits. The descriptor that
 * arrives is close-on-exec, and not from FD_OPEN. */
bool fd_send_message(int socket, const void *message, size_t size, int fd);
ssize_t fd_receive_message(int socket, void *message, size_t room, int *fd);

/* An eventfd, used as a flag that is readable while raised. */
int flag_open(void);
void flag_set(int fd, bool raised);
