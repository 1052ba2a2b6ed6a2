/* A peer is the other side of a transfer: one incarnation of another agent, or a store. The agent
 * is also its own peer, so that local and remote memory are described in the same way.
 *
 * Another agent's region table here is advice, for early errors. Only that agent decides an access.
 */
#pragma once

#include "layout/layout.h"
#include "region/metadata.h"
#include "transfer/dispatcher.h"
#include "wire/ticket.h"

/* What differs between kinds of peers. */
struct peer_ops {
    bool has_addresses; /* else each block has to name its region */
    bool has_inbox;     /* else its notifications come to the agent itself */
    /* Sets the error for a use of a peer that is not current, and returns its status. */
    tl_status (*gone_error)(const tl_peer *peer);
    /* The next two are for a peer that has an endpoint. Removing may drop the lock. */
    void (*describe)(const tl_peer *peer, tl_peer_info *info);
    void (*remove)(tl_peer *peer);
};

struct tl_peer {
    struct owner owner;
    const struct peer_ops *ops;
    struct context *context;
    struct registry *registry;
    struct dispatcher *dispatcher;
    enum { PEER_CURRENT, PEER_REMOVED, PEER_REPLACED } state;
    struct endpoint *endpoint;    /* NULL once detached */
    struct region_table *regions; /* `loaded`, or the agent's own */
    struct region_table loaded;
    uint64_t full_snapshot; /* of the newest full metadata; older metadata has nothing to add */
    size_t unswept;         /* regions and gaps that have come since the table was last swept */
    struct heard_gaps gaps;
    struct counters_row *counters; /* a cache, good while the peer is current */
    UT_hash_handle hh;
    uintptr_t unlisted_key[2]; /* in place of the name; no name begins with a zero */
    uint8_t incarnation[TL_INCARNATION_SIZE];
    char name[TL_MAX_NAME + 1];
};

/* Returns a current peer with one reference and no regions, or NULL without memory. */
tl_peer *peer_new(struct dispatcher *dispatcher, const struct peer_ops *ops,
                  struct endpoint *endpoint, const char *name);
/* Marks the peer as removed, and forgets its endpoint and its regions. */
void peer_detach(tl_peer *peer);

/* Fails unless the peer is current. */
tl_status peer_check(const tl_peer *peer);
/* Takes the lock if the agent is open and the peer is current. */
tl_status peer_enter(tl_peer *peer);

static inline tl_peer *peer_hold(tl_peer *peer)
{
    owner_hold(&peer->owner);
    return peer;
}

static inline bool peer_is_self(const tl_peer *peer)
{
    return peer->regions != &peer->loaded;
}

static inline tl_peer *layout_peer(const tl_layout *layout)
{
    return CONTAINER_OF(layout->owner, tl_peer, owner);
}

/* peer_regions.c: moves the regions that are news out of the metadata, into the peer's table. */
tl_status peer_merge_regions(tl_peer *peer, struct metadata *metadata);

/* The next two are called without the lock. */

/* lease_calls.c: decodes a ticket, and checks that it is this peer's. */
tl_status ticket_read(tl_peer *owner, const void *bytes, size_t size, struct ticket *ticket);
/* layout_build.c: names blocks by address, but each run must lie within one region, so the time
 * taken follows the number of runs. */
tl_status layout_create_unsplit(tl_peer *owner, const tl_run *runs, size_t count,
                                tl_layout **layout);
