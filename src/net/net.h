/* An agent's links: it listens, dials, and carries requests and notifications on lanes.
 *
 * This layer knows the order of frames, and nothing of how data is laid out in them. An executor
 * that uses links registers a protocol for its frames, gives each transfer a payload (initiator.h),
 * and may keep state of its own on a lane (lane.h).
 */
#pragma once

#include "transfer/executor.h"

struct lane;
struct session;

struct frame_handler {
    enum frame_type type;
    bool is_from_target;
    bool is_unordered; /* it gets no DONE, so it may be read while an extension owes some */
    /* Called once the body is in. If a payload follows, points `lane->in->access` at its place.
     * Returns NULL, or how the peer has broken the protocol. May drop the lock. */
    const char *(*arrived)(struct lane *lane, const struct frame *frame, struct reader *body);
    /* Optional. Called once the payload is in too. May drop the lock. */
    void (*received)(struct lane *lane, const struct frame *frame);
    /* Optional. Whether the extension that owes answers has room for this request too. */
    bool (*has_room)(const struct lane *lane);
};

struct protocol {
    const struct protocol_ops *ops;
    struct protocol *next;
};

/* Every call is optional. */
struct protocol_ops {
    const struct frame_handler *handlers; /* ends with a type of 0 */
    /* Lane 0 is up, for the first time or after a lost path. May fail the session. */
    void (*connected)(struct protocol *protocol, struct session *session);
    /* The session has failed its transfers, and closed its lanes. */
    void (*disconnected)(struct protocol *protocol, struct session *session);
    /* One of the session's transfers has succeeded, on whichever executor. */
    void (*succeeded)(struct protocol *protocol, struct session *session,
                      const tl_transfer *transfer);
    /* The name of what carries the session's data beside its lanes, or NULL. */
    const char *(*transport_name)(struct protocol *protocol, const struct session *session);
    /* Takes over a descriptor that a peer has passed. Only one protocol has this call. */
    void (*socket_passed)(struct protocol *protocol, int socket);
};

/* A transport that takes a connection of another over after the handshake, if both ends have it. */
struct upgrade {
    tl_transport transport;
    const tl_transport *base;
    uint8_t code; /* not 0, and equal at ends that suit each other */

    /* Whether to ask for the upgrade on the session's lane 0. Its other lanes follow that one. */
    bool (*suits)(struct upgrade *upgrade, const struct session *session);
    /* These two bracket an upgraded lane's life. `session` is NULL at a target. */
    void (*attach)(struct upgrade *upgrade, struct lane *lane, const struct session *session);
    void (*detach)(tl_stream *stream);
    /* Called at each tick while an initiator's peer owes an answer, and is silent. */
    void (*probe)(tl_stream *stream);
    /* An initiator's stream has ended with TL_ERR_UNREACHABLE, though its peer runs. The session
     * starts a new attempt afterwards. */
    void (*failed)(struct upgrade *upgrade, struct session *session, tl_stream *stream,
                   const char *reason);
};

struct net {
    struct context *context;
    struct registry *registry;
    struct dispatcher *dispatcher;
    struct contact contact;
    tl_site site;
    uint8_t
        alias[TL_INCARNATION_SIZE]; /* the agent dials itself as this, which no peer can guess */
    uint64_t use_seed;

    /* Holds transfers until their session is up, since the link decides which executor suits. */
    struct executor connector;
    struct protocol *protocols;
    struct upgrade *upgrade; /* or NULL */
    const struct frame_handler *handlers[FRAME_TYPES];
    const struct payload *host_payload; /* for executors whose transfers have some host memory */

    struct session *sessions; /* by identity */
    uint64_t last_attempt;    /* numbers the dials, so that a target knows which is newer */
    struct acceptor *acceptor;
    struct lane *lanes;
    size_t target_count;
    struct timer shedding;
    bool lacks_descriptors; /* since that timer last fired */
};

static inline bool net_is_upgrade(const struct net *net, const tl_transport *transport)
{
    return net->upgrade && transport == &net->upgrade->transport;
}

/* Sets up zeroed memory, once the options have been read. */
void net_init(struct net *net, struct dispatcher *dispatcher);
void net_add_protocol(struct net *net, struct protocol *protocol);
/* Returns the registered protocol that has these calls. */
struct protocol *net_protocol(const struct net *net, const struct protocol_ops *ops);

/* Gives the agent its identity, listens, and makes the agent its own peer. */
tl_status net_start(struct net *net);
/* Fails what depends on a link, and returns when no lane is left. Drops the lock. */
void net_close(struct net *net);
