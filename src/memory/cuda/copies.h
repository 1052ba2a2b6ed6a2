/* How blocks are copied under CUDA: by the embedded kernel, or else by the driver's batched copy.
 */
#pragma once

#include "memory/cuda/calls.h"
#include "memory/device/runtime.h"

extern struct cuda_calls cuda;

tl_status cuda_load_kernels(struct gpu *gpu);
tl_status cuda_load_program(const struct device_program *program, void **module);
void cuda_explain_copies(const struct gpu *gpu, char *text, size_t capacity);
tl_status cuda_copy_batch(void *stream, const struct segment *segments, size_t count,
                          void **scratch);
