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
    JOB_MAPPED  /* `segments` go from a peer's regions, in `remote`, to the access's */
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

    struct window windows[MAX_PIECES]; /* JOB_MAPPED: of each region in the access */
};

/* Makes sure of a spare job. Drops the lock if there is none. */
tl_status jobs_reserve(struct gpus *gpus);

/* Called without the lock, after a registration. Pinning memory may have to wait for the caller's
 * kernels, which may later be waiting for a transfer, so a first few jobs are made now. */
void jobs_preallocate(struct gpus *gpus);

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

/* Opens the access, which lists one byte of each region, and records their bounds. */
bool job_open_regions(struct gpus *gpus, struct gpu_job *job, unsigned mode, tl_transfer *transfer);
