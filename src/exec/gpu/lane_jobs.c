/* A lane's jobs. A job that is running when its lane closes keeps the lane from being destroyed, so
 * that a newer link waits for it. */
#include "exec/gpu/gpu.h"
#include "gpu/worker.h"

tl_status lane_jobs_reserve(struct lane *lane, bool is_target, const struct lane_extension_ops *ops,
                            void (*job_done)(struct lane_jobs *, struct gpu_job *))
{
    struct lane_jobs *jobs = lane_extension(lane, ops);
    if (!jobs && (jobs = lane_add_extension(lane, ops, sizeof *jobs))) {
        jobs->gpus = gpu_executor_of(lane->net)->gpus;
        jobs->job_done = job_done;
        jobs->is_target = is_target;
    }
    return jobs ? jobs_reserve(jobs->gpus) : FAIL_NO_MEMORY("a GPU's job");
}

static void job_done(struct gpu_job *job)
{
    struct lane_jobs *jobs = job->owner;
    struct lane *lane = jobs->extension.lane;
    if (lane->task.ended) {
        struct context *context = lane->context;
        task_end(&lane->task);
        progress_wake_waiters(&context->progress);
        return;
    }
    lane->heard = true;
    task_wake(&lane->task);
    jobs->job_done(jobs, job);
}

bool lane_jobs_have_room(const struct lane_jobs *jobs)
{
    return !jobs || !jobs->count || (jobs->count < LANE_JOBS && jobs_are_plentiful(jobs->gpus));
}

struct gpu_job *lane_jobs_take(struct lane_jobs *jobs, enum job_kind kind)
{
    struct gpu_job *job = job_take(jobs->gpus, kind);
    job->owner = jobs;
    job->done = job_done;
    DL_APPEND2(jobs->list, job, lane_prev, lane_next);
    jobs->count++;
    return job;
}

static tl_status start_importer(struct lane_jobs *jobs)
{
    struct borrower *borrower;
    tl_status status =
        lane_open_borrower(jobs->extension.lane, jobs->is_target, TL_FOREVER, &borrower);
    if (!status && (status = gpu_worker_start(jobs->gpus, borrower, &jobs->importer)))
        borrower_close(borrower);
    jobs->extension.keeps_lane = !status;
    return status;
}

void lane_jobs_submit(struct lane_jobs *jobs, struct gpu_job *job)
{
    bool maps = job->kind == JOB_MAPPED;
    if (!job_refusal(job) && maps && !jobs->importer && start_importer(jobs))
        job_refuse(job, REFUSAL_UNMAPPED);
    if (!job_refusal(job) && job->kind != JOB_LOCATE) {
        gpu_worker_submit(maps ? jobs->importer : jobs->gpus->worker, job);
        return;
    }
    job->state = JOB_DONE;
    job_done(job);
}

void lane_jobs_release(struct lane_jobs *jobs, struct gpu_job *job)
{
    DL_DELETE2(jobs->list, job, lane_prev, lane_next);
    jobs->count--;
    if (job->slot)
        slot_release(job->slot, job->slot_state == SLOT_OFFERED);
    job_release(jobs->gpus, job);
}

bool lane_jobs_are_busy(const struct lane_extension *extension)
{
    return ((const struct lane_jobs *)extension)->list;
}

void lane_jobs_close(struct lane_extension *extension)
{
    struct lane_jobs *jobs = (struct lane_jobs *)extension;
    struct gpu_job *job, *next;
    DL_FOREACH_SAFE2 (jobs->list, job, next, lane_next) {
        if (job->state == JOB_QUEUED)
            gpu_worker_withdraw(job);
        if (job->state != JOB_RUNNING)
            lane_jobs_release(jobs, job);
        else if (!job->access->refusal)
            job->access->refusal = REFUSAL_ABANDONED;
    }
    if (jobs->importer)
        gpu_worker_retire(jobs->importer);
    jobs->importer = NULL;
    if (!jobs->list)
        lane_drop_extension(extension);
}
