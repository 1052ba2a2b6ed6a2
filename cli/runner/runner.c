#include "runner/runner.h"

#include "platform/util.h"

/* News that a peer's transfers have ended comes by way of other processes. Taking the agent's lock
 * orders this thread's accesses to the pools with those of the agent's threads as well. */
static tl_status synchronise_with_agent(const struct node *node)
{
    tl_agent_info info;
    return tl_agent_describe(node->agent, &info, sizeof info);
}

tl_status runner_pass(struct runner *runner, const struct mover *mover, enum operation operation,
                      bool checks, int64_t *time)
{
    struct team *team = &runner->team;
    struct node *node = &runner->node;
    enum role role = node->ours.role, destination = destination_of(operation);
    /* A lone initiator needs no message to start or end on, and none wakes a target meanwhile. */
    bool is_alone = plan_processes(node->plan, INITIATOR) == 1 && !team->agent;
    tl_status status = synchronise_with_agent(node);
    if (!status)
        status = is_alone ? team_gather(team, NULL, 0, NULL) : team_allgather(team, NULL, 0, NULL);
    int64_t start = clock_now();
    if (!status && mover->functions[role])
        status = mover->functions[role](node, operation, mover->context);
    *time = clock_now() - start;
    if (!status)
        status = is_alone ? team_broadcast(team, NULL, 0) : team_allgather(team, NULL, 0, NULL);
    if (status || !checks || (status = synchronise_with_agent(node)))
        return status;
    for (size_t i = 0; i < node->request_count && node_keeps(node, destination) && !status; i++) {
        const struct block_list *ends = node->requests[i].ends;
        status = node_restore(node, &ends[destination], &ends[!destination], mover->name);
    }
    return status ?: team_allgather(team, NULL, 0, NULL);
}
