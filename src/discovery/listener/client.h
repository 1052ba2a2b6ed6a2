/* One caller at the listener: a handshake if there is a secret, one request, and one reply.
 *
 * Nothing is read or allocated for a request until the client is authenticated.
 */
#pragma once

#include "discovery/listener/channel.h"
#include "discovery/listener/messages.h"

/* What a listener's clients share. */
struct listener_shared {
    tl_agent *agent;
    tl_listener ports;
    size_t content_bytes; /* held by all clients together */
    int loaded_flag;      /* raised when a client's loader has finished */
};

struct listener_client {
    struct listener_client *prev, *next;
    struct listener_shared *shared;
    struct channel channel;
    enum { CLIENT_HANDSHAKE, CLIENT_HEADER, CLIENT_CONTENT, CLIENT_LOADING, CLIENT_REPLY } stage;
    int64_t deadline;
    char caller[ADDRESS_TEXT_SIZE];

    struct message_header request;
    uint8_t header[MESSAGE_HEADER_SIZE];
    void *content; /* the request's, and then the reply's */
    size_t content_size;
    struct iovec parts[2];
    tl_vector remaining; /* the bytes that this stage has yet to move */

    /* Loading metadata may have to ask two incarnations which is alive, and that takes seconds. So
     * a thread does it, and alone uses the next two fields until it sets `is_loaded`. */
    pthread_t loader;
    tl_status outcome;
    char *failure;
    atomic_bool is_loaded;
};

/* Takes the socket, even if it gives NULL for lack of memory. A caller that is not trusted yet has
 * to show the secret. */
struct listener_client *listener_client_open(struct listener_shared *shared, int socket,
                                             bool is_trusted);

/* Does what it can without blocking. False once the client is to be closed. In CLIENT_LOADING, call
 * it only after `is_loaded` is set. */
bool listener_client_advance(struct listener_client *client);

/* Waits for the loader, if there is one. */
void listener_client_close(struct listener_client *client);
