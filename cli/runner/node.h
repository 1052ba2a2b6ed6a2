/* One rank's agent and pools, and the requests of its links. */
#pragma once

#include "runner/request.h"
#include "runner/store.h"
#include "runner/team.h"

struct node {
    const struct plan *plan;
    struct assignment ours;
    tl_agent *agent;
    tl_peer *peers[MAX_RANKS];
    struct pool pools[2][MAX_DEVICES]; /* by role and device */
    struct bench_store store;          /* the job opens it, if the plan uses one */
    /* Host memory that a job may allocate: for staging the blocks of a GPU or a store, or as the
     * source of copies within this process. */
    struct pool spare;
    struct bench_request *requests;
    size_t request_count;
};

/* A collective, which connects each initiator to its targets. Call node_close() afterwards, even
 * after a failure. */
tl_status node_open(struct node *node, struct team *team, const struct plan *plan);
void node_close(struct node *node);

tl_status node_allocate_spare(struct node *node, uint64_t size);

/* The pool at one end of the node's request number `index`, and where its slice begins if every
 * slice has `slice_size` bytes. */
const struct pool *node_pool(const struct node *node, size_t index, enum role role);
uint64_t node_slice_start(const struct node *node, size_t index, enum role role,
                          uint64_t slice_size);

/* Gives the blocks their pool's own bytes. With a `source`, first checks that they hold that
 * list's bytes. Blocks of a GPU or a store are staged through the node's spare pool. */
tl_status node_restore(struct node *node, const struct block_list *list,
                       const struct block_list *source, const char *mover_name);

/* Whether this rank fills and checks the blocks of that role. */
bool node_keeps(const struct node *node, enum role role);
