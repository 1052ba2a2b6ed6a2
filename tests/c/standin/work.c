/* Kernels and copies: how they are posted, and what they do when their turn comes. */
#include "memory/device/kernels.h"
#include "memory/device/segment.h"
#include "model.h"

#include <string.h>

/* A module's handle is its pair of these, and a kernel's is one of them. */
static struct kernel {
    int gpu;
    bool is_loaded, is_gather;
} kernels[STANDIN_GPUS][2];

int model_make_module(void **module, bool has_gather)
{
    ADMIT();
    int gpu = model_current_gpu();
    kernels[gpu][0] = (struct kernel){gpu, true, false};
    kernels[gpu][1] = (struct kernel){gpu, has_gather, true};
    *module = kernels[gpu];
    return 0;
}

int model_find_kernel(void **handle, void *module, const char *name)
{
    ADMIT();
    if ((*handle = (void *)model_find_step(name)))
        return 0;
    struct kernel *kernel = (struct kernel *)module + (strcmp(name, GATHER_KERNEL) == 0);
    EXPECT(kernel->is_loaded && (kernel->is_gather || strcmp(name, ADD_KERNEL) == 0),
           RESULT_NOT_FOUND);
    *handle = kernel;
    return 0;
}

int model_launch(void *handle, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                 unsigned block_y, unsigned block_z, unsigned shared_bytes, void *stream,
                 void **arguments, void **extra)
{
    ADMIT();
    if (model_is_step(handle))
        return model_launch_step(handle, grid_x, block_x, stream, arguments[0]);
    const struct kernel *kernel = handle;
    EXPECT(kernel->gpu == model_current_gpu(), RESULT_INVALID_HANDLE);
    EXPECT(grid_x && grid_y * grid_z * block_y * block_z == 1 && !shared_bytes && !extra &&
               (kernel->is_gather ? block_x == GATHER_THREADS : grid_x * block_x == 1),
           RESULT_INVALID_VALUE);
    EXPECT(!model_has_fault(STANDIN_FAIL_LAUNCHES), RESULT_LAUNCH_FAILED);
    if (!kernel->is_gather) {
        model_tally(STANDIN_ADDS, 1);
        return model_post(stream, (struct work){WORK_ADD, .to = *(uint64_t *)arguments[0],
                                                .value = *(uint64_t *)arguments[1]});
    }
    unsigned count = *(unsigned *)arguments[1];
    model_tally(STANDIN_LAUNCHES, 1);
    model_tally(STANDIN_SEGMENTS, count);
    model_tally(STANDIN_LAST_GRID, grid_x);
    return model_post(stream,
                      (struct work){WORK_GATHER, *(struct segment **)arguments[0], .value = count});
}

/* The driver's copies may cross chunks, but no other allocations. */
static bool crosses_allocations(uint64_t address, size_t size)
{
    struct span span;
    return model_find_span(address, &span) && span.kind != SPAN_CHUNK &&
           size > span.address + span.size - address;
}

int model_copy_batch(const uint64_t *to, const uint64_t *from, const size_t *sizes, size_t count,
                     void *stream)
{
    ADMIT();
    EXPECT(stream && count, RESULT_INVALID_VALUE);
    EXPECT(!model_has_fault(STANDIN_FAIL_LAUNCHES), RESULT_LAUNCH_FAILED);
    for (size_t i = 0; i < count; i++)
        EXPECT(!crosses_allocations(to[i], sizes[i]) && !crosses_allocations(from[i], sizes[i]),
               RESULT_INVALID_VALUE);
    struct copy *copies = model_allocate(count * sizeof *copies);
    for (size_t i = 0; i < count; i++)
        copies[i] = (struct copy){to[i], from[i], sizes[i]};
    model_tally(STANDIN_BATCH_COPIES, 1);
    model_tally(STANDIN_SEGMENTS, (int64_t)count);
    return model_post(stream, (struct work){WORK_BATCH, .value = count, .payload = copies});
}

int model_upload(uint64_t to, const void *from, size_t size, void *stream)
{
    ADMIT();
    void *staged = memcpy(model_allocate(size + 1), from, size);
    return model_post(stream,
                      (struct work){WORK_UPLOAD, .to = to, .value = size, .payload = staged});
}

static void copy(int gpu, struct copy range)
{
    char *to = span_reach(gpu, range.to, range.size);
    const char *from = span_reach(gpu, range.from, range.size);
    if (to == from)
        return;
    if (to < from + range.size && from < to + range.size)
        model_abort("a copy's source and destination overlap");
    memcpy(to, from, range.size);
}

/* The last segment goes first, because a real GPU keeps no order. */
static void gather(int gpu, const struct segment *list, size_t count)
{
    if (!count || span_reach(gpu, (uintptr_t)list, count * sizeof *list) != (const char *)list)
        model_abort("a list of segments is empty, or not in pinned memory");
    for (const struct segment *segment = list + count; segment-- != list;) {
        if (!segment->size || segment->size > SEGMENT_BYTES)
            model_abort("a segment has %u bytes", segment->size);
        copy(gpu, (struct copy){segment->to, segment->from, segment->size});
    }
}

void model_run(int gpu, const struct work *work)
{
    if (work->kind == WORK_STEP) {
        model_run_step(work);
        return;
    }
    pthread_rwlock_rdlock(&model_spans_lock);
    if (work->kind == WORK_GATHER) {
        gather(gpu, work->segments, work->value);
    } else if (work->kind == WORK_BATCH) {
        for (size_t i = work->value; i--;)
            copy(gpu, ((const struct copy *)work->payload)[i]);
    } else if (work->kind == WORK_UPLOAD) {
        memcpy(span_reach(gpu, work->to, work->value), work->payload, work->value);
    } else if (work->to % sizeof(uint64_t)) {
        model_abort("an add is not aligned");
    } else {
        uint64_t *word = (uint64_t *)span_reach(gpu, work->to, sizeof *word);
        __atomic_fetch_add(word, work->value, __ATOMIC_RELEASE);
    }
    pthread_rwlock_unlock(&model_spans_lock);
}
