/* Making run tables: from a caller's runs, which are checked against the owner's regions, and by
 * joining layouts. Runs that continue one another become one, so an expanded list costs no more to
 * keep than its strided form.
 */
#include "transfer/peer.h"

#include <inttypes.h>

#define BATCH_RUNS 64

struct builder {
    tl_peer *owner;
    struct run_table table;
    uint64_t bytes;
    bool names_regions; /* some run was not named by address */
};

/* Extends `run` by `next`, if that continues it. */
static bool absorb(tl_run *run, const tl_run *next)
{
    uint64_t stride = run->count == 1 ? next->start - run->start : run->stride;
    if (next->size != run->size || next->start < run->start ||
        (next->count > 1 && next->stride != stride) ||
        (unsigned __int128)run->count * stride != next->start - run->start ||
        next->count > TL_MAX_BLOCKS || run->count > TL_MAX_BLOCKS)
        return false;
    run->stride = stride;
    run->count += next->count;
    return true;
}

static void note_memory(struct run_table *table, uint32_t flags)
{
    int gpu = TL_REGION_GPU(flags);
    table->has_read_only |= (flags & TL_REGION_READ_ONLY) != 0;
    table->has_unshareable |= !(flags & TL_REGION_SHAREABLE);
    table->has_lease_only |= (flags & TL_REGION_LEASE_ONLY) != 0;
    table->lacks_fabric |= !(flags & TL_REGION_FABRIC);
    table->has_pageable |= gpu < 0 && !(flags & TL_REGION_PINNED);
    table->has_host |= gpu < 0;
    if (gpu < 0)
        return;
    table->gpu = table->has_gpu ? table->gpu : gpu;
    table->has_gpu = true;
    table->has_other_gpus |= gpu != table->gpu;
}

static void note_addresses(struct run_table *table, const tl_run *run)
{
    uint64_t stride = run->count > 1 ? run->stride : 0;
    table->start = table->end ? MIN(table->start, run->start) : run->start;
    table->end = MAX(table->end, run->start + (run->count - 1) * stride + run->size);
    if (table->lease.key)
        table->lease.alignment = common_divisor(common_divisor(table->lease.alignment, run->start),
                                                common_divisor(stride, run->size));
}

static tl_status too_many_blocks(void)
{
    return FAIL(TL_ERR_LIMIT, "a layout holds at most %" PRIu32 " blocks", TL_MAX_BLOCKS);
}

static tl_status append(struct builder *builder, uint64_t key, uint32_t flags, const tl_run *run)
{
    struct run_table *table = &builder->table;
    if (run->count > TL_MAX_BLOCKS - table->blocks)
        return too_many_blocks();
    if ((unsigned __int128)run->count * run->size > INT64_MAX - builder->bytes)
        return FAIL(TL_ERR_LIMIT, "a layout holds less than 2^63 bytes");
    if (table->count == table->capacity) {
        size_t capacity = table->capacity + table->capacity / 2 + 1;
        struct run *runs = realloc(table->runs, capacity * sizeof *runs);
        if (!runs)
            return FAIL_NO_MEMORY("a layout");
        table->runs = runs;
        table->capacity = capacity;
    }
    bool is_first = !table->count;
    table->block_size = is_first || table->block_size == run->size ? run->size : MIXED_SIZES;
    table->blocks_per_run =
        is_first || table->blocks_per_run == run->count ? (uint32_t)run->count : 0;
    if (run->size) {
        note_memory(table, flags);
        note_addresses(table, run);
    }
    table->runs[table->count++] = (struct run){.key = key,
                                               .address = run->start,
                                               .size = run->size,
                                               .stride = run->stride,
                                               .first = (uint32_t)table->blocks,
                                               .count = (uint32_t)run->count,
                                               .flags = flags};
    table->blocks += run->count;
    builder->bytes += run->count * run->size;
    return TL_OK;
}

/* How many of the run's blocks, from its first, lie in the region. */
static uint64_t blocks_within(const struct region *region, const tl_run *run)
{
    if (!region_covers(region, run->start, run->size))
        return 0;
    uint64_t slack = region->size - (run->start - region->address) - run->size;
    return run->stride ? MIN(run->count - 1, slack / run->stride) + 1 : run->count;
}

