/* A small read that the store has in memory is made by the thread that posts it. Waking a worker
 * would cost more than the copy, and on busy cores a time slice. */
#include "exec/store/store.h"

/* A post stays about as short as a wake-up, and larger reads gain from several workers. */
#define MOST_BYTES (128 * KIB)
#define MOST_PIECES 32

static bool list_pieces(const tl_layout *layout, struct pieces *pieces)
{
    struct cursor cursor = {0};
    if (layout_reach(layout, cursor, layout->bytes) < layout->bytes)
        return false;
    layout_walk(layout, &cursor, layout->bytes, pieces);
    return pieces->count <= MOST_PIECES;
}

/* False if a piece's item is gone, uncached or replaced, and so needs a worker. */
static bool add_extents(const struct store *store, struct store_batch *batch,
                        const struct pieces *pieces)
{
    for (const struct piece *piece = pieces->at; piece < pieces->at + pieces->count; piece++) {
        const struct region *region = region_by_key(store->peer->regions, piece->key);
        if (!region || !region->item->is_cached || item_is_replaced(region->item))
            return false;
        batch_add_extent(batch, region->item, piece->address, piece->size);
    }
    return true;
}

/* Drops the lock meanwhile. */
static bool read_batch(struct store *store, struct store_batch *batch)
{
    batch_assign_parts(batch);
    store->callers++;
    access_enter(batch->accesses[0]);
    context_unlock(store->context);
    bool is_done = store->backend->read_cached(batch->extents, batch->count);
    context_lock(store->context);
    access_leave(batch->accesses[0]);
    store->callers--;
    return is_done;
}

bool store_read_cached(struct store *store, tl_transfer *transfer)
{
    uint64_t bytes = transfer->info.bytes;
    if (transfer->kind != TRANSFER_READ || !bytes || bytes > MOST_BYTES ||
        !store->backend->read_cached || transfer->local->table.has_gpu)
        return false;
    struct access access, *accesses = &access;
    memset(&access, 0, offsetof(struct access, pieces));
    tl_extent extents[MOST_PIECES];
    struct item *items[MOST_PIECES];
    struct iovec parts[2 * MOST_PIECES];
    struct store_batch batch = {extents, items, .gpu = -1, .accesses = &accesses, .parts = parts};
    bool is_done = false;
    if (list_pieces(transfer->remote, &access.pieces) &&
        add_extents(store, &batch, &access.pieces) &&
        list_pieces(transfer->local, &access.pieces)) {
        batch.access_count = 1;
        store->access_count++;
        /* A fault in a mapping of a file may wait for its disk. */
        is_done = transfer_open(transfer, &access, ACCESS_WRITE) && !access.vector.is_file_backed &&
                  read_batch(store, &batch);
        transfer = batch_transfer(&batch);
    }
    batch_clear(store, &batch);
    if (transfer && is_done) {
        transfer_issued(transfer, bytes, true);
        transfer_advance(transfer, bytes);
    }
    return is_done || !transfer;
}
