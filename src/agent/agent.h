/* An agent's state. All of it is guarded by the progress lock, except what never changes.
 *
 * Closing stops everything, and freeing comes later: each peer and queue holds a reference, so a
 * handle can always reach the lock and learn that the agent is closed.
 */
#pragma once

#include "exec/rdma/rdma.h"
#include "gpu/gpus.h"
#include "loop/progress.h"
#include "platform/util.h"
#include "region/ended_leases.h"
#include "region/gaps.h"
#include "region/region_table.h"
#include "transfer/inbox.h"
#include "wire/contact.h"

/* Something on top of the core, with a thread that calls into it. It stops before the core does. */
struct service {
    void (*stop)(struct service *service); /* called without the lock, once off the list */
    struct service *next;
};

struct tl_agent {
    atomic_uint references;
    unsigned fork_generation;
    enum { AGENT_OPEN, AGENT_LINGERING, AGENT_STOPPING, AGENT_CLOSED } state;
    bool has_started;
    struct options options;
    struct log log;
    tl_site site;
    struct contact contact;
    uint8_t alias[TL_INCARNATION_SIZE]; /* it dials itself as this, which no peer can guess */
    struct progress progress;

    struct region_table regions;
    uint64_t snapshot; /* counts changes to `regions` */
    struct region *gap_ends;
    _Atomic uint64_t ended_transfers; /* written under the lock */
    uint64_t ended_candidates;
    uintptr_t last_notified; /* a session, which may be gone */
    int64_t notified_at;
    uint64_t notification_streak;
    uint64_t last_loan;      /* the id of the latest shareable region */
    struct access *accesses; /* the open ones */
    tl_lease *leases;        /* by key */
    struct ended_leases ended_leases;
    uint64_t last_use; /* numbers the agent's uses of leases, from a random start */

    tl_peer *self;
    tl_peer *peers;            /* by name */
    size_t remembered_regions; /* of all peers */
    struct session *sessions;  /* by identity */
    uint64_t last_attempt;     /* numbers the dials, so that a target knows which is newer */
    struct store *stores;
    struct copier *copier; /* made on first use */
    struct gpus gpus;
    struct rdma_state rdma;

    struct acceptor *acceptor;
    struct service *services;
    struct metrics *metrics;
    struct lane *lanes;
    size_t target_count;
    struct timer shedding;
    bool lacks_descriptors; /* since that timer last fired */
    struct inbox inbox;

    uintptr_t last_polled; /* a storage transfer; only ever compared */
    unsigned poll_streak;

    uint64_t live_transfers;
    uint64_t unattended; /* detached transfers, and notifications sent without a handle */
    uint64_t unconfirmed;
};

/* False in a forked child, where the agent's lock and threads are not to be touched. */
bool agent_is_ours(const tl_agent *agent);

/* Takes the lock if the agent is open. */
tl_status agent_enter(tl_agent *agent);

/* The error for a call that agent_enter() would refuse. */
tl_status agent_closed_error(const tl_agent *agent);

static inline void agent_lock(tl_agent *agent)
{
    progress_lock(&agent->progress);
}

static inline void agent_unlock(tl_agent *agent)
{
    progress_unlock(&agent->progress);
}

void agent_hold(tl_agent *agent);
void agent_drop(tl_agent *agent);

/* The newest of that kind, or NULL. */
struct service *agent_find_service(const tl_agent *agent, void (*stop)(struct service *));

/* Refuses a NULL argument of a public call. */
#define REQUIRE(argument)                                                     \
    do {                                                                      \
        if (!(argument))                                                      \
            return FAIL(TL_ERR_INVALID, "%s: needs %s", __func__, #argument); \
    } while (0)

/* registration.c */
void agent_deregister_all(tl_agent *agent);
