/* `towline bench --dir` and `--store`. */
#include "bench_options.h"
#include "commands.h"
#include "platform/pages.h"
#include "platform/util.h"
#include "report.h"

#include <stdlib.h>

#define MOST_OBJECTS 256

static tl_status measure_shape(const struct bench_options *options, struct report *report,
                               struct storage_rig *rig, struct shape shape)
{
    const struct storage_target *target = rig->target;
    if (!target->directory)
        shape.blocks_per_layer = MAX(MIN(shape.blocks_per_layer, MOST_OBJECTS / shape.layers), 1);
    /* Plain calls cannot make unaligned direct requests. */
    bool has_plain = target->directory && !(target->is_direct && shape.block_size % page_size());
    int64_t ours[2][MOST_ROUNDS], plain[2][MOST_ROUNDS];
    int64_t end = clock_after(clock_now(), options->time_per_case);
    size_t rounds = 0;
    for (; rounds < MOST_ROUNDS && (rounds < LEAST_ROUNDS || clock_now() < end); rounds++) {
        struct storage_times times, plain_times = {0};
        uint64_t seed = 2 * (shape.block_size * MOST_ROUNDS + rounds);
        tl_status status = storage_rig_round(rig, &shape, seed, &times);
        if (!status && has_plain)
            status = storage_rig_plain_round(rig, &shape, seed + 1, &plain_times);
        if (status)
            return status;
        ours[OP_READ][rounds] = times.read;
        ours[OP_WRITE][rounds] = times.write;
        plain[OP_READ][rounds] = plain_times.read;
        plain[OP_WRITE][rounds] = plain_times.write;
    }
    for (enum operation operation = OP_READ; operation <= OP_WRITE; operation++) {
        const char *call = operation == OP_READ ? "pread" : "pwrite";
        report_result(report,
                      &(struct result){target->name, &shape, operation,
                                       timing_of(ours[operation], rounds), has_plain ? call : NULL,
                                       timing_of(plain[operation], rounds)});
    }
    return TL_OK;
}

int bench_storage(const struct bench_options *options)
{
    struct report report;
    report_begin(&report, options->format, options->pool_size, "between memory and storage");
    tl_status status = TL_OK;
    for (size_t i = 0; i < options->target_count && !status; i++) {
        const struct storage_target *target = &options->targets[i];
        struct storage_rig rig;
        report_progress(&report, target->name, "filling the pools");
        status = storage_rig_open(&rig, target, options->pool_size);
        for (size_t shape = 0; shape < options->shape_count && !status; shape++) {
            char size[SIZE_TEXT];
            report_progress(&report, target->name,
                            format_size(options->shapes[shape].block_size, size));
            status = measure_shape(options, &report, &rig, options->shapes[shape]);
        }
        storage_rig_close(&rig);
    }
    report_end(&report, !status);
    return status ? complain("bench", EXIT_FAILURE) : EXIT_SUCCESS;
}
