/* Turns the next blocks of a transfer into a batch of operations. The peer's grants are checked
 * here, so that a bad block gives the error that a lane would, and breaks no endpoint. */
#include "core/lease.h"
#include "core/rdma/link.h"

#include <inttypes.h>

#define BATCH_BYTES (4 * MIB)
#define MOST_MISHAPS 4
/* A read asks again after this much, so that it does not run on for long once its lease has ended.
 */
#define LOCATE_EVERY (256 * MIB)

/* In order of precedence. After SETTLED the transfer is not to be touched. */
enum readiness { READY, WAITING, SETTLED };

static enum readiness find_pin(struct rdma_link *link, tl_transfer *transfer,
                               const struct piece *piece, void **handle)
{
    const struct region *region = region_by_key(&link->rdma->agent->regions, piece->key);
    if (!region) {
        transfer_fail(transfer, TL_ERR_STALE, "its own memory at %#" PRIx64 " was deregistered",
                      piece->address);
        return SETTLED;
    }
    const struct pin *pin = pin_want(link->rdma, region);
    if (!pin || pin->state == PIN_FAILED) {
        char text[REGION_TEXT_SIZE];
        link_go_around(link, transfer, "cannot pin our %s: %s", region_format(region, text),
                       pin_failure(pin));
        return SETTLED;
    }
    *handle = pin->handle;
    link->is_due |= pin->state == PIN_WANTED;
    return pin->state == PIN_HELD ? READY : WAITING;
}

static enum readiness find_key(struct rdma_link *link, tl_transfer *transfer,
                               const struct piece *piece, struct grant **result)
{
    struct grant *grant = *result;
    if (!grant || grant->key != piece->key)
        grant = *result = grant_want(link, piece->key);
    if (grant && grant->state != GRANT_ANSWERED)
        return WAITING;
    const char *obstacle = NULL;
    if (!grant)
        obstacle = "out of memory for a key";
    else if (grant->refusal == REFUSAL_UNMAPPED)
        obstacle = grant->packed;
    else if (!grant->refusal && !grant->handle &&
             BACKEND(&link->rdma->backend, import_key, link->endpoint, grant->packed,
                     grant->packed_size, &grant->handle))
        obstacle = tl_last_error();
    if (obstacle) {
        char text[REGION_TEXT_SIZE];
        link_go_around(link, transfer, "no key for the peer's %s: %s",
                       region_format(region_by_key(transfer->peer->regions, piece->key), text),
                       obstacle);
        return SETTLED;
    }
    uint64_t offset = piece->address - grant->address;
    enum refusal refusal = REFUSAL_NONE;
    if (grant->refusal) {
        refusal = REFUSAL_GONE;
        link->strikes = 0; /* that explains them */
        grant_retire(link, grant);
    } else if (grant->is_read_only && transfer->kind == TRANSFER_WRITE) {
        refusal = REFUSAL_READ_ONLY;
    } else if (offset > grant->size || piece->size > grant->size - offset) {
        refusal = REFUSAL_BOUNDS;
    }
    if (refusal && transfer->map)
        link_go_around(link, transfer, "the metadata for a lease's memory is out of date");
    else if (refusal == REFUSAL_GONE && transfer_rebind(transfer, piece->key))
        link->is_due = true;
    else if (refusal)
        transfer_refuse(transfer, refusal, piece->key, "");
    return refusal ? SETTLED : READY;
}

/* Goes on past what it has to wait for, so that all of that is asked for at once. */
static enum readiness pair_up(struct rdma_link *link, tl_transfer *transfer, struct batch *batch)
{
    struct piece *near = link->rdma->near.at, *far = link->rdma->far.at;
    enum readiness readiness = READY;
    struct grant *grant = NULL;
    uint64_t pinned_key = 0;
    void *pin = NULL;
    for (uint64_t left = batch->bytes, size; left; left -= size) {
        enum readiness ours =
            near->key == pinned_key ? READY : find_pin(link, transfer, near, &pin);
        enum readiness theirs = ours == SETTLED ? SETTLED : find_key(link, transfer, far, &grant);
        if (theirs == SETTLED)
            return SETTLED;
        readiness = MAX(readiness, MAX(ours, theirs));
        pinned_key = near->key;
        size = MIN(near->size, far->size);
        batch->operations[batch->posted.count++] =
            (tl_rdma_operation){pin, grant->handle, near->address, far->address, size};
        near->address += size;
        far->address += size;
        near += !(near->size -= size);
        far += !(far->size -= size);
    }
    return readiness;
}

static void post(struct rdma_link *link, struct batch *batch)
{
    struct rdma *rdma = link->rdma;
    batch->transfer->accesses_in_use++;
    batch->transfer->info.transport = rdma_names[rdma->library];
    DL_APPEND(link->batches, batch);
    link->has_posted = true;
    link->batch_count++;
    link->operation_count += batch->posted.count;
    link->bytes_in_flight += batch->bytes;
    agent_unlock(rdma->agent);
    rdma->backend.table->post(link->endpoint, &batch->posted);
    agent_lock(rdma->agent);
}

bool link_cut(struct rdma_link *link, tl_transfer *transfer)
{
    struct rdma *rdma = link->rdma;
    if (transfer->rdma_mishaps >= MOST_MISHAPS) {
        link_go_around(link, transfer, "one transfer failed %d times, while others worked",
                       MOST_MISHAPS);
        return true;
    }
    /* A failed WRITE that went through the lanes may still be landing. */
    if (transfer->kind == TRANSFER_WRITE &&
        (link->session->orphaned_writes || link->session->state != TL_PEER_CONNECTED)) {
        link->is_due = true;
        return false;
    }
    if (transfer->map && transfer->uncut_at_locate - transfer->bytes_uncut >= LOCATE_EVERY) {
        link_locate(link, transfer);
        return true;
    }
    struct cursor near = transfer->near_cursor, far = transfer->far_cursor;
    uint64_t bytes = layout_reach(transfer->near, near, MIN(transfer->bytes_uncut, BATCH_BYTES));
    bytes = layout_reach(transfer->far, far, bytes);
    layout_walk(transfer->near, &near, bytes, &rdma->near);
    layout_walk(transfer->far, &far, bytes, &rdma->far);
    pieces_rebind(&rdma->near, transfer->near, layout_gpu(transfer->near, transfer->near_cursor));
    if (transfer->rebinds_pieces)
        pieces_rebind(&rdma->far, transfer->far, layout_gpu(transfer->far, transfer->far_cursor));
    if (transfer->map &&
        !lease_translate(transfer->far->table.lease.key, transfer->map, &rdma->far)) {
        transfer_refuse(transfer, REFUSAL_BOUNDS, 0, "");
        return true;
    }
    struct batch *batch =
        malloc(sizeof *batch + (rdma->near.count + rdma->far.count) * sizeof *batch->operations);
    if (!batch) {
        transfer_fail(transfer, TL_ERR_NO_MEMORY, "out of memory for a batch");
        return true;
    }
    *batch = (struct batch){.posted = {.operations = batch->operations,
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
    transfer->near_cursor = near;
    transfer->far_cursor = far;
    transfer->has_read_by_map = transfer->map;
    transfer_took(transfer, bytes, bytes == transfer->bytes_uncut);
    post(link, batch);
    return true;
}
