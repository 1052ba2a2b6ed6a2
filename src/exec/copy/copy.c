/* Copies within the agent. Each is cut into slices, which a task on the first loop copies; a
 * large one gets help from tasks on other loops. */
#include "exec/copy/copy.h"

#include "platform/copy.h"
#include "region/access.h"
#include "transfer/transfer.h"

#define TURN_BYTES MIB
#define BRIEF_TURN_BYTES (64 * KIB)
#define MOST_WORKERS 4 /* more gain little against the memory's bandwidth */
#define BYTES_PER_WORKER (2 * MIB)

struct copy_worker {
    struct task task;
    struct copier *copier;
    struct access from, to;
    char staging[2][STAGING_BYTES]; /* untouched but for tiles */
};

struct copier {
    tl_agent *agent;
    tl_transfer *queue;
    struct copy_worker *workers[MOST_WORKERS];
    unsigned references; /* the agent's, and each worker's */
};

static void copy_slice(struct copy_worker *worker, tl_transfer *transfer, uint64_t limit)
{
    tl_agent *agent = worker->copier->agent;
    struct access *from = &worker->from, *to = &worker->to;
    uint64_t bytes = transfer_split_tiled(transfer, limit);
    transfer->info.transport = "self";
    if (!access_open_side(agent, from, 0, transfer, transfer->local, &transfer->local_cursor,
                          bytes) ||
        !access_open_side(agent, to, ACCESS_WRITE, transfer, transfer->remote,
                          &transfer->remote_cursor, bytes))
        return;
    access_stage(agent, from);
    if (to->refusal)
        return;
    access_enter(from);
    access_enter(to);
    agent_unlock(agent);
    copy_vector(&to->vector, &from->vector, SIZE_MAX);
    agent_lock(agent);
    access_leave(agent, from);
    access_leave(agent, to);
    access_stage(agent, to);
    if (!to->refusal)
        transfer_advance(transfer, bytes);
}

static const struct task_ops ops;

static bool add_worker(struct copier *copier, unsigned number, struct loop *loop)
{
    struct copy_worker *worker = malloc(sizeof *worker);
    if (!worker)
        return false;
    memset(worker, 0, offsetof(struct copy_worker, staging));
    worker->task = (struct task){.ops = &ops, .loop = loop};
    worker->copier = copier;
    worker->from.staging = worker->staging[0];
    worker->to.staging = worker->staging[1];
    copier->workers[number] = worker;
    copier->references++;
    return true;
}

/* For the first worker. May drop the lock. */
static void call_helpers(struct copier *copier)
{
    struct progress *progress = &copier->agent->progress;
    uint64_t wanted = MIN(copier->queue->bytes_unsent / BYTES_PER_WORKER, MOST_WORKERS);
    for (unsigned number = 1; number < MIN(wanted, progress->loop_limit); number++) {
        struct loop *loop = copier->workers[number] ? NULL : progress_loop(progress, number);
        if (!copier->workers[0] || (loop && !add_worker(copier, number, loop)))
            return;
        task_wake(&copier->workers[number]->task);
    }
}

static bool run(struct task *task, bool brief)
{
    struct copy_worker *worker = CONTAINER_OF(task, struct copy_worker, task);
    struct copier *copier = worker->copier;
    if (copier->queue && !brief && worker == copier->workers[0])
        call_helpers(copier);
    if (!copier->queue)
        return false;
    copy_slice(worker, copier->queue, brief ? BRIEF_TURN_BYTES : TURN_BYTES);
    access_close(copier->agent, &worker->from);
    access_close(copier->agent, &worker->to);
    return true;
}

static bool arm(struct task *task)
{
    return !CONTAINER_OF(task, struct copy_worker, task)->copier->queue;
}

static void drop(struct copier *copier)
{
    if (!--copier->references)
        free(copier);
}

static void destroy(struct task *task)
{
    struct copy_worker *worker = CONTAINER_OF(task, struct copy_worker, task);
    drop(worker->copier);
    free(worker);
}

static const struct task_ops ops = {run, arm, destroy};

tl_status copier_prepare(tl_agent *agent)
{
    if (agent->copier)
        return TL_OK;
    struct copier *copier = malloc(sizeof *copier);
    if (copier)
        *copier = (struct copier){agent, .references = 1};
    if (!copier || !add_worker(copier, 0, agent->progress.loops)) {
        free(copier);
        return FAIL_NO_MEMORY("a copy");
    }
    agent->copier = copier;
    return TL_OK;
}

void copier_submit(tl_agent *agent, tl_transfer *transfer)
{
    struct task *first = &agent->copier->workers[0]->task;
    transfer_enqueue(transfer, &agent->copier->queue);
    task_wake(first);
    task_nudge(first);
}

void copier_close(tl_agent *agent)
{
    struct copier *copier = agent->copier;
    if (!copier)
        return;
    agent->copier = NULL;
    for (size_t i = 0; i < MOST_WORKERS; i++) {
        struct copy_worker *worker = copier->workers[i];
        copier->workers[i] = NULL;
        if (worker)
            task_end(&worker->task);
    }
    drop(copier);
}
