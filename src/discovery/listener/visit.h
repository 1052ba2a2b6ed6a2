/* One caller at the listener: a handshake if there is a secret, one request, and one reply.
 *
 * Nothing is read from a stranger but the handshake, and nothing is allocated on its word.
 */
#pragma once

#include "agent/service.h"
#include "discovery/listener/channel.h"
#include "discovery/listener/messages.h"

/* What a listener's visits share. */
struct host {
    tl_agent *agent;
    tl_listener ports;
    size_t content_bytes; /* held by all visits together */
    int loaded_flag;      /* raised when a visit's loader has finished */
};

struct visit {
    struct visit *prev, *next;
    struct host *host;
    struct channel channel;
    enum { VISIT_STRANGER, VISIT_ENVELOPE, VISIT_CONTENT, VISIT_LOADING, VISIT_REPLY } stage;
    int64_t deadline;
    char caller[ADDRESS_TEXT_SIZE];

    struct envelope request;
    uint8_t envelope[ENVELOPE_SIZE];
    void *content; /* the request's, and then the reply's */
    size_t content_size;
    struct iovec parts[2];
    tl_vector rest; /* of what this stage moves */

    /* Loading metadata may have to ask two incarnations which is alive, and that takes seconds. So
     * a thread does it, and alone uses the next two fields until it sets `is_loaded`. */
    pthread_t loader;
    tl_status outcome;
    char *failure;
    atomic_bool is_loaded;
};

/* Takes the socket, even if it gives NULL for lack of memory. A caller that is not trusted yet has
 * to show the secret. */
struct visit *visit_begin(struct host *host, int socket, bool is_trusted);

/* Does what can be done without waiting. False once the visit is over. One that is loading must
 * have `is_loaded` set. */
bool visit_advance(struct visit *visit);

/* Waits for the loader, if there is one. */
void visit_end(struct visit *visit);
