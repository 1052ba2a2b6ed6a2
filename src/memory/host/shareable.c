#include "memory/host/shareable.h"

#include "platform/containers.h"
#include "platform/error.h"
#include "platform/memfd.h"
#include "platform/pages.h"
#include "platform/util.h"

#include <pthread.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

struct shareable {
    struct shareable *prev, *next;
    void *start;
    size_t size;
    int fd;           /* -1 in a forked child, where the memory is private */
    unsigned regions; /* registrations that keep it alive */
    bool freed;
};

static pthread_once_t handlers_installed = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct shareable *allocations;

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
    DL_FOREACH (allocations, allocation) {
        if (allocation->fd < 0)
            continue;
        if (mmap(allocation->start, allocation->size, PROT_READ | PROT_WRITE,
                 MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, allocation->fd, 0) == MAP_FAILED)
            mprotect(allocation->start, allocation->size, PROT_READ);
        close(allocation->fd);
        allocation->fd = -1;
    }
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

static void destroy_if_unused(struct shareable *allocation)
{
    if (!allocation->freed || allocation->regions)
        return;
    DL_DELETE(allocations, allocation);
    munmap(allocation->start, allocation->size);
    if (allocation->fd >= 0)
        close(allocation->fd);
    free(allocation);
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
    tl_status status = memfd_create_mapped("towline-memory", allocation->size, false,
                                           &allocation->fd, &allocation->start);
    if (status) {
        free(allocation);
    } else {
        madvise(allocation->start, allocation->size, MADV_HUGEPAGE);
        DL_APPEND(allocations, allocation);
        *address = allocation->start;
    }
    unlock_list();
    return status;
}

tl_status tl_memory_free(void *address)
{
    if (!address)
        return TL_OK;
    struct shareable *allocation;
    enter();
    DL_SEARCH_SCALAR(allocations, allocation, start, address);
    bool found = allocation && !allocation->freed;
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
    struct shareable *allocation;
    enter();
    DL_FOREACH (allocations, allocation) {
        uint64_t offset = address - (uintptr_t)allocation->start;
        if (allocation->fd >= 0 && offset < allocation->size && size <= allocation->size - offset) {
            allocation->regions++;
            *loan = (tl_loan){
                .fd = allocation->fd, .file_offset = offset, .address = address, .size = size};
            break;
        }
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
