/* Who calls the library, and what it shares with lanes and callers under the agent's lock.
 *
 * The driver is a task of the first loop, so a caller that waits does the work itself, as it does
 * for lanes. For slow calls the task hands the library to a thread of its own, and does nothing
 * until it gets it back. Only whoever has the library frees a pin, a grant or a link.
 */
#pragma once

#include "agent/agent.h"
#include "exec/rdma/backend.h"
#include "wire/frames.h"

#define RECENT_REVOCATIONS 64

/* One of the agent's regions, as the NICs know it. */
struct mr {
    uint64_t key;
    tl_rdma_memory memory;
    enum { MR_REQUESTED, MR_REGISTERED, MR_FAILED } state;
    bool is_revoked;
    bool has_sent_rkey;
    void *handle;
    void *packed; /* the key for peers; or why it failed, as text */
    size_t packed_size;
    struct mr *prev, *next; /* in `pending_mrs`, while it is wanted or revoked */
    UT_hash_handle hh;
};

struct rdma {
    tl_agent *agent;
    size_t library; /* an index of rdma_names */
    struct nics nics;
    struct backend backend;

    struct task task;
    struct watch watch;
    struct timer timer;
    int64_t last_active;

    pthread_t thread;
    pthread_cond_t handed_over;
    tl_status opening; /* TL_PENDING until the thread has tried the libraries */
    bool has_slow_work, is_on_thread, is_stopping;

    struct mr *mrs, *pending_mrs;
    struct rdma_link *busy_links;
    struct rkey_server *servers;
    uint64_t revoked[RECENT_REVOCATIONS], revocations;
    /* Counts the times that it has served all that peers had sent. */
    uint64_t drains;
    bool wants_drain;

    struct pieces local, remote; /* for cutting */
    tl_rdma_blob key;
};

/* driver.c */

/* NULL without memory. Ending its task frees it. */
struct rdma *driver_new(tl_agent *agent, const struct nics *nics);
/* The back end is open. */
tl_status driver_start(struct rdma *rdma);
void driver_wake(struct rdma *rdma);
/* Drops the lock. False if the library had nothing to do. */
bool driver_poll(struct rdma *rdma);
/* False in the task, which then has the thread take the next turn. */
bool driver_may_be_slow(struct rdma *rdma);

/* chores.c */
void *slow_path_run(void *rdma);

/* choice.c: on the thread, without the lock. */
tl_status choice_open_backend(struct rdma *rdma);

/* pins.c */

/* `rdma` may be NULL. */
struct mr *mr_find(const struct rdma *rdma, uint64_t key);
/* The region is registered and not empty. NULL without memory. */
struct mr *mr_request(struct rdma *rdma, const struct region *region);
/* Why it has failed. `mr` may be NULL. */
const char *mr_failure(const struct mr *mr);
/* One that can be pinned or released now, or NULL. */
struct mr *mrs_next_pending(const struct rdma *rdma);
/* These two are slow, and drop the lock. */
void mr_progress(struct rdma *rdma, struct mr *mr);
void mrs_release_all(struct rdma *rdma);

/* desk.c */
void rkey_servers_wake(struct rdma *rdma);
