/* An agent's running RDMA library, and what the direct path keeps beside it. */
#pragma once

#include "exec/rdma/rdma.h"
#include "rdma/stream.h"

#define RECENT_CHANGES 64

/* A memory registration: one of the agent's regions, as the NICs know it. */
struct mr {
    struct rdma *rdma;
    uint64_t key;
    tl_rdma_memory memory;
    enum { MR_PINNING, MR_REGISTERED, MR_FAILED } state;
    bool is_revoked;

    size_t users;  /* batches in flight */
    uint32_t nics; /* a bit for each that has a handle */
    void *handles[TL_MAX_NICS];
    uint8_t *packed; /* the rkeys, as peers get them; or why registering failed, as text */
    size_t packed_size;
    struct slow_call call;
    UT_hash_handle hh;
};

/* How fast each path has been, for one class of transfers; see costs.c. */
struct trials {
    double rates[2]; /* direct, and packed */
    unsigned transfers;
};

#define TRIAL_CLASSES 5

struct rdma {
    struct rdma_executor *executor;
    struct context *context;
    size_t library; /* an index of rdma_names */
    struct streams streams;
    struct upgrade upgrade;
    uint32_t home_nics; /* those near the agent's GPU memory, or 0 */
    unsigned first_nic; /* random, so that the agents of a host spread over its NICs */

    /* Registering takes seconds for a large region, and must hold up nothing else. */
    struct slow_thread pinning, unpinning;
    struct mr *mrs;
    uint64_t locked_bytes; /* of host memory, counted once for each NIC */

    struct task task; /* it splits transfers into batches */
    struct timer timer;
    struct rdma_link *busy_links;
    struct trials trials[2][2][TRIAL_CLASSES]; /* by whether it is a write, and has GPU memory */
    struct pieces local, remote;               /* scratch space for making a batch */

    struct rkey_server *servers;
    uint64_t changed[RECENT_CHANGES], changes; /* regions whose rkeys peers have to forget */
    uint64_t drains;
};

static inline struct workers *workers_of(struct rdma *rdma)
{
    return &rdma->streams.workers;
}

/* What may be in flight on a NIC: 1 ms at its rate, which bridges a late wake-up and which a cancel
 * can wait for. */
static inline uint64_t nic_window(const tl_nic *nic)
{
    return MAX(MIN(nic->gbits, 3200) * (uint64_t)125000, 16 * MIB);
}

/* The number of the bit that is `turn` places after the lowest, going round. `bits` is not 0. */
static inline unsigned nth_bit(uint32_t bits, unsigned turn)
{
    for (turn %= (unsigned)__builtin_popcount(bits); turn; turn--)
        bits &= bits - 1;
    return (unsigned)__builtin_ctz(bits);
}

/* ---- choice.c ---- */

/* Says why an agent that runs neither library does not. */
void rdma_explain(const struct rdma_executor *executor, char *text, size_t capacity);
/* The agent has no sessions and no lanes by now. Drops the lock. */
void rdma_stop(struct executor *executor);

/* ---- registrations.c ---- */

/* `rdma` may be NULL. */
struct mr *mr_find(const struct rdma *rdma, uint64_t key);
/* Finds or requests the MR of a region that is not empty. NULL without memory. */
struct mr *mr_request(struct rdma *rdma, const struct region *region);
/* Why registering has failed. */
const char *mr_failure(const struct mr *mr);
/* Ends a batch's use. */
void mr_put(struct mr *mr);
/* Releases every MR, and stops the two threads. Drops the lock. */
void mrs_close(struct rdma *rdma);
/* The calls of the executor's region observer. */
void mr_region_added(struct region_observer *observer, const struct region *region);
void mr_revoke(struct region_observer *observer, const struct region *region);
bool mr_is_released(const struct region_observer *observer, uint64_t key);

/* ---- rkey_server.c: the target's side ---- */

const char *rkey_request_arrived(struct lane *lane, const struct frame *frame, struct reader *body);
const char *locate_arrived(struct lane *lane, const struct frame *frame, struct reader *body);
/* Has peers forget what they were told of the region. */
void rkey_servers_announce(struct rdma *rdma, uint64_t key);
void rkey_servers_drained(struct workers *workers);

/* executor.c */
struct rdma_executor *rdma_executor_of(const struct net *net);

/* upgrade.c: offers the packed path to the agent's sessions. */
void upgrade_start(struct rdma *rdma);

/* completion.c: sets up the task and its timer. */
void links_start(struct rdma *rdma);
