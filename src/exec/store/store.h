/* A store: a back end, the items registered with it, and the threads that call it.
 *
 * To the layers below, a store is a peer whose regions are items, each with addresses from 0.
 * Workers start as work appears, and sleep when there is none. Starting a thread may block, so a
 * supervisor thread starts the workers.
 */
#pragma once

#include "exec/store/stores.h"
#include "loop/watchdog.h"

#include <towline/store.h>

#define MAX_WORKERS 512
/* Batches for a `writes_in_turn` item, while the mean extent is below SORTED_EXTENT_BYTES. */
#define SORTED_BATCH_EXTENTS 16384
#define SORTED_BATCH_BYTES (64 * MIB)
#define SORTED_EXTENT_BYTES (128 * KIB)

/* A queue of bulk transfers follows that of the small ones. */
enum queue_kind {
    QUEUE_READS,
    QUEUE_BULK_READS,
    QUEUE_WRITES,
    QUEUE_BULK_WRITES,
    QUEUE_DURABLE_WRITES,
    QUEUE_BULK_DURABLE_WRITES,
    QUEUE_QUERIES,
    QUEUE_FINISHED_DRAFTS,
    QUEUE_KINDS
};

struct store_queue {
    struct disk *disk;
    enum queue_kind kind;
    tl_transfer *transfers;
    unsigned workers, calls; /* workers that serve it, and those that are not stuck */
    uint64_t last_turn;
};

/* What can be slow or hang by itself: a file system, a block device or a server. */
struct disk {
    struct disk *next;
    uint64_t id;
    unsigned workers, calls; /* of all its queues */
    bool has_progressed;     /* since the watchdog's last tick */
    int64_t stalled_time;    /* how long work has been queued with no call moving */
    struct store_queue queues[QUEUE_KINDS];
};

/* The file or object behind writable items, shared by all such items of one store. */
struct item_target {
    unsigned items;
    uint64_t replacements; /* how often a draft of this agent's may have replaced it */
    UT_hash_handle hh;
    char name[];
};

struct item {
    void *handle;
    struct disk *disk;
    struct item_target *target; /* NULL if it is read-only */
    uint64_t replacements;      /* of its target, when it was last opened */
    int64_t progress_tick;      /* the watchdog's, when a call for it last moved */
    bool is_atomic, is_durable, is_cached, writes_in_turn, takes_gpu_memory, has_one_version;
    struct version *versions;       /* with `has_one_version`, in place of its transfers' */
    unsigned users;                 /* batches and drafts; it is closed only when there are none */
    unsigned unacknowledged_drafts; /* users that deregistering does not wait for */
    bool is_orphan;                 /* deregistered, so its last user closes it */
    char label[];
};

static inline bool item_is_replaced(const struct item *item)
{
    return item->target && !item->is_atomic && item->replacements != item->target->replacements;
}

/* One write of an atomic item, from its first part being issued until the back end has ended it. */
struct draft {
    struct draft *prev, *next;
    struct item *item;
    tl_transfer *transfer; /* NULL once that has failed */
    uint64_t size, part_size, bytes_issued;
    unsigned workers;
    enum { DRAFT_NEW, DRAFT_BEGINNING, DRAFT_OPEN, DRAFT_REFUSED } state;
    bool is_unacknowledged; /* a request got no answer, and may still land */
    void *handle;
};

struct query {
    struct query *prev, *next;
    const char *const *names;
    int64_t *sizes;
    size_t count, asked, unanswered;
    tl_status status;
    char failure[TL_MAX_MESSAGE + 1];
};

/* Pinned memory, through which a batch's GPU memory passes. */
struct staging_buffer {
    struct staging_buffer *next;
    char *bytes;
    size_t size;
};

/* One worker's share of one transfer. The arrays grow as needed, and are reused. */
struct store_batch {
    tl_extent *extents;
    struct item **items; /* of each extent */
    size_t count;
    uint64_t bytes;
    bool is_write;
    bool has_replaced_item;
    bool may_land; /* the call in flight changes what its targets hold */
    bool is_fence; /* the transfer failed during such a call, so later writes wait */
    struct draft *draft;
    struct staging_buffer *stage; /* stands in for its GPU memory */
    int gpu;                      /* the GPU that the back end accesses directly, or -1 */

