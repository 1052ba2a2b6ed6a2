/* Finding rows in a read: pieces of one size at one stride, which become a single extent. */
#include "exec/store/store.h"

#define LEAST_ROWS 64 /* fewer cost less one by one than mapping them does */
/* A store may pay for the gaps between rows too, so wider ones must be a good part of them. */
#define ANY_ROW_STRIDE (16 * KIB)
#define MOST_STRIDE (256 * KIB)
#define MOST_STRIDE_IN_ROWS 8
/* So that a transfer of a few batches still keeps several workers equally busy. */
#define SHARES 4
#define LEAST_SHARE (8 * MIB) /* of the file */

static bool is_dense(uint64_t row_size, uint64_t stride)
{
    return stride > row_size && stride <= MOST_STRIDE &&
           (stride <= ANY_ROW_STRIDE || stride <= MOST_STRIDE_IN_ROWS * row_size);
}

/* Lists pieces in bulk, which costs a tenth of peeking at each. */
static uint64_t count_rows(const tl_layout *layout, struct cursor cursor, struct piece next,
                           uint64_t stride, uint64_t most)
{
    struct pieces pieces;
    uint64_t rows = 0;
    while (rows < most) {
        uint64_t bytes = MIN(most - rows, rows ? MAX_PIECES : LEAST_ROWS) * next.size;
        layout_walk(layout, &cursor, layout_reach(layout, cursor, bytes), &pieces);
        for (size_t i = 0; i < pieces.count; i++, rows++, next.address += stride) {
            if (memcmp(&pieces.at[i], &next, sizeof next) != 0)
                return rows;
        }
    }
    return rows;
}

bool batch_take_rows(struct store_batch *batch, tl_transfer *transfer, struct item *item,
                     struct piece first, uint64_t most_bytes)
{
    const tl_layout *remote = transfer->remote;
    uint64_t most = MIN(most_bytes, transfer->bytes_unsent) / first.size;
    if (most < LEAST_ROWS)
        return false;
    struct cursor second = transfer->remote_cursor;
    const struct run *run = remote->table.runs;
    layout_pass(remote, &second, first);
    uint64_t stride = layout_peek(remote, second, &run).address - first.address;
    if (!is_dense(first.size, stride))
        return false;
    uint64_t share = MAX(transfer->info.bytes / first.size / SHARES, LEAST_SHARE / stride);
    most = MIN(most, MIN(MAX(share, LEAST_ROWS), TL_MAX_ROW_SPAN / stride));
    uint64_t rows = count_rows(remote, transfer->remote_cursor, first, stride, most);
    if (rows < LEAST_ROWS)
        return false;
    batch_add_extent(batch, item, first.address, rows * first.size);
    batch->extents->row_size = first.size;
    batch->extents->stride = stride;
    layout_skip(remote, &transfer->remote_cursor, batch->bytes);
    return true;
}
