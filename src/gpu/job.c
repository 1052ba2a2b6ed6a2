/* Spare jobs. They are kept until the agent closes, because freeing pinned memory stalls a GPU. */
#include "gpu/job.h"

#include <stdio.h>

/* A staging job's list lies ahead of its data. A longer list runs on into that space, which its job
 * then does not use. */
#define LIST_SIZE (16 * KIB)
#define FIRST_JOBS 8
#define JOBS_PER_PEER 4 /* for lane 0 and a stream, each way */

_Static_assert((MAX_PIECES + JOB_BYTES / SEGMENT_BYTES) * sizeof(struct segment) <= LIST_SIZE,
               "a staging job's list would overwrite its data");
_Static_assert(2 * JOB_SEGMENTS * sizeof(struct segment) <= LIST_SIZE + JOB_BYTES,
               "a list and the answer to it would not fit");

void jobs_free(struct gpu_job *jobs, int gpu)
{
    for (struct gpu_job *job = jobs, *next; job; job = next) {
        next = job->next;
        if (job->event)
            device_event_close(job->event);
        device_free_pinned(gpu, job->segments);
        free(job->validation.chunks);
        free(job);
    }
}

static tl_status make_job(int gpu, struct gpu_job **result)
{
    struct gpu_job *job = calloc(1, sizeof *job);
    if (!job)
        return FAIL_NO_MEMORY("a GPU's job");
    void *pinned = NULL;
    tl_status status = device_alloc_pinned(gpu, LIST_SIZE + JOB_BYTES, &pinned)
                           ?: device_event_open(job->event_gpu = gpu, &job->event);
    job->segments = pinned;
    if (status)
        jobs_free(job, gpu);
    else
        *result = job;
    return status;
}

static void add_spare(struct gpus *gpus, struct gpu_job *job)
{
    LL_PREPEND(gpus->spare_jobs, job);
    gpus->spare_count++;
}

tl_status jobs_reserve(struct gpus *gpus)
{
    if (gpus->spare_jobs)
        return TL_OK;
    if (!gpus->worker)
        return FAIL(TL_ERR_INVALID, "agent '%s' has no GPU memory", gpus->context->name);
    struct gpu_job *job;
    context_unlock(gpus->context);
    tl_status status = make_job(gpus->first_gpu, &job);
    context_lock(gpus->context);
    if (!status)
        add_spare(gpus, job);
    return status;
}

void jobs_preallocate(struct gpus *gpus, int gpu)
{
    struct gpu_job *job = NULL;
    while (!context_enter(gpus->context)) {
        if (job)
            add_spare(gpus, job);
        bool has_enough = !gpus->worker || gpus->spare_count >= FIRST_JOBS + gpus->reserved_jobs;
        context_unlock(gpus->context);
        if (has_enough || make_job(gpu, &job))
            return;
    }
    jobs_free(job, gpu);
}

void jobs_set_aside(struct gpus *gpus, int gpu, int peers)
{
    context_lock(gpus->context);
    gpus->reserved_jobs += (size_t)peers * JOBS_PER_PEER;
    context_unlock(gpus->context);
    if (peers > 0)
        jobs_preallocate(gpus, gpu);
}

struct gpu_job *job_take(struct gpus *gpus, enum job_kind kind)
{
    struct gpu_job *job = gpus->spare_jobs;
    gpus->spare_jobs = job->next;
    gpus->spare_count--;
    job->state = JOB_HELD;
    job->kind = kind;
    job->access = &job->own_access;
    job->source = NULL;
    job->validation.count = 0;
    job->access->refusal = job->refusal = REFUSAL_NONE;
    job->data = (char *)job->segments + LIST_SIZE;
    job->is_sent = false;
    job->slot = NULL;
    job->slot_state = SLOT_IDLE;
    job->refused_key = 0;
    job->reason[0] = '\0';
    return job;
}

void job_release(struct gpus *gpus, struct gpu_job *job)
{
    access_close(&job->own_access);
    add_spare(gpus, job);
}

void job_refuse(struct gpu_job *job, enum refusal refusal)
{
    job->refusal = refusal;
    if (refusal)
        snprintf(job->reason, sizeof job->reason, "%.*s", MAX_REASON, tl_last_error());
}
