/* What is at an address, and memory of our own. */
#include "memory/device/runtime.h"
#include "platform/pages.h"

#include <inttypes.h>

#define RANGE "the %" PRIu64 " bytes at %#" PRIx64

const char chunks_lack_handles[] = "its chunks were created with neither the POSIX file descriptor "
                                   "nor the fabric handle type; ask "
                                   "for one of those, or with torch turn expandable_segments off";

static const char is_managed[] = "it is managed memory; use ordinary device memory";
static const char spans_allocations[] =
    "it spans several allocations; register each of them on its own";

tl_status memory_check_access(const struct gpu *gpu, const struct allocation *chunk)
{
    unsigned long long rights = 0;
    struct location here = {LOCATION_DEVICE, gpu->number};
    if (DRIVER_QUIETLY(get_access, &rights, &here, chunk->base) || rights == ACCESS_READ_WRITE)
        return TL_OK;
    return FAIL(TL_ERR_DENIED,
                "GPU %d may not read and write the chunk at %#" PRIx64 "; grant that with %s",
                gpu->number, chunk->base, driver.names.set_access);
}

static tl_status find_allocation(int gpu, uint64_t address, struct allocation *allocation)
{
    *allocation = (struct allocation){0};
    int owner;
    enum residence residence = driver.runtime->locate(address, &owner);
    if (residence < IN_MANAGED_MEMORY || owner != gpu ||
        DRIVER_QUIETLY(find_allocation, &allocation->base, &allocation->size, address) ||
        address - allocation->base >= allocation->size)
        return FAIL(TL_ERR_RANGE, "GPU %d has nothing allocated at %#" PRIx64, gpu, address);
    if (residence == IN_GPU_MEMORY)
        return driver.runtime->classify(&driver.gpus[gpu], allocation);
    allocation->unshareable = is_managed;
    return TL_OK;
}

static tl_status cover_range(int gpu, uint64_t address, uint64_t end, struct allocation *cover)
{
    tl_status status = find_allocation(gpu, address, cover);
    while (!status && cover->base + cover->size < end) {
        struct allocation next;
        if ((status = find_allocation(gpu, cover->base + cover->size, &next)))
            break;
        cover->size = next.base + next.size - cover->base;
        /* CUDA copies across chunks. HIP does only within a reservation, whose end it hides. */
        cover->is_divided |=
            !cover->is_swappable || !next.is_swappable || !driver.runtime->copies_across_chunks;
        cover->is_swappable |= next.is_swappable;
        cover->sharing &= next.sharing & ~(uint32_t)SHARED_BY_HANDLE;
        if (!cover->sharing && !cover->unshareable)
            cover->unshareable = next.unshareable ?: spans_allocations;
    }
    return status;
}

tl_status memory_survey(uint64_t address, uint64_t size, int *gpu, struct allocation *cover)
{
    tl_status status = runtime_open();
    if (status)
        return status;
    if (driver.runtime->locate(address, gpu) < IN_MANAGED_MEMORY)
        return FAIL(TL_ERR_INVALID,
                    RANGE " are not a GPU's memory, says %s; if they are the host's, register "
                          "them as host memory",
                    size, address, driver.runtime->title);
    if (size > UINT64_MAX - address)
        return FAIL(TL_ERR_RANGE, RANGE " run past the last address", size, address);
    if ((status = ON_GPU(*gpu, cover_range(*gpu, address, address + size, cover))))
        return FAIL(status, "cannot use " RANGE ": %s", size, address, tl_last_error());
    return TL_OK;
}

tl_status device_inspect(uint64_t address, uint64_t size, struct device_range *range)
{
    struct allocation cover = {0};
    tl_status status = memory_survey(address, size, &range->gpu, &cover);
    range->unshareable = cover.unshareable;
    range->has_fabric = cover.sharing & SHARED_BY_FABRIC;
    range->is_swappable = cover.is_swappable;
    range->is_divided = cover.is_divided;
    if (!status && driver.runtime->sync_memops)
        status = ON_GPU(range->gpu, (driver.runtime->sync_memops(&cover), TL_OK));
    return status;
}

