/* An agent's share of the GPUs: its spare jobs and its worker threads. None of them exists, and no
 * runtime is opened, until GPU memory or a stream is first named. */
#pragma once

#include "region/registry.h"

struct gpus {
    struct context *context;
    struct registry *registry;
    struct gpu_worker *worker;  /* stages for every lane and store, and polls the gates */
    struct gpu_worker *retired; /* lanes' own workers that were told to stop, until joined */
    struct gpu_job *spare_jobs;
    bool has_preallocated;
    int first_gpu; /* whose context makes the pinned memory */
    struct gate *gates;
};

/* Starts the worker, unless it is running. device_prepare() has been called for that GPU. */
tl_status gpus_start(struct gpus *gpus, int gpu);

/* Stops the workers, once no lane, store or active transfer is left. Drops the lock. */
void gpus_close(struct gpus *gpus);
