/* The calls, structures and numbers that the CUDA driver and HIP have in common.
 *
 * They are declared here so that building needs neither toolkit; tests/c/declarations/ compares
 * them with both sets of real headers. An enum is an int, a handle is a pointer, and a device
 * address is a uint64_t, which every supported ABI passes as it does HIP's pointer.
 */
#pragma once

#include <stddef.h>
#include <stdint.h>

enum {
    RESULT_INVALID_VALUE = 1,
    RESULT_OUT_OF_MEMORY = 2,
    RESULT_NOT_INITIALIZED = 3,
    RESULT_NO_DEVICE = 100,
    RESULT_NO_PEER_ACCESS = 217,
    RESULT_INVALID_HANDLE = 400,
    RESULT_NOT_READY = 600,
    RESULT_PEER_ALREADY_ENABLED = 704,
    RESULT_NOT_SUPPORTED = 801,
    RESULT_CAPTURE_IMPLICIT = 906,
};

enum {
    CAPTURE_RELAXED = 2,
    STREAM_NON_BLOCKING = 1,
    EVENT_BLOCKING = 1,
    EVENT_UNTIMED = 2,
    PINNED_PORTABLE = 1,
    PINNED_MAPPED = 2,
    MEMORY_TYPE_HOST = 1,
    MEMORY_TYPE_DEVICE = 2,
    IPC_ENABLE_PEER_ACCESS = 1,
    HANDLE_TYPE_FD = 1,
    HANDLE_TYPE_FABRIC = 8, /* CUDA's alone */
    LOCATION_DEVICE = 1,
    ACCESS_READ_WRITE = 3,
};

struct ipc_handle {
    char bytes[64];
};

struct location {
    int type, id;
};

struct chunk_properties {
    int type, handle_types;
    struct location location;
    void *windows_only;
    uint64_t flags;
};

struct access_grant {
    struct location location;
    int rights;
};