static tl_status place_in_region(struct builder *builder, const struct region *region, tl_run run)
{
    if (!region)
        return FAIL(TL_ERR_NOT_FOUND, "that region of '%s' is not registered",
                    builder->owner->name);
    uint64_t offset = run.start;
    run.start += region->address;
    uint64_t fitting = offset <= region->size ? blocks_within(region, &run) : 0;
    if (fitting == run.count)
        return append(builder, region->key, region->flags, &run);
    char text[REGION_TEXT_SIZE];
    return FAIL(TL_ERR_RANGE,
                "block %" PRIu64 " (%" PRIu64 " bytes at offset %" PRIu64
                ") is outside %s of '%s', which has %" PRIu64 " bytes",
                builder->table.blocks + fitting, run.size, offset + fitting * run.stride,
                builder->table.lease.key ? "the lease" : region_format(region, text),
                builder->owner->name, region->size);
}

/* A run may cross from one region into the next, between blocks. Empty blocks need no region. */
static tl_status place_by_address(struct builder *builder, tl_run run)
{
    if (!run.size)
        return append(builder, 0, 0, &run);
    if (!builder->owner->ops->has_addresses)
        return FAIL(TL_ERR_INVALID, "a store has no addresses; name each block's item");
    if ((unsigned __int128)(run.count - 1) * run.stride > UINT64_MAX - run.start)
        return FAIL(TL_ERR_RANGE, "the run from block %" PRIu64 " passes the last address",
                    builder->table.blocks);
    tl_status status = TL_OK;
    for (uint64_t left = run.count; left && !status; left -= run.count) {
        const struct region *region = region_by_range(builder->owner->regions, run.start, run.size);
        if (!region)
            return FAIL(TL_ERR_RANGE,
                        "block %" PRIu64 " (%" PRIu64 " bytes at %#" PRIx64
                        ") is not inside any one region that '%s' has registered%s",
                        builder->table.blocks, run.size, run.start, builder->owner->name,
                        peer_is_self(builder->owner) ? "" : ", as far as its metadata says");
        run.count = left;
        run.count = blocks_within(region, &run);
        status = append(builder, region->key, region->flags, &run);
        run.start += run.count * run.stride;
    }
    return status;
}

/* Runs that are placed in one turn of the lock, so that a long list does not hold up the agent. */
struct batch {
    size_t count;
    tl_region_id regions[BATCH_RUNS];
    tl_run runs[BATCH_RUNS];
};

static tl_status place(struct builder *builder, struct batch *batch)
{
    tl_status status = peer_enter(builder->owner);
    if (status)
        return status;
    const struct region *region = NULL;
    for (size_t i = 0; i < batch->count && !status; i++) {
        tl_region_id key = batch->regions[i];
        region = key ? region_after(builder->owner->regions, region, key) : NULL;
        status = key ? place_in_region(builder, region, batch->runs[i])
                     : place_by_address(builder, batch->runs[i]);
        builder->names_regions |= key != TL_BY_ADDRESS;
    }
    builder->table.last_region = builder->names_regions ? 0 : builder->owner->regions->last_number;
    context_unlock(builder->owner->context);
    batch->count = 0;
    return status;
}

static tl_status finish(struct builder *builder, tl_status status, tl_layout **result)
{
    tl_layout *layout = status ? NULL : layout_new(&builder->owner->owner, &builder->table, 0);
    if (!layout) {
        free(builder->table.runs);
        return status ? status : FAIL_NO_MEMORY("a layout");
    }
    layout->blocks = builder->table.blocks;
    layout->bytes = builder->bytes;
    *result = layout;
    return TL_OK;
}

static uint64_t cell(const tl_column *column, size_t row)
{
    uint64_t value;
    memcpy(&value, (const char *)column->first + (ptrdiff_t)row * column->step, sizeof value);
    return value;
}

tl_status tl_layout_from_columns(tl_peer *owner, const tl_run_columns *columns, size_t count,
                                 tl_layout **layout)
{
    REQUIRE(owner && columns && layout);
    REQUIRE(!count || (columns->region.first && columns->start.first && columns->size.first &&
                       columns->stride.first && columns->count.first));
    struct builder builder = {.owner = owner};
    struct batch batch;
    batch.count = 0;
    tl_status status = TL_OK;
    for (size_t row = 0; row < count; row++) {
        tl_region_id region = cell(&columns->region, row);
        tl_run run = {cell(&columns->start, row), cell(&columns->size, row),
                      cell(&columns->stride, row), cell(&columns->count, row)};
        size_t last = batch.count - 1;
        if (!run.count ||
            (batch.count && region == batch.regions[last] && absorb(&batch.runs[last], &run)))
            continue;
        if (batch.count == BATCH_RUNS && (status = place(&builder, &batch)))
            break;
        batch.regions[batch.count] = region;
        batch.runs[batch.count++] = run;
    }
    return finish(&builder, status ? status : place(&builder, &batch), layout);
}

