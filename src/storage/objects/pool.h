/* A store's pool of kept HTTP connections.
 *
 * A worker takes a connection for each attempt. So when the process is short of descriptors, the
 * workers take turns with the connections that exist.
 */
#pragma once

#include "exchange.h"

struct connection {
    struct connection *next;
    struct http_client http;
    struct exchange exchange;
};

void pool_init(struct pool *pool);
void pool_destroy(struct pool *pool);

/* An idle connection or a new one; NULL if out of memory or descriptors. A worker that `has_waited`
 * in pool_wait() goes before the others. */
struct connection *pool_take(struct store *store, bool has_waited);
/* Ends the request, if there is one, and makes the connection idle. A full pool closes it. */
void pool_put(struct store *store, struct connection *connection);
/* Sleeps briefly, or until a connection becomes idle. */
void pool_wait(struct store *store);
void connection_close(struct connection *connection);
