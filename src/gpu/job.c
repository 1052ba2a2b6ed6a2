/* Spare jobs. They are kept until the agent closes, because freeing pinned memory stalls a GPU. */
#include "gpu/job.h"

#include <stdio.h>

/* A staging job's list lies ahead of its data. A longer list runs on into that space, which its job
 * then does not use. */
#define LIST_SIZE (16 * KIB)
#define FIRST_JOBS 8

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
        free(job);
    }
}

static tl_status make_job(int gpu, struct gpu_job **list)
{
    struct gpu_job *job = calloc(1, sizeof *job);
    if (!job)
        return FAIL_NO_MEMORY("a GPU's job");
    void *pinned;
    tl_status status = device_alloc_pinned(gpu, LIST_SIZE + JOB_BYTES, &pinned);
    if (status) {
        free(job);
        return status;
    }
    job->segments = pinned;
    LL_PREPEND(*list, job);
    return TL_OK;
}

tl_status jobs_reserve(struct gpus *gpus)
{
    if (gpus->spare_jobs)
        return TL_OK;
    if (!gpus->worker)
        return FAIL(TL_ERR_INVALID, "agent '%s' has no GPU memory", gpus->context->name);
    struct gpu_job *job = NULL;
    context_unlock(gpus->context);
    tl_status status = make_job(gpus->first_gpu, &job);
    context_lock(gpus->context);
    LL_CONCAT(gpus->spare_jobs, job);
    return status;
}

void jobs_preallocate(struct gpus *gpus)
{
    context_lock(gpus->context);
    bool is_due = gpus->worker && !gpus->has_preallocated;
    gpus->has_preallocated |= is_due;
    context_unlock(gpus->context);
    if (!is_due)
        return;
    struct gpu_job *jobs = NULL;
    for (int made = 0; made < FIRST_JOBS && !make_job(gpus->first_gpu, &jobs);)
        made++;
    if (context_enter(gpus->context)) {
        jobs_free(jobs, gpus->first_gpu);
        return;
    }
    LL_CONCAT(gpus->spare_jobs, jobs);
    context_unlock(gpus->context);
}

struct gpu_job *job_take(struct gpus *gpus, enum job_kind kind)
{
    struct gpu_job *job = gpus->spare_jobs;
    gpus->spare_jobs = job->next;
    job->state = JOB_HELD;
    job->kind = kind;
    job->access = &job->own_access;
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
    LL_PREPEND(gpus->spare_jobs, job);
}

void job_refuse(struct gpu_job *job, enum refusal refusal)
{
    job->refusal = refusal;
    if (refusal)
        snprintf(job->reason, sizeof job->reason, "%.*s", MAX_REASON, tl_last_error());
}

bool job_open_regions(struct gpus *gpus, struct gpu_job *job, unsigned mode, tl_transfer *transfer)
{
    const struct pieces *regions = &job->access->pieces;
    mode |= ACCESS_GPU;
    if (transfer ? !transfer_open(transfer, job->access, mode)
                 : !access_open(gpus->registry, job->access, mode, NULL))
        return false;
    for (size_t i = 0; i < regions->count; i++) {
        const struct region *region = region_by_key(&gpus->registry->regions, regions->at[i].key);
        job->windows[i] = (struct window){region->address, region->size, 0};
    }
    return true;
}
