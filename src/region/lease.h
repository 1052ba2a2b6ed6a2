/* A lease makes a layout of the agent's own look like one dense region, under a key of its own. A
 * holder names offsets in that region, and only the owner knows where they lead. So granting takes
 * the same time for any number of blocks, and no request can name a byte outside them.
 *
 * Ending is two steps, as for a transfer: the outcome refuses every open access at once, but is
 * published only when none is in use. A lease that has ended never lives again. So a holder that
 * reads by itself, from a mapping or by RDMA, knows that its bytes were good if a later USE frame
 * is accepted.
 */
#pragma once

#include "loop/completion_queue.h"
#include "region/access.h"

#define RECENT_USES 16

struct tl_lease {
    uint64_t key;
    UT_hash_handle hh; /* listed until it is released, so that a refusal can say why */
    struct registry *registry;
    tl_layout *blocks;
    uint32_t rights;
    uint64_t most_uses;

    tl_lease_state outcome;
    unsigned accesses_in_use;
    uint64_t uses;
    uint64_t recent_uses[RECENT_USES]; /* a USE is sent again if its path is lost */
    int64_t expires_at;
    struct timer expiry;
    struct completion *watchers;
    uint8_t ticket[TL_TICKET_SIZE];
};

/* Grants a lease on blocks and rights that the caller has checked. Called without the lock. */
tl_status lease_grant(struct registry *registry, const uint8_t *incarnation, tl_layout *blocks,
                      uint32_t rights, int64_t duration, uint64_t uses, tl_lease **lease);

/* Returns a reference to a lease's blocks, or NULL. Called without the lock. */
tl_layout *lease_hold_blocks(struct registry *registry, uint64_t key);

/* Finds the lease, if it lives and has those rights. */
enum refusal lease_find(struct registry *registry, uint64_t key, uint32_t rights, tl_lease **lease);

/* Whether every region under the lease's blocks is still registered. */
bool lease_has_its_regions(const tl_lease *lease);

/* Turns ranges of the lease with that key and those blocks into the pieces that they stand for.
 * False if a range is outside the lease, has another key, or makes too many pieces. */
bool lease_translate(uint64_t key, const tl_layout *blocks, struct pieces *pieces);

/* Counts a holder's transfer that has moved all its data. One that read `by_map` went through
 * whichever regions its metadata had at the map's addresses, so those must still be there. */
enum refusal lease_count_use(struct registry *registry, uint64_t key, uint64_t use, bool by_map);

/* For access_leave(). Publishes the outcome, if the lease has one and this was its last access. */
void lease_release_access(tl_lease *lease);

/* Revokes every lease, once the agent has no lanes. */
void leases_close_all(struct registry *registry);
