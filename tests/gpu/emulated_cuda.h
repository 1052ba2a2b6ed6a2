/* What primitives.cu uses of the CUDA runtime, on the emulation. It lets a C++ compiler run that
 * program, and so the cases that are not C, without a GPU. */
#pragma once

extern "C" {
#include <emulation/emulation.h>
#include <towline/device/port.h>
}

#include <cstdlib>
#include <cstring>

#define __global__
#define __launch_bounds__(threads)

typedef int cudaError_t;
enum { cudaMemcpyHostToDevice, cudaMemcpyDeviceToHost, cudaHostAllocMapped };

struct dim3 {
    unsigned x, y, z;
};

#define cudaGetErrorString(error) ((void)(error), "out of memory")
#define cudaMalloc(pointer, size) !(*(pointer) = malloc(size))
#define cudaHostAlloc(pointer, size, flags) cudaMalloc(pointer, size)
#define cudaFree(pointer) (free(pointer), 0)
#define cudaFreeHost cudaFree
#define cudaMemcpy(to, from, size, kind) (memcpy(to, from, size), 0)

static cudaError_t cudaLaunchKernel(const void *kernel, dim3 blocks, dim3 threads, void **arguments)
{
    emulate({blocks.x, threads.x * threads.y * threads.z, 32, 0}, (void (*)(void *))kernel,
            *(void **)arguments[0]);
    return 0;
}
