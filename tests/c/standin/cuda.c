/* libcuda.so.1. Its GPUs are H100s, as far as kernel images go. */
#include "memory/cuda/calls.h"
#include "model.h"

#include <elf.h>
#include <string.h>

#define FATBIN_MAGIC 0xba55ed50

struct fatbin_header {
    uint32_t magic;
    uint16_t version, header_size;
    uint64_t size;
};

struct fatbin_entry {
    uint16_t kind, version; /* kind 1 is PTX, and 2 is ELF */
    uint32_t header_size;
    uint64_t size;
    uint32_t compressed_size, reserved;
    uint16_t minor, major;
    uint32_t architecture;
};

/* A context's handle is its address in here. On riscv64, exchanging a byte needs libatomic. */
static atomic_int contexts[STANDIN_GPUS];

static int version(void)
{
    struct pose pose = model_pose();
    return pose.is_cuda ? pose.major * 1000 + pose.minor * 10 : 13000;
}

static int init(unsigned flags)
{
    return model_pose().is_cuda ? model_init(flags) : RESULT_NO_DEVICE;
}

static int get_version(int *result)
{
    *result = version();
    return 0;
}

/* A cubin from CUDA 13 has a new ELF ABI for this GPU, and its PTX is as much too new. */
static int load_module(void **module, const void *image)
{
    const struct fatbin_header *header = image;
    if (header->magic != FATBIN_MAGIC) {
        EXPECT(strstr(image, "\n.version 7.") && strstr(image, ".entry"), RESULT_INVALID_IMAGE);
        return model_make_module(module, false);
    }
    EXPECT(!model_has_fault(STANDIN_HIDE_KERNELS), RESULT_INVALID_IMAGE);
    const char *next = (const char *)image + header->header_size, *end = next + header->size;
    for (struct fatbin_entry entry; next < end; next += entry.header_size + entry.size) {
        memcpy(&entry, next, sizeof entry);
        const char *code = next + entry.header_size;
        if (entry.kind == 2 && entry.architecture == 90 && memcmp(code, ELFMAG, SELFMAG) == 0 &&
            (version() >= 13000 || code[EI_ABIVERSION] < 8))
            return model_make_module(module, true);
    }
    return RESULT_INVALID_IMAGE;
}

static int model_retain_context(void **context, int device)
{
    EXPECT(device >= 0 && device < STANDIN_GPUS, RESULT_INVALID_DEVICE);
    model_tally(STANDIN_CONTEXTS, !atomic_exchange(&contexts[device], true));
    *context = &contexts[device];
    return model_check_started();
}

static int gpu_of(const void *context)
{
    for (int gpu = 0; gpu < STANDIN_GPUS; gpu++) {
        if (context == &contexts[gpu] && contexts[gpu])
            return gpu;
    }
    model_abort("%p is not a context", context);
}

static int model_push_context(void *context)
{
    struct thread_state *thread = model_thread();
    if (thread->depth == sizeof thread->contexts / sizeof *thread->contexts)
        model_abort("contexts are pushed and not popped");
    int refusal = model_check_started();
    if (!refusal)
        thread->contexts[thread->depth++] = gpu_of(context);
    return refusal;
}

static int model_pop_context(void **context)
{
    struct thread_state *thread = model_thread();
    if (!thread->depth)
        model_abort("a context is popped that was not pushed");
    *context = &contexts[thread->contexts[--thread->depth]];
    return 0;
}

static int enable_peer(void *context, unsigned flags)
{
    EXPECT(!flags, RESULT_INVALID_VALUE);
    return model_enable_peer(gpu_of(context));
}

static int model_describe_pointer(unsigned count, int *attributes, void **values, uint64_t address)
{
    struct span span;
    bool is_known = model_find_span(address, &span);
    bool has_context = is_known && span.kind != SPAN_CHUNK && span.kind != SPAN_POOLED;
    for (unsigned i = 0; i < count; i++) {
        void *value = values[i];
        switch (attributes[i]) {
        case CUDA_POINTER_CONTEXT:
            *(void **)value = has_context ? &contexts[span.gpu] : NULL;
            break;
        case CUDA_POINTER_MEMORY_TYPE:
            *(int *)value = span.physical ? MEMORY_TYPE_DEVICE : is_known ? MEMORY_TYPE_HOST : 0;
            break;
        case CUDA_POINTER_DEVICE_POINTER:
            *(uint64_t *)value =
                is_known && (model_current_gpu() == span.gpu || !span.physical) ? address : 0;
            break;
        case CUDA_POINTER_IS_MANAGED:
            *(int *)value = span.kind == SPAN_MANAGED;
            break;
        case CUDA_POINTER_GPU:
            *(int *)value = is_known ? span.gpu : -2;
            break;
        case CUDA_POINTER_HAS_IPC:
            *(int *)value = span.kind == SPAN_BLOCK;
            break;
        case CUDA_POINTER_HANDLE_TYPES:
            *(uint64_t *)value = span.physical ? (uint64_t)span.physical->handle_types : 0;
            break;
        case CUDA_POINTER_BUFFER_ID:
            *(uint64_t *)value = model_buffer_id(address);
            break;
        case CUDA_POINTER_POOL:
            *(void **)value = span.kind == SPAN_POOLED ? contexts : NULL;
            break;
        default:
            return RESULT_INVALID_VALUE;
        }
    }
    return model_check_started();
}

