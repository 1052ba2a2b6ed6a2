/* The importer's half of sharing device memory. Every field of an offer is checked. */
#include "memory/device/runtime.h"
#include "platform/containers.h"
#include "platform/util.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

/* An IPC handle that is open on one GPU. Many tensors lie in one allocation. */
struct ipc_mapping {
    struct ipc_key {
        struct ipc_handle handle;
        int gpu;
    } key;
    uint64_t base, size;
    size_t users;
    UT_hash_handle hh;
};

struct mapped_chunk {
    uint64_t address, size;
    struct mapped_chunk *next;
};

struct device_mapping {
    int gpu;
    uint32_t sharing;
    uint64_t owners_base, base, size;
    uint64_t mapped; /* bytes, from the base */
    struct ipc_mapping *ipc;
    bool is_reserved;
    struct mapped_chunk *chunks;
};

/* Held across the driver's calls, so that a handle is never opened while it is being closed. */
static pthread_mutex_t ipc_mappings_lock = PTHREAD_MUTEX_INITIALIZER;
static struct ipc_mapping *ipc_mappings;

static tl_status add_ipc_mapping(const struct ipc_key *key, struct ipc_mapping **result)
{
    uint64_t opened, base;
    size_t size;
    tl_status status = DRIVER(ipc_open, &opened, key->handle, IPC_ENABLE_PEER_ACCESS);
    if (status)
        return status;
    if (!(*result = HASH_ADD_NEW(ipc_mappings, key, *key))) {
        DRIVER_QUIETLY(ipc_close, opened);
        return FAIL_NO_MEMORY("a mapping of GPU memory");
    }
    bool is_known = !DRIVER_QUIETLY(find_allocation, &base, &size, opened);
    (*result)->base = opened;
    (*result)->size = is_known ? base + size - opened : UINT64_MAX;
    return TL_OK;
}

static tl_status open_handle(const struct device_offer *offer, struct device_mapping *mapping)
{
    struct ipc_key key = {.gpu = mapping->gpu};
    memcpy(&key.handle, offer->handle, sizeof key.handle);
    pthread_mutex_lock(&ipc_mappings_lock);
    HASH_FIND(hh, ipc_mappings, &key, sizeof key, mapping->ipc);
    tl_status status = mapping->ipc ? TL_OK : add_ipc_mapping(&key, &mapping->ipc);
    if (!status)
        mapping->ipc->users++;
    pthread_mutex_unlock(&ipc_mappings_lock);
    if (status)
        return status;
    if (offer->size > mapping->ipc->size)
        return FAIL(TL_ERR_PROTOCOL, "the offer is of %" PRIu64 " bytes, its memory of %" PRIu64,
                    offer->size, mapping->ipc->size);
    mapping->base = mapping->ipc->base;
    mapping->mapped = offer->size;
    return TL_OK;
}

static void close_handle(struct ipc_mapping *ipc)
{
    pthread_mutex_lock(&ipc_mappings_lock);
    if (--ipc->users == 0) {
        DRIVER_QUIETLY(ipc_close, ipc->base);
        HASH_DEL(ipc_mappings, ipc);
        free(ipc);
    }
    pthread_mutex_unlock(&ipc_mappings_lock);
}

static tl_status enable_peer(int peer)
{
    int result = driver_result(driver.runtime->enable_peer(&driver.gpus[peer]));
    return result == RESULT_PEER_ALREADY_ENABLED ? TL_OK
                                                 : driver_status(result, "enabling peer access");
}

/* A process cannot open its own handles, and has no need to. */
static tl_status use_in_place(const struct device_offer *offer, struct device_mapping *mapping)
{
    int owner;
    struct allocation cover = {0};
    tl_status status = memory_survey(offer->base, offer->size, &owner, &cover);
    if (status || owner != offer->gpu || !(cover.sharing & offer->sharing))
        return FAIL(TL_ERR_PROTOCOL, "the offer names this process, which has no such memory");
    mapping->base = offer->base;
    mapping->mapped = offer->size;
    return owner == mapping->gpu ? TL_OK : ON_GPU(mapping->gpu, enable_peer(owner));
}

static tl_status begin(const struct device_offer *offer, struct device_mapping *mapping)
{
    if (offer->runtime != driver.runtime->id)
        return FAIL(TL_ERR_UNSUPPORTED, "its owner does not use %s", driver.runtime->title);
    bool has_chunks = offer->sharing == SHARED_BY_DESCRIPTORS || offer->sharing == SHARED_BY_FABRIC;
    if ((!has_chunks && offer->sharing != SHARED_BY_HANDLE) || !offer->base || !offer->size ||
        offer->size > UINT64_MAX - offer->base)
        return FAIL(TL_ERR_PROTOCOL, "the offer is malformed");
    /* Peer access does not cover VMM chunks, and we must not change the owner's access rights. */
    if (offer->process == driver.process && (!has_chunks || offer->gpu == mapping->gpu))
        return use_in_place(offer, mapping);
    if (!has_chunks)
        return ON_GPU(mapping->gpu, open_handle(offer, mapping));
    tl_status status =
        ON_GPU(mapping->gpu, DRIVER(reserve, &mapping->base, offer->size, CHUNK_ALIGNMENT, 0, 0));
    mapping->is_reserved = !status;
    return status;
}

