/* Making shapes. Axes that continue one another become one, so pieces are as long as they can be.
 */
#include "layout/shape.h"

#include "layout/layout.h"
#include "platform/require.h"

#include <inttypes.h>
#include <stdlib.h>

struct shape *shape_hold(struct shape *shape)
{
    if (shape)
        atomic_fetch_add_explicit(&shape->references, 1, memory_order_relaxed);
    return shape;
}

void shape_release(struct shape *shape)
{
    if (shape && atomic_fetch_sub_explicit(&shape->references, 1, memory_order_acq_rel) == 1)
        free(shape);
}

static uint64_t chosen_on(const tl_axis *axis)
{
    return axis->ids ? axis->id_count : axis->count;
}

/* Whole axes count, whatever their ids choose, so that bounds do not depend on a request. */
static tl_status check_bounds(uint64_t block_size, uint64_t offset, uint64_t size,
                              const tl_axis *axes, size_t rank)
{
    if (size > block_size || offset > block_size - size)
        return FAIL(TL_ERR_RANGE,
                    "%" PRIu64 " bytes at offset %" PRIu64 " are outside a block of %" PRIu64, size,
                    offset, block_size);
    uint64_t before = offset, after = block_size - size - offset;
    for (size_t i = 0; i < rank; i++) {
        uint64_t *room = axes[i].stride < 0 ? &before : &after, reach;
        if (__builtin_mul_overflow(axes[i].count - 1, magnitude((uint64_t)axes[i].stride),
                                   &reach) ||
            reach > *room)
            return FAIL(TL_ERR_RANGE,
                        "axis %zu, of %" PRIu64 " steps of %" PRId64
                        " bytes, leads outside a block of %" PRIu64,
                        i, axes[i].count, axes[i].stride, block_size);
        *room -= reach;
    }
    return TL_OK;
}

static tl_status measure(uint64_t size, const tl_axis *axes, size_t rank, uint64_t *bytes,
                         size_t *id_count)
{
    bool is_empty = !size, is_huge = false;
    *bytes = size;
    *id_count = 0;
    for (size_t i = 0; i < rank; i++) {
        if (axes[i].ids && MAX(axes[i].count, axes[i].id_count) > TL_MAX_BLOCKS)
            return FAIL(TL_ERR_LIMIT,
                        "axis %zu has ids, so it has at most %" PRIu32 " of them and as many steps",
                        i, TL_MAX_BLOCKS);
        *id_count += axes[i].ids ? axes[i].id_count : 0;
        is_empty |= !chosen_on(&axes[i]);
        is_huge |= __builtin_mul_overflow(*bytes, chosen_on(&axes[i]), bytes);
    }
    if (!is_empty && (is_huge || *bytes > INT64_MAX))
        return FAIL(TL_ERR_LIMIT, "a layout holds less than 2^63 bytes");
    return TL_OK;
}

static void add_axis(struct shape *shape, struct axis axis)
{
    struct grid *grid = &shape->pieces;
    struct axis *outer = grid->rank ? &shape->axes[grid->rank - 1] : NULL;
    if (axis.count == 1)
        shape->offset += axis_offset(&axis, 0);
    else if (outer && !outer->ids && !axis.ids && outer->stride == axis.count * axis.stride)
        *outer = (struct axis){outer->count * axis.count, axis.stride};
    else
        shape->axes[grid->rank++] = axis;
}

static tl_status add_axes(struct shape *shape, const tl_axis *axes, size_t rank)
{
    uint32_t *ids = shape->ids;
    for (const tl_axis *axis = axes; axis < axes + rank; axis++) {
        tl_status status = axis->ids ? indices_narrow(ids, axis->ids, axis->id_count, axis->id_type,
                                                      (uint32_t)axis->count)
                                     : TL_OK;
        if (status == TL_ERR_RANGE)
            return FAIL(status, "%s: axis %td has %" PRIu64 " to choose from", tl_last_error(),
                        axis - axes, axis->count);
        if (status)
            return status;
        if (shape->bytes)
            add_axis(shape, (struct axis){chosen_on(axis), (uint64_t)axis->stride,
                                          axis->ids ? ids : NULL});
        ids += axis->ids ? axis->id_count : 0;
    }
    return TL_OK;
}

static bool has_neighbours(const struct grid *grid)
{
    const struct axis *last = grid->rank ? &grid->axes[grid->rank - 1] : NULL;
    if (!last || !last->ids || last->stride != grid->size)
        return false;
    uint64_t neighbours = 0;
    for (uint64_t i = 1; i < last->count; i++)
        neighbours += last->ids[i] == last->ids[i - 1] + 1;
    return neighbours > last->count / 8;
}

