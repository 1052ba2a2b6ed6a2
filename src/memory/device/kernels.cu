/* The library's kernels, for CUDA and HIP. */
#include "memory/device/gather.h"
#include "memory/device/kernels.h"

/* Half of a multiprocessor's registers at most, so that a block can start beside other work. */
TL_KERNEL void __launch_bounds__(GATHER_THREADS, 2)
    towline_gather(const struct segment *list, unsigned count)
{
    __shared__ union gather_run runs[2];
    gather(list, count, runs);
}

TL_KERNEL void towline_add(unsigned long long *word, unsigned long long value)
{
    tl_add_release(word, value);
}
