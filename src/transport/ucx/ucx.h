/* The ucx plugin: one UCP worker for an agent, and an endpoint for each peer. UCX itself chooses
 * among the NICs, by their distance from the memory. */
#pragma once

#include "platform/error.h"

#include <towline/rdma.h>
#include <ucp/api/ucp.h>

#define UCX_CALLS(X)              \
    X(ucp_get_version)            \
    X(ucp_config_read)            \
    X(ucp_config_modify)          \
    X(ucp_config_release)         \
    X(ucp_init_version)           \
    X(ucp_context_query)          \
    X(ucp_cleanup)                \
    X(ucp_worker_create)          \
    X(ucp_worker_get_address)     \
    X(ucp_worker_release_address) \
    X(ucp_worker_get_efd)         \
    X(ucp_worker_progress)        \
    X(ucp_worker_arm)             \
    X(ucp_worker_destroy)         \
    X(ucp_mem_map)                \
    X(ucp_mem_unmap)              \
    X(ucp_rkey_pack)              \
    X(ucp_rkey_buffer_release)    \
    X(ucp_rkey_destroy)           \
    X(ucp_ep_create)              \
    X(ucp_ep_rkey_unpack)         \
    X(ucp_ep_flush_nbx)           \
    X(ucp_ep_close_nbx)           \
    X(ucp_put_nbx)                \
    X(ucp_get_nbx)                \
    X(ucp_request_free)           \
    X(ucs_status_string)

#define UCX_POINTER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */

extern struct ucx_calls {
    UCX_CALLS(UCX_POINTER)
} ucx;

struct ucx_worker {
    ucp_context_h context;
    ucp_worker_h handle;
    uint64_t memory_types;
};

/* endpoint.c */
tl_status endpoint_connect(void *worker, const void *address, size_t size, void **endpoint);
void endpoint_disconnect(void *endpoint);
tl_status endpoint_import_key(void *endpoint, const void *bytes, size_t size, void **key);
void endpoint_drop_key(void *key);
void endpoint_post(void *endpoint, tl_rdma_batch *batch);
