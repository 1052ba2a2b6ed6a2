/* Views of run tables: selections and slices. */
#include "layout/layout.h"

#include "platform/require.h"

#include <inttypes.h>
#include <stdlib.h>

struct owner *owner_hold(struct owner *owner)
{
    atomic_fetch_add_explicit(&owner->references, 1, memory_order_relaxed);
    return owner;
}

void owner_release(struct owner *owner)
{
    if (atomic_fetch_sub_explicit(&owner->references, 1, memory_order_acq_rel) == 1)
        owner->destroy(owner);
}

tl_layout *layout_new(struct owner *owner, const struct run_table *table, size_t index_count)
{
    tl_layout *layout = malloc(sizeof *layout + index_count * sizeof *layout->indices);
    if (layout)
        *layout = (tl_layout){.references = 1,
                              .owner = owner_hold(owner),
                              .table = *table,
                              .block_size = table->block_size,
                              .step = 1};
    return layout;
}

tl_layout *layout_hold(tl_layout *layout)
{
    atomic_fetch_add_explicit(&layout->references, 1, memory_order_relaxed);
    return layout;
}

void tl_layout_release(tl_layout *layout)
{
    if (!layout || atomic_fetch_sub_explicit(&layout->references, 1, memory_order_acq_rel) > 1)
        return;
    if (layout->base)
        tl_layout_release(layout->base);
    else
        free(layout->table.runs);
    shape_release(layout->shape);
    owner_release(layout->owner);
    free(layout);
}

uint64_t tl_layout_blocks(const tl_layout *layout)
{
    return layout ? layout->blocks : 0;
}

uint64_t tl_layout_bytes(const tl_layout *layout)
{
    return layout ? layout->bytes : 0;
}

static tl_layout *view_new(tl_layout *parent, uint64_t blocks, bool is_indexed)
{
    tl_layout *view = layout_new(parent->owner, &parent->table, is_indexed ? blocks : 0);
    if (view) {
        view->base = layout_hold(parent->base ? parent->base : parent);
        view->shape = shape_hold(parent->shape);
        view->blocks = blocks;
        view->block_size = parent->block_size;
        view->is_indexed = is_indexed;
    }
    return view;
}

static tl_status view_finish(tl_layout *view, tl_layout **result)
{
    unsigned __int128 bytes = 0;
    if (view->block_size != MIXED_SIZES) {
        bytes = (unsigned __int128)view->blocks * view->block_size;
    } else {
        const struct run *run = view->table.runs;
        view->block_size = view->blocks ? layout_block(view, 0, &run).size : 0;
        for (uint64_t block = 0; block < view->blocks; block++) {
            bytes += layout_block(view, block, &run).size;
            view->block_size = run->size == view->block_size ? run->size : MIXED_SIZES;
        }
    }
    if (bytes > INT64_MAX) {
        tl_layout_release(view);
        return FAIL(TL_ERR_LIMIT, "a layout holds less than 2^63 bytes");
    }
    view->bytes = (uint64_t)bytes;
    *result = view;
    return TL_OK;
}

/* Signed indices are extended, so that a negative one is too large for any layout. */
static inline uint64_t index_at(const void *indices, size_t position, tl_index_type type)
{
    size_t width = (size_t)abs(type);
    uint64_t value = 0;
    memcpy((char *)&value + (BYTE_ORDER == BIG_ENDIAN ? sizeof value - width : 0),
           (const char *)indices + position * width, width);
    uint64_t sign = type < 0 ? (uint64_t)1 << (8 * width - 1) : 0;
    return (value ^ sign) - sign;
}

/* Inlined for each type, and free of branches, so that it vectorises. True if all are in range. */
static inline __attribute__((always_inline)) bool narrow(uint32_t *restrict into,
                                                         const void *restrict indices, size_t count,
                                                         tl_index_type type, uint32_t limit)
{
    uint32_t outside = 0;
    for (size_t i = 0; i < count; i++) {
        uint64_t index = index_at(indices, i, type);
        into[i] = (uint32_t)index;
        outside |= (uint32_t)(index >> 32) | (into[i] >= limit);
    }
    return !outside;
}

