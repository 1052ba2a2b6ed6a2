/* One HTTP request at a time on libcurl, whose reply is read as lines of JSON.
 *
 * Requests hold passwords and metadata, so they follow no redirect and go through no proxy.
 */
#pragma once

#include "discovery/directory/client.h"

#include <jansson.h>

#define NO_GATEWAY                                                                               \
    "; Towline needs etcd's JSON gateway, so set --enable-grpc-gateway=true (in a config file, " \
    "enable-grpc-gateway: true), and use the port of --listen-client-http-urls if etcd has that"

struct exchange;

/* The setup must outlive the exchange. After a failure, a retry may succeed. */
tl_status exchange_create(const struct client_setup *setup, struct exchange **exchange);
void exchange_destroy(struct exchange *exchange);

/* Abandons any earlier request. `token` may be NULL. */
tl_status exchange_begin(struct exchange *exchange, const char *endpoint, const char *path,
                         const char *token, const json_t *body);

/* The next line of the reply. Gives TL_PENDING at the deadline, TL_ERR_CANCELLED at other limits,
 * TL_ERR_DENIED if TLS was refused, and TL_ERR_UNREACHABLE for the endpoint's other failures. */
tl_status exchange_next(struct exchange *exchange, const struct limits *limits, json_t **line);

/* As exchange_next(), for a whole reply. Also gives TL_PENDING after the setup's `silence`. */
tl_status exchange_finish(struct exchange *exchange, const struct limits *limits, json_t **reply);
