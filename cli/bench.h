/* `towline bench`, and its jobs on random blocks. */
#pragma once

#include "runner/runner.h"

/* What the command line chooses, besides the runner's plan. */
struct bench_options {
    bool wants_help;
    int64_t meeting_timeout;
    bool uses_path[PATH_COUNT];
    bool measures_cases, measures_scaling; /* on the paths */
    struct store_spec stores[3];           /* in place of the paths, if there are any */
    size_t store_count;
};

tl_status bench_configure(struct bench_options *options, struct runner *runner, int argc,
                          char **argv);
void bench_print_help(void);

/* A plan for one initiator and one target on this host, with one request between them. */
struct plan bench_plan(enum job job, uint64_t pool_size);

/* Starts the plan's ranks, runs its job and ends them. */
tl_status bench_run(struct runner *runner);

/* Measures each of the plan's shapes beside a ceiling, and reports it. */
tl_status cases_job(struct runner *runner);
/* Measures the first shape with every target at once, and leaves the runner's `timings`. */
tl_status scaling_job(struct runner *runner);

/* Reports one agent's total speed by its peers, and by its streams. */
tl_status scaling_report(struct runner *runner, const struct bench_options *options);

/* The ceilings' movers work on a node's only request. */

/* One memcpy() for each block, with the spare pool as the target's end. */
extern const struct mover memcpy_mover;
/* One pread() or pwrite() for each block; by operation. */
extern const struct mover file_movers[2];
/* A collective: connects a plain TCP socket to the address that Towline's own link uses. The mover
 * READs one block with write() and read(). Close `*fd` afterwards, unless it is -1. */
tl_status socket_mover_open(struct runner *runner, int *fd, struct mover *mover);

#define MOST_SPINNERS_PER_CORE 16

/* Pins spinning processes to each core that this process may use. Call spinners_stop() even on
 * failure. */
tl_status spinners_start(int per_core);
void spinners_stop(void);
