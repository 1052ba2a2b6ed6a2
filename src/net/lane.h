/* A lane is one authenticated stream, cut into frames. Requests flow one way and answers the
 * other: the dialling end is an initiator and the accepting end a target. An initiator always
 * reads, and a target reads a request only when it has answered the last, or has room for another
 * job, so neither can block the other and a target's memory does not depend on what it is sent.
 *
 * A lane drops the agent's lock to move bytes, and may have been closed when it gets it back. It is
 * then destroyed by the thread that runs it, and its role hears nothing more.
 */
#pragma once

#include "gpu/job.h"
#include "net/connection.h"
#include "region/access.h"

#define LANE_JOBS 8

struct lane;

struct lane_role {
    size_t space; /* for `role_space`, which holds nothing while the role is idle */
    bool (*is_idle)(const struct lane *lane);
    /* Optional. Runs once, before any frame moves, and without the lock. */
    void (*begin)(struct lane *lane);
    /* The process has too many connections: closes this idle one, and no other, if that loses
     * nothing; or asks the other end to. False if it will stay. */
    bool (*shed)(struct lane *lane);

    /* Starts a frame with lane_send(), if there is one to send. */
    bool (*next_frame)(struct lane *lane);
    /* Whether next_frame() would. */
    bool (*has_frame)(const struct lane *lane);
    /* Optional. The whole frame is in the stream. */
    void (*frame_sent)(struct lane *lane);
    /* Optional. Like next_frame(), as the lane closes; the frame has no payload, and may be lost.
     */
    bool (*last_frame)(struct lane *lane);

    bool (*may_receive)(const struct lane *lane);
    /* If a payload follows, points `lane->in->access` at its place. Returns NULL, or how the peer
     * has broken the protocol. */
    const char *(*frame_arrived)(struct lane *lane, const struct frame *frame, struct reader *body);
    /* Optional. Some of the payload has come, and more is due. */
    void (*payload_arriving)(struct lane *lane);
    /* Optional. The frame and its payload are in. */
    void (*frame_received)(struct lane *lane, const struct frame *frame);

    /* A job that was submitted has ended. It may be called on any thread. */
    void (*job_done)(struct lane *lane, struct gpu_job *job);

    /* Whether the other end is copying a large transfer through the stream, or about to. */
    bool (*is_streaming)(const struct lane *lane);

    /* Must close the lane. */
    void (*lost)(struct lane *lane, tl_status status, const char *reason);
    /* Frees the structure that holds the lane. */
    void (*destroy)(struct lane *lane);
};

struct lane_out {
    bool busy;
    struct iovec part;
    tl_vector head;
    uint8_t bytes[HEADER_SIZE + MAX_BODY_SIZE];
    struct access access;
};

struct lane_in {
    enum { AT_NOTHING, AT_HEADER, AT_BODY, AT_PAYLOAD } stage;
    struct frame frame;
    struct iovec part;
    tl_vector head;
    uint8_t bytes[MAX_BODY_SIZE];
    struct access access;
};

struct lane {
    struct task task;
    struct watch watch;
    struct lane *prev, *next;
    tl_agent *agent;
    const struct lane_role *role;
    struct connection *connection;
    const tl_transport *transport; /* these two are the connection's */
    tl_stream *stream;
    uint32_t events;
    bool is_own; /* a target that the agent has dialled itself */
    bool has_begun, needs_wake;
    bool heard;      /* set whenever a byte arrives */
    bool is_starved; /* the latest attempt to receive found nothing */
    int64_t budget;  /* what is left of this turn, in bytes */

    uint64_t position; /* bytes in all frames that have been sent */

    /* One block of pages, which an idle lane gives back to the system: they then read as zeros. */
    struct lane_out *out;
    struct lane_in *in;
    void *role_space;
    struct timer trim_timer;
    enum { PAGES_IN_USE, PAGES_TO_TRIM, PAGES_TRIMMED } pages_state;

    struct timer retry_timer; /* while the stream waits for a free descriptor */

    struct {
        struct gpu_job *jobs; /* oldest first; at most LANE_JOBS */
        unsigned job_count;
        struct gpu_worker *importer; /* runs the mapped ones; started on first use */
    } gpu;
};

/* For connection_prepare(). */
size_t lane_pages_size(const struct lane_role *role);

/* `lane` is zeroed, and the connection is prepared. On success the lane owns it. */
tl_status lane_open(struct lane *lane, const struct lane_role *role, struct connection *connection);
void lane_close(struct lane *lane);

/* What a target adds to the mode of a request's access. */
static inline unsigned lane_trust(const struct lane *lane)
{
    return lane->is_own ? ACCESS_TRUSTED : 0;
}

/* Where the next frame's body is to be written. */
static inline uint8_t *lane_body(struct lane *lane)
{
    return lane->out->bytes + HEADER_SIZE;
}

/* Makes the body that many zeros, and gives its end. */
static inline uint8_t *lane_padding(struct lane *lane, size_t size)
{
    return (uint8_t *)memset(lane_body(lane), 0, size) + size;
}

/* The payload is whatever `lane->out->access` holds. `body_end` may be NULL. */
void lane_send(struct lane *lane, struct frame frame, uint8_t *body_end);

/* shedding.c */

/* Starts closing idle links if the process has too many connections, or if `is_short` says that a
 * link is waiting for a descriptor. */
void lanes_shed(tl_agent *agent, bool is_short);

/* lending.c: the one-copy path. */

/* Replaces the payload in `lane->out->access` with a list of lent pieces in the body, if it can. */
bool lane_lend_payload(struct lane *lane, uint8_t **body_end);

/* Copies the lent pieces that `body` lists into `lane->in->access`, which ends up empty, and
 * refused if the copy does not count. False if the list is malformed. */
bool lane_copy_lent(struct lane *lane, struct reader *body);

/* Lets the peer read the regions of an open access by itself from now on, where that is safe. */
void lane_expose(struct lane *lane, const struct access *access);

void lanes_recall(tl_agent *agent, const struct region *region);

/* gpu/lane_jobs.c */

struct gpu_job *lane_take_job(struct lane *lane, enum job_kind kind);
/* One that is refused is done before this returns. */
void lane_submit_job(struct lane *lane, struct gpu_job *job);
void lane_release_job(struct lane *lane, struct gpu_job *job);
/* False while some are still running; the last of those ends the lane's task again. */
bool lane_abandon_jobs(struct lane *lane);
