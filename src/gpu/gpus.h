/* An agent's share of the GPUs: its queues, spare jobs and worker threads. None of them exists, and
 * no runtime is opened, until GPU memory or a stream is first named. */
#pragma once

#include "region/registry.h"

/* All peers share a GPU's two queues. That bounds the multiprocessors that transfers take, and
 * under ROCm keeps our streams from sharing a hardware queue with a kernel that waits for them. */
enum gpu_queue { GPU_QUEUE_STAGING, GPU_QUEUE_MAPPED, GPU_QUEUES };

struct gpus {
    struct context *context;
    struct registry *registry;
    struct gpu_worker *worker;  /* stages for every lane and store, lends, and polls the gates */
    struct gpu_worker *retired; /* lanes' own workers that were told to stop, until joined */
    struct gpu_job *spare_jobs;
    size_t spare_count;
    size_t reserved_jobs; /* see jobs_set_aside() */
    int first_gpu;        /* whose context makes the pinned memory */
    struct gate *gates;
    struct device_queue *queues[TL_MAX_GPUS][GPU_QUEUES];
};

/* Starts the worker, unless it is running. device_prepare() has been called for that GPU. */
tl_status gpus_start(struct gpus *gpus, int gpu);

/* Called without the lock, before memory of that GPU is registered. Making a stream or pinning
 * memory may have to wait for the caller's kernels, which may later be waiting for a transfer. So
 * this makes the worker, the GPU's queues and a first few jobs. */
tl_status gpus_prepare(struct gpus *gpus, int gpu);

/* Stops the workers, once no lane, store or active transfer is left. Drops the lock. */
void gpus_close(struct gpus *gpus);
