/* A lease makes a layout of the agent's own look like one dense region, under a key of its own. A
 * holder names offsets in that, and only the owner knows where they lead; so granting takes the
 * same time for any number of blocks, and no request can name a byte outside them.
 *
 * Ending is two steps, as for a transfer: the outcome refuses every open access at once, but it is
 * published only when none is in use. A lease that has ended never lives again. So a holder that
 * reads for itself, from a mapping or by RDMA, knows that its bytes were good if a later USE is
 * accepted.
 */
#pragma once

#include "layout/layout.h"
#include "region/access.h"

#define RECENT_USES 16

struct tl_lease {
    uint64_t key;
    UT_hash_handle hh; /* until it is released, so that a refusal can say why */
    tl_layout *blocks;
    uint32_t rights;
    uint64_t most_uses;

    tl_lease_state outcome;
    unsigned accesses_in_use;
    uint64_t uses;
    uint64_t recent_uses[RECENT_USES]; /* a USE is sent again if its path is lost */
    int64_t expires_at;
    struct timer expiry;
    struct queue_entry *queue_entries;
    uint8_t ticket[TL_TICKET_SIZE];
};

static inline bool lease_has_ended(const tl_lease *lease)
{
    return lease->outcome != TL_LEASE_LIVE && !lease->accesses_in_use;
}

/* A reference to the blocks of one of the agent's leases, or NULL. Called without the lock. */
tl_layout *lease_hold_blocks(tl_agent *agent, uint64_t key);

/* Finds the lease, if it lives and has those rights. */
enum refusal lease_find(tl_agent *agent, uint64_t key, uint32_t rights, tl_lease **lease);

/* Turns ranges of the lease with that key and those blocks into the pieces that they stand for.
 * False if one is outside it, has another key, or makes too many. */
bool lease_translate(uint64_t key, const tl_layout *blocks, struct pieces *pieces);

/* A holder's transfer has moved all its data; if `by_map`, then through whichever regions its
 * metadata has at the map's addresses. */
enum refusal lease_count_use(tl_agent *agent, uint64_t key, uint64_t use, bool by_map);

/* Publishes the outcome, if there is one and no access is in use. */
void lease_settle(tl_lease *lease);

/* The agent has no lanes by now. */
void leases_close_all(tl_agent *agent);
