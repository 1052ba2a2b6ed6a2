/* A transfer is live from its post until publish(), the one place where it ends.
 *
 * A live transfer is cut into requests by its session's initiators, copied by the copier, or cut
 * into batches by a store's workers. When all its data has landed, the owner of its lease, if it
 * has one, is asked to count the use. Then its notification joins the session's queue, and it ends
 * when that has been confirmed. Failing is two steps: the outcome unhooks it from everything at
 * once, but it is published only when no thread is still copying to or from its memory.
 */
#pragma once

#include "layout/layout.h"
#include "transfer/outbox.h"
#include "transfer/peer.h"
#include "wire/frames.h"

enum transfer_kind { TRANSFER_READ, TRANSFER_WRITE, TRANSFER_COPY /* from near to far */ };

enum lease_question { QUESTION_NONE, QUESTION_LOCATE, QUESTION_USE };

/* A stretch of a transfer that was cut into one request. */
struct byte_range {
    struct cursor local, remote;
    uint64_t bytes;
};

struct tl_transfer {
    tl_peer *peer; /* the agent itself for a copy; kept alive by the layouts */
    tl_layout *local, *remote;
    void *message; /* NULL for no notification */
    size_t message_size;
    int64_t timeout;
    enum transfer_kind kind;
    bool is_add; /* a WRITE that adds `addend` to its one word; `local` only repeats `remote` */
    bool detached;
    bool avoids_rdma;         /* it has been given to the lanes */
    atomic_bool is_candidate; /* of some tl_transfer_wait_any(), which may outlast a repost */
    uint64_t addend;
    struct group *group, *member_of; /* the one that it is, or is in */

    _Atomic tl_status status; /* read without the lock; TL_ERR_INVALID before the first post */
    tl_status outcome;        /* TL_PENDING until the outcome is decided */
    char *failure;
    struct timer deadline;
    struct queue_entry *queue_entries;
    struct gate *gate; /* while it waits for a stream */

    struct session *session;
    tl_transfer *prev_live, *next_live;
    tl_transfer **queue; /* the list of uncut transfers that it is in, if any; see line.c */
    tl_transfer *prev, *next, *last_of_class;
    uint64_t turn_bytes;
    struct cursor local_cursor, remote_cursor;
    uint64_t bytes_unsent;
    uint64_t bytes_at_cursors; /* of those; the rest are in `returned` */
    struct returned *returned; /* stretches whose requests were lost with a path */
    unsigned size_class;
    unsigned unanswered, accesses_in_use;
    enum lease_question question; /* while set, it is in line to ask that, or has */
    uint64_t use;
    tl_layout *map;            /* of its lease, for RDMA */
    uint64_t unsent_at_locate; /* when it last asked for that */
    bool has_read_by_map, starts_over;
    bool avoids_mapping, is_staged; /* its GPU memory could not be mapped; it has started over */
    bool avoids_lending;            /* its shareable source could not be mapped */
    uint8_t rdma_errors, retries_after_rebinding;
    bool rebinds_pieces; /* a run of `remote` has lost its region, and no one other covers it */
    struct notification *notification;
    struct version *versions; /* of the store's items that it has read from */

    tl_transfer_info info;
};

/* From here, a transfer gets streams of its own. */
#define BULK_BYTES (1024 * KIB)

static inline bool transfer_is_bulk(const tl_transfer *transfer)
{
    return transfer->info.bytes >= BULK_BYTES;
}

/* Whether lanes and copiers take that side of it as tiles. A GPU's jobs take lists. */
static inline bool transfer_tiles(const tl_transfer *transfer, const tl_layout *side)
{
    return layout_is_tiled(side) && !transfer->local->table.has_gpu && transfer->info.bytes;
}

static inline bool transfer_has_ended(const tl_transfer *transfer)
{
    return atomic_load_explicit(&transfer->status, memory_order_acquire) != TL_PENDING;
}

static inline bool transfer_has_sent_notification(const tl_transfer *transfer)
{
    return transfer->notification && transfer->notification->state == NOTIFICATION_SENT;
}

/* Adds to an aligned word of GPU memory. The transfer has yet to be posted. */
tl_status transfer_create_add(tl_layout *word, uint64_t addend, tl_transfer **transfer);

/* A WRITE of nothing, which makes a round trip or carries a notification. */
tl_status transfer_create_empty(tl_peer *peer, tl_transfer **transfer);
/* It is not live. */
void transfer_destroy(tl_transfer *transfer);

/* The steps of a post. Only the first can refuse it; the last is for callers, and may drop the
 * lock.
 */
tl_status transfer_prepare(tl_transfer *transfer);
void transfer_start(tl_transfer *transfer, int64_t now);
void transfer_dispatch(tl_transfer *transfer);

/* Its gate has opened. May drop the lock. */
void transfer_let_go(tl_transfer *transfer);

/* line.c. `*queue` is the transfer to cut next. */
void transfer_enqueue(tl_transfer *transfer, tl_transfer **queue);
void transfer_dequeue(tl_transfer *transfer);
void transfer_use_turn(tl_transfer *transfer, uint64_t bytes);

/* Puts the cursors at the next bytes to cut, and gives their place. Call it before each cut. */
struct byte_range transfer_seek(tl_transfer *transfer);

/* A request was lost, and has to be cut again. The caller puts the transfer back in line. */
tl_status transfer_take_back(tl_transfer *transfer, struct byte_range range);

/* Takes the size of the next request, at most `limit`; the caller moves both cursors that far. */
uint64_t transfer_split(tl_transfer *transfer, uint64_t limit);

/* The same for a caller that takes tiles where transfer_tiles() says so. */
uint64_t transfer_split_tiled(tl_transfer *transfer, uint64_t limit);

/* The same for a caller that has chosen the size itself. */
void transfer_issued(tl_transfer *transfer, uint64_t bytes, bool was_last);

/* One cut has come to nothing. Once the others have ended, all is done again. */
void transfer_start_over(tl_transfer *transfer);
/* The same, because it could not be mapped; so it goes without. */
void transfer_start_over_staged(tl_transfer *transfer);

/* rebind.c: an address is served for as long as any region covers it that did when its layout was
 * made. */

/* The peer no longer has the region with that key. True if the transfer is worth starting over. */
bool transfer_rebind(tl_transfer *transfer, uint64_t key);
/* Gives a layout's pieces new keys where theirs have gone. False if one has
 * none. */
bool pieces_rebind(struct pieces *pieces, const tl_layout *layout, int gpu);
/* layout_encode() for `remote`, with the keys that stand in. */
void transfer_encode_remote(const tl_transfer *transfer, struct cursor *cursor, uint64_t bytes,
                            struct pieces *scratch, uint8_t **next);

/* The next five may free a detached transfer. */

/* The bytes of one transfer_split() are in place. */
void transfer_advance(tl_transfer *transfer, uint64_t bytes);
void transfer_succeed(tl_transfer *transfer);

/* Does nothing if the outcome is decided already. The format gives the cause alone. */
PRINTF_LIKE(3) void transfer_fail(tl_transfer *transfer, tl_status status, const char *format, ...);

/* The peer has refused it the region with that key. */
void transfer_refuse(tl_transfer *transfer, enum refusal refusal, uint64_t key, const char *reason);

/* Ends the transfer if it has an outcome and its memory is not in use. */
void transfer_settle(tl_transfer *transfer);

/* queue.c */
void queue_entries_deliver(struct queue_entry *entries);
