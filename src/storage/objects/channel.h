/* libcurl's handles for one kept connection, and the store's pool of them.
 *
 * A worker takes a channel for each attempt. So when the process is short of descriptors, the
 * workers take turns with the channels that there are.
 */
#pragma once

#include "exchange.h"

struct channel {
    struct channel *next;
    struct http_client http;
    struct exchange exchange;
};

void pool_init(struct pool *pool);
void pool_destroy(struct pool *pool);

/* An idle channel or a new one; NULL if out of memory or descriptors. A worker that `has_waited`
 * for one goes before the others. */
struct channel *channel_take(struct store *store, bool has_waited);
/* Ends the request, if there is one, and keeps the rest for the next. */
void channel_give_back(struct store *store, struct channel *channel);
/* Sleeps briefly, or until a channel is given back. */
void channel_await(struct store *store);
void channel_close(struct channel *channel);
