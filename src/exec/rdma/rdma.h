/* The executor that moves data by RDMA, through UCX or libfabric.
 *
 * It upgrades a session's TCP lanes to packed streams (rdma/stream.h), which then carry whatever
 * the later executors send. By itself it moves only what suits the direct path: pieces that are
 * large or few, between registered regions, as one-sided operations on the users' own memory.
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
