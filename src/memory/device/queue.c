/* Streams, the work that goes into them, and events. */
#include "memory/device/kernels.h"
#include "memory/device/runtime.h"
#include "platform/util.h"

#include <stdlib.h>

struct device_queue {
    const struct gpu *gpu;
    void *stream;
    unsigned most_blocks;
    void *scratch;
};

struct device_event {
    int gpu;
    void *handle;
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
    *result = queue;
    return TL_OK;
}

void device_queue_close(struct device_queue *queue)
{
    if (!queue)
        return;
    RELEASE_ON_GPU(queue->gpu->number, stream_destroy, queue->stream);
    free(queue->scratch);
    free(queue);
}

static tl_status launch(const struct device_queue *queue, void *kernel, unsigned blocks,
                        unsigned threads, void **arguments)
{
    return ON_GPU(queue->gpu->number, DRIVER(launch, kernel, blocks, 1, 1, threads, 1, 1, 0,
                                             queue->stream, arguments, NULL));
}

tl_status device_queue_copy(struct device_queue *queue, const struct segment *segments,
                            size_t count)
{
    if (count > GATHER_MOST_SEGMENTS)
        return FAIL(TL_ERR_LIMIT, "%zu segments are too many for one copy on a GPU", count);
    if (!queue->gpu->gather)
        return ON_GPU(queue->gpu->number,
                      driver.runtime->copy_batch(queue->stream, segments, count, &queue->scratch));
    unsigned length = (unsigned)count;
    return launch(queue, queue->gpu->gather, MIN(length, queue->most_blocks), GATHER_THREADS,
                  (void *[]){&segments, &length});
}

tl_status device_queue_add(struct device_queue *queue, uint64_t address, uint64_t value)
{
    if (!queue->gpu->add)
        return FAIL(TL_ERR_UNSUPPORTED, "GPU %d has no kernel to add with: %s", queue->gpu->number,
                    queue->gpu->no_gather);
    return launch(queue, queue->gpu->add, 1, 1, (void *[]){&address, &value});
}

void *device_queue_stream(const struct device_queue *queue)
{
    return queue->stream;
}

tl_status device_event_open(int gpu, struct device_event **result)
{
    struct device_event *event = malloc(sizeof *event);
    if (!event)
        return FAIL_NO_MEMORY("a GPU event");
    event->gpu = gpu;
    tl_status status =
        ON_GPU(gpu, DRIVER(event_create, &event->handle, EVENT_BLOCKING | EVENT_UNTIMED));
    if (status)
        free(event);
    else
        *result = event;
    return status;
}

void device_event_close(struct device_event *event)
{
    if (event)
        RELEASE_ON_GPU(event->gpu, event_destroy, event->handle);
    free(event);
}

/* An event recorded during a capture would join the graph, and never happen. */
static tl_status record(const struct device_event *event, void *stream)
{
    int is_captured = 0;
    const char *call = driver.names.stream_is_capturing;
    int result = DRIVER_QUIETLY(stream_is_capturing, stream, &is_captured);
    if (result == RESULT_CAPTURE_IMPLICIT || (!result && is_captured))
        return FAIL(TL_ERR_INVALID,
                    "stream %p is being captured into a graph, which a transfer cannot join; post "
                    "it after the graph's launch",
                    stream);
    if (!result) {
        call = driver.names.event_record;
        result = DRIVER_QUIETLY(event_record, event->handle, stream);
    }
    if (result == RESULT_INVALID_HANDLE)
        return FAIL(TL_ERR_INVALID, "stream %p is not a stream of GPU %d", stream, event->gpu);
    return driver_status(result, call);
}

tl_status device_event_record(struct device_event *event, void *stream)
{
    return ON_GPU(event->gpu, record(event, stream));
}

static tl_status outcome(const struct device_event *event, int result, const char *call)
{
    if (driver_result(result) == RESULT_NOT_READY)
        return TL_PENDING;
    tl_status status = driver_status(result, call);
    return status ? FAIL(status, "work on GPU %d failed: %s", event->gpu, tl_last_error()) : TL_OK;
}

tl_status device_event_query(struct device_event *event)
{
    return ON_GPU(event->gpu, outcome(event, driver.calls.event_query(event->handle),
                                      driver.names.event_query));
}

tl_status device_event_wait(struct device_event *event)
{
    return ON_GPU(event->gpu,
                  outcome(event, driver.calls.event_wait(event->handle), driver.names.event_wait));
}
