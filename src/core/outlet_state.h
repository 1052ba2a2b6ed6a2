/* What the outlet's own files share. */
#pragma once

#include "core/gpu/request.h"
#include "core/outlet.h"
#include "core/pace.h"

#define WINDOW 256 /* requests */

struct request {
    tl_transfer *transfer; /* NULL once orphaned */
    struct stretch stretch;
    struct gpu_job *job; /* a WRITE's is released once its frame has been sent */
    uint32_t weight;     /* in the window */
    bool is_write, has_data, was_lent, is_mapped;
    uint8_t question;        /* about a lease, in place of any data */
    bool locates;            /* a mapped READ under a lease: its data says where the sources are */
    uint8_t lending_refusal; /* why its lent data could not be copied */
    bool streams;            /* bulk data, in the stream itself */
};

struct outlet {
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

    struct note *notes; /* sent or being sent, and not confirmed */
    uint64_t notes_issued, notes_sent, notes_confirmed;
    size_t note_bytes;
    enum { PING_NONE, PING_DUE, PING_SENT } ping;

    uint64_t unreported_reads, unreported_bytes; /* one-sided */
    bool owes_tally;

    bool is_probing, was_answered;
    int64_t silent_time;
    int64_t silent_alone; /* how much of that the peer was answering on another path */
    unsigned cut_checks;  /* in a row */
    struct pace pace;
};

static inline struct outlet *outlet_of(const struct lane *lane)
{
    return CONTAINER_OF(lane, struct outlet, lane);
}

static inline struct request *request_at(const struct outlet *outlet, uint64_t number)
{
    return (struct request *)outlet->lane.role_space + number % WINDOW;
}

static inline bool outlet_keeps_pace(const struct outlet *outlet)
{
    return outlet->session->paths.count > 1 ||
           (outlet->number && session_first_stream(outlet->session));
}

/* The RDMA link that it speaks for, if any. */
static inline struct rdma_link *outlet_rdma(const struct outlet *outlet)
{
    return outlet->number ? NULL : outlet->session->rdma;
}

/* The calls of its role: outlet_send.c, and then outlet_receive.c. */
bool outlet_has_frame(const struct lane *lane);
bool outlet_next_frame(struct lane *lane);
void outlet_frame_sent(struct lane *lane);
const char *outlet_frame_arrived(struct lane *lane, const struct frame *frame, struct reader *body);
void outlet_job_done(struct lane *lane, struct gpu_job *job);

/* outlet.c: its role's `shed`, and the answer to a GOAWAY. */
bool outlet_close_if_idle(struct lane *lane);

/* outlet_send.c: the request's frame is about to start. */
void outlet_issue(struct outlet *outlet, struct request request);

/* outlet_lease.c */
void outlet_ask_of_lease(struct outlet *outlet, tl_transfer *transfer);
const char *outlet_map_arrived(struct outlet *outlet, const struct frame *frame);
/* May drop the lock. */
void outlet_lease_answered(struct outlet *outlet, const struct request *request,
                           const struct frame *frame);

/* outlet_cma.c */
bool outlet_prefers_cma(const struct outlet *outlet, const tl_transfer *transfer);
/* Reads the transfer's next bytes, unless they are not exposed. Drops the lock. */
bool outlet_read_by_cma(struct outlet *outlet, tl_transfer *transfer);
