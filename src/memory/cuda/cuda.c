/* The CUDA driver, of version 12 or later. Work goes into each GPU's primary context, which is the
 * one that the CUDA runtime, and so every framework, uses. */
#include "memory/cuda/calls.h"
#include "memory/device/embedded.h"
#include "memory/device/runtime.h"
#include "platform/libraries.h"
#include "platform/text.h"
#include "platform/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static struct cuda_calls cuda;

static bool is_started(void *library)
{
    int (*count_gpus)(int *), count;
    return library_bind(library, "cuDeviceGetCount", &count_gpus) && count_gpus(&count) == 0;
}

/* Asking with the prototype's version, not the driver's, is what keeps the prototype. */
static bool find_call(cuda_find_fn *find, const char *name, int version, void *slot)
{
    void *function = NULL;
    int verdict;
    if (find(name, &function, version, CUDA_LEGACY_STREAM_CALLS, &verdict))
        function = NULL;
    memcpy(slot, &function, sizeof function);
    return function != NULL;
}

static tl_status open_driver(void *library)
{
#define COMMON(name, symbol, version, ...) {#symbol, version, &driver.calls.name},
#define OWN(name, symbol, version, ...) {#symbol, version, &cuda.name},
#define NAME(name, symbol, ...) .name = #symbol,
    static const struct {
        const char *name;
        int version;
        void *slot;
    } needed[] = {DRIVER_CALLS(COMMON) CUDA_CALLS(OWN)}, optional[] = {CUDA_OPTIONAL_CALLS(OWN)};
    driver.names = (struct driver_names){DRIVER_CALLS(NAME)};

    /* Without the version suffix, the name may resolve to the toolkit's stub. */
    const char *problem, *const names[] = {"libcuda.so.1", NULL};
    if (!library && !(library = library_load(names, &problem)))
        return FAIL(TL_ERR_UNSUPPORTED, "NVIDIA's driver is missing (%s)", problem);
    cuda_find_fn *find;
    if (!library_bind(library, "cuGetProcAddress_v2", &find))
        return FAIL(TL_ERR_UNSUPPORTED, "%s is older than CUDA 12; update the driver",
                    library_path(library));
    for (size_t i = 0; i < COUNT_OF(needed); i++) {
        if (!find_call(find, needed[i].name, needed[i].version, needed[i].slot))
            return FAIL(TL_ERR_UNSUPPORTED, "%s lacks %s; it may be a stub, and not the driver",
                        library_path(library), needed[i].name);
    }
    int version;
    tl_status status = DRIVER(get_version, &version);
    if (status)
        return status;
    driver.major = version / 1000;
    driver.minor = version % 1000 / 10;
    for (size_t i = 0; i < COUNT_OF(optional); i++) {
        if (optional[i].version <= version)
            find_call(find, optional[i].name, optional[i].version, optional[i].slot);
    }
    driver.has_batch = cuda.copy_batch_13 || cuda.copy_batch_12;
    return TL_OK;
}

/* The context is retained while the GPU is being prepared, and for good. */
static tl_status enter(struct gpu *gpu)
{
    int result = gpu->context ? 0 : cuda.retain_context(&gpu->context, gpu->device);
    if (result) {
        gpu->context = NULL;
        return driver_status(result, "cuDevicePrimaryCtxRetain");
    }
    return driver_status(cuda.push_context(gpu->context), "cuCtxPushCurrent");
}

static void leave(void)
{
    void *ours;
    cuda.pop_context(&ours);
}

/* The driver writes from one to eight bytes of each value, so they all start as zero. */
static enum residence locate(uint64_t address, int *gpu)
{
    uint64_t type = 0, is_managed = 0, number = 0;
    int attributes[] = {CUDA_POINTER_MEMORY_TYPE, CUDA_POINTER_IS_MANAGED, CUDA_POINTER_GPU};
    void *values[] = {&type, &is_managed, &number};
    int result = cuda.describe_pointer(COUNT_OF(attributes), attributes, values, address);
    *gpu = (int32_t)number;
    if (result || (!is_managed && type != MEMORY_TYPE_DEVICE))
        return !result && type == MEMORY_TYPE_HOST ? IN_PINNED_MEMORY : IN_PAGEABLE_MEMORY;
    return is_managed ? IN_MANAGED_MEMORY : IN_GPU_MEMORY;
}

/* 0 if the driver does not know the address. */
static uint64_t attribute_of(uint64_t address, int attribute)
{
    uint64_t value = 0;
    return cuda.describe_pointer(1, &attribute, (void *[]){&value}, address) ? 0 : value;
}

