/* A thread that launches jobs and sees them end, so that no loop and no caller waits in a driver.
 *
 * The agent has one. A lane that maps a peer's memory has one more, with a borrower, because asking
 * for a loan waits for that peer.
 */
#pragma once

#include "gpu/job.h"

struct borrower;

/* Takes over the borrower, which may be NULL, on success. */
tl_status gpu_worker_start(tl_agent *agent, struct borrower *borrower, struct gpu_worker **worker);

/* The job's access is open, or refused. Its `done` is called with the lock held. */
void gpu_worker_submit(struct gpu_worker *worker, struct gpu_job *job);

/* Takes back a job that is still queued. */
void gpu_worker_withdraw(struct gpu_job *job);

void gpu_worker_wake(struct gpu_worker *worker);

/* Wakes the worker, if there is one, while its next job is still being listed or received. */
void gpu_worker_expect(struct gpu_worker *worker);

/* It ends once its jobs have; it no longer waits for a peer. */
void gpu_worker_retire(struct gpu_worker *worker);

/* Waits for all that were retired. Drops the lock. */
void gpu_workers_join(tl_agent *agent);
