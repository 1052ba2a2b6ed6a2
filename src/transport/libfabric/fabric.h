/* The libfabric plugin, on reliable datagram endpoints, which verbs, EFA and TCP all offer.
 *
 * Each NIC is a rail with two endpoints: one that peers reach, and one for our own operations. An
 * operation can be taken back only by closing its endpoint, and the first must keep its address.
 * Memory is pinned on the rails nearest to it, and operations take those in turn at both ends.
 */
#pragma once

#include "platform/error.h"

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <towline/rdma.h>

#define RAILS_PER_PIN 4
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

/* Its queue is its own: a shared one keeps waiting on the descriptors of a closed endpoint. */
struct endpoint {
    struct fid_ep *handle; /* NULL while closed */
    struct fid_cq *completions;
    int fd; /* or -1, if the provider cannot be waited for */
};

enum { SERVING, ISSUING /* opened on first use */, ENDPOINTS };

struct rail {
    int epoll; /* the engine's */
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_av *peers;
    struct endpoint endpoints[ENDPOINTS];
};

struct engine {
    struct rail rails[TL_MAX_NICS];
    size_t rail_count;
    size_t name_size; /* of an endpoint */
    int epoll;
    uint64_t last_key;
    tl_rdma_batch *batches; /* that have not ended, oldest first */
    size_t unissued;        /* how many of them have operations left to issue */
};

struct pin {
    size_t count;
    struct {
        size_t rail;
        struct fid_mr *region;
    } on[RAILS_PER_PIN];
};

static inline tl_status check(int result, const char *call)
{
    return result ? FAIL(TL_ERR_UNSUPPORTED, "%s: %s", call, fabric.fi_strerror(-result)) : TL_OK;
}

/* rail.c */

/* What the provider for that kind of NIC offers. Free it with fi_freeinfo(). */
tl_status rails_survey(tl_nic_kind kind, struct fi_info **offers);
/* Close it even if this fails. */
tl_status rail_open(struct rail *rail, const struct fi_info *offers, const tl_nic *nic, int epoll);
void rail_close(struct rail *rail);
tl_status rail_open_endpoint(struct rail *rail, unsigned role);
void rail_close_endpoint(struct rail *rail, unsigned role);

/* link.c */
tl_status link_connect(void *engine, const void *address, size_t size, void **link);
void link_disconnect(void *link);
tl_status link_import_key(void *link, const void *bytes, size_t size, void **key);
void link_post(void *link, tl_rdma_batch *batch);
bool links_poll(void *engine);
