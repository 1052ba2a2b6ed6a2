#include "gpu/gpus.h"

#include "exec/gpu/lender.h"
#include "gpu/worker.h"

tl_status gpus_start(tl_agent *agent, int gpu)
{
    struct gpus *gpus = &agent->gpus;
    if (gpus->worker)
        return TL_OK;
    gpus->first_gpu = gpu;
    return gpu_worker_start(agent, NULL, &gpus->worker);
}

void gpus_close(tl_agent *agent)
{
    struct gpus *gpus = &agent->gpus;
    lenders_close_all(agent);
    if (gpus->worker)
        gpu_worker_retire(gpus->worker);
    gpus->worker = NULL;
    gpu_workers_join(agent);
    struct gpu_job *jobs = gpus->spare_jobs;
    gpus->spare_jobs = NULL;
    agent_unlock(agent);
    jobs_free(jobs, gpus->first_gpu);
    agent_lock(agent);
}
