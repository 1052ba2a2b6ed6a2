#include "abi.hpp"
#include "memory/hip/calls.h"

#include <string_view>

#define __HIP_PLATFORM_AMD__
#define __HIP_DISABLE_CPP_FUNCTIONS__
#include <hip/hip_runtime_api.h>

/* HIP changes a prototype by defining the old name as a macro for a new symbol. */
#define EXPANDED(symbol) #symbol
#define SAME_SYMBOL(calls, name, text, symbol)                 \
    static_assert(std::string_view(text) == EXPANDED(symbol)); \
    SAME_CALL(decltype(calls::name), decltype(&symbol))
#define COMMON(name, cuda, version, symbol, ...) SAME_SYMBOL(driver_calls, name, #symbol, symbol)
#define OWN(name, symbol, ...) SAME_SYMBOL(hip_calls, name, #symbol, symbol)
#define COMPILER(name, symbol, ...) SAME_SYMBOL(hiprtc_calls, name, #symbol, symbol)

DRIVER_CALLS(COMMON)
HIP_CALLS(OWN)
#if __has_include(<hip/hiprtc.h>)
#include <hip/hiprtc.h>
HIPRTC_CALLS(COMPILER)
#endif

SAME_FIELD(ipc_handle, bytes, hipIpcMemHandle_t, reserved);
SAME_FIELD(location, type, hipMemLocation, type);
SAME_FIELD(location, id, hipMemLocation, id);
SAME_FIELD(access_grant, location, hipMemAccessDesc, location);
SAME_FIELD(access_grant, rights, hipMemAccessDesc, flags);
SAME_FIELD(hip_pointer, type, hipPointerAttribute_t, type);
SAME_FIELD(hip_pointer, gpu, hipPointerAttribute_t, device);
SAME_FIELD(hip_pointer, is_managed, hipPointerAttribute_t, isManaged);
SAME_FIELD(chunk_properties, handle_types, hipMemAllocationProp, requestedHandleType);

SAME_VALUE(RESULT_INVALID_VALUE, hipErrorInvalidValue);
SAME_VALUE(RESULT_OUT_OF_MEMORY, hipErrorOutOfMemory);
SAME_VALUE(RESULT_NOT_INITIALIZED, hipErrorNotInitialized);
SAME_VALUE(RESULT_NO_DEVICE, hipErrorNoDevice);
SAME_VALUE(RESULT_NO_PEER_ACCESS, hipErrorPeerAccessUnsupported);
SAME_VALUE(RESULT_INVALID_HANDLE, hipErrorInvalidHandle);
SAME_VALUE(RESULT_NOT_READY, hipErrorNotReady);
SAME_VALUE(RESULT_PEER_ALREADY_ENABLED, hipErrorPeerAccessAlreadyEnabled);
SAME_VALUE(RESULT_NOT_SUPPORTED, hipErrorNotSupported);
SAME_VALUE(RESULT_CAPTURE_IMPLICIT, hipErrorStreamCaptureImplicit);

SAME_VALUE(0, hipStreamCaptureStatusNone);
SAME_VALUE(CAPTURE_RELAXED, hipStreamCaptureModeRelaxed);
SAME_VALUE(STREAM_NON_BLOCKING, hipStreamNonBlocking);
SAME_VALUE(EVENT_BLOCKING, hipEventBlockingSync);
SAME_VALUE(EVENT_UNTIMED, hipEventDisableTiming);
SAME_VALUE(PINNED_PORTABLE, hipHostMallocPortable);
SAME_VALUE(PINNED_MAPPED, hipHostMallocMapped);
SAME_VALUE(MEMORY_TYPE_HOST, hipMemoryTypeHost);
SAME_VALUE(MEMORY_TYPE_DEVICE, hipMemoryTypeDevice);
SAME_VALUE(IPC_ENABLE_PEER_ACCESS, hipIpcMemLazyEnablePeerAccess);
SAME_VALUE(HANDLE_TYPE_FD, hipMemHandleTypePosixFileDescriptor);
SAME_VALUE(LOCATION_DEVICE, hipMemLocationTypeDevice);
SAME_VALUE(ACCESS_READ_WRITE, hipMemAccessFlagsProtReadWrite);

SAME_VALUE(HIP_MULTIPROCESSOR_COUNT, hipDeviceAttributeMultiprocessorCount);
SAME_VALUE(HIP_PINNED_COHERENT, hipHostMallocCoherent);
SAME_VALUE(HIP_DEVICE_UNCACHED, hipDeviceMallocUncached);
SAME_VALUE(HIP_COPY_BY_ADDRESS, hipMemcpyDefault);
#if HIP_VERSION >= 60200000
SAME_VALUE(HIP_COPY_BY_ENGINE, hipMemcpyDeviceToDeviceNoCU);
#endif
SAME_VALUE(HIP_BUFFER_ID, HIP_POINTER_ATTRIBUTE_BUFFER_ID);
