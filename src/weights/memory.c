#include "weights/memory.h"

#include "memory/device/device.h"
#include "platform/pages.h"
#include "weights/overlap.h"

static tl_status check_description(const tl_tensor *tensor, size_t index)
{
    if (!tensor->name || (tensor->rank && !tensor->shape) ||
        tensor->flags & ~(uint32_t)TL_REGION_ON_ANY_GPU)
        return FAIL(TL_ERR_INVALID, "tensor %zu lacks a name or a shape, or has unknown flags",
                    index);
    if (strnlen(tensor->name, TL_MAX_TENSOR_NAME + 1) > TL_MAX_TENSOR_NAME)
        return FAIL(TL_ERR_LIMIT, "a tensor's name has at most %d bytes, unlike '%.60s...'",
                    TL_MAX_TENSOR_NAME, tensor->name);
    if (tensor->rank > TL_MAX_DIMENSIONS)
        return FAIL(TL_ERR_LIMIT, "'%s' has %zu dimensions, and a tensor has at most %d",
                    tensor->name, tensor->rank, TL_MAX_DIMENSIONS);
    return TL_OK;
}

static tl_status describe(struct shards *shards, const tl_tensor *list, size_t count)
{
    if (count > TL_MAX_TENSORS)
        return FAIL(TL_ERR_LIMIT, "a model has at most %d tensors, not %zu", TL_MAX_TENSORS, count);
    size_t dimensions = 0, name_bytes = 0;
    for (size_t i = 0; i < count; i++) {
        tl_status status = check_description(&list[i], i);
        if (status)
            return status;
        dimensions += list[i].rank;
        name_bytes += strlen(list[i].name);
    }
    tl_status status = shards_reserve(shards, count, dimensions, name_bytes);
    for (size_t i = 0; i < count && !status; i++)
        status = shards_add(shards, &list[i], strlen(list[i].name));
    return status;
}

/* Finds the memory of a shard that is not empty. */
static tl_status measure(struct shard *shard, uint64_t data, struct extent *extent)
{
    bool wraps = __builtin_add_overflow(data, tl_dtype_size(shard->dtype), &extent->end);
    extent->start = shard->start = data;
    for (unsigned axis = 0; axis < shard->rank; axis++) {
        int64_t reach;
        uint64_t *edge = shard->strides[axis] < 0 ? &extent->start : &extent->end;
        wraps |= __builtin_mul_overflow(shard->shape[axis] - 1, shard->strides[axis], &reach) ||
                 __builtin_add_overflow(*edge, reach, edge);
    }
    if (wraps || !extent->start)
        return FAIL(TL_ERR_RANGE, "'%s' has no memory, or strides that lead outside any",
                    shard->name);
    struct device_range range = {shard->gpu};
    tl_status status =
        shard->gpu == TL_REGION_GPU(TL_REGION_ON_ANY_GPU) ? device_inspect(data, 1, &range) : TL_OK;
    shard->gpu = range.gpu;
    extent->shard = shard;
    return status ? FAIL(status, "for '%s', %s", shard->name, tl_last_error()) : TL_OK;
}

static int by_place(const void *left, const void *right)
{
    const struct extent *a = left, *b = right;
    return a->shard->gpu - b->shard->gpu ?: (a->start > b->start) - (a->start < b->start);
}

/* Neighbours on a GPU stay apart, since they may be of two allocations. */
static void merge(struct tensors *tensors, const struct extent *extents, size_t count)
{
    struct spans *spans = &tensors->spans;
    uint64_t end = 0;
    for (const struct extent *at = extents; at < extents + count; at++) {
        int gpu = at->shard->gpu;
        if (at == extents || gpu != at[-1].shard->gpu || at->start + (gpu >= 0) > end) {
            spans->addresses[spans->count] = end = at->start;
            spans->gpus[spans->count++] = gpu;
        }
        size_t last = spans->count - 1;
        end = MAX(end, at->end);
        spans->sizes[last] = end - spans->addresses[last];
        at->shard->source = (uint32_t)last;
    }
}