static void finish(struct shape *shape)
{
    struct grid *grid = &shape->pieces;
    const struct axis *last = grid->rank ? &shape->axes[grid->rank - 1] : NULL;
    if (last && !last->ids && last->stride == grid->size) {
        grid->size *= last->count;
        grid->rank--;
    }
    shape->has_neighbours = has_neighbours(grid);
    shape->tiles = *grid;
    while (shape->tiles.rank && !shape->axes[shape->tiles.rank - 1].ids)
        shape->tiles.size *= shape->axes[--shape->tiles.rank].count;
    shape->tile =
        (struct grid){grid->size, grid->rank - shape->tiles.rank, shape->axes + shape->tiles.rank};
    shape->alignment = common_divisor(shape->offset, grid->size);
    for (unsigned axis = 0; axis < grid->rank; axis++)
        shape->alignment = common_divisor(shape->alignment, magnitude(shape->axes[axis].stride));
}

static tl_status make(uint64_t block_size, uint64_t offset, uint64_t size, const tl_axis *axes,
                      size_t rank, struct shape **result)
{
    uint64_t bytes;
    size_t id_count;
    tl_status status = measure(size, axes, rank, &bytes, &id_count);
    if (status)
        return status;
    struct shape *shape = malloc(sizeof *shape + id_count * sizeof *shape->ids);
    if (!shape)
        return FAIL_NO_MEMORY("a layout");
    *shape = (struct shape){1, offset, bytes, .pieces = {bytes ? size : 0, 0, shape->axes}};
    status = add_axes(shape, axes, rank);
    if (!status && bytes)
        status = check_bounds(block_size, offset, size, axes, rank);
    if (status) {
        free(shape);
        return status;
    }
    finish(shape);
    *result = shape;
    return TL_OK;
}

static tl_status reshaped(tl_layout *layout, uint64_t size, const tl_axis *axes, size_t rank,
                          tl_layout **result)
{
    struct shape *shape = NULL;
    tl_status status =
        make(INT64_MAX, layout->shape ? layout->shape->offset : 0, size, axes, rank, &shape);
    if (!status)
        status = layout_with_shape(layout, shape, result);
    shape_release(shape);
    return status;
}

bool shapes_swap_transpose(tl_layout *tiled, tl_layout *plain, tl_layout **from_tiled,
                           tl_layout **from_plain)
{
    if (!layout_is_tiled(tiled) || tiled->shape->tiles.rank || !layout_may_be_tiled(plain) ||

        plain->block_size != tiled->block_size || layout_piece_size(plain) != plain->block_size)
        return false;
    const struct grid *grid = &tiled->shape->pieces;
    unsigned last = grid->rank - 1, dense = 0;
    while (dense < last && grid->axes[dense].stride != grid->size)
        dense++;
    if (grid->axes[last].count < STAGING_BYTES / CACHE_LINE / 2 ||
        grid->axes[dense].count >= grid->axes[last].count)
        return false;
    tl_axis own[TL_MAX_AXES], other[TL_MAX_AXES];
    uint64_t step = grid->size;
    for (unsigned axis = grid->rank; axis--; step *= grid->axes[axis].count) {
        unsigned place = axis == dense ? last : axis - (axis > dense);
        own[place] =
            (tl_axis){.count = grid->axes[axis].count, .stride = (int64_t)grid->axes[axis].stride};
        other[place] = (tl_axis){.count = grid->axes[axis].count, .stride = (int64_t)step};
    }
    if (reshaped(tiled, grid->size, own, grid->rank, from_tiled))
        return false;
    if (!reshaped(plain, grid->size, other, grid->rank, from_plain))
        return true;
    tl_layout_release(*from_tiled);
    return false;
}

tl_status tl_layout_reshard(tl_layout *layout, uint64_t offset, uint64_t size, const tl_axis *axes,
                            size_t rank, tl_layout **resharded)
{
    REQUIRE(layout && resharded);
    REQUIRE(axes || !rank);
    if (rank > TL_MAX_AXES)
        return FAIL(TL_ERR_LIMIT, "a layout has at most %d axes, not %zu", TL_MAX_AXES, rank);
    if (layout->shape)
        return FAIL(TL_ERR_INVALID, "these blocks are resharded already; give all axes at once");
    if (layout->block_size == MIXED_SIZES)
        return FAIL(TL_ERR_INVALID, "only blocks of one size can be resharded");
    struct shape *shape = NULL;
    tl_status status =
        make(layout->blocks ? layout->block_size : INT64_MAX, offset, size, axes, rank, &shape);
    if (!status)
        status = layout_with_shape(layout, shape, resharded);
    shape_release(shape);
    return status;
}
