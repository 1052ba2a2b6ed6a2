/* The ucx plugin. Each NIC has a UCP context of its own, with two UCP workers.
 *
 * UCX joins the endpoints that two workers make to each other into one connection, so closing one
 * by force breaks the other. Peers know only the target worker, which also sends the messages, over
 * one endpoint for each peer that stays open for as long as it works. Reads and writes, whose
 * endpoints have to be closed to cancel them, leave from the initiator worker.
 */
#pragma once

#include "platform/containers.h"
#include "platform/error.h"

#include <towline/rdma.h>
#include <ucp/api/ucp.h>

#define UCX_CALLS(X)                  \
    X(ucp_get_version)                \
    X(ucp_config_read)                \
    X(ucp_config_modify)              \
    X(ucp_config_release)             \
    X(ucp_init_version)               \
    X(ucp_context_query)              \
    X(ucp_cleanup)                    \
    X(ucp_worker_create)              \
    X(ucp_worker_get_address)         \
    X(ucp_worker_release_address)     \
    X(ucp_worker_set_am_recv_handler) \
    X(ucp_am_send_nbx)                \
    X(ucp_dt_create_generic)          \
    X(ucp_dt_destroy)                 \
    X(ucp_worker_progress)            \
    X(ucp_worker_arm)                 \
    X(ucp_worker_destroy)             \
    X(ucp_mem_map)                    \
    X(ucp_mem_unmap)                  \
    X(ucp_rkey_pack)                  \
    X(ucp_rkey_buffer_release)        \
    X(ucp_rkey_destroy)               \
    X(ucp_ep_create)                  \
    X(ucp_ep_rkey_unpack)             \
    X(ucp_ep_flush_nbx)               \
    X(ucp_ep_close_nbx)               \
    X(ucp_put_nbx)                    \
    X(ucp_get_nbx)                    \
    X(ucp_request_free)               \
    X(ucs_status_string)

#define UCX_POINTER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */

extern struct ucx_calls {
    UCX_CALLS(UCX_POINTER)
} ucx;

/* From this size on, UCX gives the NIC the caller's memory in place of a copy. */
#define ZCOPY_FROM 256

struct ucx_worker {
    ucp_context_h context;
    ucp_worker_h target, initiator; /* the second is made on first use */
    int epoll;                      /* of both */
    tl_nic nic;
    tl_rdma_events events;
    uint64_t memory_types;

    size_t batches;
    bool initiator_may_have_events;

    struct ucx_channel *channels, *dead_channels;
    size_t sends;          /* that UCX has not completed */
    ucp_datatype_t copied; /* 0 where memory needs no registration */
};

static inline tl_status check(ucs_status_t result, const char *call)
{
    return result ? FAIL(TL_ERR_UNSUPPORTED, "%s: %s", call, ucx.ucs_status_string(result)) : TL_OK;
}

/* endpoint.c */
tl_status ucx_create_worker(struct ucx_worker *worker, ucp_worker_h *handle);
tl_status ucx_create_ep(ucp_worker_h from, const void *address, size_t size,
                        ucp_err_handler_t on_failure, ucp_ep_h *handle);
void ucx_abort_ep(ucp_ep_h handle);
tl_status endpoint_connect(void *worker, const void *address, size_t size, void **endpoint);
void endpoint_disconnect(void *endpoint);
void endpoint_post(void *endpoint, tl_rdma_batch *batch);

/* channel.c */
tl_status channels_start(struct ucx_worker *worker, const tl_nic *nic);
/* Closes the channels that have failed and have no users; with `all`, the others too. */
void channels_sweep(struct ucx_worker *worker, bool all);
tl_status channel_open(void *worker, const void *address, size_t size, void **channel);
void channel_close(void *channel, bool is_broken);
tl_status channel_send(void *channel, void *message, size_t size);
