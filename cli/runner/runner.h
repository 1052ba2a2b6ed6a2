/* The one runner behind both sets of flags. Every rank of a team runs the same job on the same
 * plan, and rank 0 reports. A job lays out its node's requests, and has runner_pass() move them and
 * check the bytes. */
#pragma once

#include "report.h"
#include "runner/node.h"

struct runner {
    struct plan plan;
    struct report report; /* silent except on rank 0 */
    const char *peer_command;
    struct team team;
    struct node node;
    struct timing timings[2]; /* of the latest rounds of random blocks, by operation */
};

/* A way to move a node's requests. Each function runs on the ranks of one role, and may be NULL. */
struct mover {
    const char *name; /* of a ceiling; NULL for Towline */
    tl_status (*functions[2])(struct node *node, enum operation operation, void *context);
    void *context;
};

/* A collective: moves the requests once every rank is ready, and gives the nanoseconds that this
 * rank's function took. With `checks`, it returns only when every destination has been checked and
 * restored. */
tl_status runner_pass(struct runner *runner, const struct mover *mover, enum operation operation,
                      bool checks, int64_t *time);
