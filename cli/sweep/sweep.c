/* `towline bench` with nixlbench's flags. Every rank runs the same steps, and rank 0 reports. */
#include "bench_options.h"
#include "commands.h"
#include "platform/error.h"
#include "platform/util.h"
#include "sweep/table.h"

#include <stdlib.h>
#include <string.h>

struct sweep {
    const struct sweep_options *options;
    enum format format;
    size_t steps_done;
    struct team team;
    struct node node;
    struct report report;
};

/* `total` is ITERATIONS or WARMUP_ITERATIONS. */
static tl_status run_pass(struct sweep *sweep, enum setting total, struct outcome *outcome)
{
    const struct plan *plan = &sweep->options->plan;
    if (!(outcome->rounds = plan_rounds(plan, outcome->step, total)))
        return TL_OK;
    int64_t durations[MAX_RANKS];
    tl_status status = team_barrier(&sweep->team);
    if (!status && sweep->node.post.role == INITIATOR)
        status = traffic_run(&sweep->node, outcome->rounds, &outcome->ours);
    if (!status)
        status = team_share(&sweep->team, &outcome->ours.duration, sizeof *durations, durations);
    outcome->longest = 0;
    for (size_t rank = 0; rank < sweep->team.size && !status; rank++)
        outcome->longest = MAX(outcome->longest, durations[rank]);
    return status || !plan->of[CHECKS] ? status : node_settle(&sweep->node);
}

/* Only a transfer can tell what carries the data, so this follows the first step. */
static tl_status begin_report(struct sweep *sweep, const char *transport)
{
    const struct plan *plan = &sweep->options->plan;
    tl_peer_info target;
    tl_status status = tl_peer_describe(node_first_target(&sweep->node), &target, sizeof target);
    if (status)
        return status;
    target.transport = transport;
    /* A table says so in its heading. */
    if (sweep->format != FORMAT_TABLE && plan->of[INITIATOR_MEMORY] == VRAM &&
        strstr(target.explanation, "staged"))
        fprintf(stderr, "towline bench: %s\n", target.explanation);
    table_begin(&sweep->report, sweep->format, sweep->options, &target);
    return TL_OK;
}

static tl_status run_step(struct sweep *sweep, struct step step)
{
    struct outcome outcome = {step};
    tl_status status = node_begin_step(&sweep->node, step);
    if (!status)
        status = run_pass(sweep, WARMUP_ITERATIONS, &outcome);
    if (!status)
        status = run_pass(sweep, ITERATIONS, &outcome);
    /* A row stands only if every rank's check has passed. */
    if (!status)
        status = team_barrier(&sweep->team);
    if (!status && !sweep->team.rank && !sweep->steps_done++)
        status = begin_report(sweep, outcome.ours.transport);
    if (!status && !sweep->team.rank)
        table_add(&sweep->report, sweep->options, &outcome);
    return status;
}

/* Leaves the team, whether or not `status` says that it was formed. */
static tl_status run_sweep(struct sweep *sweep, tl_status status)
{
    const uint64_t *of = sweep->options->plan.of;
    if (!status)
        status = node_open(&sweep->node, &sweep->team, sweep->options);
    for (uint64_t block = of[START_BLOCK]; block <= of[MAX_BLOCK] && !status; block *= 2) {
        for (uint64_t batch = of[START_BATCH]; batch <= of[MAX_BATCH] && !status; batch *= 2)
            status = run_step(sweep, (struct step){block, batch});
    }
    if (!sweep->team.rank)
        report_end(&sweep->report, !status);
    team_leave(&sweep->team, status);
    return status;
}

static tl_status meet(struct sweep *sweep, int64_t timeout)
{
    const struct sweep_options *options = sweep->options;
    struct team *team = &sweep->team;
    struct plan plans[MAX_RANKS];
    size_t size = plan_ranks(&options->plan);
    fprintf(stderr, "towline bench: waiting for the %zu processes of the group '%s'\n", size,
            options->group);
    tl_status status = team_meet(team, size, options->etcd_endpoints, options->group, timeout);
    if (!status)
        status = team_share(team, &options->plan, sizeof *plans, plans);
    for (size_t rank = 1; rank < team->size && !status; rank++)
        status = plan_compare(plans, &plans[rank], rank);
    if (!status)
        fprintf(stderr, "towline bench: this is rank %zu, %s; rank 0 prints the results\n",
                team->rank,
                plan_post(plans, team->rank).role == INITIATOR ? "an initiator" : "a target");
    return status;
}

static tl_status start_partners(struct team *team, const struct plan *plan, const char *command)
{
    struct plan plans[MAX_RANKS];
    tl_status status = team_start(team, plan_ranks(plan), plan_processes(plan, INITIATOR), command);
    return status ? status : team_share(team, plan, sizeof *plans, plans);
}

int bench_sweep(const struct bench_options *options)
{
    struct sweep sweep = {&options->sweep, options->format};
    const struct plan *plan = &options->sweep.plan;
    tl_status status = options->sweep.etcd_endpoints && !plan_uses_store(plan)
                           ? meet(&sweep, options->meeting_timeout)
                           : start_partners(&sweep.team, plan, options->peer_command);
    int exit_status = run_sweep(&sweep, status) ? complain("bench", EXIT_FAILURE) : EXIT_SUCCESS;
    node_close(&sweep.node);
    return exit_status;
}

int bench_sweep_partner(void)
{
    struct sweep_options options = {0};
    struct sweep sweep = {&options};
    struct plan plans[MAX_RANKS];
    tl_status status = team_enlist(&sweep.team);
    if (!status && !(status = team_share(&sweep.team, &options.plan, sizeof *plans, plans)))
        options.plan = plans[0];
    status = run_sweep(&sweep, status);
    node_close(&sweep.node);
    return status ? EXIT_FAILURE : EXIT_SUCCESS;
}
