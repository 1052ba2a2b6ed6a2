#include "rdma/backend.h"

#include "memory/device/device.h"
#include "platform/environment.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/util.h"
#include "rdma/library.h"

#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* More than a worker opens. UCX aborts the process if it runs out of them as it starts. */
#define WORKER_DESCRIPTORS 32

static atomic_uint open_backends, backends_generation;

static tl_status open_worker(struct backend *backend, const tl_nic *nic,
                             const tl_rdma_events *events)
{
    size_t index = backend->nics.count;
    return BACKEND(backend, open, nic, &events[index], &backend->traits[index],
                   &backend->workers[index]);
}

static tl_status open_as_preferred(struct backend *backend, const tl_nic *nic,
                                   const tl_rdma_events *events)
{
    int numbers[WORKER_DESCRIPTORS];
    if (fd_forecast(numbers, COUNT_OF(numbers)) < COUNT_OF(numbers))
        return FAIL(TL_ERR_SYSTEM, "cannot open a NIC: " FD_SHORTAGE);
    struct overlay overlay;
    if (backend->table->preferences && !overlay_begin(&overlay, backend->table->preferences)) {
        tl_status status = open_worker(backend, nic, events);
        overlay_end(&overlay);
        if (!status)
            return TL_OK;
    }
    return open_worker(backend, nic, events);
}

/* A copy of the library that the program has started may cache registrations, and a cached rkey
 * stays valid after deregistering. Registering one range twice shows whether the rkeys differ. */
static tl_status check_keys_are_fresh(struct backend *backend)
{
    tl_rdma_blob *keys = calloc(3, sizeof *keys);
    if (!keys)
        return FAIL_NO_MEMORY("a key");
    tl_rdma_memory memory = {(uintptr_t)&keys[2], sizeof *keys, TL_RDMA_REMOTE_READ};
    void *registrations[2];
    size_t count = 0;
    tl_status status = TL_OK;
    while (count < 2 && !(status = BACKEND(backend, register_memory, *backend->workers, &memory,
                                           &keys[count], &registrations[count])))
        count++;
    if (status)
        status = FAIL(TL_ERR_UNSUPPORTED, "%s; check `ulimit -l`", tl_last_error());
    else if (!memcmp(&keys[0], &keys[1], sizeof *keys))
        status = FAIL(TL_ERR_UNSUPPORTED,
                      "%s caches registrations, so it could not revoke a key; start the process "
                      "with FI_MR_CACHE_MAX_COUNT=0 and UCX_RCACHE_ENABLE=n",
                      backend->path);
    while (count)
        backend->table->deregister_memory(*backend->workers, registrations[--count]);
    free(keys);
    return status;
}

tl_status backend_open(struct backend *backend, const char *name, const struct nics *nics,
                       const tl_rdma_events *events)
{
    if (open_backends && backends_generation != fd_fork_generation())
        return FAIL(TL_ERR_UNSUPPORTED, "this process was forked while its parent used RDMA, whose "
                                        "threads it lacks; start it with spawn or exec");
    tl_status status = rdma_library_start(name, nics, &backend->table, &backend->path);
    if (status)
        return status;
    struct nics *opened = &backend->nics;
    opened->count = 0;
    *backend->left_out = '\0';
    for (size_t i = 0; i < nics->count; i++) {
        if (!open_as_preferred(backend, &nics->at[i], events)) {
            opened->places[opened->count] = nics->places[i];
            opened->at[opened->count++] = nics->at[i];
        } else if (!*backend->left_out) {
            snprintf(backend->left_out, sizeof backend->left_out, "%s", tl_last_error());
        }
    }
    if (!opened->count)
        return FAIL(TL_ERR_UNSUPPORTED, "%s", backend->left_out);
    backends_generation = fd_fork_generation();
    open_backends++;
    if (nics->at->kind != TL_NIC_TCP && (status = check_keys_are_fresh(backend))) {
        for (size_t i = 0; i < opened->count; i++)
            backend->table->stop(backend->workers[i]);
        backend_close(backend);
    }
    return status;
}

void backend_close(struct backend *backend)
{
    for (size_t i = 0; i < backend->nics.count; i++)
        backend->table->close(backend->workers[i]);
    open_backends--;
}

struct registering {
    const struct backend *backend;
    unsigned nic;
    const tl_rdma_memory *memory;
    tl_rdma_blob *key;
    void **registration;
};

static tl_status call_register(void *argument)
{
    const struct registering *call = argument;
    return BACKEND(call->backend, register_memory, call->backend->workers[call->nic], call->memory,
                   call->key, call->registration);
}

tl_status backend_register(const struct backend *backend, unsigned nic, tl_rdma_memory *memory,
                           tl_rdma_blob *key, void **registration)
{
    struct registering call = {backend, nic, memory, key, registration};
    if (memory->gpu < 0)
        return call_register(&call);
    tl_gpu_info gpus;
    tl_status status = tl_gpu_describe(&gpus, sizeof gpus);
    if (status)
        return status;
    memory->place = strcmp(gpus.runtime, "cuda") == 0 ? TL_RDMA_CUDA : TL_RDMA_HIP;
    return device_run_on(memory->gpu, call_register, &call);
}
