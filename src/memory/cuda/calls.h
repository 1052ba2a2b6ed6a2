/* What only the CUDA driver has. See device/driver.h. */
#pragma once

#include "memory/device/driver.h"

enum {
    CUDA_LEGACY_STREAM_CALLS = 1,
    CUDA_MULTIPROCESSOR_COUNT = 16,
    CUDA_HAS_FABRIC_HANDLES = 128,
    CUDA_SOURCE_IN_STREAM_ORDER = 1,
    CUDA_COPY_BESIDE_KERNELS = 1,
    CUDA_CONTEXT_MAPS_HOST = 0x08,
    CUDA_CONTEXT_SYNC_MEMOPS = 0x80,
    CUDA_CHUNK_PINNED = 1,
    CUDA_LEAST_GRANULARITY = 0,
};

enum {
    CUDA_POINTER_CONTEXT = 1,
    CUDA_POINTER_MEMORY_TYPE = 2,
    CUDA_POINTER_DEVICE_POINTER = 3,
    CUDA_POINTER_SYNC_MEMOPS = 6,
    CUDA_POINTER_BUFFER_ID = 7,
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
    X(get_context_flags, cuCtxGetFlags, 7000, (unsigned *flags))                                   \
    X(copy, cuMemcpyAsync, 4000, (uint64_t to, uint64_t from, size_t size, void *stream))          \
    X(get_granularity, cuMemGetAllocationGranularity, 10020,                                       \
      (size_t *granularity, const struct chunk_properties *properties, int kind))                  \
    X(chunk_create, cuMemCreate, 10020,                                                            \
      (uint64_t *chunk, size_t size, const struct chunk_properties *properties,                    \
       unsigned long long flags))                                                                  \
    X(set_pointer_attribute, cuPointerSetAttribute, 6000,                                          \
      (const void *value, int attribute, uint64_t address))                                        \
    X(describe_pointer, cuPointerGetAttributes, 7000,                                              \
      (unsigned count, int *attributes, void **values, uint64_t address))

/* A driver may lack these. The two prototypes of the batched copy put the stream in different
 * places. */
#define CUDA_OPTIONAL_CALLS(X)                                                                     \
    X(set_context_flags, cuCtxSetFlags, 12010, (unsigned flags))                                   \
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
