#include "exec/rdma/library.h"

#include "platform/environment.h"
#include "platform/error.h"
#include "platform/libraries.h"
#include "platform/loader.h"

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
        status = load(library, name);
        overlay_end(&overlay);
    }
    *path = library->path;
    pthread_mutex_unlock(&loading);
    return status;
}
