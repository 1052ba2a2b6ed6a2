/* A lane's jobs. One that is running when its lane closes keeps the lane from being destroyed, so
 * that a newer link waits for it. */
#include "gpu/borrower.h"
#include "gpu/worker.h"
#include "net/lane.h"

static void job_done(struct gpu_job *job)
{
    struct lane *lane = job->owner;
    if (lane->task.ended) {
        tl_agent *agent = lane->agent;
        task_end(&lane->task);
        progress_wake_waiters(&agent->progress);
        return;
    }
    lane->heard = true;
    task_wake(&lane->task);
    lane->role->job_done(lane, job);
}

struct gpu_job *lane_take_job(struct lane *lane, enum job_kind kind)
{
    struct gpu_job *job = job_take(lane->agent, kind);
    job->owner = lane;
    job->done = job_done;
    DL_APPEND2(lane->gpu.jobs, job, lane_prev, lane_next);
    lane->gpu.job_count++;
    return job;
}

static tl_status start_importer(struct lane *lane)
{
    struct borrower *borrower;
    tl_status status = borrower_open(lane, TL_FOREVER, &borrower);
    if (!status && (status = gpu_worker_start(lane->agent, borrower, &lane->gpu.importer)))
        borrower_close(borrower);
    return status;
}

void lane_submit_job(struct lane *lane, struct gpu_job *job)
{
    bool maps = job->kind == JOB_MAPPED;
    if (!job_refusal(job) && maps && !lane->gpu.importer && start_importer(lane))
        job_refuse(job, REFUSAL_UNMAPPED);
    if (!job_refusal(job) && job->kind != JOB_LOCATE) {
        gpu_worker_submit(maps ? lane->gpu.importer : lane->agent->gpus.worker, job);
        return;
    }
    job->state = JOB_DONE;
    job_done(job);
}

void lane_release_job(struct lane *lane, struct gpu_job *job)
{
    DL_DELETE2(lane->gpu.jobs, job, lane_prev, lane_next);
    lane->gpu.job_count--;
    job_release(lane->agent, job);
}

bool lane_abandon_jobs(struct lane *lane)
{
    struct gpu_job *job, *next;
    DL_FOREACH_SAFE2 (lane->gpu.jobs, job, next, lane_next) {
        if (job->state == JOB_QUEUED)
            gpu_worker_withdraw(job);
        if (job->state != JOB_RUNNING)
            lane_release_job(lane, job);
        else if (!job->access->refusal)
            job->access->refusal = REFUSAL_ABANDONED;
    }
    if (lane->gpu.importer)
        gpu_worker_retire(lane->gpu.importer);
    lane->gpu.importer = NULL;
    return !lane->gpu.jobs;
}
