/* The initiator's side of RDMA to one peer.
 *
 * A transfer waits in one of the link's lines, and the driver cuts it into batches once it has the
 * peer's keys, which lane 0 asks for. A transfer cannot end while it has a batch in flight.
 *
 * Whatever goes wrong, the endpoint is closed, everything is asked for again, and the transfers
 * that were hit start over. That tells a revoked key or a lost peer, which the lanes then report,
 * from a failure of RDMA itself: two link errors in a row.
 */
#pragma once

#include "exec/rdma/driver.h"
#include "net/session.h"

/* What the peer has said about one of its regions. */
struct rkey {
    uint64_t key;
    enum { RKEY_WANTED, RKEY_REQUESTED, RKEY_ANSWERED } state;
    enum refusal refusal;
    uint64_t address, size;
    bool is_read_only;
    void *packed; /* the key; or why the peer declined, as text */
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
    bool is_strict;          /* the lanes may carry no data */
    struct rdma_link *prev, *next;
    bool is_listed, is_due; /* it is in `busy_links` while it is due or has batches */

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

/* link.c */

/* Has the driver look at it. */
void link_wake(struct rdma_link *link);
/* Has lane 0 look at it. */
void link_ask(struct rdma_link *link);
/* Has lane 0 ask for the map of the transfer's lease; the answer puts it back in line. */
void link_locate(struct rdma_link *link, tl_transfer *transfer);
/* Sends one transfer in line through the lanes, because its region cannot be pinned. */
PRINTF_LIKE(3)
void link_fall_back(struct rdma_link *link, tl_transfer *transfer, const char *format, ...);
/* The same for every transfer in line, and for later ones. `has_failed` is false if RDMA was never
 * to be had with this peer. */
PRINTF_LIKE(3) void link_give_up(struct rdma_link *link, bool has_failed, const char *format, ...);

/* rkeys.c */

/* NULL without memory. */
struct rkey *rkey_request(struct rdma_link *link, uint64_t key);
/* It is answered. */
void rkey_retire(struct rdma_link *link, struct rkey *rkey);
void rkeys_retire_answered(struct rdma_link *link);
/* Lane 0 is a new one, so answers and revocations may have been lost. */
void rkeys_renew(struct rdma_link *link);
/* These two call the library. */
void rkeys_drop_retired(struct rdma_link *link);
void rkeys_drop_all(struct rdma_link *link);

/* cutting.c */

/* Posts a batch of the transfer, or ends or diverts it; may drop the lock. False if it has to wait.
 */
bool link_post_next(struct rdma_link *link, tl_transfer *transfer);

/* flight.c */

/* Gives each busy link a turn; may drop the lock. False if nothing happened. */
bool links_progress(struct rdma *rdma);
/* Whether a batch in flight has an operation with this pin or key, which may be NULL. */
bool link_uses(const struct rdma_link *link, const void *handle);
bool links_use(const struct rdma *rdma, const void *handle);
void links_fail_users(struct rdma *rdma, const void *mr, const struct region *region);

/* packing.c */

/* Whether the transfer is of small scattered blocks, which the lanes have moved faster. */
bool link_prefers_packing(struct rdma_link *link, const tl_transfer *transfer);
