/* `towline bench`'s second table: one agent's total speed by its peers, and by its streams. */
#include "bench.h"
#include "platform/system.h"
#include "platform/util.h"

#include <inttypes.h>

#define BLOCK_SIZE (32 * KIB)
#define MOST_PEERS 16
#define MOST_STREAMS 8
#define LEAST_LIMIT 4 /* so that a small host shows where the gain ends */

/* The speeds are in GB/s, by operation. */
static void report_scaling(struct runner *runner, const double speeds[2], const double first[2])
{
    const struct plan *plan = &runner->plan;
    double gains[2] = {speeds[OP_READ] / first[OP_READ], speeds[OP_WRITE] / first[OP_WRITE]};
    int peers = (int)plan->devices[TARGET];
    report_row(&runner->report, "scaling",
               json_pack("{s:s, s:i, s:o?, s:f, s:f, s:f, s:f}", "path", plan->path.name, "peers",
                         peers, "streams", plan->streams ? json_integer((int)plan->streams) : NULL,
                         "read_gb_per_s", speeds[OP_READ], "read_gain", gains[OP_READ],
                         "write_gb_per_s", speeds[OP_WRITE], "write_gain", gains[OP_WRITE]));
    char streams[SIZE_TEXT] = "default";
    if (plan->streams)
        snprintf(streams, sizeof streams, "%" PRIu64, plan->streams);
    report_text(&runner->report, "%-11s %5d %8s %11.2f %6.2f %11.2f %6.2f\n", plan->path.name,
                peers, streams, speeds[OP_READ], gains[OP_READ], speeds[OP_WRITE], gains[OP_WRITE]);
}

/* Reports a row for each power of two up to `most`, as the value of the plan's field `varied`. Each
 * peer has an equal share of the initiator's pool. */
static tl_status measure_series(struct runner *runner, uint64_t *varied, uint64_t most)
{
    struct plan *plan = &runner->plan;
    uint64_t usual = *varied;
    double first[2] = {0}, later[2];
    for (*varied = 1; *varied <= most; *varied *= 2) {
        uint64_t peers = plan->devices[TARGET];
        report_progress(&runner->report, plan->path.name, "scaling");
        tl_status status = shape_of_size(plan->shapes, BLOCK_SIZE, plan->total_size / peers);
        if (status || (status = bench_run(runner)))
            return status;
        double *speeds = *varied == 1 ? first : later;
        for (enum operation operation = OP_READ; operation <= OP_WRITE; operation++)
            speeds[operation] = (double)(peers * shape_bytes(plan->shapes)) /
                                (double)runner->timings[operation].p50;
        report_scaling(runner, speeds, first);
    }
    *varied = usual;
    return TL_OK;
}

tl_status scaling_report(struct runner *runner, const struct bench_options *options)
{
    struct plan *plan = &runner->plan;
    struct report *report = &runner->report;
    if (report->is_open)
        report_text(report, "\n");
    else
        report_open(report, true, "pool_bytes", json_integer((json_int_t)plan->total_size));
    report_text(report,
                "Scaling: one agent with all its peers at once, in random blocks of 32 KiB.\n"
                "A gain is over one peer, or over one stream.\n\n"
                "%-11s %5s %8s %11s %6s %11s %6s\n",
                "Path", "Peers", "Streams", "READ GB/s", "Gain", "WRITE GB/s", "Gain");
    plan->job = JOB_SCALING;
    plan->time_per_case /= 2;
    cpu_set_t cores;
    unsigned limit = MAX(system_cores(&cores), LEAST_LIMIT);
    tl_status status = TL_OK;
    for (size_t i = 0; i < PATH_COUNT && !status; i++) {
        plan->path = paths[i];
        if (options->uses_path[i] &&
            !(status = measure_series(runner, &plan->devices[TARGET], MIN(limit, MOST_PEERS))))
            status = measure_series(runner, &plan->streams, MIN(limit, MOST_STREAMS));
    }
    return status;
}
