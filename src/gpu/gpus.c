#include "gpu/gpus.h"

#include "gpu/worker.h"

tl_status gpus_start(struct gpus *gpus, int gpu)
{
    if (gpus->worker)
        return TL_OK;
    gpus->first_gpu = gpu;
    return gpu_worker_start(gpus, NULL, &gpus->worker);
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
    context_lock(gpus->context);
}
