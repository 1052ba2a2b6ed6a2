/* Opening files, and adopting the caller's descriptors. */
#include "memory/device/device.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/pages.h"
#include "platform/util.h"
#include "storage/file/file.h"

#include <errno.h>
#include <fcntl.h>
#include <libgen.h>
#include <limits.h>
#include <linux/fs.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/stat.h>
#include <sys/sysmacros.h>
#include <unistd.h>

#define DESCRIPTOR_RETRY (10 * MILLISECOND)
#define DELETED " (deleted)" /* how /proc marks a file that has lost its name */

const char *file_link(int fd, char link[FD_LINK_SIZE])
{
    snprintf(link, FD_LINK_SIZE, "/proc/self/fd/%d", fd);
    return link;
}

/* Where the file is now, without symbolic links. False without /proc. */
static bool find_path(int fd, char path[PATH_MAX])
{
    char link[FD_LINK_SIZE];
    ssize_t length = readlink(file_link(fd, link), path, PATH_MAX - 1);
    path[MAX(length, 0)] = '\0';
    return length > 0;
}

/* Whether the path from find_path() is one that the file has lost; if so, takes the mark off. */
static bool unmark_deleted(int fd, char *path)
{
    size_t length = strlen(path), mark = strlen(DELETED);
    struct stat ours, named;
    if (length <= mark || strcmp(path + length - mark, DELETED) != 0 || fstat(fd, &ours) ||
        (!stat(path, &named) && named.st_dev == ours.st_dev && named.st_ino == ours.st_ino))
        return false;
    path[length - mark] = '\0';
    return true;
}

int file_open_retrying(struct file_worker *worker, tl_job *job, int directory, const char *path,
                       int flags, mode_t mode)
{
    int fd = FD_OPEN_BLOCKING(openat(directory, path, flags, mode)), error = errno;
    if (fd >= 0 || !fd_is_shortage(error))
        return fd;
    worker_drop_ring(worker);
    job->set_starved(job, true);
    while (fd < 0 && fd_is_shortage(error) && !job->is_cancelled(job)) {
        nanosleep(&(struct timespec){.tv_nsec = DESCRIPTOR_RETRY}, NULL);
        fd = FD_OPEN_BLOCKING(openat(directory, path, flags, mode));
        error = errno;
    }
    job->set_starved(job, false);
    errno = error;
    return fd;
}

tl_status status_from_errno(void)
{
    switch (errno) {
    case ENOENT:
    case ENOTDIR:
        return TL_ERR_NOT_FOUND;
    case EACCES:
    case EPERM:
    case EROFS:
        return TL_ERR_DENIED;
    default:
        return TL_ERR_IO;
    }
}

struct file *file_new(const char *path)
{
    struct file *file = calloc(1, sizeof *file + strlen(path) + 1);
    if (file) {
        file->fd = -1;
        for (size_t i = 0; i < COUNT_OF(file->cached_writers); i++)
            sem_init(&file->cached_writers[i], 0, 2); /* one in the kernel, one getting ready */
        pthread_mutex_init(&file->flags_lock, NULL);
        file->alignment = page_size();
        memcpy(file->path, path, strlen(path) + 1);
    }
    return file;
}

void file_close(void *item)
{
    struct file *file = item;
    if (file->gpu_file)
        device_file_close(file->gpu_file);
    if (!file->is_callers)
        fd_close(&file->fd);
    pthread_mutex_destroy(&file->flags_lock);
    free(file->target);
    for (size_t i = 0; i < COUNT_OF(file->cached_writers); i++)
        sem_destroy(&file->cached_writers[i]);
    free(file);
}

static tl_status cannot_open(const struct file *file, const char *what)
{
    tl_status status = status_from_errno();
    bool refuses_direct = errno == EINVAL && file->is_direct;
    return FAIL(status, "cannot open %s'%s': %m%s", what, file->path,
                refuses_direct          ? "; its file system may not support direct I/O"
                : fd_is_shortage(errno) ? "; a file stays open until it is deregistered, so "
                                          "deregister some, or raise ulimit -n"
                                        : "");
}

/* A new file often gets the inode number of one just deleted, but not its generation. */
static ino_t inode_with_generation(int fd, const struct stat *status)
{
    unsigned long generation = 0;
    if (S_ISREG(status->st_mode))
        ioctl(fd, FS_IOC_GETVERSION, &generation);
    return status->st_ino ^ (ino_t)generation << 32;
}

