/* The dispatcher holds what all of an agent's transfers share: its peers, its executors, its
 * inbox and its counters. */
#pragma once

#include "region/registry.h"
#include "transfer/inbox.h"
#include "transfer/outbox.h"

/* What a peer's transfers depend on, and fail with: a session, or a store. */
struct endpoint {
    const struct endpoint_ops *ops; /* NULL for the agent's own */
    struct outbox *outbox;          /* for its transfers' notifications */
    tl_transfer *active;            /* posted, and without an outcome */
};

/* Every call is optional. */
struct endpoint_ops {
    void (*transfer_started)(struct endpoint *endpoint, const tl_transfer *transfer);
    /* The transfer has its outcome, and has left `active`. */
    void (*transfer_stopped)(struct endpoint *endpoint, const tl_transfer *transfer);
    /* Asks the owner of the transfer's lease to count the use; its answer is one more
     * transfer_advance(). Returns the task that will send the question, or NULL. */
    struct task *(*confirm_lease)(struct endpoint *endpoint, tl_transfer *transfer);
};

struct dispatcher {
    struct context *context;
    struct registry *registry;
    struct executor *executors; /* in the order in which they are offered a transfer */

    tl_peer *self;
    tl_peer *peers;            /* other agents, by name */
    size_t remembered_regions; /* of all those */

    /* Copies, groups and notifications within the agent need no link, so none can fail them. */
    struct endpoint local;
    struct outbox local_outbox;
    struct task local_delivery;
    struct inbox inbox;
    struct counters *counters;
    struct trace *trace; /* or NULL */

    uint64_t live_transfers;
    _Atomic uint64_t ended_transfers; /* written under the lock */
    uint64_t ended_candidates;        /* of tl_transfer_wait_any() */
    uint64_t unattended;              /* detached transfers, and notifications without a handle */
    uint64_t unconfirmed;             /* of those notifications: they may not have arrived */

    struct {
        uintptr_t subject; /* only ever compared, since it may have been freed */
        uint64_t length;
        int64_t ended_at;
    } poll_streak, notify_streak; /* calls that come back to back, on one transfer or outbox */
};

/* Called without the lock, on zeroed memory. Destroy the dispatcher even if this fails. */
tl_status dispatcher_init(struct dispatcher *dispatcher, struct registry *registry);

/* Fails the local transfers, and closes the inbox and the executors, once the agent has no lanes.
 * Drops the lock. */
void dispatcher_close(struct dispatcher *dispatcher);

void dispatcher_destroy(struct dispatcher *dispatcher);
