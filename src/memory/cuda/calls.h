/* What only the CUDA driver has. See device/driver.h. */
#pragma once

#include "memory/device/driver.h"

enum {
    CUDA_LEGACY_STREAM_CALLS = 1,
    CUDA_MULTIPROCESSOR_COUNT = 16,
    CUDA_SOURCE_IN_STREAM_ORDER = 1,
};

enum {
    CUDA_POINTER_CONTEXT = 1,
    CUDA_POINTER_MEMORY_TYPE = 2,
    CUDA_POINTER_DEVICE_POINTER = 3,
    CUDA_POINTER_IS_MANAGED = 8,
    CUDA_POINTER_GPU = 9,
    CUDA_POINTER_HAS_IPC = 10,
    CUDA_POINTER_HANDLE_TYPES = 14,
    CUDA_POINTER_POOL = 17,
};

struct cuda_copy_attributes {
    int source_order;
    struct location source_hint, destination_hint;
    unsigned flags;
};

/* X(our name, CUDA's name, the version that brought this prototype, parameters) */
/* clang-format off */
#define CUDA_CALLS(X)                                                                              \
    X(retain_context, cuDevicePrimaryCtxRetain, 7000, (void **context, int device))                \
    X(push_context, cuCtxPushCurrent, 4000, (void *context))                                       \
    X(pop_context, cuCtxPopCurrent, 4000, (void **context))                                        \
    X(enable_peer, cuCtxEnablePeerAccess, 4000, (void *context, unsigned flags))                   \
    X(describe_pointer, cuPointerGetAttributes, 7000,                                              \
      (unsigned count, int *attributes, void **values, uint64_t address))

/* A driver may lack these. The two prototypes of the batched copy put the stream in different
 * places. */
#define CUDA_OPTIONAL_CALLS(X)                                                                     \
    X(copy_batch_12, cuMemcpyBatchAsync, 12080,                                                    \
      (uint64_t *to, uint64_t *from, size_t *sizes, size_t count,                                  \
       struct cuda_copy_attributes *attributes, size_t *firsts, size_t attribute_count,            \
       size_t *failed, void *stream))                                                              \
    X(copy_batch_13, cuMemcpyBatchAsync, 13000,                                                    \
      (uint64_t *to, uint64_t *from, size_t *sizes, size_t count,                                  \
       struct cuda_copy_attributes *attributes, size_t *firsts, size_t attribute_count,            \
       void *stream))
/* clang-format on */

#define CUDA_POINTER(name, symbol, version, parameters) CALL_POINTER(name, parameters)

struct cuda_calls {
    CUDA_CALLS(CUDA_POINTER)
    CUDA_OPTIONAL_CALLS(CUDA_POINTER)
};

/* cuGetProcAddress_v2, which finds all the others. */
typedef int cuda_find_fn(const char *name, void **function, int version, uint64_t flags,
                         int *verdict);