static int model_set_pointer_attribute(const void *value, int attribute, uint64_t address)
{
    ADMIT();
    pthread_rwlock_wrlock(&model_spans_lock);
    struct span *span = span_at(address);
    bool is_valid = attribute == CUDA_POINTER_SYNC_MEMOPS && span && span->kind == SPAN_BLOCK;
    if (is_valid)
        span->has_sync_memops = *(const unsigned *)value;
    pthread_rwlock_unlock(&model_spans_lock);
    return is_valid ? 0 : RESULT_NOT_SUPPORTED;
}

static int model_get_context_flags(unsigned *flags)
{
    ADMIT();
    *flags = model_context_flags[model_current_gpu()] | CUDA_CONTEXT_MAPS_HOST;
    return 0;
}

static int model_set_context_flags(unsigned flags)
{
    ADMIT();
    if (atomic_exchange(&model_context_flags[model_current_gpu()], flags) & ~flags)
        model_abort("a flag of the application's context was cleared");
    return 0;
}

static int model_get_granularity(size_t *granularity, const struct chunk_properties *properties,
                                 int kind)
{
    *granularity = (size_t)2 << 20;
    return model_check_started();
}

static int model_chunk_create(uint64_t *chunk, size_t size,
                              const struct chunk_properties *properties, unsigned long long flags)
{
    ADMIT();
    EXPECT(properties->type == CUDA_CHUNK_PINNED && properties->location.type == LOCATION_DEVICE &&
               size % ((size_t)2 << 20) == 0 && !flags,
           RESULT_INVALID_VALUE);
    EXPECT(model_has_fault(STANDIN_HAS_IMEX), RESULT_NOT_PERMITTED);
    EXPECT(!model_has_fault(STANDIN_FAIL_ALLOCATIONS), RESULT_OUT_OF_MEMORY);
    *chunk = (uintptr_t)physical_create(properties->location.id, size, properties->handle_types);
    model_tally(STANDIN_CHUNK_HANDLES, 1);
    model_tally(STANDIN_CHUNKS_CREATED, 1);
    return 0;
}

static int model_copy(uint64_t to, uint64_t from, size_t size, void *stream)
{
    return model_copy_batch(&to, &from, &size, 1, stream);
}

static int model_copy_batch_13(uint64_t *to, uint64_t *from, size_t *sizes, size_t count,
                               struct cuda_copy_attributes *attributes, size_t *firsts,
                               size_t attribute_count, void *stream)
{
    EXPECT(attribute_count == 1 && !*firsts &&
               attributes->source_order == CUDA_SOURCE_IN_STREAM_ORDER,
           RESULT_INVALID_VALUE);
    return model_copy_batch(to, from, sizes, count, stream);
}

static int model_copy_batch_12(uint64_t *to, uint64_t *from, size_t *sizes, size_t count,
                               struct cuda_copy_attributes *attributes, size_t *firsts,
                               size_t attribute_count, size_t *failed, void *stream)
{
    *failed = SIZE_MAX;
    return model_copy_batch_13(to, from, sizes, count, attributes, firsts, attribute_count, stream);
}

#define model_init init
#define model_get_version get_version
#define model_load_module load_module
#define model_enable_peer enable_peer

/* Going through these checks each function against its declaration. */
#define FILL(name, ...) .name = model_##name,
static const struct driver_calls common = {DRIVER_CALLS(FILL)};
static const struct cuda_calls own = {CUDA_CALLS(FILL) CUDA_OPTIONAL_CALLS(FILL)};

#pragma GCC visibility push(default)
cuda_find_fn cuGetProcAddress_v2;
int cuDeviceGetCount(int *count);
#pragma GCC visibility pop

/* Gives the newest prototype that is no newer than the version that is asked for. */
int cuGetProcAddress_v2(const char *name, void **function, int asked, uint64_t flags, int *verdict)
{
#define COMMON(name, symbol, since, ...) {#symbol, since, &common.name},
#define OWN(name, symbol, since, ...) {#symbol, since, &own.name},
    static const struct {
        const char *name;
        int since;
        const void *slot;
    } known[] = {DRIVER_CALLS(COMMON) CUDA_CALLS(OWN) CUDA_OPTIONAL_CALLS(OWN)};
    EXPECT(asked <= version() && flags <= CUDA_LEGACY_STREAM_CALLS, RESULT_INVALID_VALUE);
    *function = NULL;
    for (size_t i = 0; i < sizeof known / sizeof *known; i++) {
        if (strcmp(name, known[i].name) == 0 && known[i].since <= asked)
            memcpy(function, known[i].slot, sizeof *function);
    }
    *verdict = !*function;
    return 0;
}

int cuDeviceGetCount(int *count)
{
    return model_pose().is_cuda ? model_count_gpus(count) : RESULT_NOT_INITIALIZED;
}
