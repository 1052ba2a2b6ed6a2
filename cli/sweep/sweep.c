#include "sweep/sweep.h"

#include "platform/pages.h"
#include "platform/util.h"

#define LARGE_BLOCK MIB

static tl_status run_pass(struct runner *runner, uint64_t iterations, struct outcome *outcome)
{
    const struct plan *plan = &runner->plan;
    bool is_large = outcome->step.block_size > LARGE_BLOCK;
    uint64_t divisor = plan->threads * (is_large ? plan->large_block_factor : 1);
    /* Every request moves at least once, or there would be nothing to check. */
    outcome->rounds = MAX(howmany(iterations, divisor), plan->pipeline_depth);
    const struct mover traffic = {NULL, {traffic_run}, outcome};
    int64_t durations[MAX_RANKS], ignored;
    tl_status status =
        runner_pass(runner, &traffic, plan->operation, plan->checks, &ignored)
            ?: team_allgather(&runner->team, &outcome->duration, sizeof *durations, durations);
    outcome->longest = 0;
    for (size_t rank = 0; rank < runner->team.size && !status; rank++)
        outcome->longest = MAX(outcome->longest, durations[rank]);
    return status;
}

/* Slices of memory begin on pages wherever there is room, so that direct I/O needs no bounce. */
static uint64_t slice_size(const struct plan *plan, enum role role, struct step step)
{
    if (role == TARGET && plan->uses_store)
        return step.block_size * step.batch_size;
    struct step largest = plan_largest_step(plan);
    uint64_t size = plan->total_size / plan_requests(plan), whole_pages = size - size % page_size();
    return whole_pages >= largest.block_size * largest.batch_size ? whole_pages : size;
}

/* Lays out each request's blocks, and fills those that are on a GPU or in a store. */
static tl_status lay_out(struct node *node, struct step step)
{
    tl_status status = bench_store_register_objects(&node->store, sweep_group(), step.block_size,
                                                    plan_requests(node->plan) * step.batch_size);
    for (size_t i = 0; i < node->request_count && !status; i++) {
        for (enum role role = INITIATOR; role <= TARGET && !status; role++) {
            struct block_list *list = &node->requests[i].ends[role];
            const struct pool *pool = node_pool(node, i, role);
            uint64_t start = node_slice_start(node, i, role, slice_size(node->plan, role, step));
            status = block_list_in_order(list, pool, start, step);
            if (!status && node_keeps(node, role) && !pool->bytes)
                status = node_restore(node, list, NULL, NULL);
        }
    }
    return status;
}

static tl_status run_step(struct runner *runner, struct step step)
{
    struct outcome outcome = {step};
    tl_status status = lay_out(&runner->node, step);
    if (!status && runner->plan.warmup_iterations)
        status = run_pass(runner, runner->plan.warmup_iterations, &outcome);
    if (!status)
        status = run_pass(runner, runner->plan.iterations, &outcome);
    return status || runner->team.rank ? status : table_add(runner, &outcome);
}

tl_status sweep_job(struct runner *runner)
{
    const struct plan *plan = &runner->plan;
    struct node *node = &runner->node;
    struct step first = plan->first_step, last = plan_largest_step(plan);
    uint64_t files = MAX(node->store.spec.file_count, 1);
    uint64_t file_size = howmany(plan_requests(plan) * last.batch_size, files) * last.block_size;
    tl_status status = node_open(node, &runner->team, plan);
    if (!status && plan->uses_store)
        status = bench_store_open(&node->store, node->agent, plan, file_size, NULL);
    if (!status && (plan->uses_store || plan->memory[node->ours.role] == VRAM))
        status = node_allocate_spare(node, last.block_size * last.batch_size);
    for (uint64_t block = first.block_size; block <= last.block_size && !status; block *= 2) {
        for (uint64_t batch = first.batch_size; batch <= last.batch_size && !status; batch *= 2)
            status = run_step(runner, (struct step){block, batch});
    }
    return status;
}
