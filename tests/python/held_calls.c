/* Preloaded by test_files_in_trouble.py, to stand for a disk that hangs or a system that refuses.
 *
 * A call waits while the working directory has a file "hold-CALL", and renames that to "held-CALL"
 * to show that it has arrived; the next call then passes. Writes to a file whose name begins with
 * "hung" wait for as long as there is a file "hang", and syncs for as long as there is "hang-sync".
 * Each call that hangs adds a byte to that file. */
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <unistd.h>

static void wait_while_there_is(const char *path)
{
    while (access(path, F_OK) == 0)
        usleep(1000);
}

static void hang(const char *path)
{
    long fd = syscall(SYS_openat, AT_FDCWD, path, O_WRONLY | O_APPEND | O_CLOEXEC);
    if (fd < 0)
        return;
    syscall(SYS_write, fd, ".", 1);
    syscall(SYS_close, fd);
    wait_while_there_is(path);
}

static bool path_has(int fd, const char *text)
{
    char link[32], path[4096] = "";
    snprintf(link, sizeof link, "/proc/self/fd/%d", fd);
    return readlink(link, path, sizeof path - 1) > 0 && strstr(path, text);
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

FILE *fopen(const char *path, const char *mode)
{
    if (strcmp(path, "slow") == 0)
        hold("hold-open", "held-open");
    __typeof__(fopen) *real = dlsym(RTLD_NEXT, "fopen");
    return real(path, mode);
}

int stat(const char *path, struct stat *status)
{
    if (strcmp(path, "slow") == 0)
        hold("hold-stat", "held-stat");
    return fstatat(AT_FDCWD, path, status, 0);
}

int close(int fd)
{
    if (access("hold-close", F_OK) == 0 && path_has(fd, "/slow"))
        hold("hold-close", "held-close");
    return (int)syscall(SYS_close, fd);
}

int fsync(int fd)
{
    hang("hang-sync");
    return (int)syscall(SYS_fsync, fd);
}

ssize_t pwritev(int fd, const struct iovec *parts, int count, off_t offset)
{
    if (path_has(fd, "/hung"))
        hang("hang");
    return syscall(SYS_pwritev, fd, parts, count, offset, 0);
}

int pthread_create(pthread_t *thread, const pthread_attr_t *attributes, void *(*run)(void *),
                   void *argument)
{
    hold("hold-thread", "held-thread");
    __typeof__(pthread_create) *real = dlsym(RTLD_NEXT, "pthread_create");
    return access("no-threads", F_OK) == 0 ? EAGAIN : real(thread, attributes, run, argument);
}
