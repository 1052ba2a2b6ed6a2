/* Reading a layout as a stream of bytes. Block numbers become addresses only here, a request's
 * worth at a time, which is why posting costs the same for any number of blocks. */
#include "layout/layout.h"

const struct run *run_table_search(const struct run_table *table, uint32_t number,
                                   const struct run *hint)
{
    if (table->blocks_per_run)
        return &table->runs[number / table->blocks_per_run];
    if (hint + 1 < table->runs + table->count && number - hint[1].first < hint[1].count)
        return hint + 1;
    const struct run *run = table->runs;
    for (size_t left = table->count; left > 1; left -= left / 2) {
        if (run[left / 2].first <= number)
            run += left / 2;
    }
    return run;
}

static bool is_in_several_places(const struct run_table *table)
{
    return table->has_gpu && (table->has_host || table->has_other_gpus);
}

int layout_gpu(const tl_layout *layout, struct cursor cursor)
{
    if (!is_in_several_places(&layout->table))
        return layout->table.has_gpu ? layout->table.gpu : -1;
    const struct run *run = layout->table.runs;
    while (!layout_block(layout, cursor.block, &run).size)
        cursor.block++;
    return TL_REGION_GPU(run->flags);
}

bool layout_is_in_one_place(const tl_layout *layout)
{
    if (!is_in_several_places(&layout->table) || !layout->bytes)
        return true;
    const struct run *run = layout->table.runs;
    int gpu = layout_gpu(layout, (struct cursor){0});
    for (uint64_t block = 0; block < layout->blocks; block++) {
        if (layout_block(layout, block, &run).size && TL_REGION_GPU(run->flags) != gpu)
            return false;
    }
    return true;
}

struct piece layout_peek(const tl_layout *layout, struct cursor cursor, const struct run **run)
{
    struct piece block = layout_block(layout, cursor.block, run);
    if (!layout->shape)
        return (struct piece){block.key, block.address + cursor.offset, block.size - cursor.offset};
    if (!layout->shape->bytes)
        return (struct piece){block.key, block.address, 0};
    block.address += layout->shape->offset;
    return grid_piece(&layout->shape->pieces, block, cursor.offset);
}

/* The bytes in so many pieces of one size, from `offset` on. */
static uint64_t span(uint64_t pieces, uint64_t size, uint64_t offset)
{
    return size > INT64_MAX / pieces ? UINT64_MAX : pieces * size - (offset ? offset % size : 0);
}

static inline uint64_t reach_within(const tl_layout *layout, struct cursor cursor, uint64_t bytes,
                                    size_t most_pieces)
{
    if (layout->block_size != MIXED_SIZES) {
        bytes = MIN(bytes, span(most_pieces, layout_piece_size(layout), cursor.offset));
        if (!is_in_several_places(&layout->table))
            return bytes;
    }
    const struct run *run = layout->table.runs;
    uint64_t reach = 0;
    int gpu = bytes ? layout_gpu(layout, cursor) : -1;
    for (size_t pieces = 0; pieces < most_pieces && reach < bytes; cursor.block++) {
        uint64_t size = layout_block(layout, cursor.block, &run).size;
        size = (layout->shape ? layout->block_size : size) - cursor.offset;
        if (size && TL_REGION_GPU(run->flags) != gpu)
            break;
        cursor.offset = 0;
        reach += size;
        pieces += size > 0;
    }
    return MIN(bytes, reach);
}

/* The owner splits each piece at multiples of the grain. Units that divide both are never split;
 * and whatever the alignment, n pieces of m grains in all become at most 2n + m. */
static uint64_t reach_in_lease(const tl_layout *layout, struct cursor cursor, uint64_t bytes)
{
    const size_t few = MAX_PIECES / 4;
    const struct lease_terms *lease = &layout->table.lease;
    uint64_t unit = common_divisor(lease->alignment, layout->shape ? layout->shape->alignment : 0);
    uint64_t aligned = MIN(bytes, span(MAX_PIECES, unit, cursor.offset));
    uint64_t ragged = reach_within(layout, cursor, MIN(bytes, span(few, lease->grain, 0)), few);
    return MAX(aligned, ragged);
}

