/* Towline moves scattered blocks of memory between processes and hosts.
 *
 * A process creates an agent, registers memory, and hands its metadata to a peer. The peer
 * describes blocks on both sides as layouts, and posts transfers between them. The owner's code
 * takes no part.
 *
 * Every call is thread-safe. A handle stays valid until its own release, whatever happened to its
 * agent or peer; releasing NULL does nothing. A call that fails has no effect, and leaves a
 * message for tl_last_error(). Besides the errors listed with it, any call may give
 * TL_ERR_INVALID, TL_ERR_NO_MEMORY or TL_ERR_SYSTEM, and TL_ERR_CLOSED once the agent is closed
 * or in a forked child.
 *
 * Calls that fill a struct take its size, so that later versions can add fields.
 */
#ifndef TOWLINE_TOWLINE_H
#define TOWLINE_TOWLINE_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef TL_API
#define TL_API __attribute__((visibility("default")))
#endif

#define TL_VERSION "0.1.0"

#define TL_MAX_NAME 255                 /* bytes in the name of an agent or a region */
#define TL_MAX_REGIONS (1 << 20)        /* per agent */
#define TL_MAX_PEERS_REGIONS (1 << 22)  /* that an agent remembers, of all its peers */
#define TL_MAX_PEERS 65536              /* per agent */
#define TL_MAX_METADATA (296 << 20)     /* bytes; more than any agent makes */
#define TL_MAX_BLOCKS UINT32_MAX        /* per layout */
#define TL_MAX_AXES 16                  /* per layout */
#define TL_MAX_PARTS 4096               /* per group */
#define TL_MAX_LEASES (1 << 20)         /* per agent, until they are released */
#define TL_TICKET_SIZE 64               /* bytes */
#define TL_MAX_NOTIFICATION (4 << 20)   /* bytes */
#define TL_MAX_GPUS 64                  /* per process */
#define TL_MAX_MESSAGE 1023             /* bytes in an error message or an explanation */
#define TL_FOREVER ((int64_t)-1)        /* as a timeout; timeouts are in nanoseconds */
#define TL_BY_ADDRESS ((tl_region_id)0) /* in place of a region; see tl_layout_create() */

typedef struct tl_agent tl_agent;
typedef struct tl_peer tl_peer;
typedef struct tl_layout tl_layout;
typedef struct tl_transfer tl_transfer;
typedef struct tl_lease tl_lease;
typedef struct tl_queue tl_queue;
typedef struct tl_view tl_view;

/* Random, never zero and never reused. Knowing it is part of the permission to use the region. */
typedef uint64_t tl_region_id;

/* ---- Errors ---- */

typedef enum tl_status {
    TL_OK = 0,
    TL_PENDING = 1,               /* not an error: still running, or nothing came in time */
    TL_ERR_INVALID = -1,          /* a bad argument or option */
    TL_ERR_NO_MEMORY = -2,        /* an allocation failed */
    TL_ERR_SYSTEM = -3,           /* a system call failed */
    TL_ERR_LIMIT = -4,            /* past a stated limit */
    TL_ERR_UNSUPPORTED = -5,      /* not available on this machine */
    TL_ERR_NOT_FOUND = -6,        /* no such region, or the peer was removed */
    TL_ERR_RANGE = -7,            /* outside registered memory, or an index out of range */
    TL_ERR_DENIED = -8,           /* a wrong token or secret, or read-only memory */
    TL_ERR_STALE = -9,            /* the region was deregistered, or the peer has restarted */
    TL_ERR_METADATA = -10,        /* damaged or foreign metadata, or such a ticket */
    TL_ERR_BUSY = -11,            /* the transfer still runs, or the memory is still mapped */
    TL_ERR_UNREACHABLE = -12,     /* no allowed transport reaches the peer */
    TL_ERR_DISCONNECTED = -13,    /* the link was lost */
    TL_ERR_STALLED = -14,         /* the peer made no progress for `stall_timeout` */
    TL_ERR_DEADLINE = -15,        /* the transfer's own deadline passed */
    TL_ERR_CANCELLED = -16,       /* cancelled by the caller */
    TL_ERR_OUTCOME_UNKNOWN = -17, /* the data landed; the notification came once or not at all */
    TL_ERR_PROTOCOL = -18,        /* the peer broke the protocol */
    TL_ERR_CLOSED = -19,          /* the agent is closed, or belongs to the parent process */
    TL_ERR_IO = -20,              /* a file, a disk or an object store failed */
    TL_ERR_LEASE_ENDED = -21      /* the lease has expired, was revoked or is used up */
} tl_status;

