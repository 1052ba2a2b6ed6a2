/* Turns the next pieces of a transfer into a batch of operations, or skips them. Whatever an rkey
 * does not allow is skipped too, so that the owner refuses it, and no endpoint breaks. */
#include "exec/rdma/link.h"
#include "region/lease.h"
#include "region/rebind.h"

#define BATCH_BYTES (4 * MIB)
#define LEAST_STRIPE (128 * KIB)
#define MOST_LINK_ERRORS 4
/* No skipped byte moves until the search for direct batches ends, so that must not take long. */
#define MOST_SKIPS 256
/* A read asks again after this much, so that it does not run on for long once its lease has ended.
 */
#define LOCATE_EVERY (256 * MIB)
/* A ConnectX returns a read of this size inside its completion, for the processor to copy, and UCX
 * therefore has no way to read so little into a GPU. */
#define LARGEST_INLINE_READ 64

/* In order of precedence. */
enum verdict { POST, WAIT, SKIP, PASS_ON };

/* What a batch's pieces have in common. */
struct draft {
    struct rdma_batch *batch;
    size_t count;
    uint32_t local_nics, remote_nics;
};

static enum verdict find_mr(struct rdma_link *link, uint64_t key, struct mr **mr)
{
    const struct region *region = region_by_key(&link->session->net->registry->regions, key);
    if (!region || !(*mr = mr_request(link->rdma, region)))
        return PASS_ON;
    if ((*mr)->state == MR_FAILED)
        link_report_region(link, "our", region, mr_failure(*mr));
    return (*mr)->state == MR_REGISTERED ? POST : SKIP;
}

static enum verdict find_rkey(struct rdma_link *link, const tl_transfer *transfer, uint64_t key,
                              struct rkey **result)
{
    struct rkey *rkey = *result = rkey_request(link, key);
    if (!rkey || rkey->state != RKEY_ANSWERED)
        return rkey ? WAIT : PASS_ON;
    if (rkey->refusal == REFUSAL_UNMAPPED) {
        if (*rkey->packed.bytes)
            link_report_region(link, "the peer's", region_by_key(transfer->peer->regions, key),
                               (const char *)rkey->packed.bytes);
        return SKIP;
    }
    if (!rkey->refusal)
        return rkey->is_read_only && transfer->kind == TRANSFER_WRITE ? PASS_ON : POST;
    link->errors_in_a_row = 0; /* the region has gone, which explains them */
    rkey_retire(link, rkey);
    return PASS_ON;
}

static enum verdict add_use(struct rdma_link *link, struct draft *draft, uint64_t local_key,
                            uint64_t remote_key)
{
    struct rdma_batch *batch = draft->batch;
    struct use *use = &batch->uses[batch->use_count++];
    *use = (struct use){0};
    enum verdict verdict = find_mr(link, local_key, &use->mr);
    if (verdict == POST)
        verdict = find_rkey(link, batch->transfer, remote_key, &use->rkey);
    if (verdict == POST) {
        draft->local_nics &= use->mr->nics;
        draft->remote_nics &= use->rkey->packed.nics;
    }
    return verdict;
}

/* Goes on past an rkey that it has to wait for, so that all of those are asked for at once. */
static enum verdict pair_up(struct rdma_link *link, struct draft *draft, bool reads_into_gpu)
{
    struct rdma_batch *batch = draft->batch;
    struct piece *local = link->rdma->local.at, *remote = link->rdma->remote.at;
    enum verdict verdict = POST;
    struct use *use = NULL;
    for (uint64_t left = batch->bytes, size; left; left -= size) {
        if (!use || use->mr->key != local->key || use->rkey->key != remote->key) {
            enum verdict next = add_use(link, draft, local->key, remote->key);
            if (next > WAIT)
                return next;
            verdict = MAX(verdict, next);
            use = &batch->uses[batch->use_count - 1];
        }
        size = MIN(local->size, remote->size);
        uint64_t offset = remote->address - use->rkey->address;
        if (verdict == POST && (offset > use->rkey->size || size > use->rkey->size - offset))
            return PASS_ON;
        if (reads_into_gpu && size <= LARGEST_INLINE_READ)
            return SKIP;
        use->operations++;
        batch->operations[draft->count++] =
            (tl_rdma_operation){.local = local->address, .remote = remote->address, .size = size};
        local->address += size;
        remote->address += size;
        local += !(local->size -= size);
        remote += !(remote->size -= size);
    }
    return verdict;
}

