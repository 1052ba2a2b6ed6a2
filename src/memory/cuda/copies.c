#include "memory/cuda/copies.h"

#include "memory/device/embedded.h"
#include "platform/text.h"

#include <stdio.h>
#include <stdlib.h>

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

tl_status cuda_load_kernels(struct gpu *gpu)
{
    if (!cuda_images->name)
        snprintf(gpu->no_gather, sizeof gpu->no_gather, "%s", no_image);
    else if (gpu_load_image(gpu, cuda_images->bytes, true))
        blame_image(gpu->no_gather, tl_last_error());
    else
        return TL_OK;
    if (!has_batch())
        return FAIL(TL_ERR_UNSUPPORTED, "%s, and " NO_BATCH, gpu->no_gather);
    /* Only memory views add, so a driver without its PTX compiler is still of use. */
    gpu_load_image(gpu, cuda_fallbacks->bytes, false);
    return TL_OK;
}

tl_status cuda_load_program(const struct device_program *program, void **module)
{
    if (!program->cuda_images->name)
        return FAIL(TL_ERR_UNSUPPORTED, "%s", no_image);
    if (DRIVER(load_module, module, program->cuda_images->bytes) == TL_OK)
        return TL_OK;
    char reason[REASON_SIZE];
    blame_image(reason, tl_last_error());
    return FAIL(TL_ERR_UNSUPPORTED, "%s", reason);
}

void cuda_explain_copies(const struct gpu *gpu, char *text, size_t capacity)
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

tl_status cuda_copy_batch(void *stream, const struct segment *segments, size_t count,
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
