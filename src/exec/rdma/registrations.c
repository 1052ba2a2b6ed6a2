/* A region is registered with the NICs when a transfer or a peer first needs it, and stays so until
 * it is deregistered. So memory that never leaves the host is never locked. */
#include "exec/rdma/link.h"
#include "memory/device/device.h"

struct mr *mr_find(const struct rdma *rdma, uint64_t key)
{
    struct mr *mr = NULL;
    if (rdma)
        HASH_FIND(hh, rdma->mrs, &key, sizeof key, mr);
    return mr;
}

struct mr *mr_request(struct rdma *rdma, const struct region *region)
{
    struct mr *mr = mr_find(rdma, region->key);
    if (mr || !(mr = HASH_ADD_NEW(rdma->mrs, key, region->key)))
        return mr;
    mr->memory = (tl_rdma_memory){.address = region->address,
                                  .size = region->size,
                                  .is_read_only = region->flags & TL_REGION_READ_ONLY,
                                  .gpu = TL_REGION_GPU(region->flags)};
    DL_APPEND(rdma->pending_mrs, mr);
    driver_wake(rdma);
    return mr;
}

struct registration {
    struct rdma *rdma;
    tl_rdma_memory memory;
    void *handle;
};

static tl_status call_register(void *argument)
{
    struct registration *registration = argument;
    struct backend *backend = &registration->rdma->backend;
    return BACKEND(backend, register_memory, backend->worker, &registration->memory,
                   &registration->rdma->key, &registration->handle);
}

static tl_status register_with_nearest_nics(struct registration *registration)
{
    const struct nics *nics = &registration->rdma->nics;
    tl_rdma_memory *memory = &registration->memory;
    if (memory->gpu < 0) {
        memory->nearest = nics_near_node(nics, numa_node_of(memory->address));
        tl_status status = call_register(registration);
        return status ? FAIL(status, "%s; check `ulimit -l`", tl_last_error()) : TL_OK;
    }
    char bus_id[DEVICE_BUS_ID_SIZE];
    tl_gpu_info gpus;
    tl_status status = tl_gpu_describe(&gpus, sizeof gpus) ?: device_bus_id(memory->gpu, bus_id);
    if (status)
        return status;
    memory->place = strcmp(gpus.runtime, "cuda") == 0 ? TL_RDMA_CUDA : TL_RDMA_HIP;
    memory->nearest = nics_near_device(nics, SYSFS, bus_id);
    return device_run_on(memory->gpu, call_register, registration);
}

static void hold(struct rdma *rdma, struct mr *mr)
{
    struct registration registration = {rdma, mr->memory};
    context_unlock(rdma->context);
    tl_status status = register_with_nearest_nics(&registration);
    context_lock(rdma->context);
    size_t size = status ? strlen(tl_last_error()) + 1 : rdma->key.size;
    if ((mr->packed = malloc(size))) {
        memcpy(mr->packed, status ? (const void *)tl_last_error() : rdma->key.bytes, size);
        mr->packed_size = size;
    }
    mr->handle = registration.handle;
    mr->state = status || !mr->packed ? MR_FAILED : MR_REGISTERED;
    if (!mr->is_revoked)
        DL_DELETE(rdma->pending_mrs, mr);
    rkey_servers_wake(rdma);
}

const char *mr_failure(const struct mr *mr)
{
    return mr && mr->packed ? mr->packed : "out of memory for a key";
}

static void release(struct rdma *rdma, struct mr *mr)
{
    context_unlock(rdma->context);
    if (mr->handle)
        rdma->backend.table->deregister_memory(rdma->backend.worker, mr->handle);
    context_lock(rdma->context);
    if (mr->is_revoked || mr->state == MR_REQUESTED)
        DL_DELETE(rdma->pending_mrs, mr);
    HASH_DEL(rdma->mrs, mr);
    free(mr->packed);
    free(mr);
    progress_wake_waiters(&rdma->context->progress);
}

struct mr *mrs_next_pending(const struct rdma *rdma)
{
    struct mr *mr = rdma->pending_mrs;
    while (mr && mr->is_revoked && links_use(rdma, mr->handle))
        mr = mr->next;
    return mr;
}

void mr_progress(struct rdma *rdma, struct mr *mr)
{
    (mr->is_revoked ? release : hold)(rdma, mr);
}

void mrs_release_all(struct rdma *rdma)
{
    while (rdma->mrs)
        release(rdma, rdma->mrs); /* NOLINT(clang-analyzer-unix.Malloc): it leaves the table */
}

void mr_revoke(struct region_observer *observer, const struct region *region)
{
    struct rdma *rdma = CONTAINER_OF(observer, struct rdma_executor, observer)->running;
    struct mr *mr = mr_find(rdma, region->key);
    if (!mr)
        return;
    if (mr->state != MR_REQUESTED)
        DL_APPEND(rdma->pending_mrs, mr);
    mr->is_revoked = true;
    if (mr->has_sent_rkey)
        rdma->revoked[rdma->revocations++ % RECENT_REVOCATIONS] = region->key;
    links_fail_users(rdma, mr->handle, region);
    rkey_servers_wake(rdma);
    driver_wake(rdma);
}

bool mr_is_released(const struct region_observer *observer, uint64_t key)
{
    return !mr_find(CONTAINER_OF(observer, struct rdma_executor, observer)->running, key);
}
