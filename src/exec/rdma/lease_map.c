#include "exec/rdma/lease_map.h"

#include "platform/bytes.h"
#include "transfer/peer.h"

#define RUN_SIZE 32
#define AXIS_SIZE 20
#define FIXED_SIZE 48

static size_t size_of(const tl_layout *blocks)
{
    size_t size = FIXED_SIZE + blocks->table.count * RUN_SIZE;
    size += blocks->is_indexed ? blocks->blocks * sizeof(uint32_t) : 0;
    for (unsigned i = 0; blocks->shape && i < blocks->shape->pieces.rank; i++) {
        const struct axis *axis = &blocks->shape->axes[i];
        size += AXIS_SIZE + (axis->ids ? axis->count * sizeof(uint32_t) : 0);
    }
    return size;
}

bool lease_has_map(const tl_lease *lease)
{
    const tl_layout *blocks = lease->blocks;
    return blocks->bytes && !blocks->table.has_lease_only &&
           blocks->table.block_size != MIXED_SIZES && size_of(blocks) <= MAX_MAP_SIZE &&
           lease_has_its_regions(lease);
}

static void write_ids(uint8_t **next, const uint32_t *ids, uint64_t count)
{
    write_u32(next, ids ? count : 0);
    for (uint64_t i = 0; ids && i < count; i++)
        write_u32(next, ids[i]);
}

static void write_axis(uint8_t **next, const struct axis *axis)
{
    uint64_t steps = axis->ids ? 0 : axis->count;
    for (uint64_t i = 0; axis->ids && i < axis->count; i++)
        steps = MAX(steps, axis->ids[i] + (uint64_t)1);
    write_u64(next, steps);
    write_u64(next, axis->stride);
    write_ids(next, axis->ids, axis->count);
}

uint8_t *lease_map_encode(const tl_layout *blocks, size_t *size)
{
    uint8_t *bytes = malloc(*size = size_of(blocks)), *next = bytes;
    if (!bytes)
        return NULL;
    const struct run_table *table = &blocks->table;
    write_u32(&next, table->count);
    for (const struct run *run = table->runs; run < table->runs + table->count; run++) {
        write_u64(&next, run->address);
        write_u64(&next, run->size);
        write_u64(&next, run->stride);
        write_u64(&next, run->count);
    }
    write_u32(&next, blocks->first);
    write_u64(&next, blocks->blocks);
    write_u64(&next, (uint64_t)blocks->step);
    write_ids(&next, blocks->is_indexed ? blocks->indices : NULL, blocks->blocks);
    const struct shape *shape = blocks->shape;
    write_u64(&next, shape ? shape->offset : 0);
    write_u64(&next, layout_piece_size(blocks));
    write_u32(&next, shape ? shape->pieces.rank : 0);
    for (unsigned i = 0; shape && i < shape->pieces.rank; i++)
        write_axis(&next, &shape->axes[i]);
    return bytes;
}

/* Each step goes through the calls that check a user's input. */

static tl_layout *read_runs(struct reader *reader, tl_peer *owner)
{
    size_t count = read_u32(reader);
    tl_run *runs = count <= reader->left / RUN_SIZE ? calloc(count + 1, sizeof *runs) : NULL;
    for (size_t i = 0; runs && i < count; i++) {
        runs[i].start = read_u64(reader);
        runs[i].size = read_u64(reader);
        runs[i].stride = read_u64(reader);
        runs[i].count = read_u64(reader);
    }
    tl_layout *layout = NULL;
    if (runs)
        layout_create_unsplit(owner, runs, count, &layout);
    free(runs);
    return layout;
}

/* Takes room from `spare`, which has enough for the whole map. NULL for none. */
static const uint32_t *read_ids(struct reader *reader, uint32_t **spare, size_t *count)
{
    uint32_t *ids = *spare;
    *count = read_u32(reader);
    for (size_t i = 0; i < *count && !reader->overrun; i++)
        *(*spare)++ = read_u32(reader);
    return *count && !reader->overrun ? ids : NULL;
}

static tl_layout *read_choice(struct reader *reader, tl_layout *all, uint32_t **spare)
{
    uint64_t first = read_u32(reader), blocks = read_u64(reader);
    int64_t step = (int64_t)read_u64(reader);
    size_t count;
    const uint32_t *ids = read_ids(reader, spare, &count);
    tl_layout *layout = NULL;
    if (ids)
        tl_layout_select(all, ids, count, TL_UINT32, &layout);
    else
        tl_layout_slice(all, first, blocks, step, &layout);
    return layout;
}

static tl_layout *read_shape(struct reader *reader, tl_layout *chosen, uint32_t **spare)
{
    uint64_t offset = read_u64(reader), size = read_u64(reader);
    size_t rank = read_u32(reader);
    tl_axis axes[TL_MAX_AXES];
    for (size_t i = 0; i < MIN(rank, TL_MAX_AXES); i++) {
        axes[i] = (tl_axis){.count = read_u64(reader), .id_type = TL_UINT32};
        axes[i].stride = (int64_t)read_u64(reader);
        axes[i].ids = read_ids(reader, spare, &axes[i].id_count);
    }
    if (reader->overrun || reader->left)
        return NULL;
    if (!rank && !offset && size == chosen->block_size)
        return layout_hold(chosen);
    tl_layout *layout = NULL;
    tl_layout_reshard(chosen, offset, size, axes, rank, &layout);
    return layout;
}

tl_layout *lease_map_decode(tl_peer *owner, const uint8_t *bytes, size_t size)
{
    struct reader reader = {.next = bytes, .left = size};
    uint32_t *ids = malloc(size + sizeof *ids), *spare = ids;
    tl_layout *all = ids ? read_runs(&reader, owner) : NULL;
    bool is_sound = all && all->block_size != MIXED_SIZES;
    tl_layout *chosen = is_sound ? read_choice(&reader, all, &spare) : NULL;
    tl_layout *map = chosen ? read_shape(&reader, chosen, &spare) : NULL;
    tl_layout_release(chosen);
    tl_layout_release(all);
    free(ids);
    return map;
}