/* The version of the library that is loaded. */
TL_API const char *tl_version(void);

/* A short fixed name, such as "stale". */
TL_API const char *tl_status_name(tl_status status);

/* Why this thread's last call failed. Valid until the thread's next call into the library. */
TL_API const char *tl_last_error(void);

/* ---- The log ----
 *
 * No call waits for the log: lines are queued, and one thread of the process writes them. While 4
 * MiB wait, further lines are counted instead. Each agent's `log` option sets its level.
 */

typedef enum tl_log_level { TL_LOG_ERROR = 1, TL_LOG_WARN, TL_LOG_INFO, TL_LOG_DEBUG } tl_log_level;

/* Runs on the log's thread with no lock held, so it may block, and may call the library. */
typedef void tl_log_callback(void *argument, tl_log_level level, const char *agent,
                             const char *message);

/* Sends every agent's lines to `callback`, or with NULL, to standard error. Waits for a running
 * callback to return, unless it is the caller; TL_PENDING if `timeout` passes first. */
TL_API tl_status tl_log_set_callback(tl_log_callback *callback, void *argument, int64_t timeout);

/* TL_OK once the queued lines have been written, or TL_PENDING when the timeout passes first.
 * Closing an agent and exit() each do this for up to a second. */
TL_API tl_status tl_log_flush(int64_t timeout);

/* ---- Agents ---- */

/* An option that is left out takes its value from TOWLINE_<NAME>. See docs/configuration.md. */
typedef struct tl_option {
    const char *name;
    const char *value;
} tl_option;

typedef struct tl_agent_info {
    uint64_t regions;
    uint64_t peers;
    uint64_t live_transfers;
    uint64_t notifications_waiting;     /* received and not yet taken */
    uint64_t notifications_dropped;     /* refused because the agent has never taken any */
    uint64_t notifications_unconfirmed; /* sent without a handle, and the link was lost first */
    const char *copy_kernel;            /* "avx512", "avx2", "neon" or "portable" */
} tl_agent_info;

typedef struct tl_transport_info {
    const char *name;
    int listening;
    char detail[TL_MAX_MESSAGE + 1]; /* where it listens, or why it does not */
} tl_transport_info;

/* Starts listening, and starts one thread. Errors: TL_ERR_UNSUPPORTED. */
TL_API tl_status tl_agent_create(const char *name, const tl_option *options, size_t option_count,
                                 tl_agent **agent);

/* Waits for detached transfers and unconfirmed notifications, until a second passes in which none
 * ends. Then it fails live transfers and deregisters all memory. Closing again does nothing. */
TL_API void tl_agent_close(tl_agent *agent);

/* Closes the agent and gives up the handle. */
TL_API void tl_agent_release(tl_agent *agent);

/* The agent as the owner of its own memory. The handle is borrowed from the agent. */
TL_API tl_peer *tl_agent_self(tl_agent *agent);

TL_API tl_status tl_agent_describe(tl_agent *agent, tl_agent_info *info, size_t info_size);

/* Describes the transports of this build, from index 0. Errors: TL_ERR_NOT_FOUND past the last. */
TL_API tl_status tl_agent_transport(tl_agent *agent, size_t index, tl_transport_info *info,
                                    size_t info_size);

/* ---- Memory ---- */

enum {
    TL_REGION_READ_ONLY = 1,      /* no transfer may write it */
    TL_REGION_SHAREABLE = 2,      /* reported, never given: a peer on this host can map it */
    TL_REGION_LEASE_ONLY = 4,     /* peers reach it only through leases; it is in no metadata */
    TL_REGION_FABRIC = 8,         /* reported: a host in the same NVLink domain can map it */
    TL_REGION_PINNED = 16,        /* reported: host memory that the GPU's runtime has pinned */
    TL_REGION_ON_ANY_GPU = 0xff00 /* given, never reported: GPU memory, on whichever GPU it is */
};

