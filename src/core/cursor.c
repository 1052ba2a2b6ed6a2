/* Reading a layout as a stream of bytes. Block numbers become addresses only here, a request's
 * worth at a time, which is why posting costs the same for any number of blocks. */
#include "core/layout.h"
#include "platform/util.h"

const struct run *run_table_search(const struct run_table *table, uint32_t number,
                                   const struct run *near)
{
    if (table->blocks_per_run)
        return &table->runs[number / table->blocks_per_run];
    if (near + 1 < table->runs + table->count && number - near[1].first < near[1].count)
        return near + 1;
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

uint64_t layout_reach(const tl_layout *layout, struct cursor cursor, uint64_t bytes)
{
    uint64_t size = layout->table.block_size;
    if (size != MIXED_SIZES && !is_in_several_places(&layout->table))
        return size > UINT32_MAX ? bytes : MIN(bytes, MAX_PIECES * size - cursor.offset);
    const struct run *run = layout->table.runs;
    uint64_t reach = 0;
    int gpu = bytes ? layout_gpu(layout, cursor) : -1;
    for (size_t pieces = 0; pieces < MAX_PIECES && reach < bytes; cursor.block++) {
        size = layout_block(layout, cursor.block, &run).size - cursor.offset;
        if (size && TL_REGION_GPU(run->flags) != gpu)
            break;
        cursor.offset = 0;
        reach += size;
        pieces += size > 0;
    }
    return MIN(bytes, reach);
}

void layout_skip(const tl_layout *layout, struct cursor *cursor, uint64_t bytes)
{
    if (!bytes)
        return;
    uint64_t size = layout->table.block_size;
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

void layout_walk(const tl_layout *layout, struct cursor *cursor, uint64_t bytes,
                 struct pieces *pieces)
{
    const struct run *run = layout->table.runs;
    struct cursor at = *cursor;
    struct piece *next = pieces->at;
    pieces->bytes = bytes;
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
        if (next > pieces->at && next[-1].address + next[-1].size == piece.address &&
            next[-1].key == piece.key)
            next[-1].size += piece.size;
        else if (piece.size)
            *next++ = piece;
    }
    pieces->count = (size_t)(next - pieces->at);
    *cursor = at;
}
