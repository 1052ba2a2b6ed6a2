#include "exec/rdma/backend.h"

#include "exec/rdma/library.h"
#include "platform/environment.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/util.h"

#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

static atomic_uint open_workers, workers_generation;

static tl_status open_worker(struct backend *backend, const struct nics *nics)
{
    return BACKEND(backend, open, nics->at, nics->count, &backend->traits, &backend->worker);
}

static tl_status open_as_preferred(struct backend *backend, const struct nics *nics)
{
    struct overlay overlay;
    tl_status status = overlay_begin(&overlay, backend->table->preferences);
    if (!status) {
        status = open_worker(backend, nics);
        overlay_end(&overlay);
    }
    return status;
}

/* A copy of the library that the program has started may cache registrations, and a cached rkey
 * stays valid after deregistering. Registering one range twice shows whether the rkeys differ. */
static tl_status check_keys_are_fresh(struct backend *backend)
{
    tl_rdma_blob *keys = calloc(3, sizeof *keys);
    if (!keys)
        return FAIL_NO_MEMORY("a key");
    tl_rdma_memory memory = {(uintptr_t)&keys[2], sizeof *keys, .nearest = 1};
    void *registrations[2];
    size_t count = 0;
    tl_status status = TL_OK;
    while (count < 2 && !(status = BACKEND(backend, register_memory, backend->worker, &memory,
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
        backend->table->deregister_memory(backend->worker, registrations[--count]);
    free(keys);
    return status;
}

tl_status backend_open(struct backend *backend, const char *name, const struct nics *nics)
{
    if (open_workers && workers_generation != fd_fork_generation())
        return FAIL(TL_ERR_UNSUPPORTED, "this process was forked while its parent used RDMA, whose "
                                        "threads it lacks; start it with spawn or exec");
    tl_status status = rdma_library_start(name, nics, &backend->table, &backend->path);
    if (!status && (!backend->table->preferences || open_as_preferred(backend, nics)))
        status = open_worker(backend, nics);
    if (status)
        return status;
    workers_generation = fd_fork_generation();
    open_workers++;
    if (nics->at->kind != TL_NIC_TCP && (status = check_keys_are_fresh(backend))) {
        backend->table->stop(backend->worker);
        backend_close(backend);
    }
    return status;
}

void backend_close(struct backend *backend)
{
    backend->table->close(backend->worker);
    open_workers--;
}
