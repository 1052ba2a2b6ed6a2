/* HIP, of ROCm 6 or later. A second copy of its library would know none of the first one's memory
 * or streams, so the copy that the process has loaded always comes first. */
#include "memory/device/runtime.h"
#include "memory/hip/calls.h"
#include "memory/hip/compile.h"
#include "platform/libraries.h"
#include "platform/text.h"
#include "platform/util.h"

#include <limits.h>
#include <stdio.h>
#include <stdlib.h>

static struct hip_calls hip;
static void *hip_library;
static _Thread_local int outer_gpu, entered_gpu;

/* Any call into HIP would start it, so this asks the HSA runtime below it for its version. */
static bool is_started(void *library)
{
    int (*get_info)(int attribute, void *value);
    uint64_t version;
    return library_bind(library, "hsa_system_get_info", &get_info) && get_info(0, &version) == 0;
}

static bool is_at_least(int major, int minor)
{
    return driver.major > major || (driver.major == major && driver.minor >= minor);
}

static void *load(const char **problem)
{
    char installed[PATH_MAX];
    snprintf(installed, sizeof installed, "%s/lib/libamdhip64.so",
             getenv("ROCM_PATH") ?: "/opt/rocm");
    const char *const names[] = {"libamdhip64.so.7", "libamdhip64.so.6", "libamdhip64.so",
                                 installed, NULL};
    return library_load(names, problem);
}

static tl_status open_runtime(void *library)
{
#define COMMON(name, cuda, version, symbol, ...) {#symbol, &driver.calls.name},
#define OWN(name, symbol, ...) {#symbol, &hip.name},
#define NAME(name, cuda, version, symbol, ...) .name = #symbol,
    static const struct {
        const char *name;
        void *slot;
    } needed[] = {DRIVER_CALLS(COMMON) HIP_CALLS(OWN)};
    driver.names = (struct driver_names){DRIVER_CALLS(NAME)};

    const char *problem;
    if (!library && !(library = load(&problem)))
        return FAIL(TL_ERR_UNSUPPORTED, "ROCm is missing (%s)", problem);
    hip_library = library;
    for (size_t i = 0; i < COUNT_OF(needed); i++) {
        if (!library_bind(library, needed[i].name, needed[i].slot))
            return FAIL(TL_ERR_UNSUPPORTED, "%s lacks %s; Towline needs ROCm 6 or later",
                        library_path(library), needed[i].name);
    }
    int version;
    tl_status status = DRIVER(get_version, &version);
    if (status)
        return status;
    driver.major = version / 10000000;
    driver.minor = version / 100000 % 100;
    if (!is_at_least(6, 0))
        return FAIL(TL_ERR_UNSUPPORTED, "%s is HIP %d.%d; Towline needs ROCm 6 or later",
                    library_path(library), driver.major, driver.minor);
    driver.imports_by_pointer = !is_at_least(7, 1);
    /* ROCm 7.2.1 honours the relaxed mode again, but its version cannot be told from 7.2.0's. */
    driver.events_ruin_captures = is_at_least(7, 0) && !is_at_least(7, 3);
    return TL_OK;
}

static tl_status enter(struct gpu *gpu)
{
    entered_gpu = gpu->number;
    tl_status status = driver_status(hip.get_gpu(&outer_gpu), "hipGetDevice");
    if (status || outer_gpu == entered_gpu)
        return status;
    return driver_status(hip.set_gpu(entered_gpu), "hipSetDevice");
}

static void leave(void)
{
    if (outer_gpu != entered_gpu)
        driver_result(hip.set_gpu(outer_gpu));
}

/* HIP keeps a thread's last error, and torch would raise ours after its next launch. */
static void forget_error(void)
{
    hip.take_error();
}

/* CUDA refuses calls once it has shut down; HIP would use what it has freed. */
static void retire(void)
{
    runtime_retire("the process is exiting");
}

static void retire_at_exit(void)
{
    atexit(retire);
}

/* HIP reads a module's code for as long as it is loaded. */
static tl_status load_program(const struct device_program *program, void **module)
{
    static struct kept_code {
        struct kept_code *next;
        char *code;
    } *_Atomic kept;
    struct kept_code *entry = calloc(1, sizeof *entry);
    if (!entry)
        return FAIL_NO_MEMORY("the kernels' code");
    tl_status status = hip_compile(hip_library, driver.major, program->sources, NULL, &entry->code);
    if (!status && (status = DRIVER(load_module, module, entry->code)))
        free(entry->code);
    if (status)
        free(entry);
    else
        entry->next = atomic_exchange(&kept, entry);
    return status;
}

static tl_status load_kernels(struct gpu *gpu)
{
    static pthread_once_t handler_installed = PTHREAD_ONCE_INIT;
    pthread_once(&handler_installed, retire_at_exit);
    void *module;
    return load_program(&(struct device_program){kernel_sources}, &module)
               ?: gpu_find_kernels(gpu, module, true);
}

