/* What the core's files share. Of the library, they call only what its public headers declare. */
#pragma once

#include "core.h"
#include "platform/containers.h"
#include "platform/util.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <towline/directory.h>

#define PLUGIN_COUNT 7
#define NOTIFICATION_BATCH 64

struct nx_agent {
    atomic_uint references; /* the front's, and one for each background thread */
    atomic_bool is_released;
    char name[TL_MAX_NAME + 1];
    nx_config config;
    bool has_telemetry;
    tl_peer *_Atomic last_peer; /* saves a look-up; whoever takes it out owns the handle */
    unsigned forks;             /* the process's count when the engine started */

    /* Guards what follows, and is never held while waiting for a disk or a peer. The atomic fields
     * change under it, and are read without. */
    pthread_mutex_t lock;
    tl_agent *_Atomic engine;
    struct old_engine *old_engines; /* closed, but a caller may still have borrowed them */
    atomic_int port;
    nx_backend *backends[PLUGIN_COUNT]; /* in the order of their creation */
    atomic_size_t backend_count;
    struct view *views;
    tl_directory *directory;
    struct watch *watches;
    struct errand_queue *queues;
    struct fetch_failure *failures;
    unsigned fetches, updates; /* errands that have not ended; the latter send or withdraw */
    bool is_flushed;           /* waiting for the updates has timed out, and is not tried again */
    pthread_cond_t errand_ended;
    int64_t last_check_at;
    char last_checked[TL_MAX_NAME + 1];

    pthread_mutex_t regions_lock;
    struct registration *registrations;
    bool has_warned_of_gpu;

    pthread_mutex_t inbox_lock;
    tl_notification *inbox[NOTIFICATION_BATCH]; /* taken from the engine, and not yet accepted */
    size_t inbox_first, inbox_count;
};

/* Gives the status of the enclosing function's `call` to its caller, unless it is a success. */
#define TRY(call)                   \
    do {                            \
        nx_status status_ = (call); \
        if (status_)                \
            return status_;         \
    } while (0)

/* ---- errors.c ---- */

#define FORMAT_AT(position) __attribute__((format(printf, position, (position) + 1)))

FORMAT_AT(2) __attribute__((cold)) void failure_set(tl_status cause, const char *format, ...);
nx_status status_for(tl_status cause);

/* Macros, so that the analyser sees which status comes back. */
#define REFUSE(status, ...) (failure_set(TL_OK, __VA_ARGS__), (status))
#define OUT_OF_MEMORY() (failure_set(TL_ERR_NO_MEMORY, "out of memory"), NX_ERR_BACKEND)

/* The outcome of the library call just before, with `status` in place of any error. */
static inline nx_status outcome_as(nx_status status, tl_status cause)
{
    if (!cause)
        return NX_SUCCESS;
    failure_set(cause, "%s", tl_last_error());
    return status;
}

/* The outcome of the library call just before, with each error's counterpart. */
static inline nx_status outcome(tl_status cause)
{
    return cause ? outcome_as(status_for(cause) ?: NX_ERR_BACKEND, cause) : NX_SUCCESS;
}

FORMAT_AT(2) void log_line(tl_log_level level, const char *format, ...);

/* ---- agent.c ---- */

/* Starts the engine if need be, with the devices that a backend's parameters choose. */
nx_status agent_start(nx_agent *agent, const tl_option *parameters, size_t count);
void agent_drop(nx_agent *agent);

/* Refuses an agent that a forked child has inherited, since its locks may be held for ever. */
nx_status agent_check(const nx_agent *agent);

/* Calls `use` with the peer of that name, which for the agent's own is the agent. After a failure
 * it may be called once more. */
nx_status peer_use(nx_agent *agent, const char *name,
                   nx_status (*use)(tl_peer *peer, void *argument), void *argument);

/* ---- backends.c ---- */

struct stores {
    const nx_backend *at[PLUGIN_COUNT];
    size_t count;
};

/* Those of the backends that have this kind of storage; none for host and GPU memory. */
nx_status stores_for(nx_agent *agent, nx_memory memory, nx_backends allowed, struct stores *stores);
void backend_free(nx_backend *backend);

/* ---- descs.c ---- */

static inline bool is_memory(nx_memory memory)
{
    return memory == NX_DRAM || memory == NX_VRAM;
}

static inline const nx_desc *desc_at(const nx_descs *descs, size_t row)
{
    return (const nx_desc *)((const char *)descs->first + row * descs->step);
}

static inline nx_text text_at(const nx_descs *descs, size_t row)
{
    nx_text text = descs->text_of ? descs->text_of(descs, row) : (nx_text){0};
    return text.size ? text : (nx_text){""};
}

nx_status memory_check(nx_memory memory);

/* A row's text with a terminator, to free. Refuses one that has a zero byte. */
nx_status text_copy(nx_text text, char **copy);

/* The rows as blocks: of `regions`, one for each, or with NULL, by address. */
tl_status descs_to_layout(const nx_descs *descs, tl_peer *owner, const tl_region_id *regions,
                          tl_layout **layout);

/* ---- regions.c: host and GPU memory ---- */

nx_status regions_add(nx_agent *agent, tl_agent *engine, const nx_descs *descs);
nx_status regions_remove(nx_agent *agent, tl_agent *engine, const nx_descs *descs);
/* The region of each row, to free. */
nx_status regions_find(nx_agent *agent, const nx_descs *descs, tl_region_id **regions);
/* The GPU of the agent's region that holds the address, or with NULL, of any; else -1. */
int regions_gpu(tl_agent *engine, const uint64_t *address);
void regions_free(nx_agent *agent);

/* ---- storage.c: files and objects ---- */

nx_status storage_open(tl_agent *engine, const char *backend, const char *kind,
                       const tl_option *parameters, size_t count, struct storage **storage);
nx_status storage_add(struct storage *storage, const nx_descs *descs);
nx_status storage_remove(struct storage *storage, const nx_descs *descs);
nx_status storage_layout(struct storage *storage, const nx_descs *descs, tl_layout **layout);
nx_status storage_query(struct storage *storage, const nx_descs *descs, nx_item *items);
void storage_free(struct storage *storage);

/* ---- errands.c: metadata calls in the background ---- */

/* Ends the watches of a peer, and forgets a fetch of it that has failed. */
void errands_forget(nx_agent *agent, const char *name);

/* The error of the latest fetch of that peer, once, or NX_IN_PROG. */
nx_status errands_poll(nx_agent *agent, const char *name);
void errands_free(nx_agent *agent);

/* ---- peers.c ---- */

/* NIXL's clients shake hands again only when a disconnected peer has been forgotten. */
bool peer_forget_if_lost(tl_peer *peer);

/* ---- views.c ---- */

void views_free(nx_agent *agent);