static tl_status find_spans(struct tensors *tensors, const tl_tensor *list, bool are_written)
{
    size_t most = tensors->shards.count + 1, count = 0;
    struct spans *spans = &tensors->spans;
    struct extent *extents = malloc(most * sizeof *extents);
    spans->addresses = calloc(most, 2 * sizeof(uint64_t) + sizeof(int));
    tl_status status = extents && spans->addresses ? TL_OK : FAIL_NO_MEMORY("a list of tensors");
    for (size_t i = 0; i < tensors->shards.count && !status; i++) {
        struct shard *shard = &tensors->shards.at[i];
        struct box box = shard_box(shard);
        if (box_volume(&box))
            status = measure(shard, (uintptr_t)list[i].data, &extents[count++]);
    }
    if (!status) {
        spans->sizes = spans->addresses + most;
        spans->gpus = (int *)(spans->sizes + most);
        qsort(extents, count, sizeof *extents, by_place);
        merge(tensors, extents, count);
        status = are_written ? overlap_check(extents, count, &tensors->may_overlap) : TL_OK;
    }
    free(extents);
    return status;
}

/* The list of regions is followed by whether each maps a file. */
tl_status spans_register(const struct spans *spans, tl_agent *agent, uint32_t flags,
                         tl_region_id **result)
{
    tl_region_id *regions = *result = calloc(spans->count + 1, sizeof *regions + sizeof(bool));
    tl_status status = regions ? TL_OK : FAIL_NO_MEMORY("a list of regions");
    for (size_t first = 0, end = 0; first < spans->count && !status; first = end) {
        while (end < spans->count && spans->gpus[end] == spans->gpus[first])
            end++;
        status = agent_register_unlisted(agent, spans->addresses + first, spans->sizes + first,
                                         end - first, flags | TL_REGION_ON_GPU(spans->gpus[first]),
                                         regions + first, (bool *)(regions + spans->count) + first);
    }
    return status;
}

/* Registers the spans one at a time, to learn which tensor is to blame for a failure. */
static tl_status blame(const struct tensors *tensors, tl_agent *agent, uint32_t flags,
                       tl_status status)
{
    const struct spans *spans = &tensors->spans;
    for (size_t i = 0; i < tensors->shards.count && status != TL_ERR_LIMIT; i++) {
        const struct shard *shard = &tensors->shards.at[i];
        size_t span = shard->source;
        tl_region_id region;
        if (!shard->start)
            continue;
        if (agent_register_unlisted(agent, &spans->addresses[span], &spans->sizes[span], 1,
                                    flags | TL_REGION_ON_GPU(shard->gpu), &region, NULL))
            return FAIL(status, "for '%s', %s", shard->name, tl_last_error());
        agent_deregister_many(agent, &region, 1);
    }
    return status;
}

tl_status tensors_register(struct tensors *tensors, tl_agent *agent, const tl_tensor *list,
                           size_t count, uint32_t flags)
{
    const struct spans *spans = &tensors->spans;
    tl_status status = describe(&tensors->shards, list, count)
                           ?: find_spans(tensors, list, !(flags & TL_REGION_READ_ONLY));
    if (status)
        return status;
    if ((status = spans_register(spans, agent, flags, &tensors->regions)))
        return blame(tensors, agent, flags, status);
    const bool *is_file_backed = (const bool *)(tensors->regions + spans->count);
    for (size_t i = 0; i < count; i++) {
        struct shard *shard = &tensors->shards.at[i];
        if (!shard->start)
            continue;
        shard->region = tensors->regions[shard->source];
        shard->start -= spans->addresses[shard->source];
        shard->address = shard->gpu < 0 && !is_file_backed[shard->source] ? list[i].data : NULL;
    }
    return TL_OK;
}

void tensors_free(struct tensors *tensors)
{
    shards_free(&tensors->shards);
    free(tensors->spans.addresses);
    free(tensors->regions);
}

tl_status buffer_open(struct buffer *buffer, tl_agent *agent, size_t size, bool is_for_peers)
{
    if (buffer->memory)
        return TL_OK;
    void *memory = is_for_peers ? NULL : pages_allocate(size);
    tl_status status = is_for_peers ? tl_memory_alloc(size, &memory)
                       : memory     ? TL_OK
                                    : FAIL_NO_MEMORY("a buffer");
    if (status)
        return status;
    *buffer = (struct buffer){memory, size, .is_shareable = is_for_peers};
    status = agent_register_unlisted(agent, &(uint64_t){(uintptr_t)memory}, &(uint64_t){size}, 1,
                                     is_for_peers ? TL_REGION_READ_ONLY : TL_REGION_LEASE_ONLY,
                                     &buffer->region, NULL);
    if (status)
        buffer_close(buffer, agent);
    return status;
}

void buffer_close(struct buffer *buffer, tl_agent *agent)
{
    agent_deregister_many(agent, &buffer->region, 1);
    if (buffer->is_shareable)
        tl_memory_free(buffer->memory);
    else if (buffer->memory)
        pages_free(buffer->memory, buffer->size);
    *buffer = (struct buffer){0};
}