static struct rail *find_rail(struct rdma_link *link, unsigned local, unsigned remote)
{
    struct rail *rail = link->rails;
    while (rail && (rail->local != local || rail->remote != remote))
        rail = rail->next;
    return rail;
}

static struct rail *add_rail(struct rdma_link *link, unsigned local, unsigned remote)
{
    const struct by_nic *addresses = &link->addresses;
    struct rail *rail = malloc(sizeof *rail);
    struct rdma_port *endpoint =
        rail ? port_open(&workers_of(link->rdma)->at[local], false,
                         addresses->bytes + addresses->offsets[remote], addresses->sizes[remote])
             : NULL;
    if (!endpoint) {
        free(rail);
        return NULL;
    }
    *rail = (struct rail){link->rails, local, remote, endpoint};
    link->rail_count++;
    return link->rails = rail;
}

/* Takes the least loaded of the rails that reach both ends' memory. Clusters wire the NICs of one
 * number together, so those are paired where both have the memory. NULL if there is no rail. */
static struct rail *choose_rail(struct rdma_link *link, uint32_t ours, uint32_t theirs)
{
    if (ours & theirs)
        ours = theirs = ours & theirs;
    struct rail *best = NULL;
    int count = ours && theirs ? MAX(__builtin_popcount(ours), __builtin_popcount(theirs)) : 0;
    for (int i = 0; i < count && (!best || best->bytes_in_flight); i++) {
        unsigned turn = link->rdma->first_nic % TL_MAX_NICS + (unsigned)i;
        unsigned local = nth_bit(ours, turn), remote = nth_bit(theirs, turn);
        struct rail *rail = find_rail(link, local, remote) ?: add_rail(link, local, remote);
        if (rail && (!best || rail->bytes_in_flight < best->bytes_in_flight))
            best = rail;
    }
    return best;
}

static void post(struct rdma_link *link, struct rdma_batch *batch, size_t count)
{
    struct rail *rail = batch->rail;
    tl_rdma_operation *operation = batch->operations;
    for (const struct use *use = batch->uses; use < batch->uses + batch->use_count; use++) {
        const struct by_nic *packed = &use->rkey->packed;
        use->mr->users++;
        use->rkey->users++;
        for (size_t i = 0; i < use->operations; i++, operation++) {
            operation->registration = use->mr->handles[rail->local];
            operation->key = packed->bytes + packed->offsets[rail->remote];
            operation->key_size = packed->sizes[rail->remote];
        }
    }
    tl_transfer *transfer = batch->transfer;
    transfer_hold(transfer);
    transfer->info.transport = rdma_names[link->rdma->library];
    transfer->has_read_by_map |= rdma_state_of(transfer)->map != NULL;
    transfer_issued(transfer, batch->bytes, batch->bytes == transfer->bytes_unsent);
    if (!link->batches)
        link->checked_at = 0;
    DL_APPEND(link->batches, batch);
    link->batch_count++;
    link->operation_count += count;
    link->bytes_in_flight += batch->bytes;
    rail->bytes_in_flight += batch->bytes;
    batch->posting = (struct posting){{batch->operations, count, transfer->kind == TRANSFER_WRITE},
                                      .ended = batch_ended};
    port_post(rail->endpoint, &batch->posting);
}

