/* One-sided READs, for busy cores. There the owner's thread may wait a whole time slice for a core,
 * so the initiator copies what the owner has exposed by itself. */
#include "core/outlet_state.h"

#define CMA_BYTES (256 * KIB) /* in one call, which a cancel waits for */

bool outlet_prefers_cma(const struct outlet *outlet, const tl_transfer *transfer)
{
    const tl_agent *agent = outlet->lane.agent;
    enum cma cma = agent->options.cma;
    return (cma == CMA_ON || (cma == CMA_AUTO && progress_is_contended(&agent->progress))) &&
           outlet->lane.transport->read && transfer->kind == TRANSFER_READ &&
           transfer->bytes_uncut && !transfer->avoids_lending && !transfer->rebinds_pieces &&
           !layout_is_leased(transfer->far) && !outlet->session->is_own &&
           !transfer->near->table.has_gpu && !transfer->far->table.has_gpu &&
           !layout_is_tiled(transfer->near) && !layout_is_tiled(transfer->far);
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

bool outlet_read_by_cma(struct outlet *outlet, tl_transfer *transfer)
{
    struct lane *lane = &outlet->lane;
    struct access *access = &lane->out->access;
    struct pieces source;
    struct stretch at = transfer_seek(transfer);
    uint64_t bytes =
        layout_reach(transfer->near, at.near, MIN(transfer->bytes_at_cursors, CMA_BYTES));
    bytes = layout_reach(transfer->far, at.far, bytes);
    layout_walk(transfer->far, &at.far, bytes, &source);
    if (!are_exposed(lane, &source))
        return false;
    transfer->far_cursor = at.far;
    transfer->info.transport = lane->transport->name;
    transfer_took(transfer, bytes, bytes == transfer->bytes_uncut);
    lane->budget -= (int64_t)bytes;
    if (access_open_side(lane->agent, access, ACCESS_WRITE, transfer, transfer->near,
                         &transfer->near_cursor, bytes)) {
        access_enter(access);
        agent_unlock(lane->agent);
        bool is_read = copy(lane, &access->vector, &source);
        agent_lock(lane->agent);
        access_leave(lane->agent, access);
        access_close(lane->agent, access);
        outlet->unreported_reads += is_read;
        outlet->unreported_bytes += is_read ? bytes : 0;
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
