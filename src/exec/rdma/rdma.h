/* The executor that moves data by RDMA, through UCX or libfabric. It needs a session whose link is
 * up: that link carries identity, liveness and notifications, and on lane 0 the peer's NIC address
 * and rkeys.
 *
 * Posting a transfer makes no call into the library. Memory is registered with the NICs when it is
 * first used.
 */
#pragma once

#include "net/net.h"

struct rdma_executor {
    struct executor executor;
    struct protocol protocol;
    struct region_observer observer;
    struct net *net;
    struct rdma *running;    /* NULL if neither library is in use */
    struct rdma_link *links; /* by session */
    bool is_missed;          /* there is a NIC, and nobody has been told yet that it goes unused */
    char details[RDMA_LIBRARIES][384]; /* what each library runs on, or why it does not run */
};

struct executor *rdma_executor_init(struct rdma_executor *executor, struct net *net);

/* Loads nothing unless there is a NIC, or the options ask for RDMA. Called without the lock. */
tl_status rdma_start(struct rdma_executor *executor);

void rdma_describe(const struct rdma_executor *executor, size_t library, tl_transport_info *info);