/* The flag for memory of GPU `number`, and the number in a region's flags, or -1 for host memory.
 */
#define TL_REGION_ON_GPU(number) (((uint32_t)(number) + 1) << 8)
#define TL_REGION_GPU(flags) ((int)((flags) >> 8 & 0xff) - 1)

typedef struct tl_region_info {
    tl_region_id id;
    uint64_t address;
    uint64_t size;
    uint32_t flags;
    char name[TL_MAX_NAME + 1];
} tl_region_info;

/* Zeroed memory that a peer on this host can map, so that transfers from it take one copy. A peer
 * that receives any of it can read all of it. Errors: TL_ERR_UNSUPPORTED. */
TL_API tl_status tl_memory_alloc(size_t size, void **address);

/* The memory goes when its last region has been deregistered too. Errors: TL_ERR_NOT_FOUND. */
TL_API tl_status tl_memory_free(void *address);

/* Regions may be unaligned, empty, overlapping or equal. The memory must stay mapped, with its
 * rights, until it is deregistered. If it maps a file that cannot back a page, transfers of that
 * page fail with TL_ERR_IO. `name` may be NULL, and is unique among the agent's regions. Errors:
 * TL_ERR_RANGE if the memory is not mapped, TL_ERR_DENIED if any page lacks the rights that `flags`
 * ask for, TL_ERR_INVALID if it is not on the GPU or the host as they say, TL_ERR_UNSUPPORTED
 * without a GPU runtime, TL_ERR_LIMIT. */
TL_API tl_status tl_register(tl_agent *agent, void *address, size_t size, uint32_t flags,
                             const char *name, tl_region_id *region);

/* Registers nameless regions, all or none, much faster than one by one. Errors: as
 * tl_register(). */
TL_API tl_status tl_register_many(tl_agent *agent, const uint64_t *addresses, const uint64_t *sizes,
                                  size_t count, uint32_t flags, tl_region_id *regions);

/* When this returns, nothing changes the memory through this region, and no transfer succeeds with
 * bytes read from it later. It waits for no peer, except up to two seconds for those that have
 * mapped its GPU memory. After TL_ERR_BUSY, the region is closed to transfers, but the memory must
 * stay allocated until a later call gives another result. Errors: TL_ERR_NOT_FOUND. */
TL_API tl_status tl_deregister(tl_agent *agent, tl_region_id region);

/* Errors: TL_ERR_NOT_FOUND, TL_ERR_STALE. */
TL_API tl_status tl_region_find(tl_peer *owner, const char *name, tl_region_info *info,
                                size_t info_size);

/* Fills up to `capacity` entries, and sets `count` to the number of regions there are.
 * Errors: TL_ERR_NOT_FOUND, TL_ERR_STALE. */
TL_API tl_status tl_region_list(tl_peer *owner, tl_region_info *infos, size_t info_size,
                                size_t capacity, size_t *count);

/* ---- GPUs ---- */

typedef struct tl_gpu_info {
    const char *runtime; /* "cuda" or "hip" */
    int major, minor;    /* the version of the CUDA driver's interface, or of HIP */
    int count;           /* of GPUs */
    char explanation[TL_MAX_MESSAGE + 1]; /* why this runtime, and how blocks are copied */
} tl_gpu_info;

/* Opens the process's GPU runtime, as the first use of device memory does.
 * Errors: TL_ERR_UNSUPPORTED, with what is missing. */
TL_API tl_status tl_gpu_describe(tl_gpu_info *info, size_t info_size);

/* ---- Metadata and peers ---- */

typedef enum tl_peer_state {
    TL_PEER_IDLE,       /* nothing has been posted since its metadata was loaded */
    TL_PEER_CONNECTING, /* dialling, or waiting for the answer */
    TL_PEER_CONNECTED,  /* the link is up */
    TL_PEER_LOST,       /* the last link or attempt failed; the next post dials again */
    TL_PEER_REMOVED     /* removed, or replaced by a new incarnation */
} tl_peer_state;

typedef struct tl_peer_info {
    tl_peer_state state;
    const char *transport;                /* NULL unless connected */
    char address[TL_MAX_NAME + 1];        /* where it is connected to, on each path */
    char explanation[TL_MAX_MESSAGE + 1]; /* why faster transports were not used, or the failure */
} tl_peer_info;

