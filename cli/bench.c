/* `towline bench`. A round measures a READ, a WRITE and the ceiling in turn, so that all three see
 * the same machine, however its speed drifts. */
#include "bench_options.h"
#include "commands.h"
#include "platform/util.h"
#include "report.h"
#include "spinners.h"

#include <stdlib.h>
#include <string.h>

#define LATENCY_ROUNDS 10000

struct bench {
    struct bench_options options;
    struct report report;
    struct partner partner;
    struct pool spare; /* memcpy's source */
    uint64_t seed;
};

static bool is_network(const struct path *path)
{
    return strcmp(path->transport, "shm") != 0;
}

static tl_status measure_latency(struct bench *bench, struct rig *rig)
{
    static int64_t times[LATENCY_ROUNDS];
    static const struct shape tiny = {NULL, 8, 1, 1};
    for (enum operation operation = OP_READ; operation <= OP_WRITE; operation++) {
        /* A first few say how many fit in the time, which matters between distant hosts. */
        tl_status status = rig_latency(rig, operation, times, LEAST_ROUNDS);
        size_t rounds = (size_t)(bench->options.time_per_case / timing_of(times, LEAST_ROUNDS).p50);
        rounds = MIN(MAX(rounds / 2, LEAST_ROUNDS), LATENCY_ROUNDS);
        if (!status)
            status = rig_latency(rig, operation, times, rounds);
        if (status)
            return status;
        report_result(&bench->report, &(struct result){rig->path->name, &tiny, operation,
                                                       timing_of(times, rounds)});
    }
    return TL_OK;
}

static tl_status run_round(struct bench *bench, struct rig *rig, const struct shape *shape,
                           int64_t *reading, int64_t *writing, int64_t *ceiling)
{
    tl_status status = rig_transfer(rig, shape, OP_READ, bench->seed++, reading);
    if (!status)
        status = rig_transfer(rig, shape, OP_WRITE, bench->seed++, writing);
    if (!status)
        status = is_network(rig->path)
                     ? rig_stream(rig, shape, bench->seed++, ceiling)
                     : rig_memcpy(rig, &bench->spare, shape, bench->seed++, ceiling);
    return status;
}

static tl_status measure_shape(struct bench *bench, struct rig *rig, const struct shape *shape)
{
    int64_t times[2][MOST_ROUNDS], ceilings[MOST_ROUNDS];
    int64_t end = clock_after(clock_now(), bench->options.time_per_case);
    size_t rounds = 0;
    tl_status status = TL_OK;
    for (; !status && rounds < MOST_ROUNDS && (rounds < LEAST_ROUNDS || clock_now() < end);
         rounds++)
        status = run_round(bench, rig, shape, &times[OP_READ][rounds], &times[OP_WRITE][rounds],
                           &ceilings[rounds]);
    for (enum operation operation = OP_READ; operation <= OP_WRITE && !status; operation++)
        report_result(&bench->report,
                      &(struct result){rig->path->name, shape, operation,
                                       timing_of(times[operation], rounds),
                                       is_network(rig->path) ? "plain TCP" : "memcpy",
                                       timing_of(ceilings, rounds)});
    return status;
}

/* One untimed pass over both pools opens the streams, and maps shareable pages into the peer. */
static tl_status warm_up(struct rig *rig)
{
    uint64_t pool_size = rig->side.pool.size;
    struct shape pass = {NULL, rig->path->shareable ? pool_size : MIN(pool_size, 64 * MIB), 1, 1};
    int64_t ignored;
    tl_status status = rig_transfer(rig, &pass, OP_READ, 0, &ignored);
    if (!status)
        status = rig_transfer(rig, &pass, OP_WRITE, 0, &ignored);
    if (!status && is_network(rig->path))
        status = rig_stream(rig, &pass, 0, &ignored);
    return status;
}

static tl_status measure_path(struct bench *bench, const struct path *path)
{
    const struct bench_options *options = &bench->options;
    struct rig rig;
    report_progress(&bench->report, path->name, "filling the pools");
    tl_status status = rig_open(&rig, &bench->partner, path, options->pool_size);
    if (!status && !is_network(path) && !bench->spare.bytes)
        status = pool_create(&bench->spare, options->pool_size, PARTNER_SEED + 1, false);
    if (!status)
        status = warm_up(&rig);
    if (!status)
        status = measure_latency(bench, &rig);
    for (size_t i = 0; i < options->shape_count && !status; i++) {
        char size[SIZE_TEXT];
        report_progress(&bench->report, path->name,
                        format_size(options->shapes[i].block_size, size));
        status = measure_shape(bench, &rig, &options->shapes[i]);
    }
    report_progress(&bench->report, path->name, "checking the pools");
    if (!status)
        status = rig_audit(&rig);
    if (status) {
        report_end(&bench->report, false);
        complain("bench", EXIT_FAILURE);
    }
    rig_close(&rig);
    return status;
}

static tl_status measure_cases(struct bench *bench)
{
    tl_status status = TL_OK;
    for (size_t i = 0; i < PATH_COUNT && !status; i++) {
        if (bench->options.uses_path[i])
            status = measure_path(bench, &paths[i]);
    }
    partner_stop(&bench->partner);
    pool_destroy(&bench->spare);
    return status;
}

static int bench_paths(struct bench *bench)
{
    const struct bench_options *options = &bench->options;
    if (options->measures_cases && partner_start(&bench->partner, options->peer_command))
        return complain("bench", EXIT_FAILURE);
    report_begin(&bench->report, options->format, options->pool_size,
                 options->measures_cases ? "between two processes" : NULL);
    if (options->measures_cases && measure_cases(bench))
        return EXIT_FAILURE;
    tl_status status = options->measures_scaling ? bench_scaling(options, &bench->report) : TL_OK;
    report_end(&bench->report, !status);
    return status ? complain("bench", EXIT_FAILURE) : EXIT_SUCCESS;
}

int bench_command(int argc, char **argv)
{
    struct bench bench = {0};
    const struct bench_options *options = &bench.options;
    if (bench_options_parse(&bench.options, argc, argv))
        return complain("bench", EXIT_USAGE);
    if (options->wants_help) {
        bench_print_help();
        return EXIT_SUCCESS;
    }
    int exit_status = spinners_start(options->spinners_per_core) ? complain("bench", EXIT_FAILURE)
                      : options->is_sweep                        ? bench_sweep(options)
                      : options->target_count                    ? bench_storage(options)
                                                                 : bench_paths(&bench);
    spinners_stop();
    return exit_status;
}