/* Takes the pieces that the link's scratch space lists. */
static enum verdict try_to_post(struct rdma_link *link, tl_transfer *transfer, uint64_t bytes)
{
    struct rdma *rdma = link->rdma;
    size_t most = rdma->local.count + rdma->remote.count;
    if (!costs_favor_direct(transfer, bytes, MAX(rdma->local.count, rdma->remote.count)))
        return SKIP;
    struct rdma_batch *batch =
        malloc(sizeof *batch + most * (sizeof *batch->operations + sizeof *batch->uses));
    if (!batch)
        return PASS_ON;
    *batch = (struct rdma_batch){.link = link,
                                 .transfer = transfer,
                                 .bytes = bytes,
                                 .uses = (void *)(batch->operations + most)};
    struct draft draft = {batch, 0, ~link->failed_nics, link->addresses.nics};
    enum verdict verdict = pair_up(link, &draft,
                                   transfer->kind == TRANSFER_READ &&
                                       layout_gpu(transfer->local, transfer->local_cursor) >= 0);
    if (verdict == POST && !(batch->rail = choose_rail(link, draft.local_nics, draft.remote_nics)))
        verdict = SKIP;
    if (verdict == POST)
        post(link, batch, draft.count);
    else
        free(batch);
    return verdict;
}

/* Lists the next pieces of both sides in the scratch space, and moves `next` past them. False if
 * they lie outside the transfer's lease. */
static bool list_pieces(struct rdma *rdma, const tl_transfer *transfer, struct byte_range *next)
{
    unsigned nics = workers_count(workers_of(rdma));
    uint64_t bytes = MIN(MAX(transfer->info.bytes / nics, LEAST_STRIPE), BATCH_BYTES);
    /* A short tail joins the batch before it. */
    if (transfer->bytes_at_cursors < bytes + LEAST_STRIPE)
        bytes = transfer->bytes_at_cursors;
    bytes = layout_reach(transfer->local, next->local, bytes);
    next->bytes = bytes = layout_reach(transfer->remote, next->remote, bytes);
    layout_walk(transfer->local, &next->local, bytes, &rdma->local);
    layout_walk(transfer->remote, &next->remote, bytes, &rdma->remote);
    pieces_rebind(&transfer->peer->registry->regions, &rdma->local, transfer->local,
                  layout_gpu(transfer->local, transfer->local_cursor));
    if (transfer->rebinds_pieces)
        pieces_rebind(transfer->peer->regions, &rdma->remote, transfer->remote,
                      layout_gpu(transfer->remote, transfer->remote_cursor));
    const tl_layout *map = rdma_state_of(transfer)->map;
    return !map || lease_translate(transfer->remote->table.lease.key, map, &rdma->remote);
}

bool link_post_next(struct rdma_link *link, tl_transfer *transfer)
{
    struct rdma_state *state = rdma_state_of(transfer);
    /* A failed WRITE that went through the lanes may still be landing. */
    if (transfer->kind == TRANSFER_WRITE &&
        (session_has_orphaned_writes(link->session) || link->session->state != TL_PEER_CONNECTED)) {
        link_pass_on(link, transfer);
        return true;
    }
    if (state->map && !transfer->returned &&
        state->unsent_at_locate - transfer->bytes_unsent >= LOCATE_EVERY) {
        link_locate(link, transfer);
        return true;
    }
    struct byte_range here = {transfer->local_cursor, transfer->remote_cursor}, next = here;
    bool may_try = state->direct_classes && state->link_errors < MOST_LINK_ERRORS &&
                   state->skips < MOST_SKIPS && transfer->bytes_at_cursors &&
                   list_pieces(link->rdma, transfer, &next);
    enum verdict verdict = may_try ? try_to_post(link, transfer, next.bytes) : PASS_ON;
    here.bytes = next.bytes;
    if (verdict == WAIT)
        return false;
    if (verdict == PASS_ON || (verdict == SKIP && transfer_skip(transfer, here))) {
        link_pass_on(link, transfer);
        return true;
    }
    if (verdict == SKIP)
        state->skips++;
    else if (transfer->queue)
        state->skips = 0;
    transfer->local_cursor = next.local;
    transfer->remote_cursor = next.remote;
    if (transfer->bytes_unsent && !transfer->bytes_at_cursors)
        link_pass_on(link, transfer);
    return true;
}
