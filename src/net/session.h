/* The agent's link to one incarnation of a peer, with the transfers that depend on it.
 *
 * Lane 0 is dialled on the first post, and carries notifications and small transfers. More lanes,
 * the streams, are dialled for large transfers, on each path; while none can be had, lane 0 carries
 * those too. When lane 0 is lost and no other path is left, or when a lane stalls, the session's
 * transfers fail, and the next post starts a new attempt. A session outlives its peer a little,
 * because some clients remove and add a peer around every transfer.
 */
#pragma once

#include "loop/watchdog.h"
#include "net/lane.h"
#include "net/paths.h"

struct session {
    struct endpoint endpoint;
    struct outbox outbox;
    struct net *net;
    struct context *context;
    UT_hash_handle hh;
    unsigned peers;
    struct contact contact;
    bool is_own; /* it leads to the agent itself, whose notifications take no link */
    bool
        is_watched; /* someone takes the loss of the link for the peer's death, so it is not shed */

    uint64_t attempt;
    const tl_transport *transport;
    struct paths paths;
    tl_peer_state state;
    unsigned lane_count; /* `dials` and `initiators` hold nothing from this index on */
    struct dial *dials[MAX_LANES];
    struct initiator *initiators[MAX_LANES];
    int64_t streamless_time;  /* for which a large transfer has had no stream */
    int64_t streams_retry_at; /* after a stream could not be had on a path that works */
    int64_t stream_lost_at;   /* 0 unless a stream was lost with work on it, and lane 0 was not */
    bool lacks_streams;       /* so lane 0 carries large transfers too */
    bool resumes_quietly; /* the new attempt is for a change of transport, and no path was lost */
    char explanation[TL_MAX_MESSAGE + 1]; /* why the link failed, or is not a faster one */

    size_t bulk_count;
    tl_transfer *connecting;    /* waiting for the link, to be given an executor */
    tl_transfer *small, *large; /* waiting for room on a lane */
    struct unacknowledged unacknowledged;

    struct watchdog watchdog; /* ticks while there is work, or the session waits to be dropped */
    int64_t unused_time;

    uint8_t address_bytes[]; /* the contact's */
};

extern const struct endpoint_ops session_endpoint_ops;
extern const struct executor_ops connector_ops;

/* Returns NULL if the endpoint is something else than a session. */
static inline struct session *session_of(const struct endpoint *endpoint)
{
    return endpoint->ops == &session_endpoint_ops ? CONTAINER_OF(endpoint, struct session, endpoint)
                                                  : NULL;
}

/* Whether a failed WRITE may still land. On several lanes it could overtake a newer one. */
static inline bool session_has_orphaned_writes(const struct session *session)
{
    return session->endpoint.outbox->orphaned_writes;
}

/* The lowest lane that carries large transfers. */
static inline unsigned session_first_stream(const struct session *session)
{
    return session->transport->needs_control_stream;
}

/* Finds or makes the session, for one more peer. NULL without memory. */
struct session *session_hold(struct net *net, const struct contact *contact);
void session_drop(struct session *session);
/* Makes a lost session idle again, because its metadata has been loaded afresh. */
void session_renew(struct session *session);

/* Queues a transfer for the lanes, which make its requests with `payload`, and dials what it needs.
 * Returns the task that is likely to send first, or NULL. */
struct task *session_enqueue(struct session *session, tl_transfer *transfer,
                             const struct payload *payload);
/* Wakes the lanes that have something to send. */
void session_wake_lanes(struct session *session);
/* Adds a reason to the explanation, unless that has it. */
void session_explain(struct session *session, const char *reason);

/* Makes a lane of a connection that has been dialled. Takes the connection on success. */
tl_status session_add_lane(struct session *session, struct connection *connection);
/* Follows session_add_lane() for lane 0. */
void session_connected(struct session *session);
/* Dials a connected session afresh, and offers the transfer to its executor again afterwards.
 * False, with no effect, while a request is unanswered that could not be sent again. */
bool session_reconnect(struct session *session, tl_transfer *transfer);
/* Closes a lane that awaits nothing, unless the session needs it. Lane 0 goes last. */
bool session_close_idle_lane(struct session *session, unsigned lane);
void session_close_lane(struct session *session, unsigned lane);
void session_close_lanes(struct session *session);
void session_lane_lost(struct session *session, unsigned lane, tl_status status,
                       const char *reason);

/* Closes the lanes and fails every transfer that needs them. The format gives the cause. */
PRINTF_LIKE(3)
void session_fail(struct session *session, tl_status status, const char *format, ...);

/* Asks every peer to acknowledge the notifications that it has received. */
void sessions_request_acks(struct net *net);
void sessions_close_all(struct net *net);

/* ---- streams.c ---- */

/* Whether that lane takes requests of the large transfer. */
bool session_lane_carries(const struct session *session, unsigned lane,
                          const tl_transfer *transfer);
/* Dials the streams that the transfer could use, and does without those that cannot be had. */
void session_dial_streams_for(struct session *session, const tl_transfer *transfer);
/* Dials a stream on each path that has none, so that the peer can be heard there. */
void session_dial_every_path(struct session *session);
/* The lane has passed its probe, or needs none. */
void session_lane_ready(struct session *session, unsigned lane);
/* A lane other than 0 could not be dialled. */
void session_dial_failed(struct session *session, unsigned lane, tl_status status);
/* A lane other than 0 has hung up. False if the session cannot go on without it. */
bool session_stream_lost(struct session *session, unsigned lane, const char *reason);
/* For the watchdog: restarts after a lost stream, and dials streams that are missing. */
void session_check_streams(struct session *session, int64_t elapsed);
