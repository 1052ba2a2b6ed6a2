/* A store: a back end, the items registered with it, and the threads that call it.
 *
 * To the rest of the core it is a peer whose regions are items, each with addresses from 0. Its
 * transfers belong to the agent's own session, which delivers their notifications. Workers start
 * as work appears, and sleep when there is none. Calls that may block are made without the lock.
 */
#pragma once

#include "core/access.h"
#include "core/transfer.h"
#include "core/watchdog.h"

#include <towline/store.h>

#define MAX_WORKERS 256
/* For an item that is written in turn, while the mean extent is below the last. */
#define SORTED_BATCH_EXTENTS 16384
#define SORTED_BATCH_BYTES (64 * MIB)
#define SORTED_EXTENT_BYTES (128 * KIB)

struct item {
    void *handle;
    bool is_atomic, writes_in_turn, takes_gpu_memory;
    unsigned users; /* batches and drafts; it is closed only when there are none */
    char label[];
};

/* One write of an atomic item, from its first part being cut until the back end has ended it. */
struct draft {
    struct draft *prev, *next;
    struct item *item;
    tl_transfer *transfer; /* NULL once that has failed */
    uint64_t size, part_size, bytes_cut;
    unsigned workers;
    enum { DRAFT_NEW, DRAFT_BEGINNING, DRAFT_OPEN, DRAFT_REFUSED } state;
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

/* What one worker has cut from one transfer. Its arrays grow as needed, and are reused. */
struct batch {
    tl_extent *extents;
    struct item **items; /* of each extent */
    size_t count;
    uint64_t bytes;
    bool is_write;
    struct draft *draft;
    struct stage *stage; /* stands in for its GPU memory */
    int gpu;             /* or the one that the store reaches in place; else -1 */

    /* The first is always open while there is a batch, and says whether the transfer still lives.
     */
    struct access **accesses;
    size_t access_count, access_capacity;
    struct iovec *parts;
    size_t part_capacity;
};

struct worker {
    tl_job job;
    struct store *store;
    pthread_t thread;
    void *handle; /* the back end's */
    bool is_busy;
    struct batch batch;
    struct query *query;
};

struct store {
    struct store *prev, *next;
    tl_agent *agent;
    tl_peer *peer;
    const char *kind;
    const tl_store_backend *backend;
    void *handle;
    tl_store_traits traits;

    tl_transfer *line;
    struct draft *drafts;
    struct query *queries;
    struct stage *spare_stages;
    size_t staged_bytes;
    size_t access_count; /* of all batches */
    unsigned callers;    /* users' threads that are inside, without the lock */
    bool is_closing;

    struct worker *workers[MAX_WORKERS];
    unsigned worker_count, idle_workers, wake_ups;
    pthread_cond_t work;

    struct watchdog watchdog;
    bool progressed;
    int64_t silent_time;
};

/* store.c */
void store_submit(struct store *store, tl_transfer *transfer);
/* Unhooks a transfer that has its verdict. */
void store_forget(struct store *store, tl_transfer *transfer);
/* Gets a worker going, and watches for a stall. Fails everything if there can be no worker. */
void store_rouse(struct store *store);
/* These two drop the lock. */
void store_close(struct store *store);
void stores_close_all(tl_agent *agent);

/* store_items.c */
void store_close_items(struct store *store);
void query_fail(struct query *query, tl_status status, const char *message);

/* store_batch.c */
/* Cuts the next batch from the first transfer in line. False if that has failed instead. May
 * drop the lock. */
bool batch_cut(struct store *store, struct batch *batch);
/* The transfer, unless it has failed since. */
tl_transfer *batch_transfer(const struct batch *batch);
void batch_clear(struct store *store, struct batch *batch);
void batch_free(struct batch *batch);

/* store_stage.c */
/* Points the accesses to GPU memory at a buffer, unless the store takes them as they are. May drop
 * the lock, and gives TL_PENDING if the transfer has failed meanwhile. */
tl_status batch_stage(struct store *store, struct batch *batch);
/* Fills the buffer for a write, or empties it after a read. Drops the lock if there is one. */
tl_status batch_move_staged(struct store *store, struct batch *batch);
void batch_unstage(struct store *store, struct batch *batch);
void store_free_stages(struct store *store);

/* store_versions.c */
tl_status versions_note(tl_transfer *transfer, const void *item, const char *name);
void versions_forget(tl_transfer *transfer);

/* store_worker.c */
bool store_has_work(const struct store *store);
tl_status worker_start(struct store *store);
