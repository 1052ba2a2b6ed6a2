/* `towline bench` with nixlbench's flags: each block size with each batch size. */
#pragma once

#include "flags.h"
#include "runner/runner.h"

#define BACKENDS CHOICES("UCX", "LIBFABRIC", "POSIX", "GDS", "GDS_MT", "OBJ", "AZURE_BLOB")
#define OPERATIONS CHOICES("READ", "WRITE")
#define MEMORIES CHOICES("DRAM", "VRAM")
#define SCHEMES CHOICES("pairwise", "manytoone", "onetomany", "tp")

extern struct flag plan_flags[];    /* every process must have these alike; each has a number */
extern struct flag process_flags[]; /* these may differ between processes */
extern struct flag refused_flags[];

/* Sets the runner's plan and store, once the flags have been read. */
tl_status sweep_configure(struct runner *runner);
const char *sweep_group(void);
/* NULL if rank 0 starts the other processes. */
const char *sweep_etcd_endpoints(void);

/* Waits until the group's processes, which were started apart, have come to etcd. The first gets
 * rank 0. Call team_leave() afterwards, even after a failure. */
tl_status sweep_meet(struct runner *runner, int64_t timeout);
tl_status sweep_job(struct runner *runner);

enum phase { PHASE_PREPARE, PHASE_POST, PHASE_TRANSFER, PHASE_COUNT };

/* One pass of a step. */
struct outcome {
    struct step step;
    size_t rounds;    /* the transfers that each thread makes on each link */
    int64_t duration; /* from this rank's first thread's start to its last one's end */
    int64_t longest;  /* of every initiator's duration */
    struct timing phases[PHASE_COUNT];
    const char *transport;
};

/* A mover's function, whose context is an outcome with its `rounds`. Each thread keeps its requests
 * on every link in flight. */
tl_status traffic_run(struct node *node, enum operation operation, void *context);

/* The table has nixlbench's columns, in nixlbench's order, for scripts that cut it up. */
tl_status table_add(struct runner *runner, const struct outcome *outcome);
