/* Loading and launching kernels that are not this layer's own. */
#include "memory/device/runtime.h"

/* Finding a kernel also loads it, which its first launch could not do during a capture. */
static tl_status load(const struct device_program *program, const char *const *names, size_t count,
                      void **kernels)
{
    void *module;
    tl_status status = driver.runtime->load_program(program, &module);
    for (size_t i = 0; i < count && !status; i++)
        status = DRIVER(find_kernel, &kernels[i], module, names[i]);
    return status;
}

tl_status device_load(int gpu, const struct device_program *program, const char *const *names,
                      size_t count, void **kernels)
{
    return ON_GPU(gpu, load(program, names, count, kernels));
}

tl_status device_launch(int gpu, void *kernel, unsigned blocks, unsigned threads, void *stream,
                        const void *argument)
{
    return ON_GPU(gpu, DRIVER(launch, kernel, blocks, 1, 1, threads, 1, 1, 0, stream,
                              (void *[]){(void *)argument}, NULL));
}

unsigned device_multiprocessors(int gpu)
{
    return (unsigned)driver.gpus[gpu].multiprocessors;
}
