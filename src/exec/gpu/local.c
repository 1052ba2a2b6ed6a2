#include "exec/gpu/gpu.h"
#include "gpu/worker.h"

#define LOCAL_JOBS 3 /* one is listed while the others run; a cancel waits for them all */

struct local_job {
    struct local_task *task;
    struct gpu_job *job; /* NULL while it is free */
    struct access source;
};

struct local_task {
    struct task task;
    struct local_copier *copier;
    struct local_job jobs[LOCAL_JOBS];
};

static void release(struct local_job *local)
{
    struct local_task *task = local->task;
    access_close(&local->source);
    job_release(task->copier->gpus, local->job);
    local->job = NULL;
    task_wake(&task->task);
    progress_wake_waiters(&task->copier->gpus->context->progress);
}

/* Memory that is no longer pinned, or that several regions stand in for, is left to staging. */
static void job_done(struct gpu_job *job)
{
    tl_transfer *transfer = job_transfer(job);
    /* A spare job keeps its contents for as long as the lock is held. */
    release(job->owner);
    if (!transfer)
        return;
    transfer->info.bytes_mapped += job->refusal ? 0 : job->bytes;
    if (job->refusal == REFUSAL_UNMAPPED || job->refusal == REFUSAL_BOUNDS)
        transfer_fall_back(transfer);
    else
        transfer_answered(transfer, job->bytes, job->refusal, 0, job->reason);
}

static bool open_side(tl_transfer *transfer, struct access *access, const tl_layout *side,
                      unsigned mode)
{
    access->layout = side;
    mode |= side->table.has_gpu ? ACCESS_GPU : ACCESS_PINNED;
    return access_open(transfer->peer->registry, access, mode, &transfer->memory);
}

static void start(struct local_job *local, tl_transfer *transfer, uint64_t ahead)
{
    struct gpus *gpus = local->task->copier->gpus;
    struct gpu_job *job = local->job = job_take(gpus, JOB_LOCAL);
    job->owner = local;
    job->done = job_done;
    job->source = &local->source;
    transfer->info.transport = "self";
    gpu_worker_expect(gpus->worker);
    bool is_open = list_request(job, transfer, ahead);
    local->source.pieces = job->remote;
    if (is_open && open_side(transfer, job->access, transfer->local, ACCESS_WRITE) &&
        open_side(transfer, job->source, transfer->remote, 0))
        gpu_worker_submit(gpus->worker, job);
    else
        release(local);
}

static bool run(struct task *task, bool brief)
{
    struct local_task *own = CONTAINER_OF(task, struct local_task, task);
    struct local_copier *copier = own->copier;
    struct local_job *unused = NULL;
    uint64_t ahead = 0;
    for (struct local_job *local = own->jobs; local < own->jobs + LOCAL_JOBS; local++) {
        ahead += local->job ? local->job->bytes : 0;
        unused = local->job ? unused : local;
    }
    if (!copier->queue || !unused)
        return false;
    task->woken = true;
    if (copier->gpus->spare_jobs) {
        start(unused, copier->queue, ahead);
        return true;
    }
    tl_status status = brief ? TL_OK : jobs_reserve(copier->gpus);
    if (status && copier->queue)
        transfer_fail(copier->queue, status, "%s", tl_last_error());
    return true;
}

static void destroy(struct task *task)
{
    free(CONTAINER_OF(task, struct local_task, task));
}

/* Returns the one GPU that has all of the layout, -1 if it is all pinned, and -2 otherwise. */
static int place_of(const tl_layout *layout)
{
    const struct run_table *table = &layout->table;
    if (table->has_pageable || table->has_other_gpus || (table->has_gpu && table->has_host))
        return -2;
    return table->has_gpu ? table->gpu : -1;
}

static bool accepts(struct executor *executor, const tl_transfer *transfer)
{
    if (transfer->kind != TRANSFER_READ || !peer_is_self(transfer->peer) || !transfer->info.bytes ||
        layout_is_leased(transfer->remote))
        return false;
    int to = place_of(transfer->local), from = place_of(transfer->remote);
    return MAX(to, from) >= 0 && (to == from || MIN(to, from) == -1);
}

static struct task *submit(struct executor *executor, tl_transfer *transfer)
{
    static const struct task_ops ops = {run, NULL, destroy};
    struct local_copier *copier = CONTAINER_OF(executor, struct local_copier, executor);
    struct local_task *own = copier->task;
    if (!own) {
        if (!(own = copier->task = calloc(1, sizeof *own))) {
            transfer_fail(transfer, TL_ERR_NO_MEMORY, "out of memory for a copy");
            return NULL;
        }
        own->task = (struct task){
            .ops = &ops, .loop = copier->gpus->context->progress.loops, .is_event_driven = true};
        own->copier = copier;
        for (size_t i = 0; i < LOCAL_JOBS; i++)
            own->jobs[i].task = own;
    }
    transfer_enqueue(transfer, &copier->queue, transfer->info.bytes);
    task_wake(&own->task);
    return &own->task;
}

static bool has_no_jobs(void *task)
{
    const struct local_job *jobs = ((struct local_task *)task)->jobs;
    for (size_t i = 0; i < LOCAL_JOBS; i++) {
        if (jobs[i].job)
            return false;
    }
    return true;
}

static void close_copier(struct executor *executor)
{
    struct local_copier *copier = CONTAINER_OF(executor, struct local_copier, executor);
    if (!copier->task)
        return;
    progress_sleep(&copier->gpus->context->progress, has_no_jobs, copier->task, NEVER);
    task_end(&copier->task->task);
    copier->task = NULL;
}

void local_copier_init(struct local_copier *copier, struct gpus *gpus)
{
    static const struct executor_ops ops = {accepts, submit, .close = close_copier};
    *copier = (struct local_copier){{&ops}, gpus};
}