/* Metadata is a secret: whoever holds it may use the regions in it. Free it with free(). */
TL_API tl_status tl_metadata_export(tl_agent *agent, void **metadata, size_t *size);

/* Metadata for the given regions alone. Errors: TL_ERR_NOT_FOUND, TL_ERR_DENIED. */
TL_API tl_status tl_metadata_export_partial(tl_agent *agent, const tl_region_id *regions,
                                            size_t count, void **metadata, size_t *size);

/* Loads metadata, and gives a handle to release. For a known peer, full metadata replaces its
 * regions and partial metadata adds to them, in place. Of two incarnations of one name, the one
 * that started later keeps it, unless that one is dead and the other answers; the loser's handles
 * become stale. Only to find that out does it dial, for up to a second each. Errors:
 * TL_ERR_METADATA, TL_ERR_DENIED, TL_ERR_LIMIT, TL_ERR_STALE for an incarnation that loses. */
TL_API tl_status tl_peer_add(tl_agent *agent, const void *metadata, size_t size, tl_peer **peer);

/* A handle to release, for the current peer of that name. Errors: TL_ERR_NOT_FOUND. */
TL_API tl_status tl_peer_find(tl_agent *agent, const char *name, tl_peer **peer);

/* Forgets the peer and its regions. Live transfers run to their end; later posts are refused. The
 * link is kept for ten seconds, in case the peer is added again. Removing twice does nothing. */
TL_API tl_status tl_peer_remove(tl_peer *peer);

TL_API void tl_peer_release(tl_peer *peer);

TL_API const char *tl_peer_name(const tl_peer *peer);

TL_API tl_status tl_peer_describe(tl_peer *peer, tl_peer_info *info, size_t info_size);

/* ---- Metadata by address ----
 *
 * Without the `secret` option, only agents of one user in one network namespace trust each other.
 * With it, those that have the same secret do, and no others.
 */

/* How long a call to a listener may take. Until then, a refused connection or a name that does not
 * resolve is tried again. */
typedef struct tl_patience {
    int64_t timeout;
    /* May be NULL. Asked on the calling thread, at least every 50 ms; anything but 0 ends the call
     * with TL_ERR_CANCELLED. */
    int (*is_interrupted)(void *argument);
    void *argument;
} tl_patience;

/* Serves the calls below from one more thread, until the agent closes. `address` is "host:port",
 * "[IPv6]:port", ":port" or NULL; no host means the agent's `interfaces`, and no port, or 0, picks
 * one. Of a range, as in ":8888-8895", it takes the first that is free. `port`, if not NULL, gets
 * the one that was bound. An agent listens once. */
TL_API tl_status tl_agent_listen(tl_agent *agent, const char *address, uint16_t *port);

/* These four block. One that fails after its request was sent may still have taken effect there.
 * Errors: TL_ERR_UNREACHABLE, TL_ERR_DENIED, TL_ERR_PROTOCOL, TL_ERR_CANCELLED, and those of
 * tl_peer_add() at the end that loads the metadata. */

/* Loads the listening agent's full metadata, and gives a handle to release. */
TL_API tl_status tl_peer_fetch(tl_agent *agent, const char *address, const tl_patience *patience,
                               tl_peer **peer);

/* When this returns, the listening agent has loaded our metadata. Errors: TL_ERR_LIMIT. */
TL_API tl_status tl_agent_announce(tl_agent *agent, const char *address,
                                   const tl_patience *patience);

/* Announces only the given regions. Errors: TL_ERR_NOT_FOUND. */
TL_API tl_status tl_agent_announce_partial(tl_agent *agent, const char *address,
                                           const tl_region_id *regions, size_t count,
                                           const tl_patience *patience);

/* The listening agent removes this incarnation, if it knows it. */
TL_API tl_status tl_agent_withdraw(tl_agent *agent, const char *address,
                                   const tl_patience *patience);

/* ---- Storage: a store is a peer whose regions are files or objects ---- */

