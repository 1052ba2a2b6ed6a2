/* One caller at the listener: a handshake if there is a secret, one request, and one reply.
 *
 * Nothing is read from a stranger but the handshake, and nothing is allocated on its word.
 */
#pragma once

#include "core/agent.h"
#include "discovery/listener/channel.h"
#include "discovery/listener/messages.h"

/* What a listener's visits share. */
struct host {
    tl_agent *agent;
    tl_listener ports;
    size_t content_bytes; /* held by all visits together */
};

struct visit {
    struct visit *prev, *next;
    struct host *host;
    struct channel channel;
    enum { VISIT_STRANGER, VISIT_ENVELOPE, VISIT_CONTENT, VISIT_REPLY } stage;
    int64_t deadline;
    char caller[ADDRESS_TEXT_SIZE];

    struct envelope request;
    uint8_t envelope[ENVELOPE_SIZE];
    void *content; /* the request's, and then the reply's */
    size_t content_size;
    struct iovec parts[2];
    tl_vector rest; /* of what this stage moves */
};

/* Takes the socket, even if it gives NULL for lack of memory. A caller that is not trusted yet has
 * to show the secret. */
struct visit *visit_begin(struct host *host, int socket, bool is_trusted);

/* Does what can be done without waiting. False once the visit is over. */
bool visit_advance(struct visit *visit);

void visit_end(struct visit *visit);
