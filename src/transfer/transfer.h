/* A transfer's life, which is the same whichever executor moves its bytes:
 *
 *                                  .--- fall back ---.
 *                                  v                 |
 *   NEW --post--> GATED -------> MOVING ------> CONFIRMING ------> NOTIFYING
 *                   ^  \           |                 |                 |
 *                   |   '----------+-----------------+-----------------+--> DRAINING --> DONE
 *                   |                    any outcome                                      |
 *                   '------------------------------- post --------------------------------'
 *
 * CONFIRMING is passed over without a lease, and NOTIFYING without a notification. transfer.c makes
 * every change of phase. The outcome detaches a transfer from everything at once, but DONE is
 * published only when no thread, GPU or NIC is still using its memory.
 */
#pragma once

#include "loop/completion_queue.h"
#include "region/access.h"
#include "transfer/peer.h"

enum transfer_phase {
    PHASE_NEW,        /* never posted */
    PHASE_GATED,      /* posted, but held back for a GPU stream or by its parent */
    PHASE_MOVING,     /* an executor has it */
    PHASE_CONFIRMING, /* the data has landed, and its lease's owner is asked to count the use */
    PHASE_NOTIFYING,  /* its notification is on the way */
    PHASE_DRAINING,   /* it has its outcome, but its memory is still in use */
    PHASE_DONE
};

enum transfer_kind { TRANSFER_READ, TRANSFER_WRITE, TRANSFER_COPY /* from local to remote */ };

/* The part of a transfer that one request covers. */
struct byte_range {
    struct cursor local, remote;
    uint64_t bytes;
};

struct tl_transfer {
    /* What it is; transfer_calls.c sets these. */
    tl_peer *peer; /* the agent itself for a copy; kept alive by the layouts */
    tl_layout *local, *remote;
    void *message; /* NULL for no notification */
    size_t message_size;
    int64_t timeout;
    tl_transfer *parent;
    enum transfer_kind kind;
    bool is_bound;            /* to one executor for life, which keeps its state between posts */
    bool is_detached;         /* nobody has its handle, so it is freed when it ends */
    atomic_bool is_candidate; /* of some tl_transfer_wait_any(), which may outlast a repost */

    /* Its life; transfer.c changes these. */
    enum { RETRY_NONE, RETRY_SAME_EXECUTOR, RETRY_NEXT_EXECUTOR } retry : 8;
    _Atomic enum transfer_phase phase; /* read without the lock, like `outcome` */
    _Atomic tl_status outcome;         /* TL_PENDING until DRAINING */
    char *failure;
    struct timer deadline;
    struct completion *watchers;
    struct access_owner memory;
    tl_transfer **gate; /* while GATED: where the gate points to it, to be cleared on failure */
    struct notification *notification;
    struct endpoint *endpoint;
    tl_transfer *prev_active, *next_active;
    tl_transfer_info info;

    struct executor *executor;
    _Alignas(uint64_t) char state[24]; /* see EXECUTOR_STATE */

    /* Its place in a queue; queue.c changes these. */
    tl_transfer **queue, *prev, *next, *last_of_class;
    const struct payload *payload; /* in a session's queue: what makes its requests */
    uint64_t turn_bytes;
    unsigned size_class;

    /* Its requests; requests.c and the executor change these. */
    unsigned unanswered;
    struct cursor local_cursor, remote_cursor;
    uint64_t bytes_unsent;
    uint64_t bytes_at_cursors; /* of those; the rest are in `returned` */
    struct returned *returned; /* ranges whose requests were lost with a path */
    uint32_t rebind_retries;
    bool rebinds_pieces;  /* a remote run has lost its region, and no one other region covers it */
    bool has_read_by_map; /* of its lease, bypassing the owner, who has to be told */
    int64_t queued_time;  /* from the post to the first request; STILL_QUEUED before that */
};

#define STILL_QUEUED (-1)

/* A transfer of at least this size gets streams of its own. */
#define BULK_BYTES (1024 * KIB)