static tl_status inspect(struct file *file, tl_item *spec)
{
    struct stat status;
    if (fstat(file->fd, &status))
        return cannot_open(file, "");
    if (!S_ISREG(status.st_mode) && !S_ISBLK(status.st_mode))
        return FAIL(TL_ERR_INVALID, "'%s' is not a file or a block device", file->path);
    file->writes_in_turn = S_ISREG(status.st_mode) && !(file->open_flags & (O_DIRECT | O_DSYNC));
    file->device = status.st_dev;
    file->inode = file->is_callers ? inode_with_generation(file->fd, &status) : status.st_ino;
    uint64_t bytes = (uint64_t)status.st_size;
    int sector = 0;
    if (S_ISBLK(status.st_mode) &&
        (ioctl(file->fd, BLKGETSIZE64, &bytes) || ioctl(file->fd, BLKSSZGET, &sector)))
        return cannot_open(file, "");
    file->alignment = MAX(file->alignment, (size_t)sector);
    /* Checking a caller's descriptor may ask a server, unless a block device holds the file. */
    spec->is_cached = !file->is_direct && (!file->is_callers || major(status.st_dev));
    spec->disk = S_ISBLK(status.st_mode) ? status.st_rdev : status.st_dev;
    if (spec->size == TL_ITEM_SIZE)
        spec->size = (int64_t)bytes;
    return TL_OK;
}

static tl_status adopt(struct file *file, tl_item *spec)
{
    file->fd = spec->fd;
    file->is_callers = true;
    file->open_flags = fcntl(spec->fd, F_GETFL);
    if (file->open_flags < 0)
        return FAIL(TL_ERR_IO, "descriptor %d is not open", spec->fd);
    if (file->open_flags & O_APPEND)
        return FAIL(TL_ERR_INVALID, "'%s' is open for appending, which ignores offsets",
                    file->path);
    file->is_direct = file->open_flags & O_DIRECT;
    spec->flags = (file->open_flags & O_ACCMODE) == O_RDONLY ? 0 : TL_ITEM_WRITE;
    spec->flags |= file->open_flags & O_DSYNC ? TL_ITEM_SYNC : 0;
    return inspect(file, spec);
}

/* The directory is opened now, so that a missing one is found early and the working directory does
 * not matter later. */
static tl_status open_directory(struct file *file, const tl_item *spec)
{
    char copy[PATH_MAX];
    size_t length = strlen(file->path);
    if (!length || length >= sizeof copy || file->path[length - 1] == '/')
        return FAIL(TL_ERR_INVALID, "'%s' is not a name for a file", file->path);
    if (spec->size == TL_ITEM_SIZE)
        return FAIL(TL_ERR_INVALID, "give the size of '%s', which is to be written whole",
                    file->path);
    struct stat old;
    bool exists = stat(file->path, &old) == 0;
    if (!exists && errno == ENAMETOOLONG)
        return cannot_open(file, "");
    if (exists && !S_ISREG(old.st_mode))
        return FAIL(TL_ERR_INVALID, "'%s' is not a regular file, so it cannot be replaced whole",
                    file->path);
    file->is_atomic = true;
    const char *directory = dirname(memcpy(copy, file->path, length + 1));
    file->fd = FD_OPEN_BLOCKING(open(directory, O_RDONLY | O_DIRECTORY | O_CLOEXEC));
    return file->fd < 0 ? cannot_open(file, "the directory of ") : TL_OK;
}

static tl_status open_path(struct file *file, tl_item *spec)
{
    uint32_t flags = spec->flags;
    file->is_direct = flags & TL_ITEM_DIRECT;
    file->open_flags = (flags & TL_ITEM_DIRECT ? O_DIRECT : 0) |
                       (flags & TL_ITEM_SYNC ? O_DSYNC : 0) |
                       (flags & TL_ITEM_NO_ATIME ? O_NOATIME : 0) | O_CLOEXEC;
    if (flags & TL_ITEM_ATOMIC)
        return open_directory(file, spec);
    int mode = flags & TL_ITEM_CREATE  ? O_RDWR | O_CREAT
               : flags & TL_ITEM_WRITE ? O_RDWR
                                       : O_RDONLY;
    /* Without O_NONBLOCK, opening a FIFO by mistake would hang. */
    mode |= file->open_flags | O_NOCTTY;
    file->fd = FD_OPEN_BLOCKING(open(file->path, mode | O_NONBLOCK, 0666));
    if (file->fd < 0 && errno == EWOULDBLOCK) /* another process has a kernel lease on it */
        file->fd = FD_OPEN_BLOCKING(open(file->path, mode, 0666));
    if (file->fd < 0 || fcntl(file->fd, F_SETFL, file->open_flags))
        return cannot_open(file, "");
    return inspect(file, spec);
}