static void explain_copies(const struct gpu *gpu, char *text, size_t capacity)
{
    text_append(text, capacity, "blocks are copied by the gather kernel, which hiprtc %s",
                gpu ? "has compiled" : "compiles when a GPU is first used");
}

static enum residence locate(uint64_t address, int *gpu)
{
    struct hip_pointer pointer = {0};
    int result = driver_result(hip.describe_pointer(&pointer, (void *)(uintptr_t)address));
    *gpu = pointer.gpu;
    if (result || (!pointer.is_managed && pointer.type != MEMORY_TYPE_DEVICE))
        return !result && pointer.type == MEMORY_TYPE_HOST ? IN_PINNED_MEMORY : IN_PAGEABLE_MEMORY;
    return pointer.is_managed ? IN_MANAGED_MEMORY : IN_GPU_MEMORY;
}

/* HIP writes only four bytes of the id. */
static uint64_t identify(uint64_t address)
{
    uint64_t id = 0;
    return driver_result(hip.get_pointer_attribute(&id, HIP_BUFFER_ID, address)) ? 0 : id;
}

static uint64_t find_pinned(uint64_t address)
{
    struct hip_pointer pointer = {0};
    driver_result(hip.describe_pointer(&pointer, (void *)(uintptr_t)address));
    return pointer.type == MEMORY_TYPE_HOST ? (uintptr_t)pointer.device_address : 0;
}

/* HIP has no attribute that tells how memory can be shared, so this tries each way. Before 7.14,
 * retaining a handle crashes unless the memory is a chunk, which nothing can tell from a pool's. */
static tl_status classify(const struct gpu *gpu, struct allocation *allocation)
{
    uint64_t chunk;
    if (is_at_least(7, 14) &&
        !DRIVER_QUIETLY(chunk_retain, &chunk, (void *)(uintptr_t)allocation->base)) {
        struct chunk_properties properties = {0};
        driver_result(hip.describe_chunk(&properties, chunk));
        DRIVER_QUIETLY(chunk_release, chunk);
        if (properties.handle_types == HANDLE_TYPE_FD)
            allocation->sharing = SHARED_BY_DESCRIPTORS;
        else
            allocation->unshareable = chunks_lack_handles;
        allocation->is_swappable = true;
        return memory_check_access(gpu, allocation);
    }
    struct ipc_handle handle;
    if (DRIVER_QUIETLY(ipc_export, &handle, allocation->base))
        allocation->unshareable =
            "HIP gives it no IPC handle; use the framework's default allocator (expandable "
            "segments need ROCm 7.14), and set HSA_ENABLE_IPC_MODE_LEGACY as the kernel driver "
            "needs";
    else
        allocation->sharing = SHARED_BY_HANDLE;
    allocation->is_swappable = !allocation->sharing && !is_at_least(7, 14);
    return TL_OK;
}

/* A running kernel keeps reading ordinary memory from its L2, whatever another GPU stores there. */
static tl_status alloc_shared(const struct gpu *gpu, size_t size, uint64_t *address)
{
    return driver_status(hip.alloc_with_flags(address, size, HIP_DEVICE_UNCACHED),
                         "hipExtMallocWithFlags");
}

/* Left to choose, HIP copies within a GPU by a kernel of its own, which no share confines. */
static tl_status copy_batch(void *stream, const struct copy_batch *batch)
{
    int kind = is_at_least(6, 2) ? HIP_COPY_BY_ENGINE : HIP_COPY_BY_ADDRESS;
    int result = 0;
    for (size_t i = 0; i < batch->count && !result; i++)
        result = hip.copy(batch->to[i], batch->from[i], batch->sizes[i], kind, stream);
    return driver_status(result, "hipMemcpyAsync");
}

static tl_status store_word(void *stream, uint64_t *word, uint64_t value)
{
    return driver_status(hip.store_word(stream, word, value, 0), "hipStreamWriteValue64");
}

static int enable_peer(const struct gpu *peer)
{
    return hip.enable_peer(peer->number, 0);
}

const struct runtime hip_runtime = {
    .name = "hip",
    .title = "HIP",
    .id = 2,
    .library = "libamdhip64",
    .multiprocessor_attribute = HIP_MULTIPROCESSOR_COUNT,
    .pinned_flags = PINNED_PORTABLE | PINNED_MAPPED | HIP_PINNED_COHERENT,
    .is_started = is_started,
    .open = open_runtime,
    .enter = enter,
    .leave = leave,
    .forget_error = forget_error,
    .load_kernels = load_kernels,
    .load_program = load_program,
    .explain_copies = explain_copies,
    .copy_batch = copy_batch,
    .store_word = store_word,
    .locate = locate,
    .identify = identify,
    .find_pinned = find_pinned,
    .classify = classify,
    .alloc_shared = alloc_shared,
    .enable_peer = enable_peer,
};
