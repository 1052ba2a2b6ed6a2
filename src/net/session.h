/* The agent's connection to one incarnation of a peer, with the transfers that wait for it.
 *
 * Lane 0 is dialled on the first post, and carries notifications and small transfers. More lanes,
 * the streams, are dialled for large transfers, on each path; while none can be had, lane 0 carries
 * those too. When lane 0 is lost and no other path is left, or when a lane stalls, every transfer
 * that needs the link fails, and the next post starts a new attempt. A session outlives its peer a
 * little, because some clients remove and add a peer around every transfer.
 */
#pragma once

#include "loop/watchdog.h"
#include "net/lane.h"
#include "net/paths.h"
#include "transfer/transfer.h"

struct session {
    tl_agent *agent;
    UT_hash_handle hh;
    unsigned peers;
    struct contact contact;
    /* The agent's session with itself also holds copies, groups and stores' transfers. Those, and
     * its notifications, never use its link. */
    bool is_own;
    /* Someone takes the loss of its link for the peer's death, so it is not shed. */
    bool is_watched;
    struct task own_delivery;

    uint64_t attempt;
    const tl_transport *transport;
    struct paths paths;
    tl_peer_state state;
    unsigned lane_count; /* the next two hold nothing from here on */
    struct dial *dials[MAX_LANES];
    struct initiator *initiators[MAX_LANES];
    int64_t streamless_time;  /* for which a large transfer has had no stream */
    int64_t streams_retry_at; /* after one could not be had on a path that works */
    int64_t stream_lost_at;   /* 0 unless one was lost with work on it, and lane 0 was not */
    struct rdma_link *rdma;   /* while it is connected, if data is to go that way */
    char explanation[TL_MAX_MESSAGE + 1];
    char staging_reason[MAX_REASON + 1];
    bool has_reported_staging;
    bool lacks_streams; /* so lane 0 carries large transfers too */

    tl_transfer *live;
    size_t bulk_count;
    tl_transfer *small, *large; /* lines of transfers with bytes left to cut */
    struct notification *notifications;
    size_t notifications_weight;
    struct unacknowledged unacknowledged;
    int64_t refused_at; /* 0 unless the peer refused our latest unattended notification */
    /* Requests of failed WRITEs that may still land. On several lanes they could overtake a newer
     * WRITE or a notification, so those wait. */
    unsigned orphaned_writes;

    struct watchdog watchdog; /* ticks while there is work, or the session waits to be dropped */
    int64_t unused_time;
};

/* Finds or makes the session. NULL without memory. */
struct session *session_hold(tl_agent *agent, const struct contact *contact);
/* Freshly loaded metadata makes a lost peer idle again. */
void session_renew(struct session *session);
void session_drop(struct session *session);

/* Makes a live transfer the session's to fail. */
void session_adopt(struct session *session, tl_transfer *transfer);
/* Unhooks a transfer that has its outcome. */
void session_forget(tl_transfer *transfer);
/* For callers: puts an adopted transfer in line, and gets it started. */
void session_submit(struct session *session, tl_transfer *transfer);
/* For a transfer that starts over on a link that is up. */
void session_resubmit(struct session *session, tl_transfer *transfer);
/* For callers: starts on what has been queued. May drop the lock. */
void session_nudge(struct session *session);

/* Queues a notification, and dials if need be. */
void session_queue_notification(struct session *session, struct notification *notification);

bool session_can_lend(const struct session *session, const tl_transfer *transfer);
/* Whether the destination's GPU will try to map the source. Only lane 0 carries such transfers. */
bool session_can_map(const struct session *session, const tl_transfer *transfer);
/* Counts a transfer that went without, and says why, once for each link. */
void session_report_staging(struct session *session);
void session_wake_lanes(struct session *session);

/* A dial has succeeded. Takes the connection on success. */
tl_status session_add_lane(struct session *session, struct connection *connection);
/* After that, for lane 0. */
void session_connected(struct session *session);
/* Closes a lane that awaits nothing, unless the session needs it. Lane 0 goes last. */
bool session_close_idle_lane(struct session *session, unsigned lane);
void session_close_lane(struct session *session, unsigned lane);
void session_close_lanes(struct session *session);
void session_lane_lost(struct session *session, unsigned lane, tl_status status,
                       const char *reason);

/* Closes the lanes and fails every live transfer that needs them. The format gives the cause. */
PRINTF_LIKE(3)
void session_fail(struct session *session, tl_status status, const char *format, ...);

/* Asks every peer to confirm the notifications that it has. */
void sessions_hurry(tl_agent *agent);
void sessions_close_all(tl_agent *agent);

/* ---- streams.c ---- */

/* Whether a lane helps with large transfers of this sort. */
bool session_lane_carries(const struct session *session, unsigned lane,
                          const tl_transfer *transfer);
unsigned session_first_stream(const struct session *session);
/* Dials what the transfer could use, and does without what cannot be had. */
void session_dial_streams_for(struct session *session, const tl_transfer *transfer);
/* The same for the large transfers in line. */
void session_dial_streams(struct session *session);
/* Dials a stream on each path that has none, so that the peer can be heard there. */
void session_dial_every_path(struct session *session);
/* The lane has passed its probe, or needs none. */
void session_lane_ready(struct session *session, unsigned lane);
/* A further lane could not be dialled. */
void session_dial_failed(struct session *session, unsigned lane, tl_status status);
/* A further lane has hung up. False if the session cannot go on without it. */
bool session_stream_lost(struct session *session, unsigned lane, const char *reason);
/* For the watchdog. */
void session_check_streams(struct session *session, int64_t elapsed);

/* ---- note.c ---- */

tl_status notification_check_size(size_t size);
tl_status session_make_notification(struct session *session, const void *message, size_t size,
                                    tl_transfer *transfer, struct notification **notification);
/* Takes a notification out of the session's queue. */
void session_unqueue_notification(struct session *session, struct notification *notification);
/* Frees a notification that is in no list, and has no transfer. */
void notification_free(tl_agent *agent, struct notification *notification);
/* These two end a notification that is in no list, and its transfer. They may free a detached one.
 */
void notification_confirm(struct session *session, struct notification *notification,
                          const char *transport);
void notification_refuse(struct session *session, struct notification *notification);

extern const struct task_ops own_delivery_ops;
/* Call when the agent's notifications to itself may be able to go on. */
void own_notifications_resume(tl_agent *agent);
