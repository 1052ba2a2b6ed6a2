/* Each step as a kernel, for CUDA and HIP. */
#include "ep/gpu/machine.h"
#include "ep/steps/bulk.h"
#include "ep/steps/low_latency.h"

#define EP_KERNEL(name, serves_ranks)                                                   \
    TL_KERNEL void __launch_bounds__((serves_ranks) ? EP_MOST_THREADS : EP_THREADS,     \
                                     (serves_ranks) ? 1 : EP_BLOCKS_PER_MULTIPROCESSOR) \
        towline_ep_##name(struct ep_call call)                                          \
    {                                                                                   \
        EP_RUN_STEP(name, &call);                                                       \
    }

EP_STEPS(EP_KERNEL)
