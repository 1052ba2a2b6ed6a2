/* An executor moves the bytes of the transfers that it accepts. The rest of a transfer's life (its
 * deadline, lease, notification and end) is the same for all, and is transfer.c's.
 *
 * An executor splits a transfer into requests with the calls below, reaches local memory through
 * accesses, and reports each request with transfer_advance(), transfer_retry() or
 * transfer_fall_back(). It may fail the transfer at any time.
 */
#pragma once

#include "transfer/transfer.h"

struct executor {
    const struct executor_ops *ops;
    struct executor *next;
};

struct executor_ops {
    /* Asked at a post, and again before each retry. The transfer's state is zeroed, unless this
     * executor has the transfer already. */
    bool (*accepts)(struct executor *executor, const tl_transfer *transfer);
    /* Takes on the bytes that the transfer has yet to send. Returns the task that will move them,
     * which a post then gives a first turn; or NULL. May drop the lock only on a first submission
     * that is no fallback, and may end the transfer. */
    struct task *(*submit)(struct executor *executor, tl_transfer *transfer);
    /* Optional. Forgets a transfer that has its outcome, or is going to the next executor. */
    void (*cancel)(struct executor *executor, tl_transfer *transfer);
    /* Optional. The agent is closing, and has no lanes or local transfers. May drop the lock. */
    void (*close)(struct executor *executor);
    /* Its threads compete with a polling caller for a core, so such a caller should nap. */
    bool needs_core;

    /* The rest is for an executor whose transfers are made of other transfers. */

    /* Starts the children, in place of making a notification. Has no effect if it fails. */
    tl_status (*start_children)(tl_transfer *parent, int64_t now);
    /* May free the parent, and the child with it. */
    void (*child_ended)(tl_transfer *parent, const tl_transfer *child);
    /* Whether any peer has the parent's notification, or may yet get it. */
    bool (*may_have_notified)(const tl_transfer *parent);
    /* The children that carry bytes, which together describe the parent. */
    tl_transfer *const *(*parts)(const tl_transfer *parent, size_t *count);
    void (*destroy_children)(tl_transfer *parent);
};

/* The current executor's own state for the transfer, as a pointer to `type`. */
#define EXECUTOR_STATE(transfer, type)                                             \
    __extension__({                                                                \
        _Static_assert(sizeof(type) <= sizeof(transfer)->state, "too much state"); \
        (type *)(transfer)->state;                                                 \
    })

/* ---- queue.c: `*queue` is the transfer to serve next ---- */

/* Moves the transfer to that queue, among those of about `bytes`. */
void transfer_enqueue(tl_transfer *transfer, tl_transfer **queue, uint64_t bytes);
void transfer_dequeue(tl_transfer *transfer);
/* Charges the transfer's size class for a request, and ends its turn when that is used up. */
void transfer_use_turn(tl_transfer *transfer, uint64_t bytes);

/* ---- requests.c: splitting a transfer into requests ---- */

/* Puts the cursors at the next bytes to send, and returns that place. Call it before each split. */
struct byte_range transfer_seek(tl_transfer *transfer);

/* Issues a request of at most `limit` bytes and MAX_PIECES pieces, and returns its size. The caller
 * moves both cursors that far. */
uint64_t transfer_split(tl_transfer *transfer, uint64_t limit);
/* Like transfer_split(), for a caller that takes tiles where transfer_tiles() says so. */
uint64_t transfer_split_tiled(tl_transfer *transfer, uint64_t limit);
/* Issues a request whose size the caller has chosen. The last one dequeues the transfer. */
void transfer_issued(tl_transfer *transfer, uint64_t bytes, bool was_last);

/* Takes back a request that was lost, to be sent again. The caller enqueues the transfer. */
tl_status transfer_take_back(tl_transfer *transfer, struct byte_range range);
/* Leaves a range that begins at the cursors for last, and for transfer_seek(). The caller moves
 * both cursors past it. */
tl_status transfer_skip(tl_transfer *transfer, struct byte_range range);
/* Forgets every request, and puts the cursors at the start. */
void transfer_rewind(tl_transfer *transfer);

/* Opens an access on `access->pieces` of local memory. A refusal fails the transfer. */
bool transfer_open(tl_transfer *transfer, struct access *access, unsigned mode);
/* Opens the next `bytes` of one side, as tiles if it has them, and moves the cursor past them. */
bool transfer_open_next(tl_transfer *transfer, struct access *access, unsigned mode,
                        const tl_layout *side, struct cursor *cursor, uint64_t bytes);

/* layout_encode() for the remote side, with the keys of substitute regions where it needs them. */
void transfer_encode_remote(const tl_transfer *transfer, struct cursor *cursor, uint64_t bytes,
                            struct pieces *scratch, uint8_t **next);

/* The transfer whose memory the access is on; NULL if there is none, or it has been refused. */
static inline tl_transfer *access_transfer(const struct access *access)
{
    return access->owner && !access->refusal ? CONTAINER_OF(access->owner, tl_transfer, memory)
                                             : NULL;
}

/* Whether that side is taken as tiles. A GPU's kernels take lists instead. */
static inline bool transfer_tiles(const tl_transfer *transfer, const tl_layout *side)
{
    return layout_is_tiled(side) && !transfer->local->table.has_gpu && transfer->info.bytes;
}

/* An empty transfer makes a round trip, unless its lease or its notification will make one. */
static inline bool transfer_needs_requests(const tl_transfer *transfer)
{
    return transfer->info.bytes || !(transfer->notification || layout_is_leased(transfer->remote));
}

/* ---- transfer.c: the end of a request. Each call may end the transfer, and free it. ---- */

/* The request's bytes are in place. */
void transfer_advance(tl_transfer *transfer, uint64_t bytes);
/* The request has come to nothing. Once the others have ended, the transfer starts again. */
void transfer_retry(tl_transfer *transfer);
/* Like transfer_retry(), but the transfer starts again on the next executor that accepts it. */
void transfer_fall_back(tl_transfer *transfer);

/* Offers a queued transfer's unsent bytes to its executor again, or else to the later ones. */
void transfer_resubmit(tl_transfer *transfer);
/* Offers the unsent bytes to the later executors, while the requests that were issued go on.
 * Returns what their `submit` does. */
struct task *transfer_pass_on(tl_transfer *transfer);

/* ---- refusals.c ---- */

/* The peer no longer has the region with that key. True if the transfer is worth retrying. */
bool transfer_rebind(tl_transfer *transfer, uint64_t key);
/* Fails the transfer, which the peer has refused the region with that key. May free it. */
void transfer_refuse(tl_transfer *transfer, enum refusal refusal, uint64_t key, const char *reason);
/* Advances, retries or fails the transfer, as the peer's answer to a request says. May free it. */
void transfer_answered(tl_transfer *transfer, uint64_t bytes, enum refusal refusal, uint64_t key,
                       const char *reason);
