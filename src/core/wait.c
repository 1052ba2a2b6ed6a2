/* Polling and waiting for transfers. */
#include "core/transfer.h"

struct candidates {
    tl_transfer *const *transfers;
    size_t count;
    size_t ended; /* the first that has; `count` if none */
};

static bool any_has_ended(void *argument)
{
    struct candidates *candidates = argument;
    size_t index = 0;
    while (index < candidates->count && !transfer_has_ended(candidates->transfers[index]))
        index++;
    candidates->ended = index;
    return index < candidates->count;
}

static tl_status never_posted(const tl_transfer *transfer)
{
    return FAIL(TL_ERR_INVALID, "the transfer with '%s' has not been posted", transfer->peer->name);
}

tl_status tl_transfer_wait(tl_transfer *transfer, int64_t timeout)
{
    REQUIRE(transfer);
    if (atomic_load_explicit(&transfer->status, memory_order_acquire) == TL_OK)
        return TL_OK;
    tl_agent *agent = transfer->peer->agent;
    if (!agent_is_ours(agent))
        return agent_closed_error(agent);
    agent_lock(agent);
    progress_wait(&agent->progress, any_has_ended, &(struct candidates){&transfer, 1, 0}, timeout);
    tl_status status = transfer->status;
    if (status == TL_ERR_INVALID)
        never_posted(transfer);
    else if (status < 0)
        error_set("%s", transfer->failure ? transfer->failure : tl_status_name(status));
    agent_unlock(agent);
    return status;
}

tl_status tl_transfer_wait_any(tl_transfer *const *transfers, size_t count, int64_t timeout,
                               size_t *index)
{
    REQUIRE(transfers && count && transfers[0] && index);
    tl_agent *agent = transfers[0]->peer->agent;
    for (size_t i = 0; i < count; i++) {
        if (!transfers[i] || transfers[i]->peer->agent != agent)
            return FAIL(TL_ERR_INVALID, "transfer %zu is not of the same agent as the first", i);
        if (transfers[i]->status == TL_ERR_INVALID)
            return never_posted(transfers[i]);
    }
    if (!agent_is_ours(agent))
        return agent_closed_error(agent);
    struct candidates candidates = {transfers, count, 0};
    agent_lock(agent);
    bool found = progress_wait(&agent->progress, any_has_ended, &candidates, timeout);
    agent_unlock(agent);
    if (found)
        *index = candidates.ended;
    return found ? TL_OK : TL_PENDING;
}