    /* The first is always open while there is a batch, and says whether the transfer still lives.
     */
    struct access **accesses;
    size_t access_count, access_capacity;
    struct iovec *parts;
    size_t part_capacity;
};

static inline void batch_add_extent(struct store_batch *batch, struct item *item, uint64_t offset,
                                    uint64_t size)
{
    item->users++;
    batch->has_replaced_item |= item_is_replaced(item);
    batch->items[batch->count] = item;
    batch->extents[batch->count++] = (tl_extent){item->handle, .offset = offset, .size = size};
    batch->bytes += size;
}

/* The batch's transfer, or NULL if that has failed since. */
static inline tl_transfer *batch_transfer(const struct store_batch *batch)
{
    return batch->access_count ? access_transfer(batch->accesses[0]) : NULL;
}

struct store_worker {
    tl_job job;
    struct store *store;
    pthread_t thread;
    void *handle;              /* the back end's */
    struct store_queue *queue; /* that it serves, or NULL */
    bool is_in_call, has_progressed;
    bool is_starved; /* of descriptors */
    bool is_stuck;   /* its call makes no progress, so another worker takes its slot */
    int64_t silent_time;
    struct store_batch batch;
    struct query *query;
    struct draft *settling;
};

struct store {
    struct endpoint endpoint;
    struct store *prev, *next;
    struct stores *stores;
    struct context *context;
    tl_peer *peer; /* NULL once it is closed */
    const char *kind;
    const tl_store_backend *backend;
    void *handle;
    tl_store_traits traits;

    struct disk *disks;
    /* The first of `disks`: for queries, transfers that span disks, and stores without disks. */
    struct disk any_disk;
    uint64_t turns;
    tl_transfer *parked; /* blocked transfers, each with an entry in `waits` */
    struct store_wait *waits;
    struct item_target *targets;
    uint64_t commits; /* by any store of the agent */
    unsigned fences;  /* batches with `is_fence`, and unacknowledged drafts */
    struct draft *drafts;
    struct query *queries;
    struct staging_buffer *spare_stages;
    size_t staged_bytes;
    size_t access_count; /* of all batches */
    unsigned callers;    /* users' threads that are inside, without the lock */
    /* Callers in a back-end call that may hang on a disk, and that uses no memory of the agent's.
     * Closing does not wait for them; the last one frees the store. */
    unsigned detached_callers;
    bool is_closing, has_no_threads;
    bool is_lingering; /* closed, and for any thread to free once it has no fences */

    struct store_worker *workers[MAX_WORKERS];
    unsigned worker_count, idle_workers, wake_ups;
    unsigned busy_workers, stuck_workers, starved_workers, settling_workers;
    pthread_cond_t work;

    pthread_t supervisor;
    pthread_cond_t supervisor_wakeup;
    bool wants_worker;
    char start_failure[256]; /* why the last worker could not start, or "" */

    struct watchdog watchdog;
    bool progressed;
    int64_t tick;
    int64_t silent_time;  /* since any call moved */
    int64_t starved_time; /* since a starved worker last got a descriptor */
};

/* The executor's state for a transfer. */
struct store_state {
    struct version *versions; /* of the items that the transfer has read from */
};

/* store.c */
extern const struct peer_ops store_peer_ops;
/* Wakes or starts a worker if some work has a free slot, and starts the watchdog. */
void store_wake_worker(struct store *store);
/* Called without the lock, once the store is dismantled and has no callers. */
void store_free(struct store *store);

/* queues.c */
void disk_add(struct store *store, struct disk *disk, uint64_t id);
/* Adds the disk if it is new. NULL without memory. */
struct disk *disk_find(struct store *store, uint64_t id);
tl_transfer *disk_first_queued(const struct disk *disk);
/* Queues the transfer by its kind and its next item's disk. The caller wakes a worker. */
void store_enqueue(struct store *store, tl_transfer *transfer, bool spans_disks);
/* The queue that a free worker should serve, or NULL. */
struct store_queue *store_next_queue(const struct store *store);
/* A query with a name that has not been asked about. */
struct query *store_next_query(const struct store *store);
/* A draft that is committed, or whose transfer has failed, and that no worker is writing. */
struct draft *store_finished_draft(const struct store *store);
void worker_take_slot(struct store_worker *worker, struct store_queue *queue);
void worker_leave_slot(struct store_worker *worker);
/* Counts a worker that has become stuck (-1) or is so no longer (1). */
void worker_count_call(const struct store_worker *worker, int change);

