/* What only HIP has, as of ROCm 6 and 7. See device/driver.h. */
#pragma once

#include "memory/device/driver.h"

enum {
    HIP_MULTIPROCESSOR_COUNT = 63,
    HIP_PINNED_COHERENT = 0x40000000,
};

struct hip_pointer {
    int type, gpu;
    void *device_address, *host_address;
    int is_managed;
    unsigned flags;
};

struct hip_chunk_properties {
    int type, handle_types;
    struct location location;
    void *windows_only;
    uint64_t flags;
};

/* X(our name, HIP's name, parameters) */
/* clang-format off */
#define HIP_CALLS(X)                                                                               \
    X(get_gpu, hipGetDevice, (int *gpu))                                                           \
    X(set_gpu, hipSetDevice, (int gpu))                                                            \
    X(take_error, hipGetLastError, (void))                                                         \
    X(enable_peer, hipDeviceEnablePeerAccess, (int gpu, unsigned flags))                           \
    X(describe_pointer, hipPointerGetAttributes,                                                   \
      (struct hip_pointer *pointer, const void *address))                                          \
    X(describe_chunk, hipMemGetAllocationPropertiesFromHandle,                                     \
      (struct hip_chunk_properties *properties, uint64_t chunk))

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
