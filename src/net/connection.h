/* A socket and all that is built on it: the TLS session, the stream, and a lane's buffers. A dial
 * or the acceptor runs the handshake on it, and then hands it to a lane.
 *
 * Making and freeing those parts can block, so it happens without the agent's lock. Only the task
 * that owns a connection touches it, and a task is never destroyed while it runs.
 */
#pragma once

#include "net/net.h"

/* How often work that waits for a free descriptor tries again. */
#define DESCRIPTOR_RETRY (20 * MILLISECOND)

struct connection {
    struct cleanup cleanup;
    struct net *net;
    const tl_transport *transport;
    int socket;
    bool dialled, is_secured;
    tl_tls_link *tls; /* with `encrypt`; it comes first, so that the token is never seen */

    size_t received;
    uint8_t handshake[HELLO_SIZE];

    /* From connection_prepare(). */
    unsigned lane;
    struct loop *loop;
    tl_stream *stream;
    void *pages;
    size_t pages_size;

    bool stream_has_tls;
    tl_vector *last_frame; /* in `pages`; sent as it closes, if there is room */
};

/* Takes the socket, which is from FD_OPEN, and closes it if there is no memory. */
struct connection *connection_new(struct net *net, const tl_transport *transport, int socket,
                                  bool dialled);

/* How a TCP connect() has gone: TL_OK, TL_PENDING, or TL_ERR_UNREACHABLE with errno. */
tl_status connection_check(const struct connection *connection);

/* The next two are called without the lock. Each gives TL_PENDING until an event on the socket lets
 * it go on. Errors: TL_ERR_UNREACHABLE, and TL_ERR_DENIED for a different secret. */

/* Sends a message that a new socket has room for. */
tl_status connection_send(struct connection *connection, const void *bytes, size_t size);
/* Receives until `handshake` holds that many bytes. */
tl_status connection_receive(struct connection *connection, size_t size);

/* Once the other end has been checked: makes the stream and the pages for that lane, and finds its
 * loop. Drops the lock. After TL_ERR_SYSTEM, errno has the cause. */
tl_status connection_prepare(struct connection *connection, unsigned lane, size_t pages_size);

/* Withdraws what the other end may map or read, at once, and leaves the rest to a cleanup. Ignores
 * NULL. */
void connection_close(struct connection *connection);

/* How many connections the process has, and how many it aims to stay within: half of its
 * descriptors. */
long connections_count(void);
long connections_budget(void);
