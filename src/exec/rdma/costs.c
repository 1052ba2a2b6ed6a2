/* Which path a transfer's pieces take. The direct one pays for each operation, and the packed one
 * for each byte and for the target's attention. Where they break even depends on the NIC, the
 * library and both processors, so the agent times both for each class of transfers, and goes by
 * that. */
#include "exec/rdma/link.h"

/* A transfer of at most this many pieces and bytes is bound by latency. It has a class of its own,
 * and the others go by the mean size of their pieces, in steps of four. */
#define FEW_PIECES 16
#define FEW_BYTES (64 * KIB)
#define FEW_CLASS 0
#define LEAST_DIRECT (2 * KIB)
#define LARGE_CLASS TRIAL_CLASSES      /* always direct */
#define TINY_CLASS (TRIAL_CLASSES + 1) /* always packed */

#define SAMPLE_PIECES 64
#define FIRST_TRIALS 4
#define TRIAL_EVERY 64
#define FADING 0.9
/* Packing takes both hosts' processors from the model, so beside a NIC it has to win clearly. */
#define PACKING_HANDICAP 1.25

static unsigned class_of_size(uint64_t mean_size)
{
    if (mean_size < LEAST_DIRECT)
        return TINY_CLASS;
    unsigned log2 = 63 - (unsigned)__builtin_clzll(mean_size / LEAST_DIRECT);
    return MIN(1 + log2 / 2, LARGE_CLASS);
}

static uint64_t pieces_in(const tl_layout *layout)
{
    if (layout_is_leased(layout) && layout->table.lease.grain)
        return MAX(layout->blocks, layout->bytes / layout->table.lease.grain);
    return layout->shape && layout->bytes ? layout->bytes / layout_piece_size(layout)
                                          : layout->blocks;
}

static uint64_t count_pieces(const tl_layout *layout, uint64_t bytes)
{
    struct pieces pieces;
    layout_walk(layout, &(struct cursor){0}, bytes, &pieces);
    return pieces.count;
}

/* Neighbouring blocks merge, so the first pieces say more than the size of a block does. */
static unsigned class_of(const tl_transfer *transfer)
{
    uint64_t pieces = MAX(pieces_in(transfer->local), pieces_in(transfer->remote));
    uint64_t bytes = transfer->info.bytes, mean = bytes / pieces;
    if (pieces <= FEW_PIECES && bytes <= FEW_BYTES)
        return FEW_CLASS;
    if (class_of_size(mean) == LARGE_CLASS || layout_is_leased(transfer->remote))
        return class_of_size(mean);
    bytes = MIN(bytes, SAMPLE_PIECES * MAX(mean, 1));
    bytes = layout_reach(transfer->local, (struct cursor){0}, bytes);
    bytes = layout_reach(transfer->remote, (struct cursor){0}, bytes);
    pieces = MAX(count_pieces(transfer->local, bytes), count_pieces(transfer->remote, bytes));
    return class_of_size(pieces == 1 ? MIN(transfer->info.bytes, MAX_PIECES * mean)
                                     : bytes / pieces);
}

static struct trials *trials_for(struct rdma *rdma, const tl_transfer *transfer)
{
    bool has_gpu = transfer->local->table.has_gpu || transfer->remote->table.has_gpu;
    return rdma->trials[transfer->kind == TRANSFER_WRITE][has_gpu];
}

/* A rate says something only if the fixed costs dominate it, or hardly count. */
static bool is_sample(const tl_transfer *transfer, unsigned class)
{
    return class < TRIAL_CLASSES && (class == FEW_CLASS || transfer_is_bulk(transfer));
}

static bool has_mixed_sizes(const tl_transfer *transfer)
{
    return layout_piece_size(transfer->local) == MIXED_SIZES ||
           layout_piece_size(transfer->remote) == MIXED_SIZES;
}

uint8_t costs_choose(struct rdma *rdma, const tl_transfer *transfer)
{
    enum tristate option = rdma->context->options.rdma_direct;
    if (option != TRISTATE_AUTO)
        return option == TRISTATE_ON ? UINT8_MAX : 0;
    struct trials *trials = trials_for(rdma, transfer);
    double handicap = workers_are_software(workers_of(rdma)) ? 1 : PACKING_HANDICAP;
    unsigned direct = 1u << LARGE_CLASS, class = class_of(transfer);
    for (unsigned i = 0; i < TRIAL_CLASSES; i++)
        direct |=
            (unsigned)(!trials[i].rates[0] || trials[i].rates[0] * handicap >= trials[i].rates[1])
            << i;
    if (is_sample(transfer, class)) {
        unsigned number = trials[class].transfers++;
        if (number < FIRST_TRIALS)
            direct = (direct & ~(1u << class)) | (unsigned)(number % 2 == 0) << class;
        else if (number % TRIAL_EVERY == 0)
            direct ^= 1u << class;
    }
    if (class == FEW_CLASS)
        return direct & 1u << FEW_CLASS ? UINT8_MAX : 0;
    return direct & 1u << class || has_mixed_sizes(transfer) ? (uint8_t)direct : 0;
}

bool costs_favor_direct(const tl_transfer *transfer, uint64_t bytes, size_t operations)
{
    /* What a transfer leaves over at its end is not worth a turn through the lanes. */
    bool is_tail =
        operations <= FEW_PIECES && bytes == transfer->bytes_unsent && bytes < transfer->info.bytes;
    return is_tail ||
           rdma_state_of(transfer)->direct_classes >> class_of_size(bytes / operations) & 1;
}

/* The best recent rate counts: a slow one may have waited in a queue, or for a connection. */
void costs_record(struct rdma *rdma, const tl_transfer *transfer)
{
    const tl_transfer_info *info = &transfer->info;
    bool is_packed = !info->bytes_direct;
    if (!info->bytes || rdma->context->options.rdma_direct != TRISTATE_AUTO ||
        (!is_packed && info->bytes_direct < info->bytes))
        return;
    unsigned class = class_of(transfer);
    if (!is_sample(transfer, class))
        return;
    double *rate = &trials_for(rdma, transfer)[class].rates[is_packed];
    int64_t duration = MAX(clock_now() - info->posted_at, 1);
    *rate = MAX(*rate * FADING, (double)(info->bytes + FEW_BYTES) / (double)duration);
}
