#include "exec/rdma/backend.h"

#include "platform/environment.h"
#include "platform/fd.h"
#include "platform/libraries.h"
#include "platform/text.h"
#include "platform/util.h"

#include <limits.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct library {
    const tl_rdma *table;
    const char *path; /* set once the library has started */
} libraries[2];

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;
static atomic_uint open_workers, workers_generation;

static const char *path_in(const char *variable, const char *below, const char *soname,
                           char resolved[PATH_MAX])
{
    const char *folder = secure_getenv(variable);
    if (!folder || !*folder)
        return NULL;
    char path[PATH_MAX];
    snprintf(path, sizeof path, "%s%s/%s", folder, below, soname);
    /* The library finds its modules beside its real file, so links are resolved. */
    return realpath(path, resolved) ?: memcpy(resolved, path, sizeof path);
}

static tl_status load(struct library *library, const char *name)
{
    const tl_rdma *table = library->table;
    char paths[2][PATH_MAX];
    const char *chosen = path_in("TOWLINE_RDMA_LIBRARY_DIR", "", table->soname, paths[0]);
    const char *conda = path_in("CONDA_PREFIX", "/lib", table->soname, paths[1]);
    const char *candidates[] = {chosen ?: conda ?: table->soname,
                                !chosen && conda ? table->soname : NULL, NULL};
    const char *problem = "";
    void *handle = library_loaded(table->library) ?: library_load(candidates, &problem);
    if (!handle)
        return FAIL(TL_ERR_UNSUPPORTED,
                    "%s; run `conda install -c conda-forge %s`, or set TOWLINE_RDMA_LIBRARY_DIR",
                    problem, name);
    tl_status status = plugin_result(&table->plugin, table->start(handle));
    if (!status)
        library->path = library_path(handle);
    return status;
}

static tl_status start(struct backend *backend, const char *name)
{
    const tl_plugin *plugin;
    tl_status status = plugin_load(name, sizeof(tl_rdma), &plugin);
    if (status)
        return status;
    backend->table = (const tl_rdma *)plugin;
    pthread_mutex_lock(&loading);
    struct library *library = &libraries[strcmp(name, "ucx") != 0];
    if (library->table != backend->table)
        library->path = NULL;
    library->table = backend->table;
    struct overlay overlay;
    if (!library->path && !(status = overlay_begin(&overlay, backend->table->environment))) {
        status = load(library, name);
        overlay_end(&overlay);
    }
    backend->path = library->path;
    pthread_mutex_unlock(&loading);
    return status;
}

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
    tl_status status = start(backend, name);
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
