/* `towline bench`'s second table: one agent's total speed by its peers, and by its streams. */
#include "bench_options.h"
#include "fan.h"
#include "platform/error.h"
#include "platform/system.h"
#include "platform/util.h"

#include <stdio.h>

#define BLOCK_SIZE (32 * KIB)
#define MOST_STREAMS 8
#define LEAST_LIMIT 4 /* so that a small host shows where the gain ends */
#define ROW "%-11s %5s %8s %11s %6s %11s %6s\n"

struct scaling {
    const struct bench_options *options;
    struct report *report;
    uint64_t seed;
};

/* By operation, in GB/s. The first round dials, and is left out. */
static tl_status measure(struct scaling *scaling, struct fan *fan, double speeds[2])
{
    int64_t times[2][MOST_ROUNDS];
    int64_t end = clock_after(clock_now(), scaling->options->time_per_case / 2);
    size_t rounds = 0;
    for (; rounds < MOST_ROUNDS && (rounds <= LEAST_ROUNDS || clock_now() < end); rounds++) {
        for (enum operation operation = OP_READ; operation <= OP_WRITE; operation++) {
            tl_status status =
                fan_transfer(fan, operation, scaling->seed++, &times[operation][rounds]);
            if (status)
                return status;
        }
    }
    for (enum operation operation = OP_READ; operation <= OP_WRITE; operation++)
        speeds[operation] = (double)(fan->count * shape_bytes(&fan->shape)) /
                            (double)timing_of(times[operation] + 1, rounds - 1).p50;
    return fan_audit(fan);
}

static void print_row(struct report *report, const struct fan_plan *plan, const double speeds[2],
                      const double first[2])
{
    double gains[2] = {speeds[OP_READ] / first[OP_READ], speeds[OP_WRITE] / first[OP_WRITE]};
    if (report->format != FORMAT_TABLE) {
        json_t *streams = plan->streams ? json_integer(plan->streams) : NULL;
        report_row_in(report, "scaling",
                      json_pack("{s:s, s:i, s:o?, s:f, s:f, s:f, s:f}", "path", plan->path->name,
                                "peers", (int)plan->peers, "streams", streams, "read_gb_per_s",
                                speeds[OP_READ], "read_gain", gains[OP_READ], "write_gb_per_s",
                                speeds[OP_WRITE], "write_gain", gains[OP_WRITE]));
        return;
    }
    char streams[SIZE_TEXT] = "default";
    if (plan->streams)
        snprintf(streams, sizeof streams, "%u", plan->streams);
    report_clear_progress(report);
    printf("%-11s %5u %8s %11.2f %6.2f %11.2f %6.2f\n", plan->path->name, plan->peers, streams,
           speeds[OP_READ], gains[OP_READ], speeds[OP_WRITE], gains[OP_WRITE]);
    fflush(stdout);
}

/* A row for each power of two up to `most`, which is put in `*varied`, a field of the plan. */
static tl_status measure_series(struct scaling *scaling, struct fan_plan *plan, unsigned *varied,
                                unsigned most)
{
    double first[2], later[2];
    tl_status status = TL_OK;
    for (*varied = 1; *varied <= most && !status; *varied *= 2) {
        double *speeds = *varied == 1 ? first : later;
        struct fan fan;
        report_progress(scaling->report, plan->path->name, "scaling");
        status = fan_open(&fan, plan, BLOCK_SIZE);
        if (!status && !(status = measure(scaling, &fan, speeds)))
            print_row(scaling->report, plan, speeds, first);
        char error[512]; /* closing may overwrite the thread's last one */
        snprintf(error, sizeof error, "%s", tl_last_error());
        fan_close(&fan);
        if (status)
            error_set("%s", error);
    }
    return status;
}

static tl_status measure_path(struct scaling *scaling, const struct path *path)
{
    cpu_set_t cores;
    unsigned limit = MAX(system_cores(&cores), LEAST_LIMIT);
    struct fan_plan by_peers = {path, scaling->options->peer_command, scaling->options->pool_size,
                                .peers = 1};
    struct fan_plan by_streams = by_peers;
    tl_status status = measure_series(scaling, &by_peers, &by_peers.peers, MIN(limit, MOST_PEERS));
    return status ? status
                  : measure_series(scaling, &by_streams, &by_streams.streams,
                                   MIN(limit, MOST_STREAMS));
}

tl_status bench_scaling(const struct bench_options *options, struct report *report)
{
    if (report->format == FORMAT_TABLE) {
        report_clear_progress(report);
        printf("%sScaling: one agent with all its peers at once, in random blocks of 32 KiB.\n"
               "A gain is over one peer, or over one stream.\n\n",
               options->measures_cases ? "\n" : "");
        printf(ROW, "Path", "Peers", "Streams", "READ GB/s", "Gain", "WRITE GB/s", "Gain");
        fflush(stdout);
    }
    struct scaling scaling = {options, report};
    tl_status status = TL_OK;
    for (size_t i = 0; i < PATH_COUNT && !status; i++) {
        if (options->uses_path[i])
            status = measure_path(&scaling, &paths[i]);
    }
    return status;
}