static inline bool transfer_is_bulk(const tl_transfer *transfer)
{
    return transfer->info.bytes >= BULK_BYTES;
}

/* Whether the transfer is posted, and has no outcome yet. */
static inline bool transfer_is_active(const tl_transfer *transfer)
{
    enum transfer_phase phase = atomic_load_explicit(&transfer->phase, memory_order_relaxed);
    return phase > PHASE_NEW && phase < PHASE_DRAINING;
}

/* The time since the post. Inlined, its clock would give each caller a stack protector. */
int64_t transfer_age(const tl_transfer *transfer);

/* Ends the transfer's time in the queue, unless that has ended. A transfer that starts within its
 * post has not waited, so the usual small one reads no clock. */
static inline void transfer_note_moving(tl_transfer *transfer)
{
    if (transfer->queued_time != STILL_QUEUED)
        return;
    bool is_in_post = !(transfer->parent ?: transfer)->info.post_duration;
    transfer->queued_time = is_in_post ? 0 : transfer_age(transfer);
}

/* The status as the public calls give it. Needs no lock. */
static inline tl_status transfer_status(const tl_transfer *transfer)
{
    enum transfer_phase phase = atomic_load_explicit(&transfer->phase, memory_order_acquire);
    return phase == PHASE_DONE  ? transfer->outcome
           : phase == PHASE_NEW ? TL_ERR_INVALID
                                : TL_PENDING;
}

static inline bool transfer_has_sent_notification(const tl_transfer *transfer)
{
    return transfer->notification && transfer->notification->state == NOTIFICATION_SENT;
}

/* ---- transfer_calls.c: called without the lock ---- */

/* Makes a transfer between layouts that the caller has checked. */
tl_status transfer_new(tl_layout *local, tl_layout *remote, enum transfer_kind kind,
                       tl_transfer **transfer);
/* Makes a WRITE of nothing, for a round trip or to carry a notification. */
tl_status transfer_create_empty(tl_peer *peer, tl_transfer **transfer);
/* Posts an empty transfer and waits for it. */
tl_status peer_round_trip(tl_peer *peer, int64_t timeout);
/* Takes the lock if the transfer may be changed or posted. */
tl_status transfer_enter(tl_transfer *transfer);

/* ---- transfer.c ---- */

/* Sets up the callbacks of a new transfer. */
void transfer_init(tl_transfer *transfer);
/* Frees the transfer, which must be NEW or DONE. Needs no lock. */
void transfer_destroy(tl_transfer *transfer);

/* Posts the transfer, or refuses to with no effect. If there is a `gate`, the transfer is stored
 * there and stays GATED until transfer_let_go(); a failure meanwhile clears the gate. May drop the
 * lock. */
tl_status transfer_post(tl_transfer *transfer, int64_t now, tl_transfer **gate);
/* Starts a GATED transfer moving. May drop the lock, and may free a detached transfer. */
void transfer_let_go(tl_transfer *transfer);

/* The steps of a post, for a parent to take with its children. Only the first can refuse. */
tl_status transfer_prepare(tl_transfer *transfer, int64_t now);
void transfer_start(tl_transfer *transfer, int64_t now);
/* Takes a GATED transfer on. Returns the task that is worth a first turn, or NULL. */
struct task *transfer_dispatch(tl_transfer *transfer);

/* These two give the transfer its outcome, and may free a detached one. Failing does nothing unless
 * the transfer is active, and its format gives the cause alone. */
void transfer_succeed(tl_transfer *transfer);
PRINTF_LIKE(3) void transfer_fail(tl_transfer *transfer, tl_status status, const char *format, ...);

/* Keeps the transfer from being DONE, and so from being freed, while its memory is in use. */
static inline void transfer_hold(tl_transfer *transfer)
{
    transfer->memory.holds++;
}

/* Ends a hold. True if the transfer is still active; otherwise it may have been freed. */
bool transfer_unhold(tl_transfer *transfer);

/* A condition_fn: whether the transfer is NEW or DONE. Needs no lock. */
bool transfer_is_idle(void *transfer);
