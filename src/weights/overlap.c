#include "weights/overlap.h"

/* Each tensor is compared with this many at most; more that interleave may overlap. */
#define MOST_INTERLEAVED 64

static uint64_t stride_of(const struct shard *shard, unsigned axis)
{
    return shard->shape[axis] > 1 ? magnitude((uint64_t)shard->strides[axis]) : UINT64_MAX;
}

/* The bytes that an element and the dimensions with a stride below `limit` span. */
static uint64_t reach_below(const struct shard *shard, uint64_t limit)
{
    uint64_t reach = tl_dtype_size(shard->dtype);
    for (unsigned axis = 0; axis < shard->rank; axis++)
        reach +=
            stride_of(shard, axis) < limit ? (shard->shape[axis] - 1) * stride_of(shard, axis) : 0;
    return reach;
}

static bool repeats_elements(const struct shard *shard)
{
    for (unsigned axis = 0; axis < shard->rank; axis++) {
        uint64_t stride = stride_of(shard, axis);
        bool has_twin = false;
        for (unsigned other = 0; other < axis; other++)
            has_twin |= stride_of(shard, other) == stride;
        if (stride != UINT64_MAX && (has_twin || reach_below(shard, stride) > stride))
            return true;
    }
    return false;
}

static bool are_tied(const struct shard *a, const struct shard *b)
{
    size_t size = a->rank * sizeof(uint64_t);
    return a->start == b->start && a->dtype == b->dtype && a->rank == b->rank &&
           !memcmp(a->full_shape, b->full_shape, size) && !memcmp(a->offset, b->offset, size) &&
           !memcmp(a->shape, b->shape, size) && !memcmp(a->strides, b->strides, size);
}

static bool has_period(const struct shard *shard, uint64_t period)
{
    for (unsigned axis = 0; axis < shard->rank; axis++) {
        uint64_t stride = stride_of(shard, axis);
        if (stride >= period && stride != UINT64_MAX && stride % period)
            return false;
    }
    return true;
}

/* Whether the two take different places in some period, as the columns of one matrix do. */
static bool interleave(const struct extent *first, const struct extent *second)
{
    for (unsigned axis = 0; axis < first->shard->rank; axis++) {
        uint64_t period = stride_of(first->shard, axis);
        uint64_t shift = (second->start - first->start) % period;
        if (period != UINT64_MAX && has_period(first->shard, period) &&
            has_period(second->shard, period) && reach_below(first->shard, period) <= shift &&
            reach_below(second->shard, period) <= period - shift)
            return true;
    }
    return false;
}

static bool is_dense(const struct extent *extent)
{
    struct box box = shard_box(extent->shard);
    return box_volume(&box) * tl_dtype_size(extent->shard->dtype) == extent->end - extent->start;
}

tl_status overlap_check(const struct extent *extents, size_t count, bool *may_overlap)
{
    const struct extent *open[MOST_INTERLEAVED];
    size_t open_count = 0;
    *may_overlap = false;
    for (const struct extent *at = extents; at < extents + count; at++) {
        if (repeats_elements(at->shard))
            return FAIL(TL_ERR_INVALID, "'%s' repeats its elements, so it cannot be filled",
                        at->shard->name);
        size_t kept = 0;
        for (size_t i = 0; i < open_count; i++) {
            const struct extent *other = open[i];
            if (other->shard->gpu != at->shard->gpu || other->end <= at->start ||
                are_tied(other->shard, at->shard))
                continue;
            /* A view within another tensor is given the same values twice, if all is well. */
            if (other->start < at->start && other->end < at->end && is_dense(other) && is_dense(at))
                return FAIL(TL_ERR_INVALID, "the end of '%s' overlaps the start of '%s' in memory",
                            other->shard->name, at->shard->name);
            *may_overlap |= !interleave(other, at);
            open[kept++] = other;
        }
        *may_overlap |= kept == MOST_INTERLEAVED;
        open_count = MIN(kept, MOST_INTERLEAVED - 1);
        open[open_count++] = at;
    }
    return TL_OK;
}
