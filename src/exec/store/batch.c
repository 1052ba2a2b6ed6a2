/* Splitting a transfer into batches. Neighbouring blocks of one item become one extent, however the
 * local memory behind them is scattered. An atomic item's parts each get a batch to themselves. */
#include "exec/store/store.h"
#include "platform/vector.h"

#include <inttypes.h>

#define GPU_ACCESS_BYTES (64 * MIB) /* so that one job can list it */
/* Listing a piece of memory takes some 80 bytes. A part of an atomic item cannot be split. */
#define BATCH_PIECES 16384
#define MOST_PART_PIECES 524288

/* How many bytes, up to `limit`, the transfer's next `count` pieces of memory hold. At the end of
 * the transfer, it may be more than there are. */
static uint64_t bytes_of_pieces(const tl_transfer *transfer, uint64_t count, uint64_t limit)
{
    const tl_layout *local = transfer->local;
    uint64_t size = layout_piece_size(local), bytes = 0;
    if (size != MIXED_SIZES)
        return size && size < limit / count ? size * count : limit;
    const struct run *run = local->table.runs;
    for (struct cursor at = transfer->local_cursor; at.block < local->blocks && bytes < limit;) {
        struct piece piece = layout_peek(local, at, &run);
        if (piece.size && !count--)
            return bytes;
        bytes += piece.size;
        layout_pass(local, &at, piece);
    }
    return limit;
}

/* Moves past up to `limit` bytes that continue at `start`, and returns how many there were. */
static uint64_t take_contiguous(const tl_layout *layout, struct cursor *cursor, struct piece start,
                                uint64_t limit, const struct run **run)
{
    uint64_t taken = 0;
    while (cursor->block < layout->blocks) {
        struct piece piece = layout_peek(layout, *cursor, run);
        if (piece.key != start.key || piece.address != start.address + taken)
            break;
        if (piece.size > limit - taken) {
            cursor->offset += limit - taken;
            return limit;
        }
        taken += piece.size;
        layout_pass(layout, cursor, piece);
    }
    return taken;
}

struct draft *draft_in_progress(const struct store *store, const tl_transfer *transfer)
{
    struct draft *draft;
    DL_FOREACH (store->drafts, draft) {
        if (draft->transfer == transfer && draft->bytes_issued < draft->size)
            break;
    }
    return draft;
}

static tl_status start_draft(struct store *store, tl_transfer *transfer,
                             const struct region *region, struct piece first, struct draft **result)
{
    struct cursor cursor = transfer->remote_cursor;
    const struct run *run = transfer->remote->table.runs;
    if (first.address ||
        take_contiguous(transfer->remote, &cursor, first, UINT64_MAX, &run) != region->size)
        return FAIL(TL_ERR_RANGE,
                    "'%s' is written whole, so the blocks must cover its %" PRIu64
                    " bytes in order",
                    region->label, region->size);
    struct draft *draft = malloc(sizeof *draft);
    if (!draft)
        return FAIL_NO_MEMORY("a write");
    const tl_store_traits *traits = &store->traits;
    uint64_t least = traits->most_parts ? (region->size / traits->most_parts / MIB + 1) * MIB : 0;
    *draft = (struct draft){.item = region->item,
                            .transfer = transfer,
                            .size = region->size,
                            .part_size = MAX(traits->batch_bytes, least)};
    region->item->users++;
    DL_APPEND(store->drafts, draft);
    *result = draft;
    return TL_OK;
}

static tl_status add_part(struct store *store, struct store_batch *batch, tl_transfer *transfer,
                          const struct region *region, struct piece first)
{
    struct draft *draft = draft_in_progress(store, transfer);
    tl_status status = draft ? TL_OK : start_draft(store, transfer, region, first, &draft);
    if (status)
        return status;
    uint64_t whole = MIN(draft->part_size, draft->size - draft->bytes_issued);
    if (bytes_of_pieces(transfer, MOST_PART_PIECES, whole) < whole)
        return FAIL(TL_ERR_LIMIT,
                    "'%s' is written in parts of %" PRIu64
                    " bytes, and one would come from more than %d pieces of memory; copy them "
                    "into a buffer first",
                    region->label, draft->part_size, MOST_PART_PIECES);
    const struct run *run = transfer->remote->table.runs;
    uint64_t size =
        take_contiguous(transfer->remote, &transfer->remote_cursor, first, draft->part_size, &run);
    batch_add_extent(batch, draft->item, first.address, size);
    draft->bytes_issued += size;
    draft->workers++;
    batch->draft = draft;
    return TL_OK;
}

