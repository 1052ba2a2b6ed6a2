#include "core/copier.h"

#include "core/access.h"
#include "core/transfer.h"
#include "platform/copy.h"

#define TURN_BYTES MIB
#define BRIEF_TURN_BYTES (64 * KIB)

struct copier {
    struct task task;
    tl_agent *agent;
    tl_transfer *line;
    struct access from, to;
};

static void copy_slice(struct copier *copier, tl_transfer *transfer, uint64_t limit)
{
    tl_agent *agent = copier->agent;
    struct access *from = &copier->from, *to = &copier->to;
    uint64_t bytes = transfer_cut(transfer, limit);
    layout_walk(transfer->near, &transfer->near_cursor, bytes, &from->pieces);
    layout_walk(transfer->far, &transfer->far_cursor, bytes, &to->pieces);
    transfer->info.transport = "self";
    unsigned mode = ACCESS_WRITE | (transfer_is_bulk(transfer) ? ACCESS_BULK : 0);
    if (!access_open(agent, from, 0, transfer) || !access_open(agent, to, mode, transfer))
        return;
    access_enter(from);
    access_enter(to);
    agent_unlock(agent);
    copy_vector(&to->vector, &from->vector, SIZE_MAX);
    agent_lock(agent);
    access_leave(agent, from);
    access_leave(agent, to);
    if (!to->refusal)
        transfer_advance(transfer, bytes);
}

static bool run(struct task *task, bool brief)
{
    struct copier *copier = CONTAINER_OF(task, struct copier, task);
    if (!copier->line)
        return false;
    copy_slice(copier, copier->line, brief ? BRIEF_TURN_BYTES : TURN_BYTES);
    access_close(copier->agent, &copier->from);
    access_close(copier->agent, &copier->to);
    return true;
}

static bool rest(struct task *task)
{
    return !CONTAINER_OF(task, struct copier, task)->line;
}

static void destroy(struct task *task)
{
    free(CONTAINER_OF(task, struct copier, task));
}

tl_status copier_prepare(tl_agent *agent)
{
    static const struct task_ops ops = {run, rest, destroy};
    if (agent->copier)
        return TL_OK;
    agent->copier = calloc(1, sizeof *agent->copier);
    if (!agent->copier)
        return FAIL_NO_MEMORY("a copy");
    agent->copier->agent = agent;
    agent->copier->task = (struct task){.ops = &ops, .engine = agent->progress.engines};
    return TL_OK;
}

void copier_submit(tl_agent *agent, tl_transfer *transfer)
{
    transfer_join_line(transfer, &agent->copier->line);
    task_wake(&agent->copier->task);
    task_nudge(&agent->copier->task);
}

void copier_close(tl_agent *agent)
{
    if (agent->copier)
        task_end(&agent->copier->task);
    agent->copier = NULL;
}