int device_claiming(uint64_t address)
{
    int gpu;
    if (runtime_open_if_started() && driver.runtime->locate(address, &gpu) == IN_GPU_MEMORY)
        return gpu;
    return -1;
}

bool device_has_pinned(uint64_t address)
{
    int gpu;
    return runtime_is_open() && driver.runtime->locate(address, &gpu) == IN_PINNED_MEMORY;
}

/* HIP gives a base of 0 for memory of hipHostRegister, whose end is therefore unknown. */
static tl_status find_pinned(uint64_t address, uint64_t size, uint64_t *found)
{
    uint64_t base;
    size_t whole;
    if (!(*found = driver.runtime->find_pinned(address)) ||
        DRIVER_QUIETLY(find_allocation, &base, &whole, *found) || *found - base >= whole ||
        size > whole - (*found - base))
        return FAIL(TL_ERR_UNSUPPORTED, RANGE " are not all in one pinned allocation", size,
                    address);
    return TL_OK;
}

tl_status device_find_pinned(int gpu, uint64_t address, uint64_t size, uint64_t *device_address)
{
    return ON_GPU(gpu, find_pinned(address, size, device_address));
}

uint64_t device_chunk_id(uint64_t address)
{
    return runtime_is_open() ? driver.runtime->identify(address) : 0;
}

/* A driver packs small allocations into shared pages. So this takes a page more, and keeps the
 * driver's address just below the one that it gives out. */
tl_status device_alloc_pinned(int gpu, size_t size, void **address)
{
    size_t page = page_size();
    if (size > SIZE_MAX - page)
        return FAIL_NO_MEMORY("pinned buffers");
    void *block = NULL;
    tl_status status =
        ON_GPU(gpu, DRIVER(alloc_pinned, &block, size + page, driver.runtime->pinned_flags));
    if (status)
        return FAIL(status, "cannot pin %zu bytes of host memory: %s", size, tl_last_error());
    void **aligned = (void **)((char *)block + page - (uintptr_t)block % page);
    aligned[-1] = block;
    *address = aligned;
    return TL_OK;
}

void device_free_pinned(int gpu, void *address)
{
    /* A driver that has shut down has unmapped the memory, and cannot be entered. */
    if (address)
        RELEASE_ON_GPU(gpu, free_pinned, ((void **)address)[-1]);
}

static tl_status explain_allocation(int gpu, size_t size, tl_status status)
{
    if (status)
        return FAIL(status, "cannot allocate %zu bytes on GPU %d: %s", size, gpu, tl_last_error());
    return TL_OK;
}

tl_status device_alloc(int gpu, size_t size, uint64_t *address)
{
    return explain_allocation(gpu, size, ON_GPU(gpu, DRIVER(alloc_device, address, size)));
}

tl_status device_alloc_shared(int gpu, size_t size, uint64_t *address)
{
    return explain_allocation(
        gpu, size, ON_GPU(gpu, driver.runtime->alloc_shared(&driver.gpus[gpu], size, address)));
}

static tl_status free_on_gpu(int gpu, uint64_t address)
{
    struct allocation found;
    if (find_allocation(gpu, address, &found) || !(found.sharing & SHARED_BY_FABRIC))
        return DRIVER(free_device, address);
    return DRIVER(unmap, address, found.size) ?: DRIVER(unreserve, address, found.size);
}

void device_free(int gpu, uint64_t address)
{
    if (address)
        ON_GPU(gpu, free_on_gpu(gpu, address));
}

/* The synchronous copy would wait for the default stream, and may return before the bytes land. */
tl_status device_upload(int gpu, uint64_t to, const void *from, size_t size)
{
    struct device_queue *queue;
    tl_status status = device_queue_open(gpu, 100, &queue);
    if (status)
        return status;
    void *stream = device_queue_stream(queue);
    status = ON_GPU(gpu, DRIVER(upload, to, from, size, stream) ?: DRIVER(stream_wait, stream));
    device_queue_close(queue);
    return status;
}
