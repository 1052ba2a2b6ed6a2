/* A job is one launch on a GPU, with the pinned memory that it needs.
 *
 * Its owner, a lane or a store's worker, fills it and submits it to a GPU worker, which enters its
 * access from the launch until the kernel has ended. So cancelling and deregistering wait for
 * kernels that have been launched, and never for a peer.
 */
#pragma once

#include "gpu/borrower.h"
#include "gpu/gpus.h"
#include "memory/device/device.h"
#include "transfer/executor.h"

#define JOB_BYTES MIB
/* Enough for a launch to dwarf the gap before the next, and few enough to list while one runs. */
#define JOB_SEGMENTS 16384

enum job_kind {
    JOB_PACK,   /* from the access into `data` */
    JOB_UNPACK, /* from `data` into the access */
    JOB_ADD,    /* `data` holds what to add to the access's one word */
    JOB_LOCATE, /* no launch: `segments` go back to a lease's holder, with their sources filled in
                 */
    JOB_MAPPED, /* `segments` go from a peer's regions, in `remote`, to the access's */
    JOB_LOCAL   /* the same from the agent's own regions; one side may be pinned host memory */
};

struct gpu_job {
    struct gpu_job *prev, *next;           /* with a worker, or spare */
    struct gpu_job *lane_prev, *lane_next; /* in order of arrival */
    enum { JOB_HELD, JOB_QUEUED, JOB_RUNNING, JOB_DONE } state;
    enum job_kind kind;
    struct gpu_worker *worker;
    void *owner;
    void (*done)(struct gpu_job *job); /* may release the job */

    struct access *access; /* `own_access`, unless the owner has another */
    struct access *source; /* JOB_LOCAL: open on the regions in `remote` */
    char *data;            /* JOB_BYTES of its own pinned memory, unless the owner has other */
    struct segment *segments;
    size_t segment_count;
    uint64_t bytes;
    struct cursor local_start, remote_start; /* an initiator's: where its request begins */
    bool is_sent;                            /* its frame has been started */
    struct chunk *slot; /* a lane's job may have one, over RDMA; see rdma/slots.h */
    enum { SLOT_IDLE, SLOT_OFFERED, SLOT_MOVING } slot_state;

    /* What the GPU or the source's owner refused; the access has its own. */
    enum refusal refusal;
    uint64_t refused_key; /* for REFUSAL_BOUNDS */
    char reason[MAX_REASON + 1];

    struct device_event *event;
    int event_gpu;
    struct access own_access;
    struct pieces remote; /* the peer's side, where the job needs it */
    struct validation validation;
};

/* Makes sure of a spare job. Drops the lock if there is none. */
tl_status jobs_reserve(struct gpus *gpus);

/* Called without the lock. Makes spare jobs until there are a few more than are set aside. */
void jobs_preallocate(struct gpus *gpus, int gpu);

/* Called without the lock. Sets jobs aside for peers that kernels may wait for, or gives them back
 * if `peers` is negative. Meanwhile a lane that has a job waits for it, and pins no more memory. */
void jobs_set_aside(struct gpus *gpus, int gpu, int peers);

static inline bool jobs_are_plentiful(const struct gpus *gpus)
{
    return !gpus->reserved_jobs || gpus->spare_count > gpus->reserved_jobs;
}

/* Takes the spare job that jobs_reserve() has just made sure of. */
struct gpu_job *job_take(struct gpus *gpus, enum job_kind kind);

/* Makes a job that is not running a spare again. */
void job_release(struct gpus *gpus, struct gpu_job *job);

/* Frees a list of spare jobs. Called without the lock. */
void jobs_free(struct gpu_job *jobs, int gpu);

static inline enum refusal job_refusal(const struct gpu_job *job)
{
    return job->access->refusal ? job->access->refusal : job->refusal;
}

/* Records a refusal, if it is one, with the thread's last error as its reason. */
void job_refuse(struct gpu_job *job, enum refusal refusal);

/* The transfer whose memory the job moves, unless that has failed. */
static inline tl_transfer *job_transfer(const struct gpu_job *job)
{
    return access_transfer(job->access);
}

static inline int job_gpu(const struct gpu_job *job)
{
    return job->source ? MAX(job->source->gpu, job->access->gpu) : job->access->gpu;
}

static inline enum gpu_queue job_queue(const struct gpu_job *job)
{
    return job->kind >= JOB_MAPPED ? GPU_QUEUE_MAPPED : GPU_QUEUE_STAGING;
}

/* ---- launch.c: for a worker ---- */

/* With the lock. Gives the bounds of each region in an access that lists one byte of each. */
void job_find_windows(const struct access *access, struct window *windows);

/* Without the lock. The windows are those of a job's two sides, if it has a list. False, with a
 * refusal, if nothing of the job is running. */
bool job_launch(struct gpu_job *job, struct device_queue *queue, struct borrower *borrower,
                struct window *destinations, struct window *sources);
