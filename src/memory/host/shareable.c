#include "memory/host/shareable.h"

#include "platform/containers.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/memfd.h"
#include "platform/pages.h"
#include "platform/util.h"

#include <pthread.h>
#include <search.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

/* Each shareable allocation holds a descriptor. Past these numbers an allocation is ordinary
 * memory, and small ones, which gain least, stop first. */
#define MOST_SMALL_FILES 128
#define SMALL_ALLOCATION (2 * MIB)
#define SHARE_OF_DESCRIPTORS 4

struct shareable {
    struct shareable *prev, *next; /* among those that have a file */
    void *start;
    size_t size;
    int fd;           /* -1 if the memory is private, as it is in a forked child */
    unsigned regions; /* registrations that keep it alive */
    bool freed;
};

static pthread_once_t handlers_installed = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static void *by_address; /* a tsearch() tree */
static struct shareable *with_files;
static size_t file_count, small_file_count;

static void lock_list(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_list(void)
{
    pthread_mutex_unlock(&lock);
}

/* A child's stores must not reach the parent, just as with ordinary memory. */
static void make_private_in_child(void)
{
    struct shareable *allocation;
    DL_FOREACH (with_files, allocation) {
        if (mmap(allocation->start, allocation->size, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, allocation->fd, 0) == MAP_FAILED)
            mprotect(allocation->start, allocation->size, PROT_READ);
        close(allocation->fd);
        allocation->fd = -1;
    }
    with_files = NULL;
    file_count = small_file_count = 0;
    unlock_list();
}

static void install_handlers(void)
{
    pthread_atfork(lock_list, unlock_list, make_private_in_child);
}

static void enter(void)
{
    pthread_once(&handlers_installed, install_handlers);
    lock_list();
}

/* Allocations are disjoint, so a range equals the one that it overlaps. */
static int compare_ranges(const void *left, const void *right)
{
    const struct shareable *a = left, *b = right;
    uintptr_t a_start = (uintptr_t)a->start, b_start = (uintptr_t)b->start;
    return a_start < b_start ? -(b_start - a_start >= a->size) : a_start - b_start >= b->size;
}

static struct shareable *find(void *address)
{
    struct shareable **found =
        tfind(&(struct shareable){.start = address, .size = 1}, &by_address, compare_ranges);
    return found ? *found : NULL;
}

static void destroy(struct shareable *allocation)
{
    tdelete(allocation, &by_address, compare_ranges);
    munmap(allocation->start, allocation->size);
    if (allocation->fd >= 0) {
        DL_DELETE(with_files, allocation);
        file_count--;
        small_file_count -= allocation->size < SMALL_ALLOCATION;
        close(allocation->fd);
    }
    free(allocation);
}

static void destroy_if_unused(struct shareable *allocation)
{
    if (allocation->freed && !allocation->regions)
        destroy(allocation);
}

static tl_status map(struct shareable *allocation)
{
    bool is_small = allocation->size < SMALL_ALLOCATION;
    if (file_count < fd_limit() / SHARE_OF_DESCRIPTORS &&
        (!is_small || small_file_count < MOST_SMALL_FILES)) {
        tl_status status = memfd_create_mapped("towline-memory", allocation->size, false,
                                               &allocation->fd, &allocation->start);
        if (!status) {
            DL_APPEND(with_files, allocation);
            file_count++;
            small_file_count += is_small;
        }
        if (!status || !fd_is_shortage(errno))
            return status;
    }
    allocation->fd = -1;
    allocation->start =
        mmap(NULL, allocation->size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return allocation->start == MAP_FAILED
               ? FAIL(TL_ERR_NO_MEMORY, "cannot map %zu bytes: %m", allocation->size)
               : TL_OK;
}

tl_status tl_memory_alloc(size_t size, void **address)
{
    if (!address)
        return FAIL(TL_ERR_INVALID, "tl_memory_alloc: address is NULL");
    /* Pages come on first use, when it would be too late to say no. */
    size_t physical = physical_memory();
    if (size > physical)
        return FAIL(TL_ERR_NO_MEMORY, "cannot allocate %zu bytes: this machine has %zu", size,
                    physical);
    struct shareable *allocation = calloc(1, sizeof *allocation);
    if (!allocation)
        return FAIL_NO_MEMORY("an allocation's record");
    allocation->size = MAX(size, 1);
    enter();
    tl_status status = map(allocation);
    if (status) {
        free(allocation);
    } else if (!tsearch(allocation, &by_address, compare_ranges)) {
        destroy(allocation);
        status = FAIL_NO_MEMORY("an allocation's record");
    } else {
        madvise(allocation->start, allocation->size, MADV_HUGEPAGE);
        *address = allocation->start;
    }
    unlock_list();
    return status;
}

tl_status tl_memory_free(void *address)
{
    if (!address)
        return TL_OK;
    enter();
    struct shareable *allocation = find(address);
    bool found = allocation && allocation->start == address && !allocation->freed;
    if (found) {
        allocation->freed = true;
        destroy_if_unused(allocation);
    }
    unlock_list();
    return found ? TL_OK
                 : FAIL(TL_ERR_NOT_FOUND, "%p is not a live result of tl_memory_alloc", address);
}

struct shareable *shareable_hold(uint64_t address, uint64_t size, tl_loan *loan)
{
    enter();
    struct shareable *allocation = find((void *)(uintptr_t)address);
    uint64_t offset = allocation ? address - (uintptr_t)allocation->start : 0;
    if (allocation && size > allocation->size - offset)
        allocation = NULL;
    if (allocation) {
        allocation->regions++;
        *loan = (tl_loan){
            .fd = allocation->fd, .file_offset = offset, .address = address, .size = size};
    }
    unlock_list();
    return allocation;
}

void shareable_drop(struct shareable *allocation)
{
    if (!allocation)
        return;
    enter();
    allocation->regions--;
    destroy_if_unused(allocation);
    unlock_list();
}
