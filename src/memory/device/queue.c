/* Streams, and the work that goes into them. */
#include "memory/device/kernels.h"
#include "memory/device/runtime.h"
#include "platform/util.h"

#include <stdlib.h>
#include <string.h>

/* The shortest copy that is worth a place in a batch, or else a call of its own. */
#define LEAST_BATCHED_BYTES (256 * KIB)
#define LEAST_UNBATCHED_BYTES (2 * MIB)

struct device_queue {
    const struct gpu *gpu;
    void *stream;
    unsigned most_blocks;
    uint64_t least_engine_bytes; /* shorter stretches are the kernel's */
    pthread_mutex_t batch_lock;
    uint64_t *batch_space; /* three words for each copy */
    size_t batch_capacity;
};

tl_status device_queue_open(int gpu, unsigned share, struct device_queue **result)
{
    struct device_queue *queue = calloc(1, sizeof *queue);
    if (!queue)
        return FAIL_NO_MEMORY("a GPU queue");
    int least, greatest;
    tl_status status =
        ON_GPU(gpu, DRIVER(get_priorities, &least, &greatest)
                        ?: DRIVER(stream_create, &queue->stream, STREAM_NON_BLOCKING, greatest));
    if (status) {
        free(queue);
        return status;
    }
    queue->gpu = &driver.gpus[gpu];
    /* A GPU spreads blocks over its multiprocessors, so only their number can confine them. */
    queue->most_blocks = MAX((unsigned)queue->gpu->multiprocessors * MIN(share, 100) / 100, 1);
    queue->least_engine_bytes = !queue->gpu->gather ? 0
                                : share >= 100      ? UINT64_MAX
                                : driver.has_batch  ? LEAST_BATCHED_BYTES
                                                    : LEAST_UNBATCHED_BYTES;
    pthread_mutex_init(&queue->batch_lock, NULL);
    *result = queue;
    return TL_OK;
}

void device_queue_close(struct device_queue *queue)
{
    if (!queue)
        return;
    RELEASE_ON_GPU(queue->gpu->number, stream_destroy, queue->stream);
    pthread_mutex_destroy(&queue->batch_lock);
    free(queue->batch_space);
    free(queue);
}

static tl_status launch(const struct device_queue *queue, void *kernel, unsigned blocks,
                        unsigned threads, void **arguments)
{
    return ON_GPU(queue->gpu->number, DRIVER(launch, kernel, blocks, 1, 1, threads, 1, 1, 0,
                                             queue->stream, arguments, NULL));
}

/* One copy must not cross from an allocation into the next, as two regions might. */
static bool continues(const struct segment *last, const struct segment *next)
{
    return next->to == last->to + last->size && next->from == last->from + last->size &&
           next->to_region == last->to_region && next->from_region == last->from_region;
}

/* Moves the long stretches into the batch, and closes the gaps. Returns how many segments stay. */
static size_t take_stretches(struct segment *segments, size_t count, uint64_t least,
                             struct copy_batch *batch)
{
    size_t kept = 0;
    for (size_t first = 0, end; first < count; first = end) {
        uint64_t size = segments[first].size;
        for (end = first + 1; end < count && continues(&segments[end - 1], &segments[end]); end++)
            size += segments[end].size;
        if (size >= least) {
            batch->to[batch->count] = segments[first].to;
            batch->from[batch->count] = segments[first].from;
            batch->sizes[batch->count++] = size;
            continue;
        }
        if (kept != first)
            memmove(segments + kept, segments + first, (end - first) * sizeof *segments);
        kept += end - first;
    }
    return kept;
}

/* How much of the range lies in its first allocation. `last` saves asking about that again. */
static uint64_t size_in_allocation(struct allocation *last, uint64_t address, uint64_t size)
{
    if (address - last->base >= last->size &&
        DRIVER_QUIETLY(find_allocation, &last->base, &last->size, address))
        last->size = 0;
    uint64_t offset = address - last->base;
    return offset < last->size ? MIN(size, last->size - offset) : size;
}

/* Posts the front of each copy that crosses allocations, and leaves its last part in the batch. */
static tl_status post_fronts(void *stream, struct copy_batch *batch)
{
    struct allocation destination = {0}, source = {0};
    tl_status status = TL_OK;
    for (size_t i = 0; i < batch->count && !status;) {
        uint64_t size = size_in_allocation(&destination, batch->to[i], batch->sizes[i]);
        size = size_in_allocation(&source, batch->from[i], size);
        if (size == batch->sizes[i]) {
            i++;
            continue;
        }
        status = driver.runtime->copy_batch(
            stream, &(struct copy_batch){batch->to + i, batch->from + i, &size, 1});
        batch->to[i] += size;
        batch->from[i] += size;
        batch->sizes[i] -= size;
    }
    return status;
}

static tl_status copy_by_engines(struct device_queue *queue, struct segment *segments,
                                 size_t *count, bool is_divided)
{
    size_t most = *count / MAX(queue->least_engine_bytes / SEGMENT_BYTES, 1);
    if (most > queue->batch_capacity) {
        uint64_t *space = reallocarray(queue->batch_space, 3 * most, sizeof *space);
        if (!space)
            return FAIL_NO_MEMORY("a batched copy");
        queue->batch_space = space;
        queue->batch_capacity = most;
    }
    uint64_t *space = queue->batch_space;
    struct copy_batch batch = {space, space + most, space + 2 * most};
    *count = take_stretches(segments, *count, queue->least_engine_bytes, &batch);
    if (!batch.count)
        return TL_OK;
    return ON_GPU(queue->gpu->number, (is_divided ? post_fronts(queue->stream, &batch) : TL_OK)
                                          ?: driver.runtime->copy_batch(queue->stream, &batch));
}

static tl_status copy(struct device_queue *queue, struct segment *segments, size_t count,
                      bool is_divided)
{
    if (count > GATHER_MOST_SEGMENTS)
        return FAIL(TL_ERR_LIMIT, "%zu segments are too many for one copy on a GPU", count);
    tl_status status = TL_OK;
    if (count * SEGMENT_BYTES >= queue->least_engine_bytes) {
        pthread_mutex_lock(&queue->batch_lock);
        status = copy_by_engines(queue, segments, &count, is_divided);
        pthread_mutex_unlock(&queue->batch_lock);
    }
    if (status || !count)
        return status;
    unsigned length = (unsigned)count;
    return launch(queue, queue->gpu->gather, MIN(length, queue->most_blocks), GATHER_THREADS,
                  (void *[]){&segments, &length});
}

tl_status device_queue_copy(struct device_queue *queue, struct segment *segments, size_t count)
{
    return copy(queue, segments, count, false);
}

tl_status device_queue_copy_divided(struct device_queue *queue, struct segment *segments,
                                    size_t count)
{
    return copy(queue, segments, count, true);
}

tl_status device_queue_add(struct device_queue *queue, uint64_t address, uint64_t value)
{
    if (!queue->gpu->add)
        return FAIL(TL_ERR_UNSUPPORTED, "GPU %d has no kernel to add with: %s", queue->gpu->number,
                    queue->gpu->no_gather);
    return launch(queue, queue->gpu->add, 1, 1, (void *[]){&address, &value});
}

void device_queue_drain(struct device_queue *queue)
{
    RELEASE_ON_GPU(queue->gpu->number, stream_wait, queue->stream);
}

void *device_queue_stream(const struct device_queue *queue)
{
    return queue->stream;
}
