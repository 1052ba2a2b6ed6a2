/* Which thread calls the RDMA library, and what it shares with the others under the agent's lock.
 *
 * The driver is a task of the first loop, so a caller that waits does the work itself, as it does
 * for lanes. For slow calls the task hands the library to a thread of its own, the slow path, and
 * does nothing until it gets it back. Only whichever has the library frees an MR, an rkey or a
 * link.
 */
#pragma once

#include "exec/rdma/backend.h"
#include "exec/rdma/rdma.h"

#define RECENT_REVOCATIONS 64

/* A memory registration: one of the agent's regions, as the NICs know it. */
struct mr {
    uint64_t key;
    tl_rdma_memory memory;
    enum { MR_REQUESTED, MR_REGISTERED, MR_FAILED } state;
    bool is_revoked;
    bool has_sent_rkey;
    void *handle;
    void *packed; /* the rkey for peers; or why registering failed, as text */
    size_t packed_size;
    struct mr *prev, *next; /* in `pending_mrs`, while it is requested or revoked */
    UT_hash_handle hh;
};

struct rdma {
    struct rdma_executor *executor;
    struct context *context;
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
    /* Counts the times that the library has served all that peers had sent. */
    uint64_t drains;
    bool wants_drain;

    struct pieces local, remote; /* scratch space for making a batch */
    tl_rdma_blob key;
};

/* ---- driver.c ---- */

/* NULL without memory. Ending the driver's task frees it. */
struct rdma *driver_new(struct rdma_executor *executor, const struct nics *nics);
/* Starts the task, once the back end is open. */
tl_status driver_start(struct rdma *rdma);
void driver_wake(struct rdma *rdma);
/* Drops the lock. False if the library had nothing to do. */
bool driver_poll(struct rdma *rdma);
/* True on the slow path. In the task it gives false, and has the slow path take the next turn. */
bool driver_may_be_slow(struct rdma *rdma);

/* slow_path.c: its thread. */
void *slow_path_run(void *rdma);

/* ---- choice.c ---- */

/* Opens the first library that works. Called on the slow path, without the lock. */
tl_status choice_open_backend(struct rdma *rdma);
/* Says why an agent that runs neither library does not. */
void rdma_explain(const struct rdma_executor *executor, char *text, size_t capacity);
/* The agent has no sessions and no lanes by now. Drops the lock. */
void rdma_stop(struct executor *executor);

/* ---- registrations.c ---- */

/* `rdma` may be NULL. */
struct mr *mr_find(const struct rdma *rdma, uint64_t key);
/* Finds or requests the MR of a region that is not empty. NULL without memory. */
struct mr *mr_request(struct rdma *rdma, const struct region *region);
/* Why registering has failed. `mr` may be NULL. */
const char *mr_failure(const struct mr *mr);
/* Returns an MR that can be registered or released now, or NULL. */
struct mr *mrs_next_pending(const struct rdma *rdma);
/* These two are slow, and drop the lock. */
void mr_progress(struct rdma *rdma, struct mr *mr);
void mrs_release_all(struct rdma *rdma);
/* The two calls of the executor's region observer. */
void mr_revoke(struct region_observer *observer, const struct region *region);
bool mr_is_released(const struct region_observer *observer, uint64_t key);

/* ---- rkey_server.c: the target's side ---- */

const char *rkey_request_arrived(struct lane *lane, const struct frame *frame, struct reader *body);
const char *locate_arrived(struct lane *lane, const struct frame *frame, struct reader *body);
void rkey_servers_wake(struct rdma *rdma);

/* executor.c */
struct rdma_executor *rdma_executor_of(const struct net *net);