uint64_t layout_reach(const tl_layout *layout, struct cursor cursor, uint64_t bytes)
{
    return layout_is_leased(layout) ? reach_in_lease(layout, cursor, bytes)
                                    : reach_within(layout, cursor, bytes, MAX_PIECES);
}

void layout_skip(const tl_layout *layout, struct cursor *cursor, uint64_t bytes)
{
    if (!bytes)
        return;
    uint64_t size = layout->block_size;
    cursor->offset += bytes;
    if (size != MIXED_SIZES) {
        cursor->block += cursor->offset / size;
        cursor->offset %= size;
        return;
    }
    const struct run *run = layout->table.runs;
    while (cursor->offset &&
           cursor->offset >= (size = layout_block(layout, cursor->block, &run).size)) {
        cursor->offset -= size;
        cursor->block++;
    }
}

static void append_blocks(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                          struct pieces *pieces)
{
    const struct run *run = layout->table.runs;
    struct cursor at = *cursor;
    struct piece *next = pieces->at + pieces->count;
    while (bytes) {
        struct piece piece = layout_block(layout, at.block, &run);
        piece.address += at.offset;
        piece.size -= at.offset;
        if (piece.size > bytes) {
            piece.size = bytes;
            at.offset += bytes;
        } else {
            at = (struct cursor){.block = at.block + 1};
        }
        bytes -= piece.size;
        if (next > pieces->at && piece_continues(next - 1, &piece))
            next[-1].size += piece.size;
        else if (piece.size)
            *next++ = piece;
    }
    pieces->count = (size_t)(next - pieces->at);
    *cursor = at;
}

/* `grid` is one of the shape's. */
static void append_grids(const tl_layout *layout, const struct grid *grid, struct cursor *cursor,
                         uint64_t bytes, struct pieces *pieces)
{
    const struct run *run = layout->table.runs;
    while (bytes) {
        struct piece origin = layout_block(layout, cursor->block, &run);
        origin.address += layout->shape->offset;
        origin.size = MIN(bytes, layout->block_size - cursor->offset);
        grid_list(grid, origin, cursor->offset, pieces);
        layout_pass(layout, cursor, origin);
        bytes -= origin.size;
    }
}

static void merge_neighbours(struct pieces *pieces, size_t first)
{
    struct piece *last = pieces->at + first;
    for (const struct piece *piece = last + 1; piece < pieces->at + pieces->count; piece++) {
        if (piece_continues(last, piece))
            last->size += piece->size;
        else
            *++last = *piece;
    }
    pieces->count = (size_t)(last + 1 - pieces->at);
}

void layout_append(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                   struct pieces *pieces)
{
    if (!layout->shape) {
        append_blocks(layout, cursor, bytes, pieces);
        return;
    }
    size_t first = pieces->count;
    append_grids(layout, &layout->shape->pieces, cursor, bytes, pieces);
    if (bytes && layout->shape->has_neighbours)
        merge_neighbours(pieces, first);
}

void layout_walk(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                 struct pieces *pieces)
{
    pieces->count = 0;
    pieces->bytes = bytes;
    layout_append(layout, cursor, bytes, pieces);
}

void layout_walk_tiles(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                       struct tiling *tiling, struct pieces *tiles)
{
    const struct shape *shape = layout->shape;
    tiling->size = shape->tile.size;
    tiling->rank = shape->tile.rank;
    memcpy(tiling->axes, shape->tile.axes, tiling->rank * sizeof *tiling->axes);
    tiling->start = cursor->offset % shape->tiles.size;
    tiles->count = 0;
    tiles->bytes = bytes;
    append_grids(layout, &shape->tiles, cursor, bytes, tiles);
    tiles->at[0].address -= tiling->start;
}

uint64_t layout_reach_in_tiles(const tl_layout *layout, struct cursor cursor, uint64_t bytes)
{
    return MIN(MIN(bytes, STAGING_BYTES),
               span(MAX_PIECES, layout->shape->tiles.size, cursor.offset));
}