enum {
    TL_ITEM_WRITE = 1,     /* without this, or one of the next two, it is read-only */
    TL_ITEM_CREATE = 2,    /* a missing file is created; an existing one is never truncated */
    TL_ITEM_ATOMIC = 4,    /* each write replaces the whole item, durably, or leaves it as it was */
    TL_ITEM_DIRECT = 8,    /* files: bypass the page cache; requests need no alignment */
    TL_ITEM_SYNC = 16,     /* files: a write succeeds only once it is on the disk */
    TL_ITEM_NO_ATIME = 32, /* files: reading leaves the access time alone */
    TL_ITEM_ONE_VERSION = 64 /* objects: a read fails unless it sees what the first read saw */
};

#define TL_ITEM_SIZE ((int64_t)-1) /* as a size: whatever the item has now */

/* `kind` is "file", "s3" or "azure"; docs/storage.md lists the options. It waits for no network.
 * tl_peer_remove() closes the store, and fails its live transfers. Errors: TL_ERR_UNSUPPORTED. */
TL_API tl_status tl_store_open(tl_agent *agent, const char *kind, const tl_option *options,
                               size_t option_count, tl_peer **store);

/* Makes the first `size` bytes of a file, a block device or an object a region; a write may extend
 * a file that far. A file is opened now. An object is looked at only for TL_ITEM_SIZE, which waits
 * for the store, and is always atomic. A write to an atomic item covers it from offset 0, in order.
 * Errors: TL_ERR_NOT_FOUND, TL_ERR_DENIED, TL_ERR_IO, TL_ERR_LIMIT. */
TL_API tl_status tl_store_register(tl_peer *store, const char *name, uint32_t flags, int64_t size,
                                   tl_region_info *info, size_t info_size);

/* Like tl_store_register(), for an open file. The caller keeps the descriptor, whose flags
 * apply. */
TL_API tl_status tl_store_register_fd(tl_peer *store, int fd, int64_t size, tl_region_info *info,
                                      size_t info_size);

/* Fails the transfers that use the item, waits for the kernel to finish with it, and closes it.
 * Errors: TL_ERR_NOT_FOUND. */
TL_API tl_status tl_store_deregister(tl_peer *store, tl_region_id region);

/* The size of each named item, or -1 where there is none. Waits for the store.
 * Errors: TL_ERR_DENIED, TL_ERR_UNREACHABLE, TL_ERR_STALLED, TL_ERR_IO. */
TL_API tl_status tl_store_query(tl_peer *store, const char *const *names, size_t count,
                                int64_t *sizes);

/* ---- Layouts: immutable, numbered lists of blocks that have one owner ---- */

/* `count` blocks of `size` bytes, each `stride` bytes after the one before. */
typedef struct tl_run {
    uint64_t start;
    uint64_t size;
    uint64_t stride;
    uint64_t count;
} tl_run;

/* uint64_t values that lie `step` bytes apart; a step of 0 repeats the first. */
typedef struct tl_column {
    const void *first;
    ptrdiff_t step;
} tl_column;

typedef struct tl_run_columns {
    tl_column region, start, size, stride, count;
} tl_run_columns;

/* The width in bytes, negated for signed integers. */
typedef enum tl_index_type {
    TL_INT8 = -1,
    TL_INT16 = -2,
    TL_INT32 = -4,
    TL_INT64 = -8,
    TL_UINT8 = 1,
    TL_UINT16 = 2,
    TL_UINT32 = 4,
    TL_UINT64 = 8
} tl_index_type;

/* Blocks are numbered through the runs in order. A run's start is an offset in `region`; with
 * TL_BY_ADDRESS it is an address of the owner's, and each block must lie within some one region.
 * Time and memory follow the number of runs, not of blocks.
 * Errors: TL_ERR_RANGE, TL_ERR_NOT_FOUND, TL_ERR_STALE, TL_ERR_LIMIT. */
TL_API tl_status tl_layout_create(tl_peer *owner, tl_region_id region, const tl_run *runs,
                                  size_t count, tl_layout **layout);

/* Like tl_layout_create(), for runs in the caller's own arrays, each with its region. */
TL_API tl_status tl_layout_from_columns(tl_peer *owner, const tl_run_columns *columns, size_t count,
                                        tl_layout **layout);

/* The blocks with the given numbers, in that order. Errors: TL_ERR_RANGE, TL_ERR_LIMIT. */
TL_API tl_status tl_layout_select(tl_layout *layout, const void *indices, size_t count,
                                  tl_index_type type, tl_layout **selection);

