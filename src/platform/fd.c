#include "platform/fd.h"

#include <errno.h>
#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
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
