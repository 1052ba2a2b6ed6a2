/* The system's pages, and buffers that take up memory only while they are in use. */
#pragma once

#include <errno.h>
#include <stdbool.h>
#include <stddef.h>
#include <sys/mman.h>
#include <unistd.h>

static inline size_t page_size(void)
{
    return (size_t)sysconf(_SC_PAGESIZE);
}

static inline size_t physical_memory(void)
{
    return (size_t)sysconf(_SC_PHYS_PAGES) * page_size();
}

/* Returns zeroed pages, or NULL. Unlike malloc(), it writes no header, so no page is committed. */
static inline void *pages_allocate(size_t size)
{
    void *pages = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return pages == MAP_FAILED ? NULL : pages;
}

/* Returns the pages' memory to the system. They stay mapped, and are all zeros or all unchanged. */
static inline void pages_forget(void *pages, size_t size)
{
    madvise(pages, size, MADV_DONTNEED);
}

static inline void pages_free(void *pages, size_t size)
{
    munmap(pages, size);
}

/* Whether `ulimit -l` allows that much. Locking pages that do not exist costs nothing, and meets
 * the kernel's own check, which ignores a CAP_IPC_LOCK that holds only in a user namespace. */
static inline bool pages_may_lock(size_t size)
{
    void *trial = mmap(NULL, size, PROT_NONE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_LOCKED, -1, 0);
    if (trial == MAP_FAILED)
        return errno != EAGAIN && errno != EPERM;
    munmap(trial, size);
    return true;
}
