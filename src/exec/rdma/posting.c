/* Turns the next blocks of a transfer into a batch of operations. The peer's rkeys are checked
 * here, so that a bad block gives the error that a lane would, and breaks no endpoint. */
#include "exec/rdma/link.h"
#include "region/lease.h"
#include "region/rebind.h"

#include <inttypes.h>

#define BATCH_BYTES (4 * MIB)
#define MOST_LINK_ERRORS 4
/* A read asks again after this much, so that it does not run on for long once its lease has ended.
 */
#define LOCATE_EVERY (256 * MIB)

/* In order of precedence. After SETTLED the transfer is not to be touched. */
enum readiness { READY, WAITING, SETTLED };

static enum readiness find_mr(struct rdma_link *link, tl_transfer *transfer,
                              const struct piece *piece, void **handle)
{
    const struct region *region = region_by_key(&transfer->peer->registry->regions, piece->key);
    if (!region) {
        transfer_fail(transfer, TL_ERR_STALE, "its own memory at %#" PRIx64 " was deregistered",
                      piece->address);
        return SETTLED;
    }
    const struct mr *mr = mr_request(link->rdma, region);
    if (!mr || mr->state == MR_FAILED) {
        char text[REGION_TEXT_SIZE];
        link_fall_back(link, transfer, "cannot pin our %s: %s", region_format(region, text),
                       mr_failure(mr));
        return SETTLED;
    }
    *handle = mr->handle;
    link->is_due |= mr->state == MR_REQUESTED;
    return mr->state == MR_REGISTERED ? READY : WAITING;
}

static enum readiness find_key(struct rdma_link *link, tl_transfer *transfer,
                               const struct piece *piece, struct rkey **result)
{
    struct rkey *rkey = *result;
    if (!rkey || rkey->key != piece->key)
        rkey = *result = rkey_request(link, piece->key);
    if (rkey && rkey->state != RKEY_ANSWERED)
        return WAITING;
    const char *obstacle = NULL;
    if (!rkey)
        obstacle = "out of memory for a key";
    else if (rkey->refusal == REFUSAL_UNMAPPED)
        obstacle = rkey->packed;
    else if (!rkey->refusal && !rkey->handle &&
             BACKEND(&link->rdma->backend, import_key, link->endpoint, rkey->packed,
                     rkey->packed_size, &rkey->handle))
        obstacle = tl_last_error();
    if (obstacle) {
        char text[REGION_TEXT_SIZE];
        link_fall_back(link, transfer, "no key for the peer's %s: %s",
                       region_format(region_by_key(transfer->peer->regions, piece->key), text),
                       obstacle);
        return SETTLED;
    }
    uint64_t offset = piece->address - rkey->address;
    enum refusal refusal = REFUSAL_NONE;
    if (rkey->refusal) {
        refusal = REFUSAL_GONE;
        link->errors_in_a_row = 0; /* that explains them */
        rkey_retire(link, rkey);
    } else if (rkey->is_read_only && transfer->kind == TRANSFER_WRITE) {
        refusal = REFUSAL_READ_ONLY;
    } else if (offset > rkey->size || piece->size > rkey->size - offset) {
        refusal = REFUSAL_BOUNDS;
    }
    if (refusal && rdma_state_of(transfer)->map)
        link_fall_back(link, transfer, "the metadata for a lease's memory is out of date");
    else if (refusal == REFUSAL_GONE && transfer_rebind(transfer, piece->key))
        link->is_due = true;
    else if (refusal)
        transfer_refuse(transfer, refusal, piece->key, "");
    return refusal ? SETTLED : READY;
}

/* Goes on past what it has to wait for, so that all of that is asked for at once. */
static enum readiness pair_up(struct rdma_link *link, tl_transfer *transfer,
                              struct rdma_batch *batch)
{
    struct piece *local = link->rdma->local.at, *remote = link->rdma->remote.at;
    enum readiness readiness = READY;
    struct rkey *rkey = NULL;
    uint64_t mr_key = 0;
    void *mr = NULL;
    for (uint64_t left = batch->bytes, size; left; left -= size) {
        enum readiness ours = local->key == mr_key ? READY : find_mr(link, transfer, local, &mr);
        enum readiness theirs = ours == SETTLED ? SETTLED : find_key(link, transfer, remote, &rkey);
        if (theirs == SETTLED)
            return SETTLED;
        readiness = MAX(readiness, MAX(ours, theirs));
        mr_key = local->key;
        size = MIN(local->size, remote->size);
        batch->operations[batch->posted.count++] =
            (tl_rdma_operation){mr, rkey->handle, local->address, remote->address, size};
        local->address += size;
        remote->address += size;
        local += !(local->size -= size);
        remote += !(remote->size -= size);
    }
    return readiness;
}

