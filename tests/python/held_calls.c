/* Preloaded by test_files_in_trouble.py, to stand for a disk that hangs or a system that refuses.
 *
 * A call waits while the working directory has a file "hold-CALL", and renames that to "held-CALL"
 * to show that it has arrived; the next call then passes. Calls on a file named "hung" wait for as
 * long as there is a file "hang". */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <string.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static void wait_while_there_is(const char *path)
{
    while (access(path, F_OK) == 0)
        usleep(1000);
}

static void hold(const char *before, const char *after)
{
    if (syscall(SYS_renameat2, AT_FDCWD, before, AT_FDCWD, after, 0) == 0)
        wait_while_there_is(after);
}

int renameat(int from_directory, const char *from, int to_directory, const char *to)
{
    hold("hold-rename", "held-rename");
    return (int)syscall(SYS_renameat2, from_directory, from, to_directory, to, 0);
}

int open(const char *path, int flags, ...)
{
    va_list arguments;
    va_start(arguments, flags);
    unsigned mode = va_arg(arguments, unsigned);
    va_end(arguments);
    if (strcmp(path, "slow") == 0)
        hold("hold-open", "held-open");
    return (int)syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t pwritev(int fd, const struct iovec *parts, int count, off_t offset)
{
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    if (readlink(link, path, sizeof path - 1) > 0 && strstr(path, "/hung"))
        wait_while_there_is("hang");
    return syscall(SYS_pwritev, fd, parts, count, offset, 0);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument)
{
    hold("hold-thread", "held-thread");
    __typeof__(pthread_create) *real = dlsym(RTLD_NEXT, "pthread_create");
    return access("no-threads", F_OK) == 0 ? EAGAIN : real(thread, attributes, run, argument);
}
