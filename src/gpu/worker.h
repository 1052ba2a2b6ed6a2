/* A thread that launches jobs and sees them end, so that no loop and no caller waits in a driver.
 *
 * The agent has one. A lane that maps a peer's memory has one more, with a borrower, because asking
 * for a loan waits for that peer.
 */
#pragma once

#include "gpu/job.h"

/* Other work that calls the driver. `run` is called with the lock held, and drops it for that. */
struct gpu_call {
    struct gpu_call *prev, *next;
    void (*run)(struct gpu_call *call);
};

/* Takes over the borrower, which may be NULL, on success. */
tl_status gpu_worker_start(struct gpus *gpus, struct borrower *borrower,
                           struct gpu_worker **worker);

/* Queues a job whose access is open, or refused. Its `done` is called with the lock held. */
void gpu_worker_submit(struct gpu_worker *worker, struct gpu_job *job);

void gpu_worker_call(struct gpu_worker *worker, struct gpu_call *call);

/* Takes back a job that is still queued. */
void gpu_worker_withdraw(struct gpu_job *job);

void gpu_worker_wake(struct gpu_worker *worker);

/* Wakes the worker, if there is one, while its next job is still being listed or received. */
void gpu_worker_expect(struct gpu_worker *worker);

/* Tells the worker to end once its jobs have. It no longer waits for a peer. */
void gpu_worker_retire(struct gpu_worker *worker);

/* Waits for every worker that was retired. Drops the lock. */
void gpu_workers_join(struct gpus *gpus);
