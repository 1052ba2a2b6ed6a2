/* Each step as a kernel, for CUDA and HIP. */
#include "ep/gpu/machine.h"
#include "ep/steps/bulk.h"
#include "ep/steps/low_latency.h"

#define EP_KERNEL(name, ...)                                                               \
    TL_KERNEL void __launch_bounds__(EP_THREADS, 2) towline_ep_##name(struct ep_call call) \
    {                                                                                      \
        EP_RUN_STEP(name, &call);                                                          \
    }

EP_STEPS(EP_KERNEL)
