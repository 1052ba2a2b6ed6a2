#include "exec/copy/copy.h"

#include "platform/copy.h"

#define TURN_BYTES MIB
#define BRIEF_TURN_BYTES (64 * KIB)
#define BYTES_PER_WORKER (2 * MIB)

struct copy_worker {
    struct task task;
    struct copier *copier;
    struct access from, to;
    char staging[2][STAGING_BYTES]; /* untouched but for tiles */
};

static void copy_slice(struct copy_worker *worker, tl_transfer *transfer, uint64_t limit)
{
    struct access *from = &worker->from, *to = &worker->to;
    uint64_t bytes = transfer_split_tiled(transfer, limit);
    transfer->info.transport = "self";
    if (!transfer_open_next(transfer, from, 0, transfer->local, &transfer->local_cursor, bytes) ||
        !transfer_open_next(transfer, to, ACCESS_WRITE, transfer->remote, &transfer->remote_cursor,
                            bytes))
        return;
    access_stage(from);
    if (to->refusal)
        return;
    access_enter(from);
    access_enter(to);
    context_unlock(worker->copier->context);
    copy_vector(&to->vector, &from->vector, SIZE_MAX);
    context_lock(worker->copier->context);
    access_leave(from);
    access_leave(to);
    access_stage(to);
    if (!to->refusal)
        transfer_advance(transfer, bytes);
}

static const struct task_ops worker_ops;

static bool add_worker(struct copier *copier, unsigned number, struct loop *loop)
{
    struct copy_worker *worker = malloc(sizeof *worker);
    if (!worker)
        return false;
    memset(worker, 0, offsetof(struct copy_worker, staging));
    worker->task = (struct task){.ops = &worker_ops, .loop = loop};
    worker->copier = copier;
    worker->from.staging = worker->staging[0];
    worker->to.staging = worker->staging[1];
    copier->workers[number] = worker;
    return true;
}

/* For the first worker. May drop the lock, and the copier may be closed meanwhile. */
static void wake_helpers(struct copier *copier)
{
    struct progress *progress = &copier->context->progress;
    uint64_t wanted = MIN(copier->queue->bytes_unsent / BYTES_PER_WORKER, MOST_COPY_WORKERS);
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
        wake_helpers(copier);
    if (!copier->queue)
        return false;
    copy_slice(worker, copier->queue, brief ? BRIEF_TURN_BYTES : TURN_BYTES);
    access_close(&worker->from);
    access_close(&worker->to);
    return true;
}

static bool arm(struct task *task)
{
    return !CONTAINER_OF(task, struct copy_worker, task)->copier->queue;
}

static void destroy(struct task *task)
{
    free(CONTAINER_OF(task, struct copy_worker, task));
}

static const struct task_ops worker_ops = {run, arm, destroy};

static bool accepts(struct executor *executor, const tl_transfer *transfer)
{
    return transfer->kind == TRANSFER_COPY && transfer_needs_requests(transfer);
}

static struct task *submit(struct executor *executor, tl_transfer *transfer)
{
    struct copier *copier = CONTAINER_OF(executor, struct copier, executor);
    if (!copier->workers[0] && !add_worker(copier, 0, copier->context->progress.loops)) {
        transfer_fail(transfer, TL_ERR_NO_MEMORY, "out of memory for a copy");
        return NULL;
    }
    transfer_enqueue(transfer, &copier->queue, transfer->info.bytes);
    task_wake(&copier->workers[0]->task);
    return &copier->workers[0]->task;
}

static void close_copier(struct executor *executor)
{
    struct copier *copier = CONTAINER_OF(executor, struct copier, executor);
    for (size_t i = 0; i < MOST_COPY_WORKERS; i++) {
        if (copier->workers[i])
            task_end(&copier->workers[i]->task);
        copier->workers[i] = NULL;
    }
}

struct executor *copier_init(struct copier *copier, struct context *context)
{
    static const struct executor_ops ops = {accepts, submit, .close = close_copier};
    *copier = (struct copier){{&ops}, context};
    return &copier->executor;
}
