/* Polling and waiting for transfers. */
#include "transfer/executor.h"

/* Some executors' threads need the core that a polling loop would burn. A caller that has polled
 * one of their transfers this many times in a row, back to back, is put to sleep for a moment. */
#define POLLS_BEFORE_NAP 8
#define NAP (500 * MICROSECOND)

struct candidates {
    const struct dispatcher *dispatcher;
    tl_transfer *const *transfers;
    size_t count;
    size_t ended;     /* the first that has; `count` if none */
    uint64_t checked; /* the agent's `ended_candidates` at the last look */
};

static void find_ended(struct candidates *candidates)
{
    size_t index = 0;
    while (index < candidates->count && !transfer_is_idle(candidates->transfers[index]))
        index++;
    candidates->ended = index;
}

/* This is asked on every turn, so it looks through the list only when that can find something. */
static bool any_has_ended(void *argument)
{
    struct candidates *candidates = argument;
    if (candidates->ended == candidates->count &&
        candidates->checked != candidates->dispatcher->ended_candidates)
        find_ended(candidates);
    candidates->checked = candidates->dispatcher->ended_candidates;
    return candidates->ended < candidates->count;
}

static tl_status never_posted(const tl_transfer *transfer)
{
    return FAIL(TL_ERR_INVALID, "the transfer with '%s' has not been posted", transfer->peer->name);
}

static bool should_nap(const tl_transfer *transfer)
{
    struct dispatcher *dispatcher = transfer->peer->dispatcher;
    if (!transfer->executor || !transfer->executor->ops->needs_core)
        return false;
    bool again = dispatcher->poll_streak.subject == (uintptr_t)transfer &&
                 progress_is_polled_back_to_back(&dispatcher->context->progress);
    dispatcher->poll_streak.subject = (uintptr_t)transfer;
    dispatcher->poll_streak.length = again ? dispatcher->poll_streak.length + 1 : 0;
    return again && dispatcher->poll_streak.length % POLLS_BEFORE_NAP == 0;
}

tl_status tl_transfer_wait(tl_transfer *transfer, int64_t timeout)
{
    REQUIRE(transfer);
    if (transfer_status(transfer) == TL_OK)
        return TL_OK;
    struct context *context = transfer->peer->context;
    tl_status status = context_enter_any(context);
    if (status)
        return status;
    if (!progress_wait(&context->progress, transfer_is_idle, transfer, timeout) && !timeout &&
        should_nap(transfer))
        progress_sleep(&context->progress, transfer_is_idle, transfer, clock_now() + NAP);
    status = transfer_status(transfer);
    if (transfer->phase == PHASE_NEW)
        never_posted(transfer);
    else if (status < 0)
        error_set("%s", transfer->failure ? transfer->failure : tl_status_name(status));
    context_unlock(context);
    return status;
}

tl_status tl_transfer_wait_any(tl_transfer *const *transfers, size_t count, int64_t timeout,
                               size_t *index)
{
    REQUIRE(transfers && count && transfers[0] && index);
    struct context *context = transfers[0]->peer->context;
    struct dispatcher *dispatcher = transfers[0]->peer->dispatcher;
    struct candidates candidates = {dispatcher, transfers, count, count};
    uint64_t ended_before = atomic_load(&dispatcher->ended_transfers);
    for (size_t i = count; i--;) {
        if (!transfers[i] || transfers[i]->peer->context != context)
            return FAIL(TL_ERR_INVALID, "transfer %zu is not of the same agent as the first", i);
        tl_status status = transfer_status(transfers[i]);
        if (status == TL_ERR_INVALID)
            return never_posted(transfers[i]);
        if (status != TL_PENDING)
            candidates.ended = i;
        atomic_store_explicit(&transfers[i]->is_candidate, true, memory_order_relaxed);
    }
    if (context_enter_any(context))
        return TL_ERR_CLOSED;
    /* A transfer may have ended between the look at it and its mark. */
    if (candidates.ended == count && dispatcher->ended_transfers != ended_before)
        find_ended(&candidates);
    candidates.checked = dispatcher->ended_candidates;
    bool found = progress_wait(&context->progress, any_has_ended, &candidates, timeout);
    context_unlock(context);
    if (found)
        *index = candidates.ended;
    return found ? TL_OK : TL_PENDING;
}

tl_status tl_queue_watch(tl_queue *queue, tl_transfer *transfer, uint64_t tag)
{
    REQUIRE(queue && transfer);
    if (!completion_queue_is_of(queue, transfer->peer->context) || transfer->phase == PHASE_NEW)
        return FAIL(TL_ERR_INVALID, "a queue watches posted transfers of its own agent");
    return completion_queue_watch(queue, &transfer->watchers, transfer_is_idle, transfer, tag);
}
