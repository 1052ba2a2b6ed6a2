#include "region/rebind.h"

static bool is_live(const struct region_table *regions, uint64_t key)
{
    const struct region *region = region_by_key(regions, key);
    return region && !region->is_gone;
}

size_t layout_rebind(const struct region_table *regions, const tl_layout *layout)
{
    const struct run_table *table = &layout->table;
    size_t changed = 0;
    for (struct run *run = table->runs; run < table->runs + table->count; run++) {
        if (!run->size || is_live(regions, run->key))
            continue;
        uint64_t extent = (run->count - 1) * run->stride + run->size;
        const struct region *region = region_substitute(
            regions, run->address, extent, TL_REGION_GPU(run->flags), table->last_region);
        if (region)
            run->key = region->key;
        changed += region != NULL;
    }
    return changed;
}

/* Neighbouring blocks were merged, so the piece may have to be split again. That makes no more
 * pieces than there were blocks, since each part takes the region that reaches farthest. */
static bool rebind_piece(const struct region_table *regions, struct pieces *pieces,
                         struct piece *piece, uint64_t last_region, int gpu)
{
    const struct region *region =
        region_substitute(regions, piece->address, piece->size, gpu, last_region);
    if (!region) {
        region = region_reaching_from(regions, piece->address, gpu, last_region);
        if (!region || pieces->count == MAX_PIECES)
            return false;
        memmove(piece + 1, piece, (size_t)(pieces->at + pieces->count++ - piece) * sizeof *piece);
        piece->size = region->address + region->size - piece->address;
        piece[1].address += piece->size;
        piece[1].size -= piece->size;
    }
    piece->key = region->key;
    return true;
}

bool pieces_rebind(const struct region_table *regions, struct pieces *pieces,
                   const tl_layout *layout, int gpu)
{
    if (!layout->table.last_region)
        return false;
    uint64_t live_key = 0;
    for (struct piece *piece = pieces->at; piece < pieces->at + pieces->count; piece++) {
        if (piece->key == live_key || is_live(regions, piece->key))
            live_key = piece->key;
        else if (!rebind_piece(regions, pieces, piece, layout->table.last_region, gpu))
            return false;
    }
    return true;
}
