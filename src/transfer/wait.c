/* Polling and waiting for transfers. */
#include "transfer/transfer.h"

/* A store's workers need the core that a polling loop would burn. So a caller that has polled one
 * storage transfer this many times in a row, back to back, is put to sleep for a moment. */
#define POLLS_BEFORE_NAP 8
#define NAP (500 * MICROSECOND)

struct candidates {
    const tl_agent *agent;
    tl_transfer *const *transfers;
    size_t count;
    size_t ended;     /* the first that has; `count` if none */
    uint64_t checked; /* the agent's `ended_candidates` at the last look */
};

static void find_ended(struct candidates *candidates)
{
    size_t index = 0;
    while (index < candidates->count && !transfer_has_ended(candidates->transfers[index]))
        index++;
    candidates->ended = index;
}

/* This is asked on every turn, so it looks through the list only when that can find something. */
static bool any_has_ended(void *argument)
{
    struct candidates *candidates = argument;
    if (candidates->ended == candidates->count &&
        candidates->checked != candidates->agent->ended_candidates)
        find_ended(candidates);
    candidates->checked = candidates->agent->ended_candidates;
    return candidates->ended < candidates->count;
}

static bool has_ended(void *transfer)
{
    return transfer_has_ended(transfer);
}

static tl_status never_posted(const tl_transfer *transfer)
{
    return FAIL(TL_ERR_INVALID, "the transfer with '%s' has not been posted", transfer->peer->name);
}

static bool is_busy_polled(tl_agent *agent, const tl_transfer *transfer)
{
    bool again = agent->last_polled == (uintptr_t)transfer &&
                 progress_is_polled_back_to_back(&agent->progress);
    agent->last_polled = (uintptr_t)transfer;
    agent->poll_streak = again ? agent->poll_streak + 1 : 0;
    return agent->poll_streak >= POLLS_BEFORE_NAP;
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
    if (!progress_wait(&agent->progress, has_ended, transfer, timeout) && !timeout &&
        transfer->peer->is_store && is_busy_polled(agent, transfer)) {
        agent->poll_streak = 0;
        progress_sleep(&agent->progress, has_ended, transfer, clock_now() + NAP);
    }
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
    struct candidates candidates = {agent, transfers, count, count};
    uint64_t ended_before = atomic_load(&agent->ended_transfers);
    for (size_t i = count; i--;) {
        if (!transfers[i] || transfers[i]->peer->agent != agent)
            return FAIL(TL_ERR_INVALID, "transfer %zu is not of the same agent as the first", i);
        tl_status status = transfers[i]->status;
        if (status == TL_ERR_INVALID)
            return never_posted(transfers[i]);
        if (status != TL_PENDING)
            candidates.ended = i;
        atomic_store_explicit(&transfers[i]->is_candidate, true, memory_order_relaxed);
    }
    if (!agent_is_ours(agent))
        return agent_closed_error(agent);
    agent_lock(agent);
    /* One may have ended between the look at it and its mark. */
    if (candidates.ended == count && agent->ended_transfers != ended_before)
        find_ended(&candidates);
    candidates.checked = agent->ended_candidates;
    bool found = progress_wait(&agent->progress, any_has_ended, &candidates, timeout);
    agent_unlock(agent);
    if (found)
        *index = candidates.ended;
    return found ? TL_OK : TL_PENDING;
}