static bool copy_indices(uint32_t *into, const void *indices, size_t count, tl_index_type type,
                         uint32_t limit)
{
    switch (type) {
    case TL_INT32:
        return narrow(into, indices, count, TL_INT32, limit);
    case TL_UINT32:
        return narrow(into, indices, count, TL_UINT32, limit);
    case TL_INT64:
    case TL_UINT64:
        return narrow(into, indices, count, TL_UINT64, limit);
    default:
        return narrow(into, indices, count, type, limit);
    }
}

tl_status indices_narrow(uint32_t *into, const void *indices, size_t count, tl_index_type type,
                         uint32_t limit)
{
    if (type < TL_INT64 || type > TL_UINT64 || __builtin_popcount((unsigned)abs(type)) != 1)
        return FAIL(TL_ERR_INVALID, "%d is not an index type", type);
    if (copy_indices(into, indices, count, type, limit))
        return TL_OK;
    size_t position = 0;
    while (position < count - 1 && index_at(indices, position, type) < limit)
        position++;
    uint64_t index = index_at(indices, position, type);
    bool negative = type < 0 && index > INT64_MAX;
    return FAIL(TL_ERR_RANGE, "index %s%" PRIu64 " at position %zu is out of range",
                negative ? "-" : "", negative ? -index : index, position);
}

tl_status tl_layout_select(tl_layout *layout, const void *indices, size_t count, tl_index_type type,
                           tl_layout **selection)
{
    REQUIRE(layout && selection);
    REQUIRE(indices || !count);
    if (count > TL_MAX_BLOCKS)
        return FAIL(TL_ERR_LIMIT, "a layout holds at most %" PRIu32 " blocks", TL_MAX_BLOCKS);
    tl_layout *view = view_new(layout, count, true);
    if (!view)
        return FAIL_NO_MEMORY("a selection");
    tl_status status =
        indices_narrow(view->indices, indices, count, type, (uint32_t)layout->blocks);
    if (status == TL_ERR_RANGE)
        error_set("%s: there are %" PRIu64 " blocks of '%s' to choose from", tl_last_error(),
                  layout->blocks, layout->owner->name);
    if (status) {
        tl_layout_release(view);
        return status;
    }
    for (size_t i = 0; layout->base && i < count; i++)
        view->indices[i] = layout_number(layout, view->indices[i]);
    return view_finish(view, selection);
}

tl_status tl_layout_slice(tl_layout *layout, uint64_t first, uint64_t count, int64_t step,
                          tl_layout **slice)
{
    REQUIRE(layout && slice);
    __int128 last = first + ((__int128)MIN(count, TL_MAX_BLOCKS) - 1) * step;
    if (count && (count > TL_MAX_BLOCKS || first >= layout->blocks || last < 0 ||
                  last >= (__int128)layout->blocks))
        return FAIL(TL_ERR_RANGE,
                    "%" PRIu64 " blocks from %" PRIu64 " in steps of %" PRId64
                    " are out of range: there are %" PRIu64 " blocks of '%s' to choose from",
                    count, first, step, layout->blocks, layout->owner->name);
    tl_layout *view = view_new(layout, count, layout->is_indexed);
    if (!view)
        return FAIL_NO_MEMORY("a slice");
    if (layout->is_indexed) {
        for (uint64_t i = 0; i < count; i++)
            view->indices[i] = layout->indices[first + i * (uint64_t)step];
    } else if (count) {
        view->first = layout_number(layout, first);
        view->step = count > 1 ? layout->step * step : 1;
    }
    return view_finish(view, slice);
}

tl_status layout_with_shape(tl_layout *layout, struct shape *shape, tl_layout **result)
{
    tl_layout *view = view_new(layout, layout->blocks, layout->is_indexed);
    if (!view)
        return FAIL_NO_MEMORY("a layout");
    if (layout->is_indexed)
        memcpy(view->indices, layout->indices, layout->blocks * sizeof *view->indices);
    view->first = layout->first;
    view->step = layout->step;
    shape_release(view->shape);
    view->shape = shape_hold(shape);
    view->block_size = shape->bytes;
    return view_finish(view, result);
}
