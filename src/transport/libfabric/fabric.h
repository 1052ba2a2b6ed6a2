/* The libfabric plugin, on reliable datagram endpoints, which verbs, EFA and TCP all offer.
 *
 * A worker is a domain with two endpoints. Peers reach the target endpoint, which also sends the
 * messages. The initiator endpoint issues reads and writes. The two are separate because only
 * closing an endpoint cancels its operations, and the target must keep its address.
 */
#pragma once

#include "platform/containers.h"
#include "platform/error.h"
#include "platform/util.h"

#include <rdma/fabric.h>
#include <rdma/fi_domain.h>
#include <stdatomic.h>
#include <towline/rdma.h>

#define MAX_NAME_SIZE 128
#define KEY_SIZE 16 /* what to subtract from an address, and then the provider's key */
#define RECEIVE_BUFFERS 32
#define MAX_PACKET_SIZE (8 * KIB)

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

/* An entry of an address vector. The count of users is ours, since providers either keep none or
 * close the connection at the first removal. */
struct destination {
    UT_hash_handle hh;
    fi_addr_t address; /* FI_ADDR_NOTAVAIL once it has been removed */
    size_t users;
    uint8_t name[MAX_NAME_SIZE];
};

/* Endpoints share no completion queue, which would keep waiting on a closed endpoint's descriptors,
 * and no address vector, where a removal closes the connections of every endpoint. */
struct endpoint {
    struct fid_ep *handle; /* NULL while closed */
    struct fid_cq *completions;
    int fd; /* or -1, if the provider cannot be waited for */
    struct fid_av *address_vector;
    struct destination *destinations;
};

struct fabric_worker {
    tl_rdma_events events;
    tl_nic_kind kind;
    struct fi_info *info;
    struct fid_fabric *fabric;
    struct fid_domain *domain;
    struct fid_eq *event_queue;
    struct endpoint target, initiator; /* the initiator is opened on first use */
    size_t name_size;                  /* of an endpoint */
    int epoll;
    uint64_t polls;
    _Atomic uint64_t last_key;

    struct {
        tl_rdma_batch *batches; /* that have not ended, oldest first */
        size_t unissued;        /* batches that have operations left to issue */
        size_t outstanding;     /* operations */
        size_t more_limit;      /* FI_MORE is safe below this many outstanding operations */
    } rma;

    struct {
        uint8_t (*buffers)[MAX_PACKET_SIZE];
        struct fid_mr *region;
        uint32_t unposted; /* a bit for each receive buffer */
        size_t packet_size;
        uint64_t last_id;
        struct channel *blocked; /* the channels that have a queue */
        struct probe *probes;
        struct partial *partials;
    } messages;
};

static inline tl_status check(int result, const char *call)
{
    return result ? FAIL(TL_ERR_UNSUPPORTED, "%s: %s", call, fabric.fi_strerror(-result)) : TL_OK;
}

/* Every libfabric object begins with its fid. */
static inline void close_object(void *object)
{
    if (object)
        fi_close(object);
}

/* endpoint.c */
tl_status endpoint_open(struct fabric_worker *worker, struct endpoint *endpoint);
/* Closes the endpoint, which keeps its destinations and may be opened again. */
void endpoint_close(struct fabric_worker *worker, struct endpoint *endpoint);
void endpoint_destroy(struct fabric_worker *worker, struct endpoint *endpoint);
/* Takes an error from the completion queue. Gives its code, or 0 if there was none. */
int endpoint_read_error(const struct endpoint *endpoint, void **context);
/* Finds or inserts a peer's address, and counts one more user. */
tl_status destination_get(struct fabric_worker *worker, struct endpoint *endpoint,
                          const void *address, size_t size, struct destination **result);
/* Takes the address out of the vector, which closes its connection. */
void destination_remove(struct endpoint *endpoint, struct destination *destination);
/* Counts one user fewer, and frees a destination that has been removed and has none. */
void destination_put(struct destination *destination);

/* rma.c */
tl_status rma_connect(void *worker, const void *address, size_t size, void **peer);
void rma_disconnect(void *peer);
void rma_post(void *peer, tl_rdma_batch *batch);
bool rma_poll(struct fabric_worker *worker);

/* messages.c */
tl_status messages_start(struct fabric_worker *worker);
/* Frees the buffers and queues, once the target endpoint is closed. */
void messages_destroy(struct fabric_worker *worker);
bool messages_poll(struct fabric_worker *worker);
tl_status channel_open(void *worker, const void *address, size_t size, void **channel);
void channel_close(void *channel, bool is_broken);
tl_status channel_send(void *channel, void *message, size_t size);