static uint64_t identify(uint64_t address)
{
    return attribute_of(address, CUDA_POINTER_BUFFER_ID);
}

static uint64_t find_pinned(uint64_t address)
{
    return attribute_of(address, CUDA_POINTER_DEVICE_POINTER);
}

static tl_status classify(const struct gpu *gpu, struct allocation *allocation)
{
    uint64_t context = 0, reachable_at = 0, has_ipc = 0, handle_types = 0, pool = 0;
    int attributes[] = {CUDA_POINTER_CONTEXT, CUDA_POINTER_DEVICE_POINTER, CUDA_POINTER_HAS_IPC,
                        CUDA_POINTER_HANDLE_TYPES, CUDA_POINTER_POOL};
    void *values[] = {&context, &reachable_at, &has_ipc, &handle_types, &pool};
    int result = cuda.describe_pointer(COUNT_OF(attributes), attributes, values, allocation->base);
    if (result)
        return driver_status(result, "cuPointerGetAttributes");
    if (context && context != (uintptr_t)gpu->context && !reachable_at)
        return FAIL(TL_ERR_DENIED, "they belong to another CUDA context; allocate them in the "
                                   "GPU's primary context, as the CUDA runtime does");
    if (pool) {
        allocation->unshareable =
            "it comes from a stream-ordered pool (cudaMallocAsync); use the framework's default "
            "allocator";
    } else if (has_ipc) {
        allocation->sharing = SHARED_BY_HANDLE;
    } else {
        allocation->is_swappable = true;
        allocation->sharing = (handle_types & HANDLE_TYPE_FD ? SHARED_BY_DESCRIPTORS : 0) |
                              (handle_types & HANDLE_TYPE_FABRIC ? SHARED_BY_FABRIC : 0);
        allocation->unshareable = allocation->sharing ? NULL : chunks_lack_handles;
    }
    return pool || has_ipc ? TL_OK : memory_check_access(gpu, allocation);
}

/* Without this, cudaMemset, and cudaMemcpy from pageable memory, may return before their bytes
 * land. Only a plain allocation takes the attribute. Setting the context's flag waits for every
 * other thread's call, so that is done once. */
static void sync_memops(const struct allocation *cover)
{
    unsigned flags;
    if (cover->sharing == SHARED_BY_HANDLE)
        cuda.set_pointer_attribute(&(unsigned){1}, CUDA_POINTER_SYNC_MEMOPS, cover->base);
    else if (cuda.set_context_flags && !cuda.get_context_flags(&flags) &&
             !(flags & CUDA_CONTEXT_SYNC_MEMOPS))
        cuda.set_context_flags((flags & ~CUDA_CONTEXT_MAPS_HOST) | CUDA_CONTEXT_SYNC_MEMOPS);
}

/* A GPU that has fabric handles still refuses to make them where there is no IMEX channel. */
static bool create_fabric_chunk(const struct gpu *gpu, size_t *size, uint64_t *chunk)
{
    struct chunk_properties properties = {
        CUDA_CHUNK_PINNED, HANDLE_TYPE_FD | HANDLE_TYPE_FABRIC, {LOCATION_DEVICE, gpu->number}};
    int has_fabric = 0;
    size_t granularity;
    if (DRIVER_QUIETLY(get_attribute, &has_fabric, CUDA_HAS_FABRIC_HANDLES, gpu->device) ||
        !has_fabric || cuda.get_granularity(&granularity, &properties, CUDA_LEAST_GRANULARITY))
        return false;
    *size = roundup(*size, granularity);
    return !cuda.chunk_create(chunk, *size, &properties, 0);
}

static tl_status alloc_shared(const struct gpu *gpu, size_t size, uint64_t *address)
{
    uint64_t chunk;
    size_t whole = size;
    if (!create_fabric_chunk(gpu, &whole, &chunk))
        return DRIVER(alloc_device, address, size);
    tl_status status = DRIVER(reserve, address, whole, CHUNK_ALIGNMENT, 0, 0);
    if (status)
        DRIVER_QUIETLY(chunk_release, chunk);
    else if ((status = chunk_map(gpu->number, *address, whole, chunk)))
        DRIVER_QUIETLY(unreserve, *address, whole);
    return status;
}

static int enable_peer(const struct gpu *peer)
{
    return cuda.enable_peer(peer->context, 0);
}

/* ---- Copying blocks: by the embedded kernel, and by the driver's copies ---- */

