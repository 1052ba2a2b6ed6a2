/* The agent's own registered memory, with the accesses and leases that are open on it.
 *
 * Whatever lets a peer or a device reach a region without an access (a NIC's rkey, a mapping in
 * another process) registers an observer. Deregistering revokes through every observer, and returns
 * only when each has drained, which is rule 5 of the contract.
 */
#pragma once

#include "loop/context.h"
#include "region/ended_leases.h"
#include "region/region_table.h"

struct region_observer {
    /* Starts withdrawing a region that has just left the table. Must not drop the lock. */
    void (*revoke)(struct region_observer *observer, const struct region *region);
    /* Optional. Whether nothing can touch the region any more. It must come true with no help from
     * a peer, and progress_wake_waiters() must follow when it does. */
    bool (*is_drained)(const struct region_observer *observer, uint64_t key);
    /* Optional. Waits for peers to give the region up, for a bounded time. Errors: TL_ERR_BUSY. */
    tl_status (*await_peers)(struct region_observer *observer, uint64_t key);
    /* Optional. A region has joined the table. Must not drop the lock. */
    void (*added)(struct region_observer *observer, const struct region *region);
    struct region_observer *next;
};

#define LEASE_STATES (TL_LEASE_REVOKED + 1)

struct registry {
    struct context *context;
    struct region_table regions;
    uint64_t snapshot; /* counts changes to `regions` */
    struct region *gap_ends;
    uint64_t last_loan;       /* the id of the latest shareable region */
    int64_t looks_paid_until; /* limits the rate of looks at regions to expose */
    struct access *accesses;  /* the open ones */
    tl_lease *leases;         /* by key */
    struct ended_leases ended_leases;
    uint64_t lease_counts[LEASE_STATES]; /* of all leases ever granted, by tl_lease_state */
    struct region_observer *observers;
};

/* Adds all of the regions or none. On success the registry owns them. */
tl_status registry_add(struct registry *registry, struct region **regions, size_t count);

/* Takes the region with that key out of the table, and waits until nothing uses it. Returns it for
 * the caller to free; or NULL, after the same wait, if another thread took it first. Drops the
 * lock.
 */
struct region *registry_remove(struct registry *registry, uint64_t key);

/* Waits for peers that have mapped a removed region. Drops the lock. Errors: TL_ERR_BUSY. */
tl_status registry_await_peers(struct registry *registry, uint64_t key);
