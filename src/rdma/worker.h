/* A worker drives one NIC, for the packed and the direct path alike.
 *
 * Its users queue commands under the agent's lock. One thread at a time claims the worker, drops
 * the lock, and gives the commands to the library in order: the worker's own task, which also
 * polls; a lane that wants its message out at once; or its control thread, if a command is slow.
 * What the library reports meanwhile is passed on when that thread has the lock again.
 */
#pragma once

#include "rdma/backend.h"
#include "rdma/slow_call.h"
#include "transfer/counters.h"

struct command {
    struct command *prev, *next;
    enum { COMMAND_POST, COMMAND_SEND, COMMAND_CLOSE } kind;
    struct rdma_port *to;
};

/* An endpoint or a channel to a peer's worker. Its first command connects it. */
struct rdma_port {
    struct worker *worker;
    bool is_channel, is_broken;
    bool is_warm;           /* the library sets a connection up during its first use */
    atomic_bool has_failed; /* to connect or to send; `error` is then constant */
    void *handle;
    struct command closing;
    char error[128];
    size_t address_size;
    uint8_t address[];
};

struct posting {
    tl_rdma_batch batch;
    struct command command;
    void (*ended)(struct posting *posting); /* has the lock, and must keep it */
};

/* A message that has arrived. It is from malloc(). */
struct message {
    struct message *prev, *next;
    size_t size;
    uint8_t bytes[];
};

struct workers;

struct worker {
    struct workers *all;
    unsigned number; /* of its NIC */
    void *handle;
    struct task task;
    struct watch watch;
    struct timer timer;
    int64_t last_active;

    struct command *commands;
    struct slow_thread control;
    struct slow_call slow_turn;
    bool is_claimed, is_in_slow_turn;
    size_t ports, postings;
    int64_t drain_until; /* 0 unless the worker is draining */

    /* Only the thread that has claimed the worker touches these. */
    struct message *received;
    struct command *ended;
};

struct workers {
    struct context *context;
    struct backend backend;
    struct worker at[TL_MAX_NICS];
    struct rdma_counts *counts;
    unsigned running, draining;
    bool may_be_targets; /* some peer may know an address */
    bool has_warned[2];  /* of host memory that cannot be pinned, and of a GPU's */

    void (*received)(struct workers *workers, struct message *message); /* takes the message */
    void (*drained)(struct workers *workers);
};

static inline unsigned workers_count(const struct workers *workers)
{
    return (unsigned)workers->backend.nics.count;
}

static inline bool workers_are_software(const struct workers *workers)
{
    return workers->backend.nics.at->kind == TL_NIC_TCP;
}

/* How long a NIC may get nothing done before it counts as failed. The first operation also waits
 * for its connection. */
static inline int64_t rdma_patience(const struct context *context)
{
    return MAX(MIN(context->options.stall_timeout / 4, 5 * SECOND), SECOND);
}

/* backend_open(), without the lock. */
tl_status workers_open(struct workers *workers, const char *library, const struct nics *nics);
/* Starts the tasks and the threads. Stop them even if this fails. Drops the lock. */
tl_status workers_start(struct workers *workers);
/* Waits until the ports, which have all been closed, and their postings are gone, and then stops
 * the threads and ends peers' access. Drops the lock. */
void workers_stop(struct workers *workers);

/* Calls `drained` once each worker has served what peers had sent by now. */
void workers_drain(struct workers *workers);

/* Logs that memory could not be registered, once for the host and once for GPUs. */
void workers_warn_unpinned(struct workers *workers, bool is_on_gpu, const char *what,
                           const char *reason);

/* NULL without memory. */
struct rdma_port *port_open(struct worker *worker, bool is_channel, const void *address,
                            size_t size);
/* Frees the port, after its queued commands. Its postings end soon. Ignores NULL. */
void port_close(struct rdma_port *port);

/* The caller has set the batch's operations and direction, and `ended`. */
void port_post(struct rdma_port *endpoint, struct posting *posting);

/* Queues a message of that size, and returns where the caller is to write it before dropping the
 * lock. NULL without memory. */
uint8_t *port_send(struct rdma_port *channel, size_t size);

/* Gives the queued commands to the library now, unless another thread will. May drop the lock. */
void worker_flush(struct worker *worker);
