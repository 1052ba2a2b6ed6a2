/* What becomes of a transfer when the peer refuses one of its requests. */
#include "region/rebind.h"
#include "transfer/executor.h"

/* Another transfer may have rebound the layout first. The bound is for a peer that makes keys up.
 */
#define MOST_REBIND_RETRIES 4

static bool names_key(const tl_layout *layout, uint64_t key)
{
    for (size_t i = 0; i < layout->table.count; i++) {
        if (layout->table.runs[i].key == key)
            return true;
    }
    return false;
}

bool transfer_rebind(tl_transfer *transfer, uint64_t key)
{
    const tl_layout *remote = transfer->remote;
    struct region *region = region_by_key(&transfer->peer->loaded, key);
    bool is_news = region && !region->is_gone;
    if (region)
        region->is_gone = true;
    if (!remote->table.last_region)
        return false;
    bool has_changed = layout_rebind(transfer->peer->regions, remote);
    /* What is left are runs that only several regions cover between them, if any do. */
    transfer->rebinds_pieces |= names_key(remote, key);
    return transfer->retry || has_changed || is_news ||
           transfer->rebind_retries++ < MOST_REBIND_RETRIES;
}

/* False for a refusal that has nothing to do with the lease. */
static bool refuse_lease(tl_transfer *transfer, enum refusal refusal, uint64_t key)
{
    if (refusal == REFUSAL_GONE && key != transfer->remote->table.lease.key)
        transfer_fail(transfer, TL_ERR_STALE, "the leased memory was deregistered");
    else if (refusal == REFUSAL_GONE)
        transfer_fail(transfer, TL_ERR_LEASE_ENDED,
                      "its lease has ended, and was released too long ago to say how");
    else if (refusal == REFUSAL_USED_UP)
        transfer_fail(transfer, TL_ERR_LEASE_ENDED, "its lease was used up");
    else if (refusal == REFUSAL_EXPIRED)
        transfer_fail(transfer, TL_ERR_LEASE_ENDED, "its lease has expired");
    else if (refusal == REFUSAL_REVOKED)
        transfer_fail(transfer, TL_ERR_LEASE_ENDED, "its lease was revoked");
    else if (refusal == REFUSAL_NOT_LEASED)
        transfer_fail(transfer, TL_ERR_DENIED, "its lease does not allow that");
    else if (refusal == REFUSAL_BOUNDS)
        transfer_fail(transfer, TL_ERR_RANGE, "a block is outside its lease");
    else
        return false;
    return true;
}

void transfer_refuse(tl_transfer *transfer, enum refusal refusal, uint64_t key, const char *reason)
{
    if (layout_is_leased(transfer->remote) && refuse_lease(transfer, refusal, key))
        return;
    char region[REGION_TEXT_SIZE];
    region_format(region_by_key(transfer->peer->regions, key), region);
    switch (refusal) {
    case REFUSAL_GONE:
        transfer_fail(transfer, TL_ERR_STALE,
                      "%s is no longer registered there; load its current metadata", region);
        break;
    case REFUSAL_BOUNDS:
        transfer_fail(transfer, TL_ERR_RANGE, "a block is outside %s", region);
        break;
    case REFUSAL_READ_ONLY:
        transfer_fail(transfer, TL_ERR_DENIED, "%s is read-only", region);
        break;
    case REFUSAL_NOT_LEASED:
        transfer_fail(transfer, TL_ERR_DENIED, "%s is reached only through leases", region);
        break;
    case REFUSAL_RECALLED:
        transfer_fail(transfer, TL_ERR_STALE, "its source was deregistered, or its owner closed");
        break;
    case REFUSAL_FAULT:
        transfer_fail(transfer, TL_ERR_IO, "the memory there " FAULT_CAUSE);
        break;
    case REFUSAL_GPU_FAILED:
        transfer_fail(transfer, TL_ERR_SYSTEM, "a GPU failed: %s", reason);
        break;
    default:
        transfer_fail(transfer, TL_ERR_PROTOCOL, "it was refused for a reason that does not apply");
    }
}

void transfer_answered(tl_transfer *transfer, uint64_t bytes, enum refusal refusal, uint64_t key,
                       const char *reason)
{
    if (!refusal)
        transfer_advance(transfer, bytes);
    else if (refusal == REFUSAL_GONE && transfer_rebind(transfer, key))
        transfer_retry(transfer);
    else
        transfer_refuse(transfer, refusal, key, reason);
}
