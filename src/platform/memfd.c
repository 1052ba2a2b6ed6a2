#include "platform/memfd.h"

#include "platform/error.h"
#include "platform/fd.h"

#include <errno.h>
#include <fcntl.h>
#include <linux/magic.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/vfs.h>
#include <unistd.h>

#ifndef F_SEAL_FUTURE_WRITE
#define F_SEAL_FUTURE_WRITE 0x0010 /* Linux 5.1; older headers lack it */
#endif

tl_status memfd_create_mapped(const char *name, size_t size, bool others_write, int *fd,
                              void **mapping)
{
    *fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING);
    if (*fd < 0)
        return FAIL(errno == ENOSYS || errno == EPERM ? TL_ERR_UNSUPPORTED : TL_ERR_SYSTEM,
                    "cannot create shared memory: memfd_create: %m");
    int seals =
        F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL | (others_write ? 0 : F_SEAL_FUTURE_WRITE);
    tl_status status = TL_OK;
    if (ftruncate(*fd, (off_t)size) ||
        (*mapping = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, *fd, 0)) == MAP_FAILED) {
        status = FAIL(TL_ERR_NO_MEMORY, "cannot map %zu bytes of shared memory: %m", size);
    } else if (fcntl(*fd, F_ADD_SEALS, seals)) {
        status = FAIL(TL_ERR_UNSUPPORTED, "cannot seal shared memory (it needs Linux 5.1): %m");
        munmap(*mapping, size);
    }
    if (status)
        close(*fd);
    return status;
}

tl_status memfd_create_ring(const char *name, size_t size, int *fd, void **mapping)
{
    fd_delay_forks();
    tl_status status = memfd_create_mapped(name, size, true, fd, mapping);
    if (!status)
        madvise(*mapping, size, MADV_DONTFORK);
    *fd = fd_finish_blocking_open(status ? -1 : *fd);
    if (status || *fd >= 0)
        return status;
    munmap(*mapping, size);
    return FAIL_NO_MEMORY("a descriptor's record");
}

void *memfd_map_untrusted(int fd, uint64_t offset, uint64_t size, bool writable)
{
    /* The seal is read before the size, which can then only grow. Huge-page files are refused
     * because a fault in one fails when the pool is empty. */
    int seals = fcntl(fd, F_GET_SEALS);
    struct statfs system;
    struct stat file;
    if (seals < 0 || !(seals & F_SEAL_SHRINK) || fstatfs(fd, &system) ||
        system.f_type != TMPFS_MAGIC || fstat(fd, &file) || offset > (uint64_t)file.st_size ||
        size > (uint64_t)file.st_size - offset)
        return NULL;
    fd_delay_forks();
    void *mapping =
        mmap(NULL, size, PROT_READ | (writable ? PROT_WRITE : 0), MAP_SHARED, fd, (off_t)offset);
    if (mapping != MAP_FAILED)
        madvise(mapping, size, MADV_DONTFORK);
    fd_allow_forks();
    return mapping == MAP_FAILED ? NULL : mapping;
}
