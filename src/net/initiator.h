/* The initiator's end of a lane. It takes work from its session whenever its stream has room, so a
 * faster lane takes more; and it matches answers to requests by their order. */
#pragma once

#include "net/rate_estimate.h"
#include "net/session.h"

#define WINDOW 256 /* requests */
/* A transfer of at most this size is latency-bound, and goes ahead of larger ones. */
#define SMALL_BYTES (16 * KIB)

struct request {
    tl_transfer *transfer; /* NULL once it has failed, which orphans the request */
    const struct payload *payload;
    struct byte_range range;
    void *job;       /* the payload's; if set, a lane extension gives the request back when lost */
    uint32_t weight; /* in the window */
    bool is_write;
    bool awaits_data; /* a DATA frame has to come before the DONE */
    bool streams;     /* bulk data, in the stream itself */
    bool goes_alone;  /* no other request is issued until it has been answered */
    bool was_lent;
    uint8_t refusal; /* the payload's own, of data that did arrive */
};

/* How a transfer's requests are made, and their answers taken in. */
struct payload {
    bool is_control;      /* its requests carry no bytes of the transfer, and count as small */
    bool is_one_copy;     /* its bytes bypass the stream, so only one end does any work */
    bool needs_lane_zero; /* no other lane takes its requests */
    bool is_at_most_once; /* a lost request must not be sent again */

    /* Optional. Whether the lane has what `send` needs, apart from room in the window. */
    bool (*may_send)(const struct initiator *initiator, const tl_transfer *transfer);
    /* Makes the transfer's next request. It may instead fail the transfer, or drop the lock. */
    void (*send)(struct initiator *initiator, tl_transfer *transfer);
    /* Optional. The window is full and nothing is arriving: moves bytes by other means, if it can.
     */
    bool (*work_ahead)(struct initiator *initiator, tl_transfer *transfer);
    /* Optional. The request's frame is in the stream. */
    void (*sent)(struct initiator *initiator, struct request *request);
    /* As `arrived` of a frame handler, for the DATA frame that the request awaits. */
    const char *(*receive)(struct initiator *initiator, struct request *request,
                           const struct frame *frame, struct reader *body);
    /* Takes the request's DONE, whose body says `reason`. May drop the lock. */
    void (*finish)(struct initiator *initiator, const struct request *request,
                   const struct frame *frame, const char *reason);
};

struct initiator {
    struct lane lane;
    struct session *session;
    unsigned number;

    /* A request is issued when its frame starts, and can be answered once its frame is sent. */
    uint64_t issued, sent, answered;
    uint64_t bytes_unanswered;
    unsigned small_streak;
    bool extension_went_last;

    struct notification *notifications; /* sent or being sent, and not acknowledged */
    uint64_t notifications_issued, notifications_sent, notifications_confirmed;
    size_t notification_bytes;
    enum { PING_NONE, PING_DUE, PING_SENT } ping;

    bool is_probing;   /* it takes no work until a PING has shown that the lane works */
    bool was_answered; /* since the paths were last checked */
    int64_t silent_time;
    int64_t silent_alone; /* how much of that the peer was answering on another path */
    unsigned down_checks; /* in a row */
    struct rate_estimate rate;
};

static inline struct initiator *initiator_of(const struct lane *lane)
{
    return CONTAINER_OF(lane, struct initiator, lane);
}

static inline struct request *request_at(const struct initiator *initiator, uint64_t number)
{
    return (struct request *)initiator->lane.role_space + number % WINDOW;
}

static inline bool initiator_measures_rate(const struct initiator *initiator)
{
    return initiator->session->paths.count > 1 || initiator->lane.long_round_trip ||
           (initiator->number && session_first_stream(initiator->session));
}

/* ---- For payloads ---- */

/* Whether the lane may issue a request of the transfer, whatever its size. */
bool initiator_may_issue(const struct initiator *initiator, const tl_transfer *transfer);
/* The most bytes that one request of the transfer should carry through the stream. */
uint64_t initiator_request_limit(const struct initiator *initiator, const tl_transfer *transfer);
/* Adds a request to the window. Its frame starts in the same step. */
void initiator_issue(struct initiator *initiator, struct request request);
/* Queues the transfer again for a range whose request was lost, or fails it. */
void initiator_give_back(struct initiator *initiator, tl_transfer *transfer,
                         struct byte_range range);

/* lease_use.c */
extern const struct payload lease_use_payload;

/* ---- For the session ---- */

/* connection_prepare(), with an initiator's size. */
tl_status initiator_prepare(struct connection *connection, unsigned lane);
/* Takes the connection on success. A probe shows that the target serves the lane, and that its path
 * carries large packets. */
tl_status initiator_open(struct session *session, struct connection *connection, bool probes,
                         struct initiator **result);
void initiator_wake_if_useful(struct initiator *initiator);
/* The answers to this transfer's requests will be read, and ignored. */
void initiator_orphan(struct initiator *initiator, const tl_transfer *transfer);
bool initiator_awaits_answer(const struct initiator *initiator);
size_t initiator_unattended_notifications(const struct initiator *initiator);
void initiator_ping(struct initiator *initiator);
/* Pings, if a notification is unacknowledged. */
void initiator_request_ack(struct initiator *initiator);

/* For the watchdog. Returns how long the peer has been silent while it owed an answer. */
int64_t initiator_check(struct initiator *initiator, int64_t elapsed);
/* Follows initiator_check(), where there are several paths. `elsewhere` is how much of the latest
 * tick the peer answered on another path. */
bool initiator_path_is_down(struct initiator *initiator, int64_t elsewhere);

/* Before the lane is closed for a new attempt: gives back every unanswered request. */
void initiator_give_back_requests(struct initiator *initiator);
/* Before lane 0 is closed for a new attempt: moves its notifications to `unacknowledged`. False
 * without memory. */
bool initiator_give_back_notifications(struct initiator *initiator,
                                       struct unacknowledged *unacknowledged);

/* ---- The calls of its role ---- */

bool initiator_has_frame(const struct lane *lane);
bool initiator_next_frame(struct lane *lane);
void initiator_frame_sent(struct lane *lane);
const char *initiator_frame_arrived(struct lane *lane, const struct frame *frame,
                                    struct reader *body);
bool initiator_close_if_idle(struct lane *lane);