tl_status device_import(const struct device_offer *offer, int gpu, struct device_mapping **result)
{
    tl_status status = device_prepare(gpu);
    if (status)
        return status;
    struct device_mapping *mapping = malloc(sizeof *mapping);
    if (!mapping)
        return FAIL_NO_MEMORY("a mapping of GPU memory");
    *mapping = (struct device_mapping){gpu, offer->sharing, .owners_base = offer->base,
                                       .size = offer->size};
    if ((status = begin(offer, mapping))) {
        error_set("cannot map a peer's memory for GPU %d: %s", gpu, tl_last_error());
        device_mapping_close(mapping);
        return status;
    }
    *result = mapping;
    return TL_OK;
}

uint64_t device_mapping_wants(const struct device_mapping *mapping)
{
    return mapping->mapped < mapping->size ? mapping->owners_base + mapping->mapped : 0;
}

/* Access is granted at once, because some versions of HIP use a descriptor only then. */
tl_status chunk_map(int gpu, uint64_t address, size_t size, uint64_t handle)
{
    struct access_grant grant = {{LOCATION_DEVICE, gpu}, ACCESS_READ_WRITE};
    tl_status status = DRIVER(map, address, size, 0, handle, 0);
    if (!status && (status = DRIVER(set_access, address, size, &grant, 1)))
        DRIVER_QUIETLY(unmap, address, size);
    DRIVER_QUIETLY(chunk_release, handle); /* the mapping keeps the memory */
    return status;
}

static tl_status import_chunk(const struct device_mapping *mapping, struct device_chunk chunk,
                              int fd)
{
    uint64_t handle;
    tl_status status;
    if (mapping->sharing == SHARED_BY_DESCRIPTORS) {
        void *descriptor = driver.imports_by_pointer ? &fd : (void *)(intptr_t)fd;
        status = DRIVER(chunk_import, &handle, descriptor, HANDLE_TYPE_FD);
    } else if ((status = DRIVER(chunk_import, &handle, chunk.handle, HANDLE_TYPE_FABRIC))) {
        error_set("%s; a fabric handle needs the same NVLink domain and IMEX channel",
                  tl_last_error());
    }
    return status ?: chunk_map(mapping->gpu, mapping->base + mapping->mapped, chunk.size, handle);
}

tl_status device_import_chunk(struct device_mapping *mapping, const struct device_chunk *chunk,
                              int fd)
{
    if (chunk->address != device_mapping_wants(mapping) || !chunk->size ||
        chunk->size > mapping->size - mapping->mapped)
        return FAIL(TL_ERR_PROTOCOL,
                    "the chunk of %" PRIu64 " bytes at %#" PRIx64 " is not the offer's next",
                    chunk->size, chunk->address);
    struct mapped_chunk *added = malloc(sizeof *added);
    if (!added)
        return FAIL_NO_MEMORY("a mapping of GPU memory");
    *added = (struct mapped_chunk){mapping->base + mapping->mapped, chunk->size, mapping->chunks};
    tl_status status = ON_GPU(mapping->gpu, import_chunk(mapping, *chunk, fd));
    if (status) {
        free(added);
        return FAIL(status, "cannot map a peer's memory for GPU %d: %s", mapping->gpu,
                    tl_last_error());
    }
    mapping->chunks = added;
    mapping->mapped += chunk->size;
    return TL_OK;
}

uint64_t device_mapping_base(const struct device_mapping *mapping)
{
    return mapping->base;
}

void device_mapping_close(struct device_mapping *mapping)
{
    if (!mapping)
        return;
    if (gpu_enter(mapping->gpu) == TL_OK) {
        for (const struct mapped_chunk *chunk = mapping->chunks; chunk; chunk = chunk->next)
            DRIVER_QUIETLY(unmap, chunk->address, chunk->size);
        if (mapping->is_reserved)
            DRIVER_QUIETLY(unreserve, mapping->base, mapping->size);
        if (mapping->ipc)
            close_handle(mapping->ipc);
        gpu_leave(TL_OK);
    }
    for (struct mapped_chunk *chunk; (chunk = mapping->chunks); free(chunk))
        mapping->chunks = chunk->next;
    free(mapping);
}