/* A draft lands on a name in a directory, however the path to it is spelt. */
static tl_status name_target(struct file *file, tl_item *spec)
{
    char path[PATH_MAX];
    if (file->is_atomic || !find_path(file->fd, path))
        snprintf(path, sizeof path, "%s", file->path);
    else
        unmark_deleted(file->fd, path);
    char *slash = strrchr(path, '/');
    if (slash)
        *slash = '\0';
    struct stat directory = {0};
    if (file->is_atomic)
        fstat(file->fd, &directory);
    else
        stat(!slash ? "." : *path ? path : "/", &directory);
    if (file->is_atomic)
        spec->disk = directory.st_dev;
    if (asprintf(&file->target, "%jx:%jx/%s", (uintmax_t)directory.st_dev,
                 (uintmax_t)directory.st_ino, slash ? slash + 1 : path) >= 0)
        return TL_OK;
    file->target = NULL;
    return FAIL_NO_MEMORY("a file");
}

tl_status file_open(void *store, tl_item *spec, void **item)
{
    char found[PATH_MAX] = "";
    if (spec->fd >= 0 && !find_path(spec->fd, found))
        snprintf(found, sizeof found, "descriptor %d", spec->fd);
    struct file *file = file_new(spec->fd < 0 ? spec->name : found);
    if (!file)
        return FAIL_NO_MEMORY("a file");
    tl_status status = spec->fd < 0 ? open_path(file, spec) : adopt(file, spec);
    if (!status && spec->flags & (TL_ITEM_WRITE | TL_ITEM_CREATE | TL_ITEM_ATOMIC))
        status = name_target(file, spec);
    spec->target = file->target;
    /* A file that cuFile will not take is staged, which the transfer's `bytes_mapped` shows. */
    if (!status && store && ((struct file_store *)store)->uses_gpudirect && !file->is_atomic)
        spec->takes_gpu_memory = !device_file_open(file->fd, &file->gpu_file);
    spec->writes_in_turn = file->writes_in_turn;
    if (status)
        file_close(file);
    else
        *item = file;
    return status;
}

/* The descriptor keeps its number, so that other workers need not be stopped. A caller's descriptor
 * stands for the file that the caller opened, whatever becomes of its name. */
tl_status file_reopen(void *worker, tl_job *job, void *item)
{
    struct file *file = item;
    char path[PATH_MAX];
    if (file->is_callers || !find_path(file->fd, path) || !unmark_deleted(file->fd, path))
        return TL_OK;
    if (file->gpu_file)
        return FAIL(TL_ERR_STALE, "'%s' was replaced by an atomic write; register it again",
                    file->path);
    int fd = file_open_retrying(worker, job, AT_FDCWD, path, O_RDWR | file->open_flags, 0);
    if (fd < 0 && errno == ENOENT) /* it was deleted, and not replaced */
        return TL_OK;
    tl_status status =
        fd < 0 || dup3(fd, file->fd, O_CLOEXEC) < 0 ? cannot_open(file, "the new ") : TL_OK;
    fd_close(&fd);
    return status;
}

tl_status file_check(const struct file *file)
{
    struct stat status;
    if (file->is_callers && (fstat(file->fd, &status) || status.st_dev != file->device ||
                             inode_with_generation(file->fd, &status) != file->inode ||
                             fcntl(file->fd, F_GETFL) & O_APPEND))
        return FAIL(TL_ERR_IO, "descriptor %d of '%s' was closed while it was registered", file->fd,
                    file->path);
    return TL_OK;
}

tl_status file_query(void *worker, tl_job *job, const char *path, int64_t *size)
{
    (void)worker;
    (void)job;
    struct stat found;
    *size = -1;
    if (stat(path, &found)) {
        tl_status status = status_from_errno();
        bool is_absent = status == TL_ERR_NOT_FOUND || errno == ENAMETOOLONG;
        return is_absent ? TL_OK : FAIL(status, "cannot look at '%s': %m", path);
    }
    if (S_ISREG(found.st_mode))
        *size = found.st_size;
    if (!S_ISBLK(found.st_mode))
        return TL_OK;
    tl_item spec = {path, -1, 0, TL_ITEM_SIZE};
    void *device;
    tl_status status = file_open(NULL, &spec, &device);
    if (!status) {
        file_close(device);
        *size = spec.size;
    }
    return status;
}