static bool is_full(const struct store_batch *batch, const tl_store_traits *traits, bool is_sorted)
{
    if (!is_sorted)
        return batch->count >= traits->batch_extents || batch->bytes >= traits->batch_bytes;
    bool gains_by_order = batch->bytes < batch->count * SORTED_EXTENT_BYTES;
    return batch->count >= SORTED_BATCH_EXTENTS ||
           batch->bytes >= (gains_by_order ? SORTED_BATCH_BYTES : traits->batch_bytes);
}

/* TL_PENDING if the transfer has been parked or has changed its queue instead. */
static tl_status add_extents(struct store *store, const struct disk *disk,
                             struct store_batch *batch, tl_transfer *transfer)
{
    const tl_layout *remote = transfer->remote;
    const struct run *run = remote->table.runs;
    struct cursor *cursor = &transfer->remote_cursor;
    const struct region *region = NULL;
    const tl_store_traits *traits = &store->traits;
    bool is_sorted = false, may_wait = store_has_blockers(store);
    uint64_t most =
        bytes_of_pieces(transfer, BATCH_PIECES, traits->batch_bytes + SORTED_BATCH_BYTES);
    while (cursor->block < remote->blocks && batch->bytes < most &&
           !is_full(batch, traits, is_sorted)) {
        struct piece piece = layout_peek(remote, *cursor, &run);
        if (!piece.key) {
            cursor->block++;
            continue;
        }
        bool is_new = !region || region->key != piece.key;
        if (is_new)
            region = region_by_key(store->peer->regions, piece.key);
        if (!region)
            return FAIL(TL_ERR_STALE, "the item of block %" PRIu64 " was deregistered",
                        cursor->block);
        struct item *item = region->item;
        /* A call that hangs on one disk must not hold a slot of another. */
        if (item->disk != disk && disk != &store->any_disk) {
            store_enqueue(store, transfer, true);
            return batch->count ? TL_OK : TL_PENDING;
        }
        if (may_wait && is_new && store_must_wait(store, transfer, item))
            return batch->count ? TL_OK : store_park(store, transfer, item);
        if (batch->is_write && item->is_atomic && (piece.size || !region->size))
            return batch->count ? TL_OK : add_part(store, batch, transfer, region, piece);
        const struct item *first = batch->count ? batch->items[0] : item;
        bool goes_alone = batch->is_write && (item->writes_in_turn || first->writes_in_turn);
        if (goes_alone && item != first)
            break;
        if (!piece.size) {
            cursor->block++;
            continue;
        }
        if (!batch->count && !batch->is_write && item->is_cached &&
            !transfer->local->table.has_gpu &&
            batch_take_rows(batch, transfer, item, piece, MIN(traits->batch_bytes, most)))
            break;
        is_sorted = goes_alone && !transfer->local->table.has_gpu;
        uint64_t room =
            MIN(traits->batch_bytes - (is_sorted ? 0 : batch->bytes), most - batch->bytes);
        batch_add_extent(batch, item, piece.address,
                         take_contiguous(remote, cursor, piece, room, &run));
    }
    bool is_empty = !batch->count && !transfer->info.bytes;
    if (may_wait && is_empty && store_must_wait(store, transfer, NULL))
        return store_park(store, transfer, NULL);
    return TL_OK;
}

/* Makes room for one more access. */
static bool grow(struct store_batch *batch)
{
    if (batch->access_count < batch->access_capacity)
        return true;
    size_t count = batch->access_capacity + 1;
    struct access **accesses = realloc(batch->accesses, count * sizeof(struct access *));
    if (!accesses)
        return false;
    batch->accesses = accesses;
    accesses[count - 1] = calloc(1, sizeof(struct access));
    batch->access_capacity += accesses[count - 1] != NULL;
    return accesses[count - 1];
}

