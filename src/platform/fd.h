/* Descriptors that a forked child must not keep.
 *
 * A child that held our sockets would hide this process's death from its peers, and could use its
 * epoll sets. So each descriptor is recorded as it is opened, and closed in every child.
 */
#pragma once

#include <stdbool.h>

/* Makes `call`, which returns a new close-on-exec descriptor or -1, with forks held off. */
#define FD_OPEN(call) (fd_begin_open(), fd_finish_open(call))

void fd_begin_open(void);
int fd_finish_open(int fd);

/* Closes a descriptor from FD_OPEN and sets it to -1. Ignores -1, and keeps errno. */
void fd_close(int *fd);

/* Differs between a process and the children that it forked after its first FD_OPEN. */
unsigned fd_fork_generation(void);

/* An eventfd, used as a flag that is readable while raised. */
int flag_open(void);
void flag_set(int fd, bool raised);
