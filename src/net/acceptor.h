/* Listens on each allowed transport, and admits those who show the client token. Until then a
 * connection gets a few hundred bytes and a few seconds, and no further descriptor or ring. */
#pragma once

#include "net/net.h"

/* Fills in the addresses of the agent's contact. Drops the lock. Stop the acceptor even if this
 * fails. */
tl_status acceptor_start(struct net *net);
/* Drops the lock. */
void acceptor_stop(struct net *net);
void acceptor_describe(const struct net *net, size_t transport, tl_transport_info *info);

/* Remembers how many notifications a closed lane 0 had queued, for its dialler's next attempt. */
void acceptor_keep_receipt(struct net *net, const struct hello *hello, uint64_t queued);
