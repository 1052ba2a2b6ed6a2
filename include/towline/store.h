/* What a storage back end provides. See plugin.h for plugins and their errors.
 *
 * The core owns validation, threads, deadlines and completion. It splits each transfer into batches
 * of extents, and its worker threads hand them to the store, whose calls may block. A worker makes
 * one call at a time; different workers call at once, also for one item.
 */
#ifndef TOWLINE_STORE_H
#define TOWLINE_STORE_H

#include <towline/plugin.h>

#ifdef __cplusplus
extern "C" {
#endif

/* A file or an object to be registered. */
typedef struct tl_item {
    const char *name; /* "" with a descriptor */
    int fd;           /* or -1 */
    uint32_t flags;   /* TL_ITEM_*; a store adds ATOMIC, and a descriptor's WRITE and SYNC */
    int64_t size;     /* a store replaces TL_ITEM_SIZE if it can tell without waiting */
    /* Set by a store: the item takes writes one at a time. Each batch is then of this item alone,
     * and small extents come in far larger batches than the traits say, so that they can be
     * sorted. */
    bool writes_in_turn;
    bool takes_gpu_memory; /* set by a store: the item's extents may be on a GPU */
    /* Set by a store, for an item that can be written: a text that lasts as long as the item, and
     * is equal for all items, in any store, whose writes land in the same place. */
    const char *target;
    /* Set by a store whose items can be slow or hang apart from each other: equal for those that
     * share a disk. Each disk has workers of its own. */
    uint64_t disk;
    bool is_cached; /* set by a store: `read_cached` is worth trying, and reads may be rows */
} tl_item;

#define TL_MAX_ROW_SPAN ((uint64_t)32 << 20)

/* A range of one item, and the local memory that goes with it. */
typedef struct tl_extent {
    void *item;
    void *draft; /* from `begin`, in a write to an atomic item */
    uint64_t offset, size;
    struct iovec *parts; /* none is empty; the store may change the entries */
    size_t part_count;
    int gpu;             /* the GPU that holds the parts, or -1 */
    bool is_file_backed; /* as in tl_vector: only the kernel may touch the parts */
    /* Nonzero only in a strided read into host memory from an item that `is_cached`. The call then
     * has just this extent, whose `size` bytes are rows, `stride` apart, within TL_MAX_ROW_SPAN. */
    uint64_t row_size, stride;
} tl_extent;

/* The core's side of one call. */
typedef struct tl_job tl_job;
struct tl_job {
    /* The parts' memory may be touched only between `enter` and `leave`, and cancelling waits for
     * `leave`: so never wait for a network in between. If `enter` gives false, do not leave, and
     * return TL_ERR_CANCELLED. Each `leave` counts as progress against the stall timeout. */
    bool (*enter)(tl_job *job);
    void (*leave)(tl_job *job);
    /* A store that waits calls this at least every 50 ms, and on true returns TL_ERR_CANCELLED. */
    bool (*is_cancelled)(tl_job *job);
    /* Reports the version that a read saw, for items that can be replaced while they are open.
     * TL_ERR_STALE if the transfer, or with TL_ITEM_ONE_VERSION any transfer, has read another
     * version of the item. Errors: TL_ERR_NO_MEMORY. */
    tl_status (*note_version)(tl_job *job, const void *item, const char *version);
    /* Brackets a wait for a file descriptor, which must not be between `enter` and `leave`. The
     * core lets other work pass meanwhile, and cancels the job if the shortage lasts. */
    void (*set_starved)(tl_job *job, bool is_starved);
    /* Reports that a request which would publish the draft is unacknowledged, and may land after
     * the call returns. Later writes to the draft's target wait until `settle` has returned. */
    void (*note_doubt)(tl_job *job);
    /* Fails the transfer, because a page of its file-backed parts could not be had. */
    void (*note_fault)(tl_job *job);
    /* Copies between vectors that may be file-backed, and sets `has_faulted` in place of SIGBUS. */
    void (*copy_guarded)(tl_vector *to, tl_vector *from, size_t bytes);
};

typedef struct tl_store_traits {
    char name[TL_MAX_NAME + 1];      /* for messages, such as "s3://bucket"; never a secret */
    char detail[TL_MAX_MESSAGE + 1]; /* the I/O method, and why no faster one; may be empty */
    unsigned workers;                /* the most calls that are worth making at once, on a disk */
    size_t batch_extents;            /* the most extents, and bytes, in one call */
    uint64_t batch_bytes;
    /* A draft is written in equal parts of at least `batch_bytes`, the last perhaps shorter, and in
     * no more than this many. */
    uint64_t most_parts;
    uint64_t least_gpu_part; /* GPU memory in smaller parts is staged, even if an item takes it */
    bool answers_at_once; /* `query` does not wait for a network, and takes a NULL worker and job */
    bool needs_connection; /* every call needs a descriptor, so none can pass a starved one */
} tl_store_traits;

/* Errors name the item and the cause: TL_ERR_NOT_FOUND, TL_ERR_RANGE past its end, TL_ERR_DENIED,
 * TL_ERR_UNREACHABLE, and TL_ERR_IO for the rest. */
typedef struct tl_store_backend {
    tl_plugin plugin;

    /* Opens a store, without waiting for a network. One table may serve several kinds. */
    tl_status (*open)(const char *kind, const tl_option *options, size_t option_count,
                      int64_t stall_timeout, tl_store_traits *traits, void **store);
    void (*close)(void *store);

    /* Registers an item, without waiting for a network. */
    tl_status (*open_item)(void *store, tl_item *spec, void **item);
    void (*close_item)(void *item);

    /* What one thread keeps between calls, such as a connection or a ring. `start_worker` runs on
     * another thread than the worker's own. */
    tl_status (*start_worker)(void *store, void **worker);
    void (*stop_worker)(void *worker);

    /* The size of an item, or -1 if there is none. */
    tl_status (*query)(void *worker, tl_job *job, const char *name, int64_t *size);

    /* The store may reorder the extents. Success means that every byte of every extent has moved.
     * An extent is empty only as the single part of an empty draft. */
    tl_status (*read)(void *worker, tl_job *job, tl_extent *extents, size_t count);
    tl_status (*write)(void *worker, tl_job *job, tl_extent *extents, size_t count);

    /* An atomic item is written as `begin`, one `write` for each part, in any order, and `commit`.
     * `end` always follows a `begin` that succeeded: it frees the draft and, unless it was
     * committed, removes every trace of it, within a bounded time. */
    tl_status (*begin)(void *worker, tl_job *job, void *item, uint64_t size, uint64_t part_size,
                       void **draft);
    tl_status (*commit)(void *worker, tl_job *job, void *draft);
    void (*end)(void *worker, void *draft);

    /* Called before `end`, if the store has called `note_doubt`. Returns when the draft can no
     * longer land, or the job is cancelled. */
    void (*settle)(void *worker, tl_job *job, void *draft);
    /* Only for items that are written in place: if a draft has replaced the item's target, switches
     * the item to the new one. Other workers may be using the item. */
    tl_status (*reopen_item)(void *worker, tl_job *job, void *item);
    /* Reads items that are `is_cached` into host memory, on the posting thread, without blocking.
     * After false, for whatever reason, a worker makes the whole read again. */
    bool (*read_cached)(tl_extent *extents, size_t count);

    /* For a plugin named store_KIND, which tl_store_open() finds by that kind: KIND. */
    const char *kind;
} tl_store_backend;

/* One vectored read or write, for the uring plugin. */
typedef struct tl_file_operation {
    int fd;
    unsigned part_count;
    const struct iovec *parts;
    uint64_t offset;
    int64_t result; /* bytes, or a negated errno */
} tl_file_operation;

typedef struct tl_uring {
    tl_plugin plugin;
    /* Errors: TL_ERR_UNSUPPORTED where the kernel or a sandbox denies io_uring. */
    tl_status (*open)(unsigned depth, void **ring);
    void (*close)(void *ring);
    /* Runs any number of operations. Returns when each has its result, and the kernel holds
     * none. */
    void (*run)(void *ring, bool writes, tl_file_operation *operations, size_t count);
    int (*descriptor)(void *ring);
} tl_uring;

#ifdef __cplusplus
}
#endif

#endif