static void post(struct rdma_link *link, struct rdma_batch *batch)
{
    struct rdma *rdma = link->rdma;
    transfer_hold(batch->transfer);
    batch->transfer->info.transport = rdma_names[rdma->library];
    DL_APPEND(link->batches, batch);
    link->has_posted = true;
    link->batch_count++;
    link->operation_count += batch->posted.count;
    link->bytes_in_flight += batch->bytes;
    context_unlock(rdma->context);
    rdma->backend.table->post(link->endpoint, &batch->posted);
    context_lock(rdma->context);
}

bool link_post_next(struct rdma_link *link, tl_transfer *transfer)
{
    struct rdma *rdma = link->rdma;
    if (rdma_state_of(transfer)->link_errors >= MOST_LINK_ERRORS) {
        link_fall_back(link, transfer, "one transfer failed %d times, while others worked",
                       MOST_LINK_ERRORS);
        return true;
    }
    /* A failed WRITE that went through the lanes may still be landing. */
    if (transfer->kind == TRANSFER_WRITE &&
        (session_has_orphaned_writes(link->session) || link->session->state != TL_PEER_CONNECTED)) {
        link->is_due = true;
        return false;
    }
    if (rdma_state_of(transfer)->map &&
        rdma_state_of(transfer)->unsent_at_locate - transfer->bytes_unsent >= LOCATE_EVERY) {
        link_locate(link, transfer);
        return true;
    }
    struct cursor local = transfer->local_cursor, remote = transfer->remote_cursor;
    uint64_t bytes = layout_reach(transfer->local, local, MIN(transfer->bytes_unsent, BATCH_BYTES));
    bytes = layout_reach(transfer->remote, remote, bytes);
    layout_walk(transfer->local, &local, bytes, &rdma->local);
    layout_walk(transfer->remote, &remote, bytes, &rdma->remote);
    pieces_rebind(&transfer->peer->registry->regions, &rdma->local, transfer->local,
                  layout_gpu(transfer->local, transfer->local_cursor));
    if (transfer->rebinds_pieces)
        pieces_rebind(transfer->peer->regions, &rdma->remote, transfer->remote,
                      layout_gpu(transfer->remote, transfer->remote_cursor));
    if (rdma_state_of(transfer)->map &&
        !lease_translate(transfer->remote->table.lease.key, rdma_state_of(transfer)->map,
                         &rdma->remote)) {
        transfer_refuse(transfer, REFUSAL_BOUNDS, 0, "");
        return true;
    }
    struct rdma_batch *batch = malloc(sizeof *batch + (rdma->local.count + rdma->remote.count) *
                                                          sizeof *batch->operations);
    if (!batch) {
        transfer_fail(transfer, TL_ERR_NO_MEMORY, "out of memory for a batch");
        return true;
    }
    *batch = (struct rdma_batch){.posted = {.operations = batch->operations,
                                            .is_write = transfer->kind == TRANSFER_WRITE,
                                            .status = TL_PENDING},
                                 .transfer = transfer,
                                 .bytes = bytes};
    enum readiness readiness = pair_up(link, transfer, batch);
    if (readiness == READY && !link->has_posted && !driver_may_be_slow(rdma)) {
        link->is_due = true;
        readiness = WAITING;
    }
    if (readiness != READY) {
        free(batch);
        return readiness == SETTLED;
    }
    transfer->local_cursor = local;
    transfer->remote_cursor = remote;
    transfer->has_read_by_map = rdma_state_of(transfer)->map;
    transfer_issued(transfer, bytes, bytes == transfer->bytes_unsent);
    post(link, batch);
    return true;
}
