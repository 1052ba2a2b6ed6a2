#include "memory/device/kernels.h"
#include "memory/device/segment.h"

extern "C" __global__ void towline_gather(const struct segment *list, unsigned count)
{
    for (unsigned i = blockIdx.x; i < count; i += gridDim.x) {
        struct segment segment = list[i];
        for (unsigned at = threadIdx.x; at < segment.size; at += blockDim.x)
            ((char *)segment.to)[at] = ((const char *)segment.from)[at];
    }
}

extern "C" __global__ void towline_add(unsigned long long *word, unsigned long long value)
{
    __threadfence_system();
    atomicAdd_system(word, value);
}