tl_status tl_layout_create(tl_peer *owner, tl_region_id region, const tl_run *runs, size_t count,
                           tl_layout **layout)
{
    REQUIRE(runs || !count);
    tl_run_columns columns = {0};
    if (count)
        columns = (tl_run_columns){{&region, 0},
                                   {&runs->start, sizeof *runs},
                                   {&runs->size, sizeof *runs},
                                   {&runs->stride, sizeof *runs},
                                   {&runs->count, sizeof *runs}};
    return tl_layout_from_columns(owner, &columns, count, layout);
}

static tl_status place_unsplit(struct builder *builder, const tl_run *run)
{
    tl_status status = peer_enter(builder->owner);
    if (status)
        return status;
    unsigned __int128 extent = (unsigned __int128)(run->count - 1) * run->stride + run->size;
    const struct region *region =
        run->count && extent <= UINT64_MAX
            ? region_by_range(builder->owner->regions, run->start, (uint64_t)extent)
            : NULL;
    status = region ? append(builder, region->key, region->flags, run)
                    : FAIL(TL_ERR_RANGE, "a run is not inside any one region of '%s'",
                           builder->owner->name);
    context_unlock(builder->owner->context);
    return status;
}

tl_status layout_create_unsplit(tl_peer *owner, const tl_run *runs, size_t count,
                                tl_layout **layout)
{
    struct builder builder = {.owner = owner};
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && !status; i++)
        status = place_unsplit(&builder, &runs[i]);
    return finish(&builder, status, layout);
}

tl_status tl_layout_redeem(tl_peer *owner, const void *bytes, size_t size, const tl_run *runs,
                           size_t count, tl_layout **layout)
{
    REQUIRE(owner && layout);
    REQUIRE(bytes || !size);
    REQUIRE(runs || !count);
    struct ticket ticket;
    tl_status status = ticket_read(owner, bytes, size, &ticket);
    if (status)
        return status;
    struct region leased = {.key = ticket.key, .size = ticket.bytes, .flags = ticket.flags};
    struct builder builder = {
        owner, .table.lease = {ticket.key, ticket.grain, ticket.grain, ticket.rights}};
    if (!runs)
        status = place_in_region(&builder, &leased, (tl_run){0, ticket.bytes, 0, 1});
    for (size_t i = 0; i < count && !status; i++)
        status = runs[i].count ? place_in_region(&builder, &leased, runs[i]) : TL_OK;
    return finish(&builder, status, layout);
}

static tl_status check_joinable(const struct builder *builder, const tl_layout *layout,
                                size_t index)
{
    if (!layout || layout_peer(layout) != builder->owner)
        return FAIL(TL_ERR_INVALID, "layout %zu does not belong to '%s', as the first does", index,
                    builder->owner->name);
    if (layout->shape)
        return FAIL(TL_ERR_INVALID,
                    "layout %zu is resharded; join first, or make each a part of a group", index);
    if (layout->table.lease.key != builder->table.lease.key)
        return FAIL(TL_ERR_INVALID,
                    "layout %zu and the first are not under the same lease; make each a part of "
                    "a group",
                    index);
    return TL_OK;
}

static tl_status append_layout(struct builder *builder, const tl_layout *layout)
{
    const struct run *source = layout->table.runs;
    tl_status status = TL_OK;
    for (uint64_t block = 0; block < layout->blocks && !status;) {
        struct piece piece = layout_block(layout, block, &source);
        tl_run run = {piece.address, piece.size, 0, 1};
        if (!layout->is_indexed && layout->step > 0) {
            uint64_t rest = source->first + (uint64_t)source->count - layout_number(layout, block);
            run.stride = source->stride * (uint64_t)layout->step;
            run.count = MIN((rest - 1) / (uint64_t)layout->step + 1, layout->blocks - block);
        }
        status = append(builder, piece.key, source->flags, &run);
        block += run.count;
    }
    return status;
}

tl_status tl_layout_join(tl_layout *const *layouts, size_t count, tl_layout **joined)
{
    REQUIRE(layouts && count && layouts[0] && joined);
    struct builder builder = {.owner = layout_peer(layouts[0]),
                              .table.lease = layouts[0]->table.lease};
    uint64_t blocks = 0;
    for (size_t i = 0; i < count; i++) {
        if ((blocks += tl_layout_blocks(layouts[i])) > TL_MAX_BLOCKS)
            return too_many_blocks();
    }
    builder.table.last_region = UINT64_MAX;
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && !status; i++) {
        if (!(status =
                  check_joinable(&builder, layouts[i], i) ?: append_layout(&builder, layouts[i])))
            builder.table.last_region =
                MIN(builder.table.last_region, layouts[i]->table.last_region);
    }
    return finish(&builder, status, joined);
}
