/* The owner's half of sharing device memory. */
#include "memory/device/runtime.h"
#include "platform/fd.h"

#include <fcntl.h>
#include <inttypes.h>
#include <string.h>
#include <unistd.h>

tl_status device_export(uint64_t address, uint64_t size, bool is_for_other_host,
                        struct device_offer *offer)
{
    int gpu;
    struct allocation cover = {0};
    tl_status status = memory_survey(address, size, &gpu, &cover);
    if (status)
        return status;
    if (!cover.sharing)
        return FAIL(TL_ERR_UNSUPPORTED, "cannot share the memory at %#" PRIx64 ": %s", address,
                    cover.unshareable);
    if (is_for_other_host && !(cover.sharing &= SHARED_BY_FABRIC))
        return FAIL(TL_ERR_UNSUPPORTED, "its memory has no fabric handles");
    /* A descriptor needs no IMEX channel, so it comes first. */
    if (cover.sharing & SHARED_BY_DESCRIPTORS)
        cover.sharing = SHARED_BY_DESCRIPTORS;
    *offer = (struct device_offer){.process = driver.process,
                                   .runtime = driver.runtime->id,
                                   .sharing = cover.sharing,
                                   .gpu = gpu,
                                   .base = cover.base,
                                   .size = cover.size};
    if (cover.sharing != SHARED_BY_HANDLE)
        return TL_OK;
    /* The driver leaves some bytes as they are, and importers compare them all. */
    struct ipc_handle handle = {0};
    status = ON_GPU(gpu, DRIVER(ipc_export, &handle, cover.base));
    memcpy(offer->handle, &handle, sizeof handle);
    return status;
}

static tl_status export_chunk(const struct gpu *gpu, uint32_t sharing, struct device_chunk *chunk,
                              int *fd)
{
    int owner;
    struct allocation found = {0};
    /* The id is taken first, so that a swap during this call shows later as a change. */
    chunk->id = driver.runtime->identify(chunk->address);
    /* Only a chunk is safe to retain. */
    if (!chunk->id || driver.runtime->locate(chunk->address, &owner) != IN_GPU_MEMORY ||
        DRIVER_QUIETLY(find_allocation, &found.base, &found.size, chunk->address) ||
        found.base != chunk->address || driver.runtime->classify(gpu, &found) ||
        !(found.sharing & sharing & ~(uint32_t)SHARED_BY_HANDLE))
        return FAIL(TL_ERR_RANGE, "no shareable chunk of GPU %d begins at %#" PRIx64, gpu->number,
                    chunk->address);
    chunk->size = found.size;
    uint64_t handle;
    tl_status status = DRIVER(chunk_retain, &handle, (void *)(uintptr_t)chunk->address);
    if (status)
        return status;
    status = sharing == SHARED_BY_FABRIC
                 ? DRIVER(chunk_export, chunk->handle, handle, HANDLE_TYPE_FABRIC, 0)
                 : DRIVER(chunk_export, fd, handle, HANDLE_TYPE_FD, 0);
    DRIVER_QUIETLY(chunk_release, handle);
    return status;
}

tl_status device_export_chunk(const struct device_offer *offer, uint64_t address,
                              struct device_chunk *chunk, int *fd)
{
    int drivers = *fd = -1;
    *chunk = (struct device_chunk){address};
    tl_status status =
        ON_GPU(offer->gpu, export_chunk(&driver.gpus[offer->gpu], offer->sharing, chunk, &drivers));
    if (status || drivers < 0)
        return status;
    if ((*fd = FD_OPEN(fcntl(drivers, F_DUPFD_CLOEXEC, 0))) < 0)
        status = FAIL(TL_ERR_SYSTEM, "cannot keep the descriptor of a chunk of GPU memory: %m");
    close(drivers);
    return status;
}
