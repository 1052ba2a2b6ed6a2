#include "rdma/library.h"

#include "platform/environment.h"
#include "platform/error.h"
#include "platform/libraries.h"
#include "platform/loader.h"

#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct library {
    const tl_rdma *table;
    const char *path; /* set once the library has started */
} libraries[2];

static pthread_mutex_t loading = PTHREAD_MUTEX_INITIALIZER;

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

/* The wheel's copy, loaded; or NULL. Sets `*problem` only if there is one that cannot be loaded. */
static void *load_carried(const tl_rdma *table, const char **problem)
{
    Dl_info plugin;
    if (!table->carried || !dladdr(table, &plugin))
        return NULL;
    char path[PATH_MAX], resolved[PATH_MAX];
    snprintf(path, sizeof path, "%.*s/%s", (int)(strrchr(plugin.dli_fname, '/') - plugin.dli_fname),
             plugin.dli_fname, table->carried);
    return realpath(path, resolved) ? library_load((const char *[]){resolved, NULL}, problem)
                                    : NULL;
}

/* The wheel's copy if it could drive more than `host`, which has started; otherwise `host`. A copy
 * that the program has loaded gives way only if it can drive none of the NICs. */
static void *more_able(const tl_rdma *table, void *host, bool is_preloaded, const struct nics *nics)
{
    tl_rdma_survey hosts = table->survey(host, nics->at, nics->count);
    if (is_preloaded ? hosts.nics > 0 : hosts.nics == nics->count && hosts.has_gpu)
        return host;
    const char *ignored;
    void *carried = load_carried(table, &ignored);
    if (!carried)
        return host;
    tl_rdma_survey wheels = table->survey(carried, nics->at, nics->count);
    bool is_better =
        wheels.nics == hosts.nics ? wheels.has_gpu > hosts.has_gpu : wheels.nics > hosts.nics;
    return is_better ? carried : host;
}

static tl_status start(struct library *library, void *handle)
{
    tl_status status = plugin_result(&library->table->plugin, library->table->start(handle));
    library->path = status ? NULL : library_path(handle);
    return status;
}

static tl_status load(struct library *library, const char *name, const struct nics *nics)
{
    const tl_rdma *table = library->table;
    char paths[2][PATH_MAX];
    const char *chosen = path_in("TOWLINE_RDMA_LIBRARY_DIR", "", table->soname, paths[0]);
    const char *conda = path_in("CONDA_PREFIX", "/lib", table->soname, paths[1]);
    const char *candidates[] = {chosen ?: conda ?: table->soname,
                                !chosen && conda ? table->soname : NULL, NULL};
    const char *problem = "";
    void *preloaded = library_loaded(table->library);
    void *host = preloaded ?: library_load(candidates, &problem);
    tl_status status = host ? start(library, host) : TL_ERR_UNSUPPORTED;
    void *other = NULL;
    if (!chosen && table->carried)
        other = status ? load_carried(table, &problem) : more_able(table, host, preloaded, nics);
    if (other && other != host)
        return start(library, other);
    return host ? status
                : FAIL(TL_ERR_UNSUPPORTED,
                       "%s; run `conda install -c conda-forge %s`, or set TOWLINE_RDMA_LIBRARY_DIR",
                       problem, name);
}

tl_status rdma_library_start(const char *name, const struct nics *nics, const tl_rdma **table,
                             const char **path)
{
    const tl_plugin *plugin;
    tl_status status = plugin_load(name, sizeof(tl_rdma), &plugin);
    if (status)
        return status;
    *table = (const tl_rdma *)plugin;
    pthread_mutex_lock(&loading);
    struct library *library = &libraries[strcmp(name, "ucx") != 0];
    if (library->table != *table)
        library->path = NULL;
    library->table = *table;
    struct overlay overlay;
    if (!library->path && !(status = overlay_begin(&overlay, (*table)->environment))) {
        status = load(library, name, nics);
        overlay_end(&overlay);
    }
    *path = library->path;
    pthread_mutex_unlock(&loading);
    return status;
}
