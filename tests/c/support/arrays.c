#include "support/arrays.h"

static uint64_t chosen_on(const struct array_axis *axis)
{
    return axis->count - axis->has_ids;
}

/* Lays the axes out in a random order, some backwards, some with gaps and some chosen by ids. */
static uint64_t lay_out(struct array *array, const uint64_t *counts)
{
    uint32_t order[ARRAY_RANK];
    random_order(order, array->rank);
    uint64_t extent = array->size;
    for (size_t i = 0; i < array->rank; i++) {
        struct array_axis *axis = &array->axes[order[i]];
        axis->has_ids = counts[order[i]] < ARRAY_IDS && !random_below(3);
        axis->count = counts[order[i]] + axis->has_ids;
        uint32_t ids[ARRAY_IDS];
        random_order(ids, axis->has_ids ? axis->count : 0);
        for (size_t id = 0; axis->has_ids && id < axis->count; id++)
            axis->ids[id] = (uint16_t)ids[id];
        extent += random_below(2) ? 0 : random_below(extent / 2 + 2);
        bool is_backwards = !random_below(5);
        axis->stride = is_backwards ? -(int64_t)extent : (int64_t)extent;
        array->offset += is_backwards ? (axis->count - 1) * extent : 0;
        extent *= axis->count;
    }
    return extent;
}

/* Deals the factors out to the piece, the axes and the number of blocks. */
static bool random_array(struct array *array, const uint64_t *factors, size_t count)
{
    *array = (struct array){.blocks.count = 1, .size = 1, .rank = random_below(ARRAY_RANK + 1)};
    uint64_t counts[ARRAY_RANK] = {1, 1, 1, 1};
    for (size_t i = 0; i < count; i++) {
        uint64_t share = random_below(array->rank + 3);
        *(share < array->rank    ? &counts[share]
          : share == array->rank ? &array->blocks.count
                                 : &array->size) *= factors[i];
    }
    uint64_t margin = random_below(2) * random_below(70);
    array->blocks.size = lay_out(array, counts) + margin;
    array->offset += margin;
    array->blocks.stride = array->blocks.size + random_below(2) * random_below(100);
    uint64_t extent = array->blocks.stride * array->blocks.count;
    array->blocks.start = extent < POOL_SIZE ? random_below(POOL_SIZE - extent) : 0;
    return extent < POOL_SIZE && array_bytes(array) / array->size <= 20000;
}

void random_arrays(struct array pair[2])
{
    static const uint64_t primes[] = {2, 2, 2, 2, 3, 5, 7};
    uint64_t factors[20], most = (uint64_t)1 << (2 + random_below(19));
    size_t count = 0;
    for (uint64_t bytes = 1; count < COUNT_OF(factors) && bytes * 3 < most; count++)
        bytes *= factors[count] = primes[random_below(COUNT_OF(primes))];
    for (int side = 0; side < 2;)
        side += random_array(&pair[side], factors, count);
}

uint64_t array_bytes(const struct array *array)
{
    uint64_t bytes = array->blocks.count * array->size;
    for (size_t i = 0; i < array->rank; i++)
        bytes *= chosen_on(&array->axes[i]);
    return bytes;
}

uint64_t array_offset(const struct array *array, uint64_t position)
{
    uint64_t offset = array->blocks.start + array->offset + position % array->size;
    position /= array->size;
    for (size_t i = array->rank; i--;) {
        const struct array_axis *axis = &array->axes[i];
        uint64_t step = position % chosen_on(axis);
        offset += (axis->has_ids ? axis->ids[step] : step) * (uint64_t)axis->stride;
        position /= chosen_on(axis);
    }
    return offset + position * array->blocks.stride;
}

tl_layout *array_layout(const struct array *array, tl_layout *blocks)
{
    tl_axis axes[ARRAY_RANK];
    for (size_t i = 0; i < array->rank; i++) {
        const struct array_axis *axis = &array->axes[i];
        axes[i] = (tl_axis){axis->count, axis->stride, axis->has_ids ? axis->ids : NULL,
                            chosen_on(axis), TL_UINT16};
    }
    tl_layout *layout;
    assert_ok(tl_layout_reshard(blocks, array->offset, array->size, axes, array->rank, &layout));
    return keep_layout(layout);
}
