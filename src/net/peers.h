/* The peers that are agents: loading their metadata, and the table that finds them by name. */
#pragma once

#include "net/net.h"

tl_status peers_add_self(struct net *net);
void peers_remove_all(struct net *net);

/* The rest are called without the lock. */

/* tl_peer_find(), and tl_peer_add() with a `result` that may be NULL. */
tl_status peers_find(struct net *net, const char *name, tl_peer **result);
tl_status peers_add(struct net *net, const void *metadata, size_t size, tl_peer **result);
/* Makes a new peer that no name finds, and that no other incarnation therefore replaces. Its link
 * is never shed. Remove it after use. */
tl_status peers_add_unlisted(struct net *net, const void *metadata, size_t size, tl_peer **result);
/* Removes the incarnation that made the metadata, if that is a current peer. */
tl_status peers_withdraw(struct net *net, const void *metadata, size_t size);