/* TL_PENDING if an access has failed the transfer. */
static tl_status open_accesses(struct store_batch *batch, tl_transfer *transfer)
{
    uint64_t left = batch->bytes;
    do {
        if (!grow(batch))
            return FAIL_NO_MEMORY("a batch");
        struct access *access = batch->accesses[batch->access_count++];
        bool is_on_gpu = left && layout_gpu(transfer->local, transfer->local_cursor) >= 0;
        uint64_t bytes = layout_reach(transfer->local, transfer->local_cursor,
                                      is_on_gpu ? MIN(left, GPU_ACCESS_BYTES) : left);
        layout_walk(transfer->local, &transfer->local_cursor, bytes, &access->pieces);
        unsigned mode = (batch->is_write ? 0 : ACCESS_WRITE) | (is_on_gpu ? ACCESS_GPU : 0);
        if (!transfer_open(transfer, access, mode))
            return TL_PENDING;
        left -= bytes;
    } while (left);
    return TL_OK;
}

/* The list can be large enough to be a mapping of its own, so this drops the lock to replace it. */
static tl_status reserve_parts(struct context *context, struct store_batch *batch)
{
    size_t most = batch->access_count * MAX_PIECES + batch->count;
    if (most <= batch->part_capacity)
        return TL_OK;
    context_unlock(context);
    free(batch->parts);
    batch->parts = malloc(most * sizeof *batch->parts);
    batch->part_capacity = batch->parts ? most : 0;
    context_lock(context);
    return batch->parts ? TL_OK : FAIL_NO_MEMORY("a batch");
}

void batch_assign_parts(struct store_batch *batch)
{
    struct iovec *next = batch->parts;
    struct access **access = batch->accesses;
    for (tl_extent *extent = batch->extents; extent < batch->extents + batch->count; extent++) {
        extent->parts = next;
        extent->gpu = batch->gpu;
        for (uint64_t left = extent->size; left; left -= next++->iov_len) {
            access += !(*access)->vector.bytes;
            tl_vector *memory = &(*access)->vector;
            extent->is_file_backed |= memory->is_file_backed;
            *next = (struct iovec){memory->next->iov_base, MIN(memory->next->iov_len, left)};
            vector_consume(memory, next->iov_len);
        }
        extent->part_count = (size_t)(next - extent->parts);
    }
}

bool batch_take(struct store *store, const struct store_queue *queue, struct store_batch *batch)
{
    tl_transfer *transfer = queue->transfers;
    batch->is_write = transfer->kind == TRANSFER_WRITE;
    batch->gpu = -1;
    tl_status status = add_extents(store, queue->disk, batch, transfer);
    if (!status) {
        transfer_issued(transfer, batch->bytes,
                        transfer->remote_cursor.block == transfer->remote->blocks);
        status = open_accesses(batch, transfer);
        store->access_count += batch->access_count;
    }
    if (!status) {
        store_wake_next(store);
        status = batch_stage(store, batch) ?: reserve_parts(store->context, batch);
        if (!(transfer = batch_transfer(batch)))
            return false;
    }
    if (!status)
        batch_assign_parts(batch);
    if (status < 0 && transfer)
        transfer_fail(transfer, status, "%s", tl_last_error());
    return !status;
}

static void free_lists(struct store_batch *batch)
{
    while (batch->access_capacity)
        free(batch->accesses[--batch->access_capacity]);
    free(batch->parts);
    batch->parts = NULL;
    batch->part_capacity = 0;
}

void batch_clear(struct store *store, struct store_batch *batch)
{
    for (size_t i = 0; i < batch->access_count; i++)
        access_close(batch->accesses[i]);
    for (size_t i = 0; i < batch->count; i++)
        batch->items[i]->users--;
    if (batch->draft)
        batch->draft->workers--;
    store->access_count -= batch->access_count;
    batch->access_count = batch->count = batch->bytes = 0;
    batch->draft = NULL;
    batch->has_replaced_item = batch->may_land = false;
    if (batch->is_fence) {
        batch->is_fence = false;
        store->fences--;
        stores_unpark(store->stores);
    }
    if (batch->stage)
        LL_PREPEND(store->spare_stages, batch->stage);
    batch->stage = NULL;
    progress_wake_waiters(&store->context->progress);
}

void batch_trim(struct store *store, struct store_batch *batch)
{
    if (batch->access_capacity <= BATCH_PIECES / MAX_PIECES + 1)
        return;
    context_unlock(store->context);
    free_lists(batch);
    context_lock(store->context);
}

void batch_free(struct store_batch *batch)
{
    free_lists(batch);
    free(batch->accesses);
    free(batch->extents);
    free(batch->items);
}
