/* The executor for copies within the agent's host memory. A copy is split into slices, like any
 * other work, so posting one returns at once and cancelling one works. A task on the first loop
 * copies them, and a large copy gets help from tasks on other loops. */
#pragma once

#include "transfer/executor.h"

#define MOST_COPY_WORKERS 4 /* more gain little against the memory's bandwidth */

struct copier {
    struct executor executor;
    struct context *context;
    tl_transfer *queue;
    struct copy_worker *workers[MOST_COPY_WORKERS]; /* each is made on first use */
};

struct executor *copier_init(struct copier *copier, struct context *context);
