/* One-sided READs, for busy cores. There the owner's thread may wait a whole time slice for a core,
 * so the initiator copies what the owner has exposed by itself. */
#include "net/initiator_state.h"

#define CMA_BYTES (256 * KIB) /* in one call, which a cancel waits for */

bool initiator_prefers_cma(const struct initiator *initiator, const tl_transfer *transfer)
{
    const tl_agent *agent = initiator->lane.agent;
    enum cma cma = agent->options.cma;
    return (cma == CMA_ON || (cma == CMA_AUTO && progress_is_contended(&agent->progress))) &&
           initiator->lane.transport->read && transfer->kind == TRANSFER_READ &&
           transfer->bytes_unsent && !transfer->avoids_lending && !transfer->rebinds_pieces &&
           !layout_is_leased(transfer->remote) && !initiator->session->is_own &&
           !transfer->local->table.has_gpu && !transfer->remote->table.has_gpu &&
           !layout_is_tiled(transfer->local) && !layout_is_tiled(transfer->remote);
}

/* One look covers all the pieces of a region that come in a row. */
static bool are_exposed(const struct lane *lane, const struct pieces *pieces)
{
    for (const struct piece *first = pieces->at, *last = first + pieces->count; first < last;) {
        uint64_t key = first->key, start = UINT64_MAX, end = 0;
        for (; first < last && first->key == key; first++) {
            start = MIN(start, first->address);
            end = MAX(end, first->address + first->size);
        }
        if (!lane->transport->is_exposed(lane->stream, key, start, end - start))
            return false;
    }
    return true;
}

static bool copy(const struct lane *lane, const tl_vector *into, const struct pieces *source)
{
    struct iovec parts[MAX_PIECES];
    for (size_t i = 0; i < source->count; i++)
        parts[i] = (struct iovec){(void *)(uintptr_t)source->at[i].address, source->at[i].size};
    return lane->transport->read(lane->stream, into,
                                 &(tl_vector){parts, source->count, source->bytes}) &&
           are_exposed(lane, source);
}

bool initiator_read_by_cma(struct initiator *initiator, tl_transfer *transfer)
{
    struct lane *lane = &initiator->lane;
    struct access *access = &lane->out->access;
    struct pieces source;
    struct byte_range at = transfer_seek(transfer);
    uint64_t bytes =
        layout_reach(transfer->local, at.local, MIN(transfer->bytes_at_cursors, CMA_BYTES));
    bytes = layout_reach(transfer->remote, at.remote, bytes);
    layout_walk(transfer->remote, &at.remote, bytes, &source);
    if (!are_exposed(lane, &source))
        return false;
    transfer->remote_cursor = at.remote;
    transfer->info.transport = lane->transport->name;
    transfer_issued(transfer, bytes, bytes == transfer->bytes_unsent);
    lane->budget -= (int64_t)bytes;
    if (access_open_side(lane->agent, access, ACCESS_WRITE, transfer, transfer->local,
                         &transfer->local_cursor, bytes)) {
        access_enter(access);
        agent_unlock(lane->agent);
        bool is_read = copy(lane, &access->vector, &source);
        agent_lock(lane->agent);
        access_leave(lane->agent, access);
        access_close(lane->agent, access);
        initiator->unreported_reads += is_read;
        initiator->unreported_bytes += is_read ? bytes : 0;
        if (!access->refusal && is_read) {
            transfer_advance(transfer, bytes);
        } else if (!access->refusal) {
            /* The owner's answer to an ordinary READ says what is wrong, if anything is. */
            transfer->avoids_lending = true;
            transfer_start_over(transfer);
        }
    }
    access_private(access, NULL, 0);
    return true;
}
