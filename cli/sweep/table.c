#include "platform/util.h"
#include "sweep/sweep.h"

#include <inttypes.h>

#define NIC_SPEED 50.0 /* GB/s; what nixlbench takes each pair's network to be */
#define RULE_WIDTH 160

/* The mean and the 99th percentile of each phase. */
static const struct {
    const char *title, *key;
} time_columns[2 * PHASE_COUNT] = {
    {"Avg Prep (us)", "prepare_mean_us"}, {"P99 Prep (us)", "prepare_p99_us"},
    {"Avg Post (us)", "post_mean_us"},    {"P99 Post (us)", "post_p99_us"},
    {"Avg Tx (us)", "transfer_mean_us"},  {"P99 Tx (us)", "transfer_p99_us"},
};

static bool has_several_pairs(const struct plan *plan)
{
    return plan->scheme == PAIRWISE && plan_ranks(plan) > 2;
}

static json_t *settings_json(const struct plan *plan)
{
    json_t *settings = json_object();
    for (const struct flag *flag = plan_flags; flag->name; flag++) {
        uint64_t value = *flag->number;
        if (plan->uses_store && strstr(flag->name, "target"))
            continue;
        json_object_set_new(settings, flag->name,
                            flag->choices               ? json_string(flag->choices[value])
                            : flag->kind == FLAG_SWITCH ? json_boolean(value)
                                                        : json_integer((json_int_t)value));
    }
    return settings;
}

static void print_heading(const struct plan *plan, const char *transport, const char *explanation)
{
    printf("%s; initiators: %" PRIu64 ", %s", OPERATIONS[plan->operation], plan->devices[INITIATOR],
           MEMORIES[plan->memory[INITIATOR]]);
    if (plan->uses_store)
        printf("; target: %s", BACKENDS[plan->backend]);
    else
        printf("; targets: %" PRIu64 ", %s; %s in %zu processes, over %s", plan->devices[TARGET],
               MEMORIES[plan->memory[TARGET]], SCHEMES[plan->scheme], plan_ranks(plan), transport);
    printf("%s%s\n\n", *explanation ? "; " : "", explanation);
    printf("%-20s%-15s%-15s", "Block Size (B)", "Batch Size", "B/W (GB/Sec)");
    if (has_several_pairs(plan))
        printf("%-25s%-20s", "Aggregate B/W (GB/Sec)", "Network Util (%)");
    printf("%-15s", "Avg Lat. (us)");
    for (size_t i = 0; i < COUNT_OF(time_columns); i++)
        printf("%-*s", i + 1 < COUNT_OF(time_columns) ? 15 : 0, time_columns[i].title);
    putchar('\n');
    for (int i = 0; i < RULE_WIDTH; i++)
        putchar('-');
    putchar('\n');
}

/* Only a transfer can tell which transport carries the data, so this follows the first step. */
static tl_status open_table(struct runner *runner, const char *transport)
{
    const struct plan *plan = &runner->plan;
    tl_peer_info target;
    tl_status status =
        tl_peer_describe(node_pool(&runner->node, 0, TARGET)->owner, &target, sizeof target);
    if (status)
        return status;
    report_open(&runner->report, plan->checks, "settings", settings_json(plan));
    if (runner->report.format == FORMAT_TABLE)
        print_heading(plan, transport, target.explanation);
    else if (plan->memory[INITIATOR] == VRAM && strstr(target.explanation, "staged"))
        fprintf(stderr, "towline bench: %s\n", target.explanation);
    return TL_OK;
}

static double microseconds(int64_t time)
{
    return (double)time / (double)MICROSECOND;
}

tl_status table_add(struct runner *runner, const struct outcome *outcome)
{
    const struct plan *plan = &runner->plan;
    struct report *report = &runner->report;
    tl_status status = report->is_open ? TL_OK : open_table(runner, outcome->transport);
    if (status)
        return status;
    struct step step = outcome->step;
    double our_links = (double)runner->node.ours.link_count, links = (double)plan_links(plan);
    double blocks = (double)outcome->rounds * (double)step.batch_size;
    double link_bytes = blocks * (double)plan->threads * (double)step.block_size;
    double speed = link_bytes * links / (double)outcome->longest; /* GB/s */
    double block_time = microseconds(outcome->duration) / blocks / our_links;
    size_t transfers = outcome->rounds * plan->threads * plan_links(plan);
    json_t *row =
        json_pack("{s:s, s:s?, s:s, s:I, s:I, s:I, s:f, s:f, s:f}", "group", sweep_group(),
                  "transport", outcome->transport, "operation", OPERATIONS[plan->operation],
                  "block_bytes", (json_int_t)step.block_size, "blocks", (json_int_t)step.batch_size,
                  "transfers", (json_int_t)transfers, "seconds", clock_seconds(outcome->longest),
                  "gb_per_s", speed, "block_us", block_time);
    report_text(report, "%-19" PRIu64 " %-14" PRIu64 " ", step.block_size, step.batch_size);
    if (has_several_pairs(plan))
        report_text(report, "%-14.6f %-24.6f %-19.6f ",
                    link_bytes * our_links / (double)outcome->duration, speed,
                    100 * speed / NIC_SPEED / links);
    else
        report_text(report, "%-14.6f ", speed);
    report_text(report, "%-14.2f", block_time);
    for (size_t i = 0; i < COUNT_OF(time_columns); i++) {
        const struct timing *timing = &outcome->phases[i / 2];
        double time = microseconds(i % 2 ? timing->p99 : timing->mean);
        json_object_set_new(row, time_columns[i].key, json_real(time));
        report_text(report, i + 1 < COUNT_OF(time_columns) ? " %-14.2f" : " %.2f\n", time);
    }
    report_row(report, "results", row);
    return TL_OK;
}
