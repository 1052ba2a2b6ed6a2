#include "platform/pages.h"

#include "platform/util.h"

#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

void *pages_allocate(size_t size)
{
    size_t page = (size_t)sysconf(_SC_PAGESIZE);
    void *pages = aligned_alloc(page, roundup(size, page));
    /* It fails in a process that has locked its memory. */
    if (pages && madvise(pages, size, MADV_DONTNEED))
        memset(pages, 0, size);
    return pages;
}

void pages_forget(void *pages, size_t size)
{
    madvise(pages, size, MADV_DONTNEED);
}
