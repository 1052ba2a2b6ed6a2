/* The command line of `towline bench`. */
#pragma once

#include "report.h"
#include "sweep/options.h"

#define MAX_SHAPES 64
#define LEAST_ROUNDS 5
#define MOST_ROUNDS 1000

struct bench_options {
    bool wants_help;
    enum format format;
    bool uses_path[PATH_COUNT];
    struct shape shapes[MAX_SHAPES];
    size_t shape_count;
    uint64_t pool_size;
    int64_t time_per_case;
    const char *peer_command;
    unsigned spinners_per_core;
    bool measures_cases, measures_scaling; /* on the paths */
    struct storage_target targets[3];      /* in place of the paths, if there are any */
    size_t target_count;
    bool is_sweep; /* in place of both, if any of nixlbench's flags is given */
    struct sweep_options sweep;
    int64_t meeting_timeout;
};

tl_status bench_options_parse(struct bench_options *options, int argc, char **argv);
void bench_print_help(void);

tl_status bench_scaling(const struct bench_options *options, struct report *report);

/* These return the exit status. */
int bench_storage(const struct bench_options *options);
int bench_sweep(const struct bench_options *options);
