/* An agent's share of the GPUs: its spare jobs and its threads. Nothing here exists, and no runtime
 * is opened, until GPU memory or a stream is first named. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <towline/towline.h>

struct gpus {
    struct gpu_worker *worker;  /* stages for every lane and store, and watches the gates */
    struct gpu_worker *retired; /* lanes' own workers that were told to stop, until joined */
    struct gpu_job *spare_jobs;
    bool has_preallocated;
    int first_gpu; /* whose context makes the pinned memory */
    struct gate *gates;
    struct lender *lenders;
    size_t lender_count;
};

/* Starts the worker, if it is not running. The GPU has been prepared. */
tl_status gpus_start(tl_agent *agent, int gpu);

/* No lane, store or live transfer is left. Drops the lock. */
void gpus_close(tl_agent *agent);
