/* Blocks that were named by address belong to no region in particular. When the one that was picked
 * for them goes, another that covers them takes its place. It must have been known when the layout
 * was made, because memory that is registered later at the same address holds something else. */
#include "transfer/transfer.h"

/* Another transfer may have rebound the layout first. The bound is for a peer that makes keys up.
 */
#define MOST_RETRIES 4

static const struct region *substitute(const tl_layout *layout, uint64_t address, uint64_t size,
                                       int gpu)
{
    return region_substitute(layout->owner->regions, address, size, gpu, layout->table.last_region);
}

static bool is_live(const tl_layout *layout, uint64_t key)
{
    const struct region *region = region_by_key(layout->owner->regions, key);
    return region && !region->is_gone;
}

/* Changes the runs in place, for every layout that views them. Gives how many it changed. */
static size_t rebind_runs(const tl_layout *layout)
{
    size_t changed = 0;
    for (struct run *run = layout->table.runs; run < layout->table.runs + layout->table.count;
         run++) {
        if (!run->size || is_live(layout, run->key))
            continue;
        uint64_t extent = (run->count - 1) * run->stride + run->size;
        const struct region *region =
            substitute(layout, run->address, extent, TL_REGION_GPU(run->flags));
        if (region)
            run->key = region->key;
        changed += region != NULL;
    }
    return changed;
}

static bool names_key(const tl_layout *layout, uint64_t key)
{
    for (size_t i = 0; i < layout->table.count; i++) {
        if (layout->table.runs[i].key == key)
            return true;
    }
    return false;
}

bool transfer_rebind(tl_transfer *transfer, uint64_t key)
{
    const tl_layout *remote = transfer->remote;
    struct region *region = region_by_key(&transfer->peer->loaded, key);
    bool is_news = region && !region->is_gone;
    if (region)
        region->is_gone = true;
    if (!remote->table.last_region)
        return false;
    bool has_changed = rebind_runs(remote);
    /* What is left are runs that only several regions cover between them, if any do. */
    transfer->rebinds_pieces |= names_key(remote, key);
    return transfer->starts_over || has_changed || is_news ||
           transfer->retries_after_rebinding++ < MOST_RETRIES;
}

/* Neighbours were merged, so the piece may have to part again. It makes no more pieces than it has
 * blocks, since each part takes the region that reaches farthest. */
static bool rebind_piece(struct pieces *pieces, struct piece *piece, const tl_layout *layout,
                         int gpu)
{
    const struct region *region = substitute(layout, piece->address, piece->size, gpu);
    if (!region) {
        region = region_reaching_from(layout->owner->regions, piece->address, gpu,
                                      layout->table.last_region);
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

bool pieces_rebind(struct pieces *pieces, const tl_layout *layout, int gpu)
{
    if (!layout->table.last_region)
        return false;
    uint64_t live_key = 0;
    for (struct piece *piece = pieces->at; piece < pieces->at + pieces->count; piece++) {
        if (piece->key == live_key || is_live(layout, piece->key))
            live_key = piece->key;
        else if (!rebind_piece(pieces, piece, layout, gpu))
            return false;
    }
    return true;
}

void transfer_encode_remote(const tl_transfer *transfer, struct cursor *cursor, uint64_t bytes,
                            struct pieces *scratch, uint8_t **next)
{
    if (!transfer->rebinds_pieces || !bytes) {
        layout_encode(transfer->remote, cursor, bytes, scratch, next);
        return;
    }
    int gpu = layout_gpu(transfer->remote, *cursor);
    layout_walk(transfer->remote, cursor, bytes, scratch);
    pieces_rebind(scratch, transfer->remote, gpu);
    pieces_encode(next, scratch);
}