#define NO_BATCH "a driver older than CUDA 12.8 has no batched copy to use instead"

static const char no_image[] = "Towline was built without nvcc, and so without its kernel";

static bool image_is_too_new(void)
{
    return strtol(cuda_images->name, NULL, 10) > driver.major;
}

static void blame_image(char reason[REASON_SIZE], const char *evidence)
{
    snprintf(reason, REASON_SIZE, "this CUDA %d.%d driver cannot load the kernel from nvcc %s (%s)",
             driver.major, driver.minor, cuda_images->name,
             image_is_too_new() ? "build Towline with nvcc 12.9, or update the driver" : evidence);
}

static tl_status load_kernels(struct gpu *gpu)
{
    void *module;
    if (!cuda_images->name)
        snprintf(gpu->no_gather, sizeof gpu->no_gather, "%s", no_image);
    else if (DRIVER(load_module, &module, cuda_images->bytes) ||
             gpu_find_kernels(gpu, module, true))
        blame_image(gpu->no_gather, tl_last_error());
    else
        return TL_OK;
    if (!driver.has_batch)
        return FAIL(TL_ERR_UNSUPPORTED, "%s, and " NO_BATCH, gpu->no_gather);
    /* Only memory views add, so a driver without its PTX compiler is still of use. */
    if (DRIVER(load_module, &module, cuda_fallbacks->bytes) == TL_OK)
        gpu_find_kernels(gpu, module, false);
    return TL_OK;
}

static tl_status load_program(const struct device_program *program, void **module)
{
    if (!program->cuda_images->name)
        return FAIL(TL_ERR_UNSUPPORTED, "%s", no_image);
    if (DRIVER(load_module, module, program->cuda_images->bytes) == TL_OK)
        return TL_OK;
    char reason[REASON_SIZE];
    blame_image(reason, tl_last_error());
    return FAIL(TL_ERR_UNSUPPORTED, "%s", reason);
}

static void explain_copies(const struct gpu *gpu, char *text, size_t capacity)
{
    char foreseen[REASON_SIZE] = "";
    if (cuda_images->name && image_is_too_new())
        blame_image(foreseen, "");
    const char *reason = gpu ? gpu->no_gather : cuda_images->name ? foreseen : no_image;
    if (gpu ? gpu->gather != NULL : !*reason)
        text_append(text, capacity, "blocks are copied by the gather kernel, from nvcc %s",
                    cuda_images->name);
    else if (driver.has_batch)
        text_append(text, capacity,
                    "blocks are copied by the driver's batched copy, which is slower for small "
                    "ones, because %s",
                    reason);
    else
        text_append(text, capacity, "blocks cannot be copied, because %s, and " NO_BATCH, reason);
}

static tl_status copy_batch(void *stream, const struct copy_batch *batch)
{
    int result = 0;
    if (!driver.has_batch) {
        for (size_t i = 0; i < batch->count && !result; i++)
            result = cuda.copy(batch->to[i], batch->from[i], batch->sizes[i], stream);
        return driver_status(result, "cuMemcpyAsync");
    }
    struct cuda_copy_attributes attributes = {.source_order = CUDA_SOURCE_IN_STREAM_ORDER,
                                              .flags = CUDA_COPY_BESIDE_KERNELS};
    size_t first = 0, failed;
    result = cuda.copy_batch_13
                 ? cuda.copy_batch_13(batch->to, batch->from, batch->sizes, batch->count,
                                      &attributes, &first, 1, stream)
                 : cuda.copy_batch_12(batch->to, batch->from, batch->sizes, batch->count,
                                      &attributes, &first, 1, &failed, stream);
    return driver_status(result, "cuMemcpyBatchAsync");
}

const struct runtime cuda_runtime = {
    .name = "cuda",
    .title = "CUDA",
    .id = 1,
    .library = "libcuda",
    .companion = "libcudart",
    .multiprocessor_attribute = CUDA_MULTIPROCESSOR_COUNT,
    .copies_across_chunks = true,
    .pinned_flags = PINNED_PORTABLE | PINNED_MAPPED,
    .is_started = is_started,
    .open = open_driver,
    .enter = enter,
    .leave = leave,
    .load_kernels = load_kernels,
    .load_program = load_program,
    .explain_copies = explain_copies,
    .copy_batch = copy_batch,
    .locate = locate,
    .identify = identify,
    .find_pinned = find_pinned,
    .classify = classify,
    .sync_memops = sync_memops,
    .alloc_shared = alloc_shared,
    .enable_peer = enable_peer,
};
