#include "gpu/gpus.h"

#include "gpu/worker.h"

tl_status gpus_start(struct gpus *gpus, int gpu)
{
    if (gpus->worker)
        return TL_OK;
    gpus->first_gpu = gpu;
    return gpu_worker_start(gpus, NULL, &gpus->worker);
}

static void close_queues(struct device_queue *queues[GPU_QUEUES])
{
    for (size_t kind = 0; kind < GPU_QUEUES; kind++)
        device_queue_close(queues[kind]);
}

static tl_status open_queues(struct gpus *gpus, int gpu)
{
    struct device_queue *queues[GPU_QUEUES] = {0};
    tl_status status = TL_OK;
    for (size_t kind = 0; kind < GPU_QUEUES && !status; kind++)
        status = device_queue_open(gpu, gpus->context->options.gpu_share, &queues[kind]);
    if (!status && !(status = context_enter(gpus->context))) {
        if (!*gpus->queues[gpu]) {
            memcpy(gpus->queues[gpu], queues, sizeof queues);
            memset(queues, 0, sizeof queues);
        }
        context_unlock(gpus->context);
    }
    close_queues(queues);
    return status;
}

tl_status gpus_prepare(struct gpus *gpus, int gpu)
{
    tl_status status = context_enter(gpus->context);
    if (status)
        return status;
    bool has_queues = *gpus->queues[gpu];
    status = gpus_start(gpus, gpu);
    context_unlock(gpus->context);
    if (status || has_queues || (status = open_queues(gpus, gpu)))
        return status;
    jobs_preallocate(gpus, gpu);
    return TL_OK;
}

void gpus_close(struct gpus *gpus)
{
    if (gpus->worker)
        gpu_worker_retire(gpus->worker);
    gpus->worker = NULL;
    gpu_workers_join(gpus);
    struct gpu_job *jobs = gpus->spare_jobs;
    gpus->spare_jobs = NULL;
    context_unlock(gpus->context);
    jobs_free(jobs, gpus->first_gpu);
    for (size_t gpu = 0; gpu < TL_MAX_GPUS; gpu++)
        close_queues(gpus->queues[gpu]);
    context_lock(gpus->context);
}
