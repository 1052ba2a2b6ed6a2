/* NIXL's semantics on Towline, for the three fronts: Python's, C's and C++'s.
 *
 * A front converts arguments, owns containers, and gives errors their form; whatever else NIXL's
 * clients rely on is here. This interface is private to one build, so it has no stable ABI.
 *
 * Every call is thread-safe, except that nothing else may use what is being released. Pointers are
 * not NULL unless a comment allows it. A call that fails has no effect, and leaves a message for
 * nx_last_error(). Memory that a call gives is the caller's to free().
 */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

#ifdef __cplusplus
extern "C" {
#endif

#define NX_API __attribute__((visibility("default")))

#define NX_DEFAULT_PORT 8888
#define NX_NULL_AGENT "NULL_AGENT" /* the owner of a hole in a memory view */

/* The numbers of these three are those of NIXL's C++ API. Calls refuse any other value. */

typedef enum nx_status {
    NX_IN_PROG = 1,
    NX_SUCCESS = 0,
    NX_ERR_NOT_POSTED = -1,
    NX_ERR_INVALID_PARAM = -2,
    NX_ERR_BACKEND = -3,
    NX_ERR_NOT_FOUND = -4,
    NX_ERR_MISMATCH = -5,
    NX_ERR_NOT_ALLOWED = -6,
    NX_ERR_REPOST_ACTIVE = -7,
    NX_ERR_UNKNOWN = -8, /* a variable, or NIXL's TOML file, cannot be read */
    NX_ERR_NOT_SUPPORTED = -9,
    NX_ERR_REMOTE_DISCONNECT = -10,
    NX_ERR_CANCELED = -11,
    NX_ERR_NO_TELEMETRY = -12
} nx_status;

typedef enum nx_memory { NX_DRAM, NX_VRAM, NX_BLK, NX_OBJ, NX_FILE } nx_memory;
typedef enum nx_operation { NX_READ, NX_WRITE } nx_operation;

typedef struct nx_agent nx_agent;

/* Any bytes, with no terminator. */
typedef struct nx_text {
    const char *bytes;
    size_t size;
} nx_text;

/* ---- Errors and the log ---- */

/* Such as "NIXL_ERR_NOT_FOUND" and "DRAM_SEG"; NULL for a value that has no name. */
NX_API const char *nx_status_name(nx_status status);
NX_API const char *nx_memory_name(nx_memory memory);

/* Why this thread's last call failed, and Towline's status for it, if it has one. */
NX_API const char *nx_last_error(void);
NX_API tl_status nx_last_cause(void);

/* For a front that has made the call on another thread. */
NX_API void nx_set_last_error(tl_status cause, const char *message);

/* Errors come from a background thread that holds no lock. Other levels come from the calling
 * thread, which may hold one. Without a callback, lines go to standard error, as NIXL_LOG_LEVEL
 * allows. Set it before the first agent is made. */
NX_API void nx_log_set_callback(void (*callback)(tl_log_level level, const char *message));

/* Gives the status back, and if it is an error, first writes nx_last_error() to standard error.
 * NIXL's native APIs have no other way to say why. */
NX_API nx_status nx_report(nx_status status);

/* Like nx_report(), for a failure that the front has found. */
NX_API nx_status nx_refuse(nx_status status, const char *reason);

/* ---- Descriptors ---- */

/* The start of each row. For storage, `address` is an offset, and `device` names the item. */
typedef struct nx_desc {
    uint64_t address, length, device;
} nx_desc;

/* A front's own list, which is read in place, and only during the call. */
typedef struct nx_descs nx_descs;
struct nx_descs {
    nx_memory memory;
    const void *first; /* an nx_desc; may be NULL if there are none */
    size_t count;
    size_t step;     /* bytes from one row to the next */
    bool is_strided; /* two more uint64_t follow each nx_desc: a stride and a count */
    /* A row's meta text, or in a remote list its agent's name. If NULL, every text is empty. */
    nx_text (*text_of)(const nx_descs *descs, size_t row);
    const void *texts; /* for `text_of` */
};

typedef enum nx_list_kind { NX_XFER_LIST, NX_REG_LIST, NX_REMOTE_LIST } nx_list_kind;

/* The bytes of a list that is not strided. An NX_XFER_LIST has no texts. */
NX_API nx_status nx_descs_serialize(const nx_descs *descs, nx_list_kind kind, void **bytes,
                                    size_t *size);

typedef struct nx_descs_reader {
    nx_list_kind kind;
    nx_memory memory;
    size_t count;                    /* of rows that are left */
    const char *row, *length, *text; /* private */
} nx_descs_reader;

/* Checks all of a serialised list, which the reader then borrows. Errors: NX_ERR_MISMATCH. */
NX_API nx_status nx_descs_open(const void *bytes, size_t size, nx_descs_reader *reader);

/* False after the last row. */
NX_API bool nx_descs_next(nx_descs_reader *reader, nx_desc *desc, nx_text *text);

/* ---- Agents ---- */

typedef struct nx_config {
    bool listens;
    int port; /* 0 picks one */
    bool captures_telemetry;
    int64_t etcd_timeout; /* nanoseconds; NIXL's default is 5 s */
} nx_config;

/* Errors: NX_ERR_INVALID_PARAM for an empty name, NX_ERR_BACKEND if it cannot listen. */
NX_API nx_status nx_agent_create(const char *name, const nx_config *config, nx_agent **agent);

/* Fails running requests, and deregisters all memory. Lists and requests may be released later.
 * Accepts NULL. */
NX_API void nx_agent_release(nx_agent *agent);

/* The Towline agent beneath, borrowed. It starts when it is first needed, because the choice of
 * interfaces may come with the first backend; that choice may also close it and start another. */
NX_API nx_status nx_agent_engine(nx_agent *agent, tl_agent **engine);
NX_API bool nx_agent_has_engine(const nx_agent *agent);

/* The port that it listens on, or -1. */
NX_API int nx_agent_port(const nx_agent *agent);

/* ---- Backends ---- */

typedef struct nx_plugin {
    const char *name;
    nx_memory memory[3];
    size_t memory_count;
    const tl_option *defaults;
    size_t default_count;
} nx_plugin;

/* It belongs to its agent, and never changes. */
typedef struct nx_backend {
    const nx_plugin *plugin;
    tl_option *parameters; /* as they were given */
    size_t parameter_count;
    struct storage *storage; /* NULL for a network backend */
} nx_backend;

/* The backends that a call may use; with none, any. One of another agent is refused. */
typedef struct nx_backends {
    const nx_backend *const *at;
    size_t count;
} nx_backends;

/* NULL past the last. */
NX_API const nx_plugin *nx_plugin_at(size_t index);
NX_API nx_status nx_plugin_find(const char *name, const nx_plugin **plugin);

NX_API nx_status nx_backend_create(nx_agent *agent, const char *name, const tl_option *parameters,
                                   size_t count, const nx_backend **backend);

/* Refuses a handle that is not of this agent, without reading it. */
NX_API nx_status nx_backend_check(const nx_agent *agent, const nx_backend *backend);

/* ---- Registration, by value: all of a list or none of it, and repeats are counted ---- */

NX_API nx_status nx_register(nx_agent *agent, const nx_descs *descs, nx_backends backends);
NX_API nx_status nx_deregister(nx_agent *agent, const nx_descs *descs, nx_backends backends);

typedef struct nx_item {
    bool exists;
    size_t count; /* of facts: "size", and for a file, "mode" and "mtime" */
    struct {
        const char *name;
        char value[24];
    } facts[3];
} nx_item;

/* Looks up the file or object that each row's text names. `items` has room for every row. */
NX_API nx_status nx_query(nx_agent *agent, const nx_descs *descs, const nx_backend *backend,
                          nx_item *items);

/* ---- Prepared lists and requests. A front holds them by value; all zero is released. ---- */

typedef struct nx_list {
    tl_layout *layout;
    const nx_agent *agent;
    const nx_backend *store; /* NULL for memory */
    bool is_local;           /* prepared for NIXL_INIT_AGENT */
} nx_list;

/* An `owner` of "" makes the local side of requests. */
NX_API nx_status nx_list_prepare(nx_agent *agent, const char *owner, const nx_descs *descs,
                                 nx_backends backends, nx_list *list);
NX_API void nx_list_release(nx_list *list);

/* Blocks of a prepared list. */
typedef struct nx_side {
    const nx_list *list;
    const void *indices; /* may be NULL if there are none */
    size_t count;
    tl_index_type type;
} nx_side;

typedef struct nx_request {
    tl_transfer *transfer;
    tl_peer *peer;           /* borrowed from the transfer; NULL unless it is another agent */
    const nx_backend *store; /* NULL for memory */
    uint64_t unmerged;       /* the descriptors that telemetry reports; 0 to count merged ones */
    bool has_notification;
} nx_request;

/* makeXferReq. It takes no lock. The lists may be released afterwards. */
NX_API nx_status nx_request_make(nx_agent *agent, nx_operation operation, const nx_side *local,
                                 const nx_side *remote, bool skips_merge, nx_request *request);

/* createXferReq. */
NX_API nx_status nx_request_create(nx_agent *agent, nx_operation operation, const nx_descs *local,
                                   const nx_descs *remote, const char *owner, nx_backends backends,
                                   nx_request *request);

/* For this post and later ones. NULL removes it. Errors: NX_ERR_REPOST_ACTIVE. */
NX_API nx_status nx_request_set_notification(nx_request *request, const nx_text *message);

/* Never NX_SUCCESS: clients assert NX_IN_PROG, and learn the outcome from the status. */
NX_API nx_status nx_request_post(nx_request *request);

/* Polls. After NX_ERR_REMOTE_DISCONNECT the peer has been forgotten, as clients expect. */
NX_API nx_status nx_request_status(nx_request *request);

/* Times are nanoseconds on CLOCK_MONOTONIC. Clients divide by the durations, so each is at least a
 * microsecond. */
typedef struct nx_telemetry {
    int64_t start, post_duration, duration;
    uint64_t bytes, descs;
} nx_telemetry;

/* Gives the request's status, and fills `telemetry` unless that is an error. */
NX_API nx_status nx_request_telemetry(nx_agent *agent, nx_request *request,
                                      nx_telemetry *telemetry);

NX_API nx_status nx_request_backend(nx_agent *agent, const nx_request *request,
                                    const nx_backend **backend);

/* Cancels the request if it is running. Afterwards nothing touches its local memory. */
NX_API void nx_request_release(nx_request *request);

/* ---- Memory views. The handle is a `tl_device_view *`, which nixl_device.cuh takes. ---- */

/* With `is_remote`, each row's text names its agent. A `gpu` of -1 takes that of the first row of a
 * local list, and otherwise one on which the agent has memory. */
NX_API nx_status nx_view_create(nx_agent *agent, const nx_descs *descs, bool is_remote, int gpu,
                                const void **handle);

/* An unknown handle only gets a warning. */
NX_API void nx_view_release(nx_agent *agent, const void *handle);

/* ---- Notifications ---- */

NX_API nx_status nx_notify(nx_agent *agent, const char *name, nx_text message);

/* Passes on those that have arrived, oldest first. `accept` must not call the agent. If it gives
 * false, that notification and the rest wait for the next call, and this one ends. */
NX_API nx_status nx_notifications_take(nx_agent *agent,
                                       bool (*accept)(void *argument, const char *sender,
                                                      nx_text message),
                                       void *argument);

/* ---- Metadata ---- */

/* Of the registered rows in `only`, or with NULL, of all. It always has the connection details. */
NX_API nx_status nx_metadata_export(nx_agent *agent, const nx_descs *only, void **metadata,
                                    size_t *size);

NX_API nx_status nx_metadata_load(nx_agent *agent, const void *metadata, size_t size,
                                  char name[TL_MAX_NAME + 1]);

/* invalidateRemoteMD. NX_ERR_NOT_FOUND is an answer, which needs no report. */
NX_API nx_status nx_peer_remove(nx_agent *agent, const char *name);

/* checkRemoteMD: NX_SUCCESS if the peer and the rows are known, or NX_IN_PROG if not, for which
 * NIXL's status is NOT_FOUND. Clients poll with no deadline, so a fetch that has failed gives its
 * error, once. */
NX_API nx_status nx_peer_check(nx_agent *agent, const char *name, const nx_descs *descs);

/* makeConnection. It starts to dial, and does not wait. */
NX_API nx_status nx_peer_connect(nx_agent *agent, const char *name);

/* Another agent's listener, or with a NULL or blank host, etcd. */
typedef struct nx_place {
    const char *host;
    int port;          /* 0 is NX_DEFAULT_PORT */
    const char *label; /* in etcd; may be NULL */
} nx_place;

/* Reads the settings for etcd now, and not at its first use. It waits for no network. */
NX_API nx_status nx_etcd_open(nx_agent *agent);

/* These three return at once. They run in the background, in order for each place. */
NX_API nx_status nx_metadata_send(nx_agent *agent, const nx_descs *only, nx_place place);
NX_API nx_status nx_metadata_withdraw(nx_agent *agent, nx_place place);
NX_API nx_status nx_metadata_fetch(nx_agent *agent, const char *name, nx_place place);

/* Gives sends and withdrawals up to a second to end. Releasing the agent does this too. */
NX_API void nx_metadata_flush(nx_agent *agent);

#ifdef __cplusplus
}
#endif
