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
        return IN_HOST_MEMORY;
    return is_managed ? IN_MANAGED_MEMORY : IN_GPU_MEMORY;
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
    } else if (handle_types & HANDLE_TYPE_FD) {
        allocation->sharing = SHARED_BY_CHUNKS;
    } else {
        allocation->unshareable = chunks_lack_descriptors;
    }
    return pool || has_ipc ? TL_OK : memory_check_access(gpu, allocation);
}

static int enable_peer(const struct gpu *peer)
{
    return cuda.enable_peer(peer->context, 0);
}

/* ---- Copying blocks: by the embedded kernel, or else by the driver's batched copy ---- */

#define NO_BATCH "a driver older than CUDA 12.8 has no batched copy to use instead"

static const char no_image[] = "Towline was built without nvcc, and so without its kernel";

/* The three arrays of a batched copy, one after another. */
struct copy_batch {
    size_t capacity;
    uint64_t columns[];
};

static bool has_batch(void)
{
    return cuda.copy_batch_13 || cuda.copy_batch_12;
}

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
    if (!has_batch())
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
    else if (has_batch())
        text_append(text, capacity,
                    "blocks are copied by the driver's batched copy, which is slower for small "
                    "ones, because %s",
                    reason);
    else
        text_append(text, capacity, "blocks cannot be copied, because %s, and " NO_BATCH, reason);
}

/* One copy must not cross from an allocation into the next, as two regions might. */
static bool continues(const struct segment *last, const struct segment *next)
{
    return next->to == last->to + last->size && next->from == last->from + last->size &&
           next->to_region == last->to_region && next->from_region == last->from_region;
}

static tl_status copy_batch(void *stream, const struct segment *segments, size_t count,
                            void **scratch)
{
    struct copy_batch *batch = *scratch;
    if (!batch || batch->capacity < count) {
        free(batch);
        if (!(*scratch = batch = malloc(sizeof *batch + 3 * count * sizeof *batch->columns)))
            return FAIL_NO_MEMORY("a batched copy");
        batch->capacity = count;
    }
    uint64_t *to = batch->columns, *from = to + count;
    size_t *sizes = from + count, copies = 0;
    for (size_t i = 0; i < count; i++) {
        if (i && continues(&segments[i - 1], &segments[i])) {
            sizes[copies - 1] += segments[i].size;
        } else {
            to[copies] = segments[i].to;
            from[copies] = segments[i].from;
            sizes[copies++] = segments[i].size;
        }
    }
    struct cuda_copy_attributes attributes = {.source_order = CUDA_SOURCE_IN_STREAM_ORDER};
    size_t first = 0, failed;
    int result =
        cuda.copy_batch_13
            ? cuda.copy_batch_13(to, from, sizes, copies, &attributes, &first, 1, stream)
            : cuda.copy_batch_12(to, from, sizes, copies, &attributes, &first, 1, &failed, stream);
    return driver_status(result, "cuMemcpyBatchAsync");
}

const struct runtime cuda_runtime = {
    .name = "cuda",
    .title = "CUDA",
    .id = 1,
    .library = "libcuda",
    .companion = "libcudart",
    .multiprocessor_attribute = CUDA_MULTIPROCESSOR_COUNT,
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
    .classify = classify,
    .enable_peer = enable_peer,
};
