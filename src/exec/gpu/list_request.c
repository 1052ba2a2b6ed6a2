#include "exec/gpu/gpu.h"
#include "gpu/segments.h"

#define FIRST_MAPPED_BYTES (32 * MIB)

/* The GPU idles until the first list has been made, sent and checked. So that list is short, and
 * each later one is about as long as the work that it has to hide behind. */
static uint64_t bytes_to_list(const tl_transfer *transfer, uint64_t ahead)
{
    uint64_t sent = transfer->info.bytes - transfer->bytes_unsent;
    return MIN(transfer->bytes_at_cursors, MAX(MAX(ahead, sent), FIRST_MAPPED_BYTES));
}

/* Listing takes as long as the copy, so it is done without the lock. Only the caller splits the
 * transfer, which can meanwhile neither end nor start again. */
bool list_request(struct gpu_job *job, tl_transfer *transfer, uint64_t ahead)
{
    struct context *context = transfer->peer->context;
    struct byte_range at = transfer_seek(transfer);
    uint64_t bytes = bytes_to_list(transfer, ahead);
    job->local_start = at.local;
    job->remote_start = at.remote;
    bool is_write = transfer->kind == TRANSFER_WRITE;
    struct segment_side local = {transfer->local, &at.local, &job->access->pieces};
    struct segment_side remote = {transfer->remote, &at.remote, &job->remote};
    transfer_hold(transfer);
    transfer->unanswered++;
    context_unlock(context);
    segments_list(job, is_write ? remote : local, is_write ? local : remote, bytes);
    context_lock(context);
    if (!transfer_unhold(transfer))
        return false;
    transfer->unanswered--;
    transfer->local_cursor = at.local;
    transfer->remote_cursor = at.remote;
    transfer_issued(transfer, job->bytes, job->bytes == transfer->bytes_unsent);
    return true;
}
