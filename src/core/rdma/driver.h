/* Who calls the library, and what it shares with lanes and callers under the agent's lock.
 *
 * The driver is a task of the first engine, so a caller that waits does the work itself, as it does
 * for lanes. For slow calls the task hands the library to a thread of its own, and does nothing
 * until it gets it back. Only whoever has the library frees a pin, a grant or a link.
 */
#pragma once

#include "core/agent.h"
#include "core/rdma/backend.h"
#include "core/wire.h"

#define RECENT_REVOCATIONS 64

/* One of the agent's regions, as the NICs know it. */
struct pin {
    uint64_t key;
    tl_rdma_memory memory;
    enum { PIN_WANTED, PIN_HELD, PIN_FAILED } state;
    bool is_revoked;
    bool was_granted;
    void *handle;
    void *packed; /* the key for peers; or why it failed, as text */
    size_t packed_size;
    struct pin *prev, *next; /* in `chores`, while it is wanted or revoked */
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
    bool has_chores, is_on_thread, is_stopping;

    struct pin *pins, *chores;
    struct rdma_link *busy_links;
    struct rdma_desk *desks;
    uint64_t revoked[RECENT_REVOCATIONS], revocations;
    /* Counts the times that it has served all that peers had sent. */
    uint64_t lulls;
    bool wants_lull;

    struct pieces near, far; /* for cutting */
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
void *chores_run(void *rdma);

/* choice.c: on the thread, without the lock. */
tl_status choice_open_backend(struct rdma *rdma);

/* pins.c */

/* `rdma` may be NULL. */
struct pin *pin_find(const struct rdma *rdma, uint64_t key);
/* The region is registered and not empty. NULL without memory. */
struct pin *pin_want(struct rdma *rdma, const struct region *region);
/* Why it has failed. `pin` may be NULL. */
const char *pin_failure(const struct pin *pin);
/* One that can be pinned or released now, or NULL. */
struct pin *pins_next_chore(const struct rdma *rdma);
/* These two are slow, and drop the lock. */
void pin_tend(struct rdma *rdma, struct pin *pin);
void pins_release_all(struct rdma *rdma);

/* desk.c */
void desks_wake(struct rdma *rdma);