/* `count` blocks, from `first` in steps of `step`. Errors: TL_ERR_RANGE. */
TL_API tl_status tl_layout_slice(tl_layout *layout, uint64_t first, uint64_t count, int64_t step,
                                 tl_layout **slice);

/* One or more layouts of one owner, end to end. Errors: TL_ERR_LIMIT. */
TL_API tl_status tl_layout_join(tl_layout *const *layouts, size_t count, tl_layout **joined);

/* `count` steps of `stride` bytes. With `ids`, only those steps are taken, in that order. */
typedef struct tl_axis {
    uint64_t count;
    int64_t stride;
    const void *ids;
    size_t id_count;
    tl_index_type id_type;
} tl_axis;

/* Each block comes to stand for an n-dimensional array within it: pieces of `size` bytes, from
 * `offset`, along the axes in row-major order. Time and memory follow the number of ids, not of
 * pieces. The blocks must be of one size. The result can be selected from and sliced, by the same
 * block numbers, but not joined or resharded again. Errors: TL_ERR_RANGE, TL_ERR_LIMIT. */
TL_API tl_status tl_layout_reshard(tl_layout *layout, uint64_t offset, uint64_t size,
                                   const tl_axis *axes, size_t rank, tl_layout **resharded);

TL_API uint64_t tl_layout_blocks(const tl_layout *layout);
TL_API uint64_t tl_layout_bytes(const tl_layout *layout);

/* The handle is borrowed from the layout. */
TL_API tl_peer *tl_layout_owner(const tl_layout *layout);

TL_API void tl_layout_release(tl_layout *layout);

/* ---- Leases: access to some blocks, for some time ---- */

enum { TL_LEASE_READ = 1, TL_LEASE_WRITE = 2 }; /* what its holders may do */

/* Once a call has reported any state but the first, the blocks are safe to reuse: nothing changes
 * them through this lease, and no transfer succeeds with bytes read from them later. */
typedef enum tl_lease_state {
    TL_LEASE_LIVE,
    TL_LEASE_USED, /* as many times as it was granted for */
    TL_LEASE_EXPIRED,
    TL_LEASE_REVOKED /* or its agent was closed */
} tl_lease_state;

typedef struct tl_lease_info {
    tl_lease_state state;
    uint64_t uses; /* transfers that have moved all their data; final once it has ended */
    uint64_t bytes;
    int64_t expires_at; /* on CLOCK_MONOTONIC, or TL_FOREVER */
} tl_lease_info;

typedef struct tl_ticket_info {
    uint64_t bytes;
    uint32_t rights;
    int gpu; /* the owner's number for it, or -1 */
} tl_ticket_info;

/* Lets any peer that has the ticket use the agent's own blocks, until `duration` has passed or
 * `uses` transfers have; 0 allows any number. The blocks are of one size, and all on the host or on
 * one GPU. Errors: TL_ERR_DENIED for writing to read-only memory, TL_ERR_LIMIT. */
TL_API tl_status tl_lease_grant(tl_layout *blocks, uint32_t rights, int64_t duration, uint64_t uses,
                                tl_lease **lease);

/* TL_TICKET_SIZE bytes, borrowed from the lease. They are a secret, like metadata. */
TL_API const void *tl_lease_ticket(const tl_lease *lease);

/* Makes the lease expire `duration` from now, with the same ticket. Errors: TL_ERR_LEASE_ENDED. */
TL_API tl_status tl_lease_renew(tl_lease *lease, int64_t duration);

/* When this returns the lease has ended. It never waits for a peer. */
TL_API void tl_lease_revoke(tl_lease *lease);

/* TL_OK once the lease has ended, in any way, or TL_PENDING; a timeout of 0 polls. */
TL_API tl_status tl_lease_wait(tl_lease *lease, int64_t timeout);

TL_API tl_status tl_lease_describe(tl_lease *lease, tl_lease_info *info, size_t info_size);

/* Revokes the lease, and gives up the handle. */
TL_API void tl_lease_release(tl_lease *lease);

