/* A peer is what the agent has been told about one incarnation of another agent. The agent is also
 * its own peer, so that local and remote memory are described in the same way.
 *
 * A peer's region table is advice, for early errors. Only the owner's table decides an access.
 */
#pragma once

#include "agent/agent.h"

struct metadata;

struct tl_peer {
    atomic_uint references;
    tl_agent *agent;
    enum { PEER_CURRENT, PEER_REMOVED, PEER_REPLACED } state;
    struct session *session;      /* NULL unless current */
    struct region_table *regions; /* `loaded`, or the agent's own */
    struct region_table loaded;
    uint64_t full_snapshot; /* of the newest full metadata; older metadata has nothing to add */
    size_t unswept;         /* regions and gaps that have come since the table was last swept */
    struct heard_gaps gaps;
    bool is_store;
    struct store *store;         /* NULL once that is closed */
    struct metrics_row *metrics; /* a cache, good while the peer is current */
    UT_hash_handle hh;
    uintptr_t unlisted_key[2]; /* in place of the name; no name begins with a zero */
    char name[TL_MAX_NAME + 1];
};

tl_status peer_create_self(tl_agent *agent);
/* The store owns the handle until peer_end_store(). NULL without memory. */
tl_peer *peer_create_for_store(tl_agent *agent, struct store *store, const char *name);
void peer_end_store(tl_peer *peer);
void peers_remove_all(tl_agent *agent);

/* Makes a peer that the agent's table owns. Unless it is listed, no name finds it. */
tl_status peer_insert(tl_agent *agent, struct metadata *metadata, bool is_listed, tl_peer **result);
/* Takes a current peer out of the agent's table. If it was `replaced`, its live transfers fail. */
void peer_forget(tl_peer *peer, bool replaced);

/* peer_regions.c */
/* Takes the regions that it keeps out of the metadata. */
tl_status peer_merge_regions(tl_peer *peer, struct metadata *metadata);

/* peer_loading.c. These three take metadata, and are called without the lock. */

/* tl_peer_add(), but `result` may be NULL. */
tl_status peer_add(tl_agent *agent, const void *bytes, size_t size, tl_peer **result);
/* Gives a new peer that no name finds, and so no other incarnation replaces. Its link is never
 * shed. Remove it after use.
 */
tl_status peer_add_unlisted(tl_agent *agent, const void *bytes, size_t size, tl_peer **result);
/* Removes the incarnation that made the metadata, if it is a current peer. */
tl_status peer_withdraw(tl_agent *agent, const void *bytes, size_t size);

/* Fails unless the peer is current. */
tl_status peer_check(const tl_peer *peer);

/* Takes the agent's lock if the agent is open and the peer is current. */
tl_status peer_enter(tl_peer *peer);

tl_peer *peer_hold(tl_peer *peer);

static inline bool peer_is_self(const tl_peer *peer)
{
    return peer->regions != &peer->loaded;
}
