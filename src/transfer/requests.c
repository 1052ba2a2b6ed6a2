/* Splitting a transfer into requests, and opening its local memory for them. */
#include "region/rebind.h"
#include "transfer/executor.h"

/* A destination of this size is seldom in the cache, and is written faster around it. */
#define UNCACHED_BYTES (256 * KIB)

struct returned {
    struct returned *next;
    struct byte_range range;
    uint64_t bytes_after; /* a skipped range's: what was left at the cursors behind it */
};

void transfer_issued(tl_transfer *transfer, uint64_t bytes, bool was_last)
{
    assert(transfer_is_active(transfer) && bytes <= transfer->bytes_at_cursors);
    transfer_note_moving(transfer);
    transfer->bytes_unsent -= bytes;
    transfer->bytes_at_cursors -= bytes;
    transfer->unanswered++;
    transfer_use_turn(transfer, bytes);
    if (was_last)
        transfer_dequeue(transfer);
}

struct byte_range transfer_seek(tl_transfer *transfer)
{
    struct returned *returned = transfer->returned;
    if (returned && !transfer->bytes_at_cursors) {
        transfer->local_cursor = returned->range.local;
        transfer->remote_cursor = returned->range.remote;
        transfer->bytes_at_cursors = returned->range.bytes;
        transfer->returned = returned->next;
        free(returned);
    }
    return (struct byte_range){transfer->local_cursor, transfer->remote_cursor};
}

tl_status transfer_take_back(tl_transfer *transfer, struct byte_range range)
{
    if (range.bytes) {
        struct returned *returned = malloc(sizeof *returned);
        if (!returned)
            return FAIL_NO_MEMORY("resuming it");
        *returned = (struct returned){transfer->returned, range};
        transfer->returned = returned;
    }
    transfer->bytes_unsent += range.bytes;
    transfer->unanswered--;
    return TL_OK;
}

tl_status transfer_skip(tl_transfer *transfer, struct byte_range range)
{
    struct returned *last = transfer->returned;
    if (last && last->bytes_after == transfer->bytes_at_cursors) {
        last->range.bytes += range.bytes;
    } else {
        if (!(last = malloc(sizeof *last)))
            return FAIL_NO_MEMORY("splitting it");
        *last = (struct returned){transfer->returned, range};
        transfer->returned = last;
    }
    last->bytes_after = transfer->bytes_at_cursors -= range.bytes;
    return TL_OK;
}

static uint64_t split(tl_transfer *transfer, uint64_t limit, bool tiles_local, bool tiles_remote)
{
    uint64_t bytes = MIN(transfer->bytes_at_cursors, limit);
    bytes = (tiles_local ? layout_reach_in_tiles : layout_reach)(transfer->local,
                                                                 transfer->local_cursor, bytes);
    bytes = (tiles_remote ? layout_reach_in_tiles : layout_reach)(transfer->remote,
                                                                  transfer->remote_cursor, bytes);
    transfer_issued(transfer, bytes, bytes == transfer->bytes_unsent);
    return bytes;
}

uint64_t transfer_split(tl_transfer *transfer, uint64_t limit)
{
    return split(transfer, limit, false, false);
}

uint64_t transfer_split_tiled(tl_transfer *transfer, uint64_t limit)
{
    return split(transfer, limit, transfer_tiles(transfer, transfer->local),
                 transfer_tiles(transfer, transfer->remote));
}

void transfer_rewind(tl_transfer *transfer)
{
    for (struct returned *returned; (returned = transfer->returned); free(returned))
        transfer->returned = returned->next;
    transfer->local_cursor = transfer->remote_cursor = (struct cursor){0};
    transfer->bytes_unsent = transfer->bytes_at_cursors = transfer->info.bytes;
    transfer->unanswered = 0;
    transfer->has_read_by_map = false;
}

bool transfer_open(tl_transfer *transfer, struct access *access, unsigned mode)
{
    bool is_copy_destination = transfer->kind == TRANSFER_COPY && (mode & ACCESS_WRITE);
    access->layout = is_copy_destination ? transfer->remote : transfer->local;
    return access_open(transfer->peer->registry, access, mode, &transfer->memory);
}

bool transfer_open_next(tl_transfer *transfer, struct access *access, unsigned mode,
                        const tl_layout *side, struct cursor *cursor, uint64_t bytes)
{
    if (transfer_tiles(transfer, side)) {
        layout_walk_tiles(side, cursor, bytes, &access->tiling, &access->pieces);
        mode |= ACCESS_TILED;
    } else {
        layout_walk(side, cursor, bytes, &access->pieces);
    }
    bool is_bulk = transfer->info.bytes >= (mode & ACCESS_WRITE ? UNCACHED_BYTES : BULK_BYTES);
    return transfer_open(transfer, access, mode | (is_bulk ? ACCESS_BULK : 0));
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
    pieces_rebind(transfer->peer->regions, scratch, transfer->remote, gpu);
    pieces_encode(next, scratch);
}
