#include "bench.h"

#include "commands.h"
#include "sweep/sweep.h"

#include <stdlib.h>
#include <unistd.h>

struct plan bench_plan(enum job job, uint64_t pool_size)
{
    return (struct plan){job,          .devices = {1, 1},   .total_size = pool_size,
                         .threads = 1, .pipeline_depth = 1, .is_local = true};
}

/* `status` is that of forming the team, which this ends in any case. */
static tl_status run_job(struct runner *runner, tl_status status)
{
    static tl_status (*const jobs[])(struct runner *) = {
        [JOB_CASES] = cases_job, [JOB_SCALING] = scaling_job, [JOB_SWEEP] = sweep_job};
    status = status ?: jobs[runner->plan.job](runner);
    char error[TL_MAX_MESSAGE + 1];
    snprintf(error, sizeof error, "%s", tl_last_error());
    team_leave(&runner->team, status ? error : NULL);
    node_close(&runner->node);
    return FAIL(status, "%s", error);
}

tl_status bench_run(struct runner *runner)
{
    struct plan *plan = &runner->plan;
    struct team *team = &runner->team;
    tl_status status =
        team_start(team, plan_ranks(plan), plan_processes(plan, INITIATOR), runner->peer_command);
    return run_job(runner, status ?: team_broadcast(team, plan, sizeof *plan));
}

static tl_status run_all(struct runner *runner, const struct bench_options *options)
{
    struct plan *plan = &runner->plan;
    if (plan->job == JOB_SWEEP)
        return sweep_etcd_endpoints() && !plan->uses_store
                   ? run_job(runner, sweep_meet(runner, options->meeting_timeout))
                   : bench_run(runner);
    runner->report.shows_progress = isatty(STDERR_FILENO);
    tl_status status = TL_OK;
    for (size_t i = 0; i < options->store_count && !status; i++) {
        plan->path = paths[0];
        runner->node.store.spec = options->stores[i];
        status = bench_run(runner);
    }
    for (size_t i = 0; i < PATH_COUNT && options->measures_cases && !status; i++) {
        plan->path = paths[i];
        status = options->uses_path[i] ? bench_run(runner) : TL_OK;
    }
    return status || !options->measures_scaling ? status : scaling_report(runner, options);
}

int bench_command(int argc, char **argv)
{
    struct bench_options options;
    struct runner runner = {0};
    if (bench_configure(&options, &runner, argc, argv))
        return complain("bench", EXIT_USAGE);
    if (options.wants_help) {
        bench_print_help();
        return EXIT_SUCCESS;
    }
    tl_status status =
        spinners_start(runner.report.spinners_per_core) ?: run_all(&runner, &options);
    spinners_stop();
    report_close(&runner.report, !status);
    return status ? complain("bench", EXIT_FAILURE) : EXIT_SUCCESS;
}

/* Rank 0 reports a partner's failure. */
int partner_command(void)
{
    if (isatty(STDIN_FILENO)) {
        error_set("this is the remote end of `towline bench --peer`, which starts it");
        return complain("partner", EXIT_USAGE);
    }
    struct runner runner = {0};
    tl_status status =
        team_join(&runner.team) ?: team_broadcast(&runner.team, &runner.plan, sizeof runner.plan);
    return run_job(&runner, status) ? EXIT_FAILURE : EXIT_SUCCESS;
}