/* Decodes a ticket. Errors: TL_ERR_METADATA, TL_ERR_STALE if not this peer's, TL_ERR_NOT_FOUND. */
TL_API tl_status tl_ticket_describe(tl_peer *owner, const void *ticket, size_t size,
                                    tl_ticket_info *info, size_t info_size);

/* Like tl_layout_create(), in a region that is the leased bytes end to end. With NULL for `runs`,
 * all of that is one block. It waits for no peer: a lease that has ended fails the transfer.
 * Errors: those of both calls. */
TL_API tl_status tl_layout_redeem(tl_peer *owner, const void *ticket, size_t size,
                                  const tl_run *runs, size_t count, tl_layout **layout);

/* ---- Transfers ---- */

/* Times are nanoseconds on CLOCK_MONOTONIC, and describe the latest post. */
typedef struct tl_transfer_info {
    tl_status status; /* TL_ERR_INVALID before the first post */
    const char
        *transport; /* a transport, "self", a store's kind or "mixed"; NULL until it begins */
    uint64_t bytes;
    uint64_t bytes_done;
    uint64_t bytes_mapped; /* of those done, how many took the one-copy path */
    int64_t posted_at;
    int64_t post_duration;
    int64_t duration;      /* from posting to the end; 0 while it runs */
    uint64_t bytes_direct; /* of those done, how many a NIC moved in place; RDMA packed the rest */
} tl_transfer_info;

/* A READ if the source is a peer's, a WRITE if the destination is, and a copy if both are the
 * agent's own. The two must have equal blocks, pair by pair, unless one is a single block or is
 * resharded; then their totals must be equal, and bytes pair up in order. The transfer keeps the
 * layouts alive. Nothing moves until it is posted.
 * Errors: TL_ERR_DENIED if the destination is read-only, or a lease lacks the right. */
TL_API tl_status tl_transfer_create(tl_layout *source, tl_layout *destination,
                                    tl_transfer **transfer);

/* One transfer made of `count` parts, which may differ in direction, peer and kind of memory. They
 * move in no set order, and the first to fail cancels the rest. Once all have landed, each of their
 * peers gets the notification, once; with none but stores and the agent itself, the agent does.
 * Errors: those of tl_transfer_create(), TL_ERR_LIMIT. */
TL_API tl_status tl_transfer_create_group(tl_layout *const *sources, tl_layout *const *destinations,
                                          size_t count, tl_transfer **transfer);

/* The peer gets these bytes once all the data has landed, and the transfer succeeds once the peer
 * has queued them. NULL means no notification. Errors: TL_ERR_BUSY, TL_ERR_LIMIT. */
TL_API tl_status tl_transfer_set_notification(tl_transfer *transfer, const void *message,
                                              size_t size);

/* Each post fails with TL_ERR_DEADLINE after this long. Errors: TL_ERR_BUSY. */
TL_API tl_status tl_transfer_set_deadline(tl_transfer *transfer, int64_t timeout);

/* Starts the transfer, or starts it again after it has ended. Never waits for the peer.
 * Errors: TL_ERR_BUSY, TL_ERR_NOT_FOUND, TL_ERR_STALE, TL_ERR_LIMIT. */
TL_API tl_status tl_transfer_post(tl_transfer *transfer);

/* Posts the transfer, but nothing moves, and no notification goes, until the work that is now in a
 * CUDA or HIP stream of that GPU has ended. NULL is the legacy default stream. Nothing waits for
 * the GPU here. Errors: those of posting, TL_ERR_UNSUPPORTED. */
TL_API tl_status tl_transfer_post_after(tl_transfer *transfer, int gpu, void *stream);

/* The outcome, or TL_PENDING when the timeout passes first; a timeout of 0 polls. The outcome stays
 * the same until the next post. Waiting lends the calling thread to the agent's work. */
TL_API tl_status tl_transfer_wait(tl_transfer *transfer, int64_t timeout);

/* TL_OK with the index of a transfer that has ended, well or badly, or TL_PENDING. All must be
 * posted, and belong to one agent. */
TL_API tl_status tl_transfer_wait_any(tl_transfer *const *transfers, size_t count, int64_t timeout,
                                      size_t *index);

/* When this returns the transfer has ended, and nothing touches its local memory. A cancelled WRITE
 * may go on landing, and a notification that was already sent may still arrive. */
