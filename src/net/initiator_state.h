/* What the initiator's own files share. */
#pragma once

#include "exec/gpu/request.h"
#include "net/initiator.h"
#include "net/rate_estimate.h"

#define WINDOW 256 /* requests */

struct request {
    tl_transfer *transfer; /* NULL once orphaned */
    struct byte_range range;
    struct gpu_job *job; /* a WRITE's is released once its frame has been sent */
    uint32_t weight;     /* in the window */
    bool is_write, has_data, was_lent, is_mapped;
    uint8_t question;        /* about a lease, in place of any data */
    bool locates;            /* a mapped READ under a lease: its data says where the sources are */
    uint8_t lending_refusal; /* why its lent data could not be copied */
    bool streams;            /* bulk data, in the stream itself */
};

struct initiator {
    struct lane lane;
    struct session *session;
    unsigned number;

    /* A request is issued when its frame starts. Only one whose frame has ended can be answered. */
    uint64_t issued, sent, answered;
    uint64_t bytes_unanswered;
    unsigned small_streak;
    bool sent_job_last;
    uint8_t addend[sizeof(uint64_t)];
    uint8_t *map; /* for the oldest request, until its DONE */
    size_t map_size;

    struct notification *notifications; /* sent or being sent, and not confirmed */
    uint64_t notifications_issued, notifications_sent, notifications_confirmed;
    size_t notification_bytes;
    enum { PING_NONE, PING_DUE, PING_SENT } ping;

    uint64_t unreported_reads, unreported_bytes; /* one-sided */
    bool owes_tally;

    bool is_probing, was_answered;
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
    return initiator->session->paths.count > 1 ||
           (initiator->number && session_first_stream(initiator->session));
}

/* The RDMA link that it speaks for, if any. */
static inline struct rdma_link *initiator_rdma(const struct initiator *initiator)
{
    return initiator->number ? NULL : initiator->session->rdma;
}

/* The calls of its role: initiator_send.c, and then initiator_receive.c. */
bool initiator_has_frame(const struct lane *lane);
bool initiator_next_frame(struct lane *lane);
void initiator_frame_sent(struct lane *lane);
const char *initiator_frame_arrived(struct lane *lane, const struct frame *frame,
                                    struct reader *body);
void initiator_job_done(struct lane *lane, struct gpu_job *job);

/* initiator.c: its role's `shed`, and the answer to a GOAWAY. */
bool initiator_close_if_idle(struct lane *lane);

/* initiator_send.c: the request's frame is about to start. */
void initiator_issue(struct initiator *initiator, struct request request);

/* initiator_lease.c */
void initiator_ask_of_lease(struct initiator *initiator, tl_transfer *transfer);
const char *initiator_map_arrived(struct initiator *initiator, const struct frame *frame);
/* May drop the lock. */
void initiator_lease_answered(struct initiator *initiator, const struct request *request,
                              const struct frame *frame);

/* initiator_cma.c */
bool initiator_prefers_cma(const struct initiator *initiator, const tl_transfer *transfer);
/* Reads the transfer's next bytes, unless they are not exposed. Drops the lock. */
bool initiator_read_by_cma(struct initiator *initiator, tl_transfer *transfer);
