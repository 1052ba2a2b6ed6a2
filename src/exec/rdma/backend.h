/* Opening a worker of UCX or libfabric. library.h says which copy of the library serves it. */
#pragma once

#include "platform/loader.h"
#include "platform/nics.h"

struct backend {
    const tl_rdma *table;
    void *worker;
    const char *path; /* of the library */
    tl_rdma_traits traits;
};

/* Loads the library called `name` and opens a worker, which is slow. Threads that the library
 * starts inherit the caller's signal mask. Errors: TL_ERR_UNSUPPORTED, with what was tried and the
 * remedy. */
tl_status backend_open(struct backend *backend, const char *name, const struct nics *nics);
/* Closes the worker, which must be stopped and have no registrations. */
void backend_close(struct backend *backend);

/* Calls into the plugin, and makes a failure's message this thread's. */
#define BACKEND(backend, call, ...) \
    plugin_result(&(backend)->table->plugin, (backend)->table->call(__VA_ARGS__))