/* items.c */
/* Closes every item. Every worker must be idle or settling. Drops the lock. */
void store_close_items(struct store *store);
/* Ends a draft's use of the item. May drop the lock. */
void item_release(struct store *store, struct item *item);
/* Makes the target's non-atomic items, in all of the agent's stores, reopen it. */
void target_note_replaced(struct stores *stores, const struct item_target *target);
void query_fail(struct query *query, tl_status status, const char *message);
/* Like query_fail(), but names the store and wakes the waiting caller. */
void query_give_up(struct store *store, struct query *query, tl_status status, const char *cause);

/* batch.c */
/* Takes the next batch from the first transfer in the queue. False if that has failed, been parked
 * or changed its queue instead. May drop the lock. */
bool batch_take(struct store *store, const struct store_queue *queue, struct store_batch *batch);
/* Divides the memory of the open accesses among the extents. */
void batch_assign_parts(struct store_batch *batch);
/* The draft that the transfer's next part belongs to, if that is not its first. */
struct draft *draft_in_progress(const struct store *store, const tl_transfer *transfer);
void batch_clear(struct store *store, struct store_batch *batch);
/* Frees the lists of an empty batch if they have grown long. May drop the lock. */
void batch_trim(struct store *store, struct store_batch *batch);
void batch_free(struct store_batch *batch);

/* cached.c */
/* False if the transfer is left as it was posted, for the workers. May drop the lock. */
bool store_read_cached(struct store *store, tl_transfer *transfer);

/* rows.c */
/* Fills an empty batch with the rows that begin at `first`, the piece at the transfer's cursor,
 * which is not empty. False if there are too few. */
bool batch_take_rows(struct store_batch *batch, tl_transfer *transfer, struct item *item,
                     struct piece first, uint64_t most_bytes);

/* stage.c */
/* Points the accesses to GPU memory at a buffer, unless the store takes them as they are. May drop
 * the lock, and gives TL_PENDING if the transfer has failed meanwhile. */
tl_status batch_stage(struct store *store, struct store_batch *batch);
/* Fills the buffer for a write, or empties it after a read. Drops the lock if there is one. */
tl_status batch_move_staged(struct store *store, struct store_batch *batch);
void store_free_stages(struct store *store);

/* versions.c */
/* `handle` is that of one of the batch's items. */
tl_status versions_note(const struct store_batch *batch, const void *handle, const char *name);
void versions_forget(struct version **versions);

/* waits.c */
/* Whether a transfer's next batch can have anything to wait for. */
bool store_has_blockers(const struct store *store);
/* Whether the transfer must wait before it uses the item, which is NULL for a write of nothing. */
bool store_must_wait(const struct store *store, const tl_transfer *transfer,
                     const struct item *item);
/* Dequeues the transfer until nothing blocks it. Gives TL_PENDING, or an error. */
tl_status store_park(struct store *store, tl_transfer *transfer, const struct item *item);
void store_forget_wait(struct store *store, const tl_transfer *transfer);
/* Requeues the transfers that are no longer blocked, in all of the agent's stores. */
void stores_unpark(struct stores *stores);
/* Fails the parked transfers that have waited for the stall timeout. */
void store_age_waits(struct store *store, int64_t elapsed, bool has_starved);
void store_fail_waits_for(struct store *store, const struct item *item);

/* watchdog.c */
void store_check(struct timer *watchdog);
void worker_set_stuck(struct store_worker *worker, bool is_stuck);
void worker_note_progress(struct store_worker *worker);

/* worker.c */
/* Wakes one more worker if work is left. Each worker calls this after it takes work. */
void store_wake_next(struct store *store);
/* The supervisor's thread. It ends once the store is closing and every worker has ended. */
void *store_supervise(void *store);
