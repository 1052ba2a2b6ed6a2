/* etcd's JSON gateway as one service: endpoints, failover, the user's token, and etcd's errors. */
#pragma once

#include "exchange.h"

#include <pthread.h>

#define MAX_ENDPOINTS 16
#define MAX_IDLE 4
#define URL_SIZE 300

struct client {
    struct client_setup setup;
    struct endpoint {
        char url[URL_SIZE];
        char failure[512]; /* the latest error; guarded by the lock */
    } endpoints[MAX_ENDPOINTS];
    size_t endpoint_count;
    json_t *credentials; /* NULL without a user */

    pthread_mutex_t lock;
    size_t current; /* the endpoint that answered last */
    char *token;
    struct exchange *idle[MAX_IDLE];
    size_t idle_count;
};

struct query {
    const char *path;
    json_t *body; /* the call frees it; NULL fails as out of memory */
    json_t *reply;
    size_t endpoint; /* the index of the one that answered */
};

/* Fills the client's endpoints from its setup. */
tl_status endpoints_parse(struct client *client);

tl_status gateway_open(const struct client_setup *setup, struct client **client);
void gateway_close(struct client *client);

/* Tries each endpoint at most once. On success, the caller frees the reply. A missing lease is
 * TL_ERR_STALE, and a lease that exists already is TL_ERR_BUSY. */
tl_status gateway_call(struct client *client, const struct limits *limits, struct query *query);
/* As gateway_call(), but only at the query's endpoint. */
tl_status gateway_call_at(struct client *client, const struct limits *limits, struct query *query);

/* Starts a request with the user's token, and leaves the body to the caller. */
tl_status gateway_begin(struct client *client, struct exchange *exchange,
                        const struct query *query);

/* Turns an error in a reply into a status, and a streamed reply into its "result". */
tl_status gateway_unwrap(json_t **reply);

/* Base64, in which etcd's JSON carries bytes. Both give NULL if out of memory, and decoding also
 * for a malformed text. */
json_t *gateway_encode(const void *bytes, size_t size);
void *gateway_decode(const json_t *text, size_t *size);