/* X(our name, CUDA's name, the CUDA version that brought this prototype, HIP's name, parameters) */
/* clang-format off */
#define DRIVER_CALLS(X)                                                                            \
    X(init, cuInit, 2000, hipInit, (unsigned flags))                                               \
    X(get_version, cuDriverGetVersion, 2020, hipRuntimeGetVersion, (int *version))                 \
    X(name_error, cuGetErrorName, 6000, hipDrvGetErrorName, (int result, const char **name))       \
    X(count_gpus, cuDeviceGetCount, 2000, hipGetDeviceCount, (int *count))                         \
    X(get_device, cuDeviceGet, 2000, hipDeviceGet, (int *device, int gpu))                         \
    X(get_attribute, cuDeviceGetAttribute, 2000, hipDeviceGetAttribute,                            \
      (int *value, int attribute, int device))                                                     \
    X(get_bus_id, cuDeviceGetPCIBusId, 4010, hipDeviceGetPCIBusId,                                 \
      (char *id, int capacity, int device))                                                        \
    X(exchange_capture_mode, cuThreadExchangeStreamCaptureMode, 10010,                             \
      hipThreadExchangeStreamCaptureMode, (int *mode))                                             \
                                                                                                   \
    X(alloc_device, cuMemAlloc, 3020, hipMalloc, (uint64_t *address, size_t size))                 \
    X(free_device, cuMemFree, 3020, hipFree, (uint64_t address))                                   \
    X(alloc_pinned, cuMemHostAlloc, 2020, hipHostMalloc,                                           \
      (void **address, size_t size, unsigned flags))                                               \
    X(free_pinned, cuMemFreeHost, 2000, hipHostFree, (void *address))                              \
    X(find_allocation, cuMemGetAddressRange, 3020, hipMemGetAddressRange,                          \
      (uint64_t *base, size_t *size, uint64_t address))                                            \
    X(upload, cuMemcpyHtoDAsync, 3020, hipMemcpyHtoDAsync,                                         \
      (uint64_t to, const void *from, size_t size, void *stream))                                  \
                                                                                                   \
    X(get_priorities, cuCtxGetStreamPriorityRange, 5050, hipDeviceGetStreamPriorityRange,          \
      (int *least, int *greatest))                                                                 \
    X(stream_create, cuStreamCreateWithPriority, 5050, hipStreamCreateWithPriority,                \
      (void **stream, unsigned flags, int priority))                                               \
    X(stream_destroy, cuStreamDestroy, 4000, hipStreamDestroy, (void *stream))                     \
    X(stream_wait, cuStreamSynchronize, 2000, hipStreamSynchronize, (void *stream))                \
    X(stream_is_capturing, cuStreamIsCapturing, 10000, hipStreamIsCapturing,                       \
      (void *stream, int *state))                                                                  \
    X(event_create, cuEventCreate, 2000, hipEventCreateWithFlags, (void **event, unsigned flags))  \
    X(event_destroy, cuEventDestroy, 4000, hipEventDestroy, (void *event))                         \
    X(event_record, cuEventRecord, 2000, hipEventRecord, (void *event, void *stream))              \
    X(event_query, cuEventQuery, 2000, hipEventQuery, (void *event))                               \
    X(event_wait, cuEventSynchronize, 2000, hipEventSynchronize, (void *event))                    \
                                                                                                   \
    X(load_module, cuModuleLoadData, 2000, hipModuleLoadData, (void **module, const void *image))  \
    X(find_kernel, cuModuleGetFunction, 2000, hipModuleGetFunction,                                \
      (void **kernel, void *module, const char *name))                                             \
    X(launch, cuLaunchKernel, 4000, hipModuleLaunchKernel,                                         \
      (void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,          \
       unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream, void **arguments,  \
       void **extra))                                                                              \
                                                                                                   \
    X(ipc_export, cuIpcGetMemHandle, 4010, hipIpcGetMemHandle,                                     \
      (struct ipc_handle *handle, uint64_t base))                                                  \
    X(ipc_open, cuIpcOpenMemHandle, 11000, hipIpcOpenMemHandle,                                    \
      (uint64_t *base, struct ipc_handle handle, unsigned flags))                                  \
    X(ipc_close, cuIpcCloseMemHandle, 4010, hipIpcCloseMemHandle, (uint64_t base))                 \
                                                                                                   \
    X(chunk_retain, cuMemRetainAllocationHandle, 11000, hipMemRetainAllocationHandle,              \
      (uint64_t *chunk, void *address))                                                            \
    X(chunk_release, cuMemRelease, 10020, hipMemRelease, (uint64_t chunk))                         \
    X(chunk_export, cuMemExportToShareableHandle, 10020, hipMemExportToShareableHandle,            \
      (void *handle, uint64_t chunk, int type, unsigned long long flags))                          \
    X(chunk_import, cuMemImportFromShareableHandle, 10020, hipMemImportFromShareableHandle,        \
      (uint64_t *chunk, void *handle, int type))                                                   \
    X(reserve, cuMemAddressReserve, 10020, hipMemAddressReserve,                                   \
      (uint64_t *address, size_t size, size_t alignment, uint64_t hint, unsigned long long flags)) \
    X(unreserve, cuMemAddressFree, 10020, hipMemAddressFree, (uint64_t address, size_t size))      \
    X(map, cuMemMap, 10020, hipMemMap,                                                             \
      (uint64_t address, size_t size, size_t offset, uint64_t chunk, unsigned long long flags))    \
    X(unmap, cuMemUnmap, 10020, hipMemUnmap, (uint64_t address, size_t size))                      \
    X(set_access, cuMemSetAccess, 10020, hipMemSetAccess,                                          \
      (uint64_t address, size_t size, const struct access_grant *grants, size_t count))            \
    X(get_access, cuMemGetAccess, 10020, hipMemGetAccess,                                          \
      (unsigned long long *rights, const struct location *location, uint64_t address))
/* clang-format on */

/* For a list whose entries begin with our name and end with the parameters. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define CALL_POINTER(name, parameters) int(*name) parameters;
#define DRIVER_POINTER(name, cuda, version, hip, parameters) CALL_POINTER(name, parameters)
#define DRIVER_NAME(name, ...) const char *name;
/* NOLINTEND(bugprone-macro-parentheses) */

struct driver_calls {
    DRIVER_CALLS(DRIVER_POINTER)
};

struct driver_names {
    DRIVER_CALLS(DRIVER_NAME)
};