TL_API void tl_transfer_cancel(tl_transfer *transfer);

/* Cancels the transfer if it is live, and gives up the handle. */
TL_API void tl_transfer_release(tl_transfer *transfer);

/* Gives up the handle and lets the transfer run on. A failure is then only logged. */
TL_API void tl_transfer_detach(tl_transfer *transfer);

TL_API tl_status tl_transfer_describe(tl_transfer *transfer, tl_transfer_info *info,
                                      size_t info_size);

/* The first GPU that holds some of the agent's own side of the transfer, or -1. In a copy, the
 * source comes first. */
TL_API int tl_transfer_gpu(const tl_transfer *transfer);

/* The number of pieces left after merging blocks that are neighbours on both sides. Linear time. */
TL_API uint64_t tl_transfer_segments(const tl_transfer *transfer);

/* ---- Memory views: registered GPU memory, for kernels to put into ---- */

#define TL_MAX_VIEW_ELEMENTS (1 << 20)

typedef struct tl_view_info {
    const void *handle; /* for kernels: a tl_device_view in the GPU's memory */
    int gpu;
    uint64_t elements;
    uint64_t proxied;                     /* how many are reached through a host thread */
    char explanation[TL_MAX_MESSAGE + 1]; /* why the first of those is not mapped */
} tl_view_info;

/* Each block of the layouts, in order, becomes an element; a NULL layout leaves one hole. The
 * owners may differ, and include the agent. It waits for the peers. A peer whose memory is mapped
 * trusts the view: it keeps that memory allocated until the view is released. See towline/device/.
 * Errors: TL_ERR_LIMIT, TL_ERR_DENIED for a peer's read-only memory, and those of a transfer. */
TL_API tl_status tl_view_create(tl_agent *agent, int gpu, tl_layout *const *layouts, size_t count,
                                tl_view **view);

TL_API tl_status tl_view_describe(const tl_view *view, tl_view_info *info, size_t info_size);

/* No kernel may still use the view. Puts that are on their way through the host are cancelled. */
TL_API void tl_view_release(tl_view *view);

/* ---- Completion queues, for event loops ---- */

TL_API tl_status tl_queue_create(tl_agent *agent, tl_queue **queue);

/* Readable while the queue holds a tag. Poll it; never read or close it. */
TL_API int tl_queue_fd(const tl_queue *queue);

/* Puts `tag` in the queue, once, when the posted transfer ends; at once if it already has. */
TL_API tl_status tl_queue_watch(tl_queue *queue, tl_transfer *transfer, uint64_t tag);

/* Puts `tag` in the queue, once, when the lease ends. */
TL_API tl_status tl_queue_watch_lease(tl_queue *queue, tl_lease *lease, uint64_t tag);

/* Takes the oldest tag, or gives TL_PENDING. Never waits. */
TL_API tl_status tl_queue_take(tl_queue *queue, uint64_t *tag);

TL_API void tl_queue_release(tl_queue *queue);

/* ---- Notifications ---- */

typedef struct tl_notification {
    const char *sender;
    const void *message;
    size_t size;
} tl_notification;

/* Sends a notification on its own. If `transfer` is not NULL, it gets a posted handle that ends
 * when the peer has queued the message; otherwise a loss is logged and counted.
 * Errors: TL_ERR_NOT_FOUND, TL_ERR_STALE, TL_ERR_LIMIT. */
TL_API tl_status tl_notify(tl_peer *peer, const void *message, size_t size, tl_transfer **transfer);

/* Takes up to `capacity` notifications, oldest first, or gives TL_PENDING when the timeout passes
 * with none. With a capacity of 0 it only waits for one. From the first call on, a full backlog
 * holds senders back. Before it, far more are kept, and then senders get TL_ERR_LIMIT. */
TL_API tl_status tl_notification_take(tl_agent *agent, int64_t timeout, tl_notification **taken,
                                      size_t capacity, size_t *count);

/* A descriptor that is readable while notifications wait, and once the agent is closed. Poll it;
 * never read or close it. It lasts as long as the agent's handle. */
TL_API tl_status tl_notification_fd(tl_agent *agent, int *fd);

TL_API void tl_notification_release(tl_notification *notification);

#ifdef __cplusplus
}
#endif

#endif
