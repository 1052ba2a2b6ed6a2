/* The initiator's side of RDMA to one peer.
 *
 * A transfer waits in one of the link's queues, and the executor's task takes it a batch at a time:
 * up to MAX_PIECES pieces of each side. A batch that suits the direct path is posted on a rail,
 * with rkeys that lane 0 has asked for. Any other is skipped, and what was skipped goes to the next
 * executor in the end, and so through the lanes, where the owner checks it. A transfer cannot end
 * while it has a batch in flight.
 *
 * After any error the rails are closed, every rkey is asked for again, and the transfers that were
 * hit are retried. A revoked key or a lost peer then shows up on the lanes. Two errors in a row
 * leave everything to the lanes for a while.
 */
#pragma once

#include "exec/rdma/driver.h"
#include "net/initiator.h"

#define ADD_TCP "; add tcp to `transports` (TOWLINE_TRANSPORTS) to fall back on it"

/* The executor's state for a transfer. */
struct rdma_state {
    tl_layout *map;            /* of its lease */
    uint64_t unsent_at_locate; /* when it last asked for that map */
    uint16_t link_errors;
    uint16_t skips;         /* of batches in a row */
    uint8_t direct_classes; /* a bit for each class of costs.c that goes directly */
};

/* An address or an rkey for each of a peer's NICs. */
struct by_nic {
    uint32_t nics;
    uint16_t offsets[TL_MAX_NICS], sizes[TL_MAX_NICS];
    uint8_t *bytes;
};

/* What the peer has said about one of its regions. */
struct rkey {
    uint64_t key;
    enum { RKEY_WANTED, RKEY_REQUESTED, RKEY_ANSWERED, RKEY_RETIRED } state;
    enum refusal refusal;
    uint64_t address, size;
    bool is_read_only;
    struct by_nic packed;
    size_t users;             /* batches in flight */
    struct rkey *prev, *next; /* in `wanted` */
    UT_hash_handle hh;
};

/* The way from one of the agent's NICs to one of the peer's. */
struct rail {
    struct rail *next;
    unsigned local, remote;
    struct rdma_port *endpoint;
    uint64_t bytes_in_flight;
};

/* What a stretch of a batch's operations has in common. */
struct use {
    struct mr *mr;
    struct rkey *rkey;
    size_t operations;
};

struct rdma_batch {
    struct posting posting;
    struct rdma_batch *prev, *next;
    struct rdma_link *link;
    struct rail *rail; /* NULL once that is closed */
    tl_transfer *transfer;
    uint64_t bytes;
    struct use *uses;
    size_t use_count;
    tl_rdma_operation operations[];
};

/* NOLINTNEXTLINE(clang-analyzer-optin.performance.Padding): grouped by purpose; one per peer */
struct rdma_link {
    struct rdma *rdma;
    struct session *session; /* NULL once closed */
    UT_hash_handle hh;
    struct rdma_link *prev, *next;
    bool is_listed; /* in `busy_links`, while it has transfers or batches, or is to be freed */

    /* Why the lanes are not packed streams. */
    char lack[TL_MAX_MESSAGE + 1]; /* "" while that is not known */
    uint32_t failed_nics;
    int64_t retry_at, pause; /* for those NICs */
    bool has_warned, has_reported_region;

    enum { LINK_IDLE, LINK_ASKED, LINK_READY, LINK_UNUSABLE } state;
    int64_t usable_at;
    struct by_nic addresses;
    struct rail *rails;
    unsigned rail_count;
    bool fences_writes; /* it counts as an orphaned write until the peer has drained */

    struct rkey *rkeys, *wanted;
    unsigned keys_asked;

    tl_transfer *small, *large;
    struct rdma_batch *batches;
    size_t batch_count, operation_count;
    uint64_t bytes_in_flight;

    bool must_reconnect;
    const char *error; /* static */
    unsigned errors_in_a_row;
    int64_t checked_at, silent_time, abandoned_time;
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

struct rdma_link *rdma_link_find(const struct rdma_executor *executor,
                                 const struct session *session);
/* Has the task look at the link. */
void link_wake(struct rdma_link *link);
/* Whether the session's lanes are plain TCP. */
bool link_is_on_tcp(const struct rdma_link *link);
/* Gives the rest of the transfer to the next executor; or fails it, if that would take it over TCP
 * against `transports`. */
struct task *link_pass_on(struct rdma_link *link, tl_transfer *transfer);
/* Passes every queued transfer on, and later ones until that time. */
void link_give_up(struct rdma_link *link, int64_t until);
/* Records why RDMA does not reach the peer, and warns once. */
PRINTF_LIKE(2) void link_lacks_rdma(struct rdma_link *link, const char *format, ...);
/* Explains, once, that a region's bytes are packed because it could not be pinned. */
void link_report_region(struct rdma_link *link, const char *whose, const struct region *region,
                        const char *reason);
void warn_of_tcp(const struct session *session, const char *reason);

/* ---- upgrade.c ---- */

/* Whether `transports` puts RDMA before that transport, which it allows. */
bool rdma_is_preferred_to(const struct options *options, const tl_transport *transport);
/* Dials afresh for the transfer, if NICs have failed and are worth another try. */
bool link_retries_nics(struct rdma_link *link, tl_transfer *transfer);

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
/* Forgets an rkey, which is freed once no batch uses it. */
void rkey_retire(struct rdma_link *link, struct rkey *rkey);
void rkeys_retire_answered(struct rdma_link *link);
/* Ends a batch's use. */
void rkey_put(struct rkey *rkey);

/* locate.c: has lane 0 ask for the map of the transfer's lease. The answer resubmits it. */
void link_locate(struct rdma_link *link, tl_transfer *transfer);

/* ---- posting.c ---- */

/* Posts or skips the transfer's next batch, and passes the transfer on when only skipped ones are
 * left. False if the transfer has to wait. */
bool link_post_next(struct rdma_link *link, tl_transfer *transfer);

/* ---- completion.c ---- */

void batch_ended(struct posting *posting);
void links_fail_users(struct rdma *rdma, const struct mr *mr, const struct region *region);

/* ---- costs.c ---- */

/* Returns `direct_classes` for a new transfer; 0 if none of it would go directly. */
uint8_t costs_choose(struct rdma *rdma, const tl_transfer *transfer);
/* Whether a batch of that transfer goes directly. */
bool costs_favor_direct(const tl_transfer *transfer, uint64_t bytes, size_t operations);
/* Records the rate of a transfer that has succeeded, whichever way it went. */
void costs_record(struct rdma *rdma, const tl_transfer *transfer);
