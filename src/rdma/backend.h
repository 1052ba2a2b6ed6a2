/* Opening UCX or libfabric, with one of its workers for each NIC. */
#pragma once

#include "platform/loader.h"
#include "platform/nics.h"

struct backend {
    const tl_rdma *table;
    const char *path; /* of the library */
    struct nics nics; /* those that have a worker */
    void *workers[TL_MAX_NICS];
    tl_rdma_traits traits[TL_MAX_NICS];
    char left_out[TL_MAX_MESSAGE + 1]; /* why the first NIC that has no worker has none; or "" */
};

/* Loads the library called `name`, and opens a worker on each NIC where that works, which is slow.
 * Worker i reports to events[i]. Threads that the library starts inherit the caller's signal mask.
 * Errors: TL_ERR_UNSUPPORTED if no worker opens, with what was tried and the remedy. */
tl_status backend_open(struct backend *backend, const char *name, const struct nics *nics,
                       const tl_rdma_events *events);
/* Closes the workers, which must be stopped and have no registrations. */
void backend_close(struct backend *backend);

/* Registers memory with one NIC, which is slow; and sets its `place`. Needs no claim on the worker.
 */
tl_status backend_register(const struct backend *backend, unsigned nic, tl_rdma_memory *memory,
                           tl_rdma_blob *key, void **registration);

/* Calls into the plugin, and makes a failure's message this thread's. */
#define BACKEND(backend, call, ...) \
    plugin_result(&(backend)->table->plugin, (backend)->table->call(__VA_ARGS__))
