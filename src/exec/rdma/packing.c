/* A NIC pays for each operation, and the lanes, which pack blocks, for each byte. Which is faster
 * for small scattered blocks depends on both networks, so each link times both and goes by that. */
#include "exec/rdma/link.h"

#define SAMPLE_BLOCKS 64
#define LARGEST_PACKED (4 * KIB)
#define FIRST_TRIALS 4
#define TRIAL_EVERY 64
#define FADING 0.9

static uint64_t pieces_in(const tl_layout *layout)
{
    return layout->shape && layout->bytes ? layout->bytes / layout_piece_size(layout)
                                          : layout->blocks;
}

static uint64_t count_pieces(const tl_layout *layout, uint64_t bytes)
{
    struct pieces pieces;
    layout_walk(layout, &(struct cursor){0}, bytes, &pieces);
    return pieces.count;
}

/* By the size of its first pieces: below 256 bytes, 1 KiB or 4 KiB. NULL for any other. */
static struct trials *trials_of(struct rdma_link *link, const tl_transfer *transfer)
{
    uint64_t blocks = MAX(pieces_in(transfer->local), pieces_in(transfer->remote));
    if (blocks < SAMPLE_BLOCKS || transfer->info.bytes / blocks >= LARGEST_PACKED)
        return NULL;
    uint64_t bytes = MIN(transfer->info.bytes, SAMPLE_BLOCKS * (transfer->info.bytes / blocks + 1));
    bytes = layout_reach(transfer->local, (struct cursor){0}, bytes);
    bytes = layout_reach(transfer->remote, (struct cursor){0}, bytes);
    uint64_t pieces =
        MAX(count_pieces(transfer->local, bytes), count_pieces(transfer->remote, bytes));
    if (pieces < SAMPLE_BLOCKS / 8 || bytes / pieces >= LARGEST_PACKED)
        return NULL;
    return &link->trials[(bytes / pieces >= 256) + (bytes / pieces >= KIB)];
}

bool link_prefers_packing(struct rdma_link *link, const tl_transfer *transfer)
{
    struct trials *trials = trials_of(link, transfer);
    if (!trials)
        return false;
    unsigned number = trials->transfers++;
    if (number < FIRST_TRIALS)
        return number % 2 == 0;
    return (trials->rates[1] >= trials->rates[0]) != (number % TRIAL_EVERY == 0);
}

/* The best recent rate counts: a slow one may have waited in a queue, or for a connection. */
void link_record_rate(struct rdma_link *link, const tl_transfer *transfer)
{
    struct trials *trials = link->is_strict ? NULL : trials_of(link, transfer);
    if (!trials)
        return;
    double *rate = &trials->rates[transfer->info.transport != rdma_names[link->rdma->library]];
    int64_t duration = MAX(clock_now() - transfer->info.posted_at, 1);
    *rate = MAX(*rate * FADING, (double)transfer->info.bytes / (double)duration);
}
