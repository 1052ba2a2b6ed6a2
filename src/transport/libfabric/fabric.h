/* The libfabric plugin, on reliable datagram endpoints, which verbs, EFA and TCP all offer.
 *
 * Each NIC is a rail: a domain with a target endpoint, which peers reach, and an initiator
 * endpoint. They are separate because only closing an endpoint cancels its operations, and the
 * target must keep its address. Memory is registered on its nearest rails, which operations use in
 * turn at both ends.
 */
#pragma once

#include "platform/error.h"

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <towline/rdma.h>

#define RAILS_PER_REGION 4
#define MAX_NAME_SIZE 128

/* The rest of libfabric's interface is inline. */
#define FABRIC_CALLS(X) \
    X(fi_version)       \
    X(fi_getinfo)       \
    X(fi_dupinfo)       \
    X(fi_freeinfo)      \
    X(fi_fabric)        \
    X(fi_strerror)

#define FABRIC_POINTER(name) __typeof__(name) *name; /* NOLINT(bugprone-macro-parentheses) */

extern struct fabric_calls {
    FABRIC_CALLS(FABRIC_POINTER)
} fabric;

/* Each endpoint has its own completion queue: a shared queue keeps waiting on the descriptors of a
 * closed endpoint. */
struct endpoint {
    struct fid_ep *handle; /* NULL while closed */
    struct fid_cq *completions;
    int fd; /* or -1, if the provider cannot be waited for */
};

enum { TARGET, INITIATOR /* opened on first use */, ENDPOINTS };

struct rail {
    int epoll; /* the worker's */
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *address_vector;
    struct endpoint endpoints[ENDPOINTS];
};

struct fabric_worker {
    struct rail rails[TL_MAX_NICS];
    size_t rail_count;
    size_t name_size; /* of an endpoint */
    int epoll;
    uint64_t last_key;
    tl_rdma_batch *batches; /* that have not ended, oldest first */
    size_t unissued;        /* how many of them have operations left to issue */
};

struct registration {
    size_t count;
    struct {
        size_t rail;
        struct fid_mr *region;
    } on[RAILS_PER_REGION];
};

static inline tl_status check(int result, const char *call)
{
    return result ? FAIL(TL_ERR_UNSUPPORTED, "%s: %s", call, fabric.fi_strerror(-result)) : TL_OK;
}

/* rail.c */

/* What the provider for that kind of NIC offers. Free the list with fi_freeinfo(). */
tl_status provider_get_info(tl_nic_kind kind, struct fi_info **offers);
/* Close the rail even if this fails. */
tl_status rail_open(struct rail *rail, const struct fi_info *offers, const tl_nic *nic, int epoll);
void rail_close(struct rail *rail);
tl_status rail_open_endpoint(struct rail *rail, unsigned role);
void rail_close_endpoint(struct rail *rail, unsigned role);

/* peer.c */
tl_status peer_connect(void *worker, const void *address, size_t size, void **peer);
void peer_disconnect(void *peer);
tl_status peer_import_key(void *peer, const void *bytes, size_t size, void **key);
void peer_post(void *peer, tl_rdma_batch *batch);
bool worker_poll(void *worker);
