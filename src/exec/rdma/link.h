/* The initiator's side of RDMA to one peer.
 *
 * A transfer waits in one of the link's queues, and the driver splits it into batches once it has
 * the peer's rkeys, which lane 0 asks for. A transfer cannot end while it has a batch in flight.
 *
 * After any error the endpoint is closed, every rkey is asked for again, and the transfers that
 * were hit are retried. A revoked key or a lost peer then shows up on the lanes. Only two errors in
 * a row count as a failure of RDMA itself.
 */
#pragma once

#include "exec/rdma/driver.h"
#include "net/initiator.h"

/* The executor's state for a transfer. */
struct rdma_state {
    tl_layout *map;            /* of its lease */
    uint64_t unsent_at_locate; /* when it last asked for that map */
    unsigned link_errors;
};

/* What the peer has said about one of its regions. */
struct rkey {
    uint64_t key;
    enum { RKEY_WANTED, RKEY_REQUESTED, RKEY_ANSWERED } state;
    enum refusal refusal;
    uint64_t address, size;
    bool is_read_only;
    void *packed; /* the rkey; or why the peer declined, as text */
    size_t packed_size;
    void *handle;             /* once it is imported */
    struct rkey *prev, *next; /* in `wanted` or `retired` */
    UT_hash_handle hh;
};

struct rdma_batch {
    tl_rdma_batch posted;
    struct rdma_batch *prev, *next;
    tl_transfer *transfer;
    uint64_t bytes;
    tl_rdma_operation operations[];
};

#define SCATTER_CLASSES 3

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): grouped by purpose; one per peer */
struct rdma_link {
    struct rdma *rdma;
    struct session *session; /* NULL once closed */
    UT_hash_handle hh;
    bool is_strict; /* the lanes may carry no data */
    struct rdma_link *prev, *next;
    bool is_listed, is_due; /* a link is in `busy_links` while it is due or has batches */

    enum { LINK_IDLE, LINK_ASKED, LINK_READY, LINK_UNUSABLE } state;
    int64_t usable_at;
    void *address;
    size_t address_size;
    void *endpoint;
    bool has_posted; /* the first batch on an endpoint makes the library set it up */

    struct rkey *rkeys, *wanted, *retired;
    unsigned keys_asked;

    tl_transfer *small, *large;
    struct rdma_batch *batches;
    size_t batch_count, operation_count;
    uint64_t bytes_in_flight;

    bool must_reconnect;
    const char *error; /* static */
    unsigned errors_in_a_row;
    int64_t progressed_at, silent_time, abandoned_time;
    bool has_reported_region;

    struct trials {
        double rates[2]; /* through the NIC, and packed */
        unsigned transfers;
    } trials[SCATTER_CLASSES];
};

/* The link's state on lane 0, which is a new one after a lost path. */
struct rkey_client {
    struct lane_extension extension;
    struct rdma_link *link;
    uint8_t *map; /* from the DATA of the oldest request, until its DONE */
    size_t map_size;
};

static inline struct rdma_state *rdma_state_of(const tl_transfer *transfer)
{
    return EXECUTOR_STATE(transfer, struct rdma_state);
}

/* ---- link.c ---- */

void warn_of_tcp(const struct session *session, const char *reason);
/* Has the driver look at the link. */
void link_wake(struct rdma_link *link);
/* Sends a queued transfer on to the next executor, because RDMA cannot reach one of its regions. */
PRINTF_LIKE(3)
void link_fall_back(struct rdma_link *link, tl_transfer *transfer, const char *format, ...);
/* Sends on every queued transfer, and later ones too. `has_failed` is false if RDMA was never to be
 * had with this peer. */
PRINTF_LIKE(3) void link_give_up(struct rdma_link *link, bool has_failed, const char *format, ...);

/* ---- rkeys.c ---- */

/* Attaches the link to a new lane 0, and asks again for whatever an old one may have lost. False
 * without memory. */
bool rkey_client_open(struct rdma_link *link, struct lane *lane);
struct rkey_client *rkey_client_of(const struct lane *lane);
/* Wakes lane 0 if the link has something to ask. */
void rkey_client_wake(struct rdma_link *link);
/* Handles an RKEY or an RKEY_REVOKED. */
const char *rkey_arrived(struct lane *lane, const struct frame *frame, struct reader *body);

/* Finds or requests a region's rkey. NULL without memory. */
struct rkey *rkey_request(struct rdma_link *link, uint64_t key);
/* Forgets an rkey that has been answered. It is dropped once no batch uses it. */
void rkey_retire(struct rdma_link *link, struct rkey *rkey);
void rkeys_retire_answered(struct rdma_link *link);
/* These two call the library. */
void rkeys_drop_retired(struct rdma_link *link);
void rkeys_drop_all(struct rdma_link *link);

/* locate.c: has lane 0 ask for the map of the transfer's lease. The answer resubmits it. */
void link_locate(struct rdma_link *link, tl_transfer *transfer);

/* posting.c: posts the transfer's next batch, or fails it, or sends it on. May drop the lock. False
 * if the transfer has to wait. */
bool link_post_next(struct rdma_link *link, tl_transfer *transfer);

/* ---- completion.c ---- */

/* Gives each busy link a turn. May drop the lock. False if nothing happened. */
bool links_progress(struct rdma *rdma);
/* Whether a batch in flight uses this handle of an MR or an rkey, which may be NULL. */
bool link_uses(const struct rdma_link *link, const void *handle);
bool links_use(const struct rdma *rdma, const void *handle);
void links_fail_users(struct rdma *rdma, const void *mr, const struct region *region);

/* ---- packing.c ---- */

/* Whether the transfer is of small scattered blocks, which the lanes have moved faster. */
bool link_prefers_packing(struct rdma_link *link, const tl_transfer *transfer);
/* Records the rate of a transfer that has succeeded, whichever way it went. */
void link_record_rate(struct rdma_link *link, const tl_transfer *transfer);
