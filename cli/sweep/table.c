#include "sweep/table.h"

#include "platform/util.h"

#include <inttypes.h>

#define NIC_SPEED 50.0 /* GB/s; what nixlbench takes each pair's network to be */
#define RULE_WIDTH 160

static const struct {
    const char *title, *mean_key, *p99_key;
} phases[PHASE_COUNT] = {
    {"Prep", "prepare_mean_us", "prepare_p99_us"},
    {"Post", "post_mean_us", "post_p99_us"},
    {"Tx", "transfer_mean_us", "transfer_p99_us"},
};

static bool has_several_pairs(const struct plan *plan)
{
    return plan->of[SCHEME] == PAIRWISE && plan_ranks(plan) > 2;
}

static const char *chosen(const struct plan *plan, enum setting setting, char text[CHOICE_SIZE])
{
    return flag_choice(&plan_flags[setting], plan->of[setting], text);
}

static json_t *settings_json(const struct plan *plan)
{
    json_t *settings = json_object();
    for (enum setting i = 0; i < SETTING_COUNT; i++) {
        char text[CHOICE_SIZE];
        const struct flag *flag = &plan_flags[i];
        if (plan_uses_store(plan) && (i == TARGET_MEMORY || i == TARGET_DEVICES))
            continue;
        json_object_set_new(settings, flag->name,
                            flag->kind == FLAG_CHOICE   ? json_string(chosen(plan, i, text))
                            : flag->kind == FLAG_SWITCH ? json_boolean(plan->of[i])
                                                        : json_integer((json_int_t)plan->of[i]));
    }
    return settings;
}

static void print_heading(const struct plan *plan, const tl_peer_info *target)
{
    char operation[CHOICE_SIZE], ours[CHOICE_SIZE], theirs[CHOICE_SIZE], scheme[CHOICE_SIZE];
    printf("%s; initiators: %" PRIu64 ", %s", chosen(plan, OP_TYPE, operation),
           plan->of[INITIATOR_DEVICES], chosen(plan, INITIATOR_MEMORY, ours));
    if (plan_uses_store(plan))
        printf("; target: %s", chosen(plan, BACKEND, theirs));
    else
        printf("; targets: %" PRIu64 ", %s; %s in %zu processes, over %s", plan->of[TARGET_DEVICES],
               chosen(plan, TARGET_MEMORY, theirs), chosen(plan, SCHEME, scheme), plan_ranks(plan),
               target->transport);
    printf("%s%s\n\n", *target->explanation ? "; " : "", target->explanation);
    printf("%-20s%-15s%-15s", "Block Size (B)", "Batch Size", "B/W (GB/Sec)");
    if (has_several_pairs(plan))
        printf("%-25s%-20s", "Aggregate B/W (GB/Sec)", "Network Util (%)");
    printf("%-15s", "Avg Lat. (us)");
    for (size_t i = 0; i < PHASE_COUNT; i++) {
        char mean[SIZE_TEXT], p99[SIZE_TEXT];
        snprintf(mean, sizeof mean, "Avg %s (us)", phases[i].title);
        snprintf(p99, sizeof p99, "P99 %s (us)", phases[i].title);
        printf("%-15s%-*s", mean, i + 1 < PHASE_COUNT ? 15 : 0, p99);
    }
    putchar('\n');
    for (int i = 0; i < RULE_WIDTH; i++)
        putchar('-');
    putchar('\n');
    fflush(stdout);
}

void table_begin(struct report *report, enum format format, const struct sweep_options *options,
                 const tl_peer_info *target)
{
    report_open(report, format, options->plan.of[CHECKS], "settings",
                settings_json(&options->plan));
    if (format == FORMAT_TABLE)
        print_heading(&options->plan, target);
}

static double microseconds(int64_t time)
{
    return (double)time / (double)MICROSECOND;
}

struct speeds {
    double all, ours; /* GB/s */
    double block_time;
};

static struct speeds speeds_of(const struct plan *plan, const struct outcome *outcome)
{
    double links = (double)plan_post(plan, 0).link_count;
    double blocks = (double)outcome->rounds * (double)outcome->step.batch_size;
    double link_bytes = blocks * (double)plan->of[THREADS] * (double)outcome->step.block_size;
    return (struct speeds){link_bytes * (double)plan_links(plan) / (double)outcome->longest,
                           link_bytes * links / (double)outcome->ours.duration,
                           microseconds(outcome->ours.duration) / blocks / links};
}

static json_t *outcome_json(const struct sweep_options *options, const struct outcome *outcome)
{
    const struct plan *plan = &options->plan;
    struct speeds speeds = speeds_of(plan, outcome);
    size_t transfers = outcome->rounds * plan->of[THREADS] * plan_links(plan);
    char operation[CHOICE_SIZE];
    json_t *row = json_pack(
        "{s:s, s:s?, s:s, s:I, s:I, s:I, s:f, s:f, s:f}", "group", options->group, "transport",
        outcome->ours.transport, "operation", chosen(plan, OP_TYPE, operation), "block_bytes",
        (json_int_t)outcome->step.block_size, "blocks", (json_int_t)outcome->step.batch_size,
        "transfers", (json_int_t)transfers, "seconds", clock_seconds(outcome->longest), "gb_per_s",
        speeds.all, "block_us", speeds.block_time);
    for (size_t i = 0; i < PHASE_COUNT; i++) {
        const struct timing *timing = &outcome->ours.phases[i];
        json_object_set_new(row, phases[i].mean_key, json_real(microseconds(timing->mean)));
        json_object_set_new(row, phases[i].p99_key, json_real(microseconds(timing->p99)));
    }
    return row;
}

void table_add(struct report *report, const struct sweep_options *options,
               const struct outcome *outcome)
{
    if (report->format != FORMAT_TABLE) {
        report_row(report, outcome_json(options, outcome));
        return;
    }
    const struct plan *plan = &options->plan;
    struct speeds speeds = speeds_of(plan, outcome);
    printf("%-19" PRIu64 " %-14" PRIu64 " ", outcome->step.block_size, outcome->step.batch_size);
    if (has_several_pairs(plan))
        printf("%-14.6f %-24.6f %-19.6f ", speeds.ours, speeds.all,
               100 * speeds.all / NIC_SPEED / (double)plan_links(plan));
    else
        printf("%-14.6f ", speeds.all);
    printf("%-14.2f", speeds.block_time);
    for (size_t i = 0; i < PHASE_COUNT; i++) {
        const struct timing *timing = &outcome->ours.phases[i];
        printf(" %-14.2f %-*.2f", microseconds(timing->mean), i + 1 < PHASE_COUNT ? 14 : 0,
               microseconds(timing->p99));
    }
    putchar('\n');
    fflush(stdout);
}
