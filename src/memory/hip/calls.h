/* What only HIP has, as of ROCm 6 and 7. See device/driver.h. */
#pragma once

#include "memory/device/driver.h"

enum {
    HIP_MULTIPROCESSOR_COUNT = 63,
    HIP_PINNED_COHERENT = 0x40000000,
    HIP_DEVICE_UNCACHED = 3,
    HIP_COPY_BY_ADDRESS = 4,
    HIP_COPY_BY_ENGINE = 1024,
    HIP_BUFFER_ID = 7,
};

struct hip_pointer {
    int type, gpu;
    void *device_address, *host_address;
    int is_managed;
    unsigned flags;
};

/* X(our name, HIP's name, parameters) */
/* clang-format off */
#define HIP_CALLS(X)                                                                               \
    X(get_gpu, hipGetDevice, (int *gpu))                                                           \
    X(set_gpu, hipSetDevice, (int gpu))                                                            \
    X(take_error, hipGetLastError, (void))                                                         \
    X(enable_peer, hipDeviceEnablePeerAccess, (int gpu, unsigned flags))                           \
    X(alloc_with_flags, hipExtMallocWithFlags, (uint64_t *address, size_t size, unsigned flags))   \
    X(copy, hipMemcpyAsync, (uint64_t to, uint64_t from, size_t size, int kind, void *stream))     \
    X(store_word, hipStreamWriteValue64,                                                           \
      (void *stream, void *word, uint64_t value, unsigned flags))                                  \
    X(get_pointer_attribute, hipPointerGetAttribute,                                               \
      (void *value, int attribute, uint64_t address))                                              \
    X(describe_pointer, hipPointerGetAttributes,                                                   \
      (struct hip_pointer *pointer, const void *address))                                          \
    X(describe_chunk, hipMemGetAllocationPropertiesFromHandle,                                     \
      (struct chunk_properties *properties, uint64_t chunk))

#define HIPRTC_CALLS(X)                                                                            \
    X(create, hiprtcCreateProgram,                                                                 \
      (void **program, const char *source, const char *name, int header_count,                     \
       const char **headers, const char **header_names))                                           \
    X(compile, hiprtcCompileProgram, (void *program, int option_count, const char **options))      \
    X(get_log_size, hiprtcGetProgramLogSize, (void *program, size_t *size))                        \
    X(get_log, hiprtcGetProgramLog, (void *program, char *log))                                    \
    X(get_code_size, hiprtcGetCodeSize, (void *program, size_t *size))                             \
    X(get_code, hiprtcGetCode, (void *program, char *code))                                        \
    X(destroy, hiprtcDestroyProgram, (void **program))
/* clang-format on */

#define HIP_POINTER(name, symbol, parameters) CALL_POINTER(name, parameters)

struct hip_calls {
    HIP_CALLS(HIP_POINTER)
};

struct hiprtc_calls {
    HIPRTC_CALLS(HIP_POINTER)
};
