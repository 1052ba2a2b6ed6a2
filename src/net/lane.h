/* A lane is one authenticated stream, divided into frames. Requests flow one way and answers the
 * other: the dialling end is the initiator, and the accepting end the target. An initiator always
 * reads, and a target reads a request only when it has room to serve it. So neither can block the
 * other, and a target's memory does not depend on what it is sent.
 *
 * A lane drops the agent's lock to move bytes, and may have been closed when it gets the lock back.
 * The thread that runs the lane then destroys it, and its role hears nothing more.
 */
#pragma once

#include "net/connection.h"

/* What differs between an initiator and a target. */
struct lane_role {
    size_t space; /* for `role_space`, which holds nothing while the role is idle */
    bool (*is_idle)(const struct lane *lane);
    /* Optional. Runs once, before any frame moves, and without the lock. */
    void (*begin)(struct lane *lane);
    /* The process has too many connections. Closes this idle lane, and no other, if that loses
     * nothing; or asks the other end to. False if the lane will stay. */
    bool (*shed)(struct lane *lane);

    /* Starts a frame with lane_send(), or does other work. False if there is neither. */
    bool (*next_frame)(struct lane *lane);
    /* Whether next_frame() would start a frame. */
    bool (*has_frame)(const struct lane *lane);
    /* Optional. The whole frame is in the stream. */
    void (*frame_sent)(struct lane *lane);
    /* Optional. Starts a last frame as the lane closes; it has no payload, and may be lost. */
    bool (*last_frame)(struct lane *lane);

    /* Optional. Whether the next header or body may be read now. */
    bool (*may_receive)(const struct lane *lane);
    /* These two are as in `struct frame_handler`, for every frame. */
    const char *(*frame_arrived)(struct lane *lane, const struct frame *frame, struct reader *body);
    void (*frame_received)(struct lane *lane, const struct frame *frame);
    /* Optional. Some of the payload has come, and more is due. */
    void (*payload_arriving)(struct lane *lane);

    /* Whether the other end is copying a large transfer through the stream, or is about to. */
    bool (*is_streaming)(const struct lane *lane);

    /* The stream has failed. Must close the lane. */
    void (*lost)(struct lane *lane, tl_status status, const char *reason);
    /* Frees the structure that holds the lane. */
    void (*destroy)(struct lane *lane);
};

/* An executor's own state on one lane, which may have frames of its own to send. */
struct lane_extension {
    const struct lane_extension_ops *ops;
    struct lane *lane;
    struct lane_extension *next;
    bool keeps_lane; /* the lane is not to be shed, since the state would be lost */
};

struct lane_extension_ops {
    bool (*has_frame)(const struct lane_extension *extension);
    /* Starts that frame with lane_send(), or drops it. */
    void (*send_frame)(struct lane_extension *extension);
    /* Optional. Whether the extension awaits answers, owes some, or has work running. */
    bool (*is_busy)(const struct lane_extension *extension);
    /* Optional. As initiator_give_back_requests(), for the requests that the extension holds. */
    void (*give_back)(struct lane_extension *extension);
    /* The lane has closed. Calls lane_drop_extension(); or, if work is still running, keeps the
     * lane from being freed by staying, and calls task_end() on the lane's task when that is over.
     */
    void (*close)(struct lane_extension *extension);
    /* A healthy peer may hold its answers, so pings show that it lives while this is busy. */
    bool answers_are_held;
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
    struct net *net;
    struct context *context;
    const struct lane_role *role;
    struct lane_extension *extensions;
    struct connection *connection;
    const tl_transport *transport; /* this and `stream` are the connection's */
    tl_stream *stream;
    int64_t long_round_trip; /* 0 unless the transport finds the link long */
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

    struct timer retry_timer; /* while the stream waits for a free descriptor, or to refill */
};

/* The size to give connection_prepare(). */
size_t lane_pages_size(const struct lane_role *role);

/* Starts a zeroed lane on a prepared connection, which it owns on success. `session` is NULL for a
 * target. */
tl_status lane_open(struct lane *lane, const struct lane_role *role, struct connection *connection,
                    const struct session *session);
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

/* Makes the body that many zeros, and returns its end. */
static inline uint8_t *lane_padding(struct lane *lane, size_t size)
{
    return (uint8_t *)memset(lane_body(lane), 0, size) + size;
}

/* Starts a frame whose payload is whatever `lane->out->access` holds. `body_end` may be NULL. */
void lane_send(struct lane *lane, struct frame frame, uint8_t *body_end);
/* Starts a frame whose payload is the library's own memory, or nothing. */
void lane_send_private(struct lane *lane, struct frame frame, uint8_t *body_end, void *payload,
                       size_t size);

/* Returns the handler of that type of frame from that end, or NULL. */
static inline const struct frame_handler *lane_handler(const struct lane *lane, unsigned type,
                                                       bool is_from_target)
{
    const struct frame_handler *handler = type < FRAME_TYPES ? lane->net->handlers[type] : NULL;
    return handler && handler->is_from_target == is_from_target ? handler : NULL;
}

/* ---- extensions.c ---- */

/* Returns the lane's extension that has these calls, or NULL. */
void *lane_extension(const struct lane *lane, const struct lane_extension_ops *ops);
/* Adds a zeroed structure of that size, which begins with an extension. NULL without memory. */
void *lane_add_extension(struct lane *lane, const struct lane_extension_ops *ops, size_t size);
/* Unlinks the extension and frees it. */
void lane_drop_extension(struct lane_extension *extension);
/* Returns the first extension that has a frame to send, or NULL. */
struct lane_extension *lane_ready_extension(const struct lane *lane);
bool lane_has_busy_extension(const struct lane *lane);

/* ---- shedding.c ---- */

/* Starts closing idle links if the process has too many connections, or if `is_short` says that a
 * link is waiting for a descriptor. */
void lanes_shed(struct net *net, bool is_short);
