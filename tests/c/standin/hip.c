/* libamdhip64, with the one call that Towline makes into the HSA runtime below it. */
#include "memory/hip/calls.h"
#include "model.h"

#include <string.h>

#define HSA_NOT_INITIALIZED 0x100b
#define MEMORY_TYPE_MANAGED 3

static int init(unsigned flags)
{
    return model_pose().is_hip ? model_init(flags) : RESULT_NO_DEVICE;
}

static int get_version(int *version)
{
    struct pose pose = model_pose();
    *version = pose.is_hip ? pose.major * 10000000 + pose.minor * 100000 + 42134 : 70100000;
    return 0;
}

/* hiprtc.c says in the code object which GPU was current. */
static int load_module(void **module, const void *image)
{
    const char *code = image;
    EXPECT(strncmp(code, "code for GPU ", 13) == 0 && code[13] == '0' + model_current_gpu(),
           RESULT_INVALID_IMAGE);
    model_tally(STANDIN_CONTEXTS, 1);
    return model_make_module(module, true);
}

static int model_get_gpu(int *gpu)
{
    *gpu = model_current_gpu();
    return model_check_started();
}

static int model_set_gpu(int gpu)
{
    EXPECT(gpu >= 0 && gpu < STANDIN_GPUS, RESULT_INVALID_DEVICE);
    model_thread()->hip_gpu = gpu;
    return 0;
}

static int model_take_error(void)
{
    int error = model_thread()->last_error;
    model_thread()->last_error = 0;
    return error;
}

static int enable_peer(int gpu, unsigned flags)
{
    EXPECT(!flags, RESULT_INVALID_VALUE);
    return model_enable_peer(gpu);
}

static int model_describe_pointer(struct hip_pointer *pointer, const void *address)
{
    struct span span;
    *pointer = (struct hip_pointer){.gpu = -2};
    EXPECT(address, RESULT_INVALID_VALUE);
    if (model_find_span((uintptr_t)address, &span)) {
        pointer->is_managed = span.kind == SPAN_MANAGED;
        pointer->type = pointer->is_managed ? MEMORY_TYPE_MANAGED
                        : span.physical     ? MEMORY_TYPE_DEVICE
                                            : MEMORY_TYPE_HOST;
        pointer->gpu = span.gpu;
        pointer->device_address = (void *)address;
    }
    return model_check_started();
}

static int model_describe_chunk(struct chunk_properties *properties, uint64_t chunk)
{
    const struct physical *physical = (const struct physical *)(uintptr_t)chunk;
    *properties =
        (struct chunk_properties){1, physical->handle_types, {LOCATION_DEVICE, physical->gpu}};
    return 0;
}

static int model_get_pointer_attribute(void *value, int attribute, uint64_t address)
{
    uint32_t id = (uint32_t)model_buffer_id(address);
    EXPECT(attribute == HIP_BUFFER_ID && id, RESULT_INVALID_VALUE);
    memcpy(value, &id, sizeof id);
    return model_check_started();
}

static int model_alloc_with_flags(uint64_t *address, size_t size, unsigned flags)
{
    model_tally(STANDIN_UNCACHED_ALLOCATIONS, flags == HIP_DEVICE_UNCACHED);
    return model_alloc_device(address, size);
}

static int model_copy(uint64_t to, uint64_t from, size_t size, int kind, void *stream)
{
    EXPECT(kind == (model_is_hip_before(6, 2) ? HIP_COPY_BY_ADDRESS : HIP_COPY_BY_ENGINE),
           RESULT_INVALID_VALUE);
    return model_copy_batch(&to, &from, &size, 1, stream);
}

static int model_store_word(void *stream, void *word, uint64_t value, unsigned flags)
{
    ADMIT();
    struct span span;
    EXPECT(!flags && model_find_span((uintptr_t)word, &span) && span.kind == SPAN_PINNED,
           RESULT_INVALID_VALUE);
    return model_post(stream, (struct work){WORK_STORE, .to = (uintptr_t)word, .value = value});
}

#define model_init init
#define model_get_version get_version
#define model_load_module load_module
#define model_enable_peer enable_peer

/* An indirect function gives the model's its name in HIP, without a wrapper for each. */
/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define EXPORT(name, symbol, parameters)                               \
    __attribute__((used)) static int(*resolve_##name(void)) parameters \
    {                                                                  \
        return model_##name;                                           \
    }                                                                  \
    __attribute__((visibility("default"), ifunc("resolve_" #name))) int symbol parameters;
#define EXPORT_COMMON(name, cuda, version, symbol, parameters) EXPORT(name, symbol, parameters)
/* NOLINTEND(bugprone-macro-parentheses) */

DRIVER_CALLS(EXPORT_COMMON)
HIP_CALLS(EXPORT)

__attribute__((visibility("default"))) int hsa_system_get_info(int attribute, void *value);

int hsa_system_get_info(int attribute, void *value)
{
    *(uint16_t *)value = attribute == 0;
    return model_pose().is_hip && model_is_started() ? 0 : HSA_NOT_INITIALIZED;
}
