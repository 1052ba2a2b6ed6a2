/* A store's pool of kept HTTP connections, and the attempt that each carries.
 *
 * A worker takes a connection for each attempt. So when the process is short of descriptors, the
 * workers take turns with the connections that exist.
 */
#pragma once

#include "http.h"

/* A position in scattered memory. The parts are left as they are, for the next attempt. */
struct cursor {
    const struct iovec *part;
    size_t offset;
    bool is_file_backed;
};

/* Zeroed once the request is left unacknowledged: the callbacks then send and store nothing. */
struct exchange {
    tl_job *job;
    struct request *request;
    struct reply *reply;
    struct cursor cursor;
    uint64_t sent;
    uint64_t events; /* grows whenever bytes move */
    bool is_range_checked;
    struct checksum checksum; /* of a download, if the reply states one for exactly its bytes */
    enum outcome stop_reason; /* why a callback stopped the attempt; otherwise ANSWERED */
};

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

/* exchange.c: the callbacks through which libcurl moves one attempt's bytes. */
void reply_clear(struct reply *reply);
void exchange_attach(struct exchange *exchange, CURL *easy);
/* Sets the request's checksum to that of its upload. False if the job has ended. */
bool exchange_sum_upload(tl_job *job, struct request *request);
/* The outcome of a download whose body has ended. */
enum outcome exchange_finish_download(struct exchange *exchange);
