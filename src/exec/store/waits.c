/* Blocked transfers, which are parked so that they hold up no worker and no other transfer.
 *
 * A write that has failed may still land, from a call in flight or a request without an answer. It
 * is then a fence: in every store of the agent, later writes to its target wait for it. A write of
 * nothing has no target, and waits for all the fences of all stores of its store's name.
 */
#include "exec/store/store.h"
#include "platform/fd.h"

/* In rising order of priority for error messages. */
enum blocker { BLOCKER_NONE, BLOCKER_STUCK_CALL, BLOCKER_SHORTAGE, BLOCKER_FENCE };

struct store_wait {
    tl_transfer *transfer;
    const struct item *item;
    int64_t time;
    UT_hash_handle hh;
};

bool store_has_blockers(const struct store *store)
{
    for (const struct store *each = store->stores->list; each; each = each->next) {
        if (each->fences)
            return true;
    }
    return store->stuck_workers;
}

static bool shares_target(const struct item *one, const struct item *other)
{
    return one->target && other->target && !strcmp(one->target->name, other->target->name);
}

static bool fences_item(const struct store *store, const struct item *item)
{
    const struct draft *draft;
    DL_FOREACH (store->drafts, draft) {
        if (draft->is_unacknowledged && shares_target(draft->item, item))
            return true;
    }
    for (unsigned i = 0; i < store->worker_count; i++) {
        const struct store_worker *worker = store->workers[i];
        if (worker->settling && shares_target(worker->settling->item, item))
            return true;
        const struct store_batch *batch = &worker->batch;
        for (size_t at = 0; batch->is_fence && at < batch->count; at++) {
            bool is_repeat = at && batch->items[at] == batch->items[at - 1];
            if (!is_repeat && shares_target(batch->items[at], item))
                return true;
        }
    }
    return false;
}

static bool is_fenced(const struct store *store, const struct item *item)
{
    for (const struct store *each = store->stores->list; each; each = each->next) {
        if (each->fences &&
            (item ? fences_item(each, item) : !strcmp(each->traits.name, store->traits.name)))
            return true;
    }
    return false;
}

static bool has_open_draft(const struct store *store, const tl_transfer *transfer)
{
    const struct draft *draft = draft_in_progress(store, transfer);
    return draft && draft->state == DRAFT_OPEN;
}

/* A worker that lacks a descriptor shows that a new draft would lack one too. A hung worker shows
 * that its transfer's other batches would hang, and its item's, if the batch has one item. */
static enum blocker blocker_in(const struct store_worker *worker, const tl_transfer *transfer,
                               const struct item *item)
{
    const struct store_batch *batch = &worker->batch;
    if (!worker->is_stuck || !batch->count)
        return BLOCKER_NONE;
    bool writes = transfer->kind == TRANSFER_WRITE;
    bool has_item = batch->items[0] == item && batch->items[batch->count - 1] == item;
    if (!worker->is_starved)
        return has_item || batch_transfer(batch) == transfer ? BLOCKER_STUCK_CALL : BLOCKER_NONE;
    bool needs_descriptor = item->is_atomic ? !has_open_draft(worker->store, transfer) : has_item;
    return writes && needs_descriptor ? BLOCKER_SHORTAGE : BLOCKER_NONE;
}

static enum blocker find_blocker(const struct store *store, const tl_transfer *transfer,
                                 const struct item *item)
{
    if (transfer->kind == TRANSFER_WRITE && is_fenced(store, item))
        return BLOCKER_FENCE;
    enum blocker blocker = BLOCKER_NONE;
    for (unsigned i = 0; item && store->stuck_workers && i < store->worker_count; i++) {
        enum blocker found = blocker_in(store->workers[i], transfer, item);
        blocker = MAX(blocker, found);
    }
    return blocker;
}

bool store_must_wait(const struct store *store, const tl_transfer *transfer,
                     const struct item *item)
{
    return find_blocker(store, transfer, item) != BLOCKER_NONE;
}

tl_status store_park(struct store *store, tl_transfer *transfer, const struct item *item)
{
    /* NOLINTNEXTLINE(bugprone-sizeof-expression): the key is a pointer */
    struct store_wait *wait = HASH_ADD_NEW(store->waits, transfer, transfer);
    if (!wait)
        return FAIL_NO_MEMORY("a transfer that must wait");
    wait->item = item;
    transfer_enqueue(transfer, &store->parked, transfer->info.bytes);
    return TL_PENDING;
}

void store_forget_wait(struct store *store, const tl_transfer *transfer)
{
    struct store_wait *wait;
    HASH_FIND_PTR(store->waits, &transfer, wait);
    if (wait)
        HASH_DEL(store->waits, wait);
    free(wait);
}

void stores_unpark(struct stores *stores)
{
    for (struct store *store = stores->list; store; store = store->next) {
        tl_transfer *transfer, *next;
        struct store_wait *wait;
        bool has_freed = false;
        DL_FOREACH_SAFE (store->parked, transfer, next) {
            HASH_FIND_PTR(store->waits, &transfer, wait);
            if (wait && store_must_wait(store, transfer, wait->item))
                continue;
            store_forget_wait(store, transfer);
            store_enqueue(store, transfer, false);
            has_freed = true;
        }
        if (has_freed)
            store_wake_worker(store);
    }
}

static void give_up(tl_transfer *transfer, const struct item *item, enum blocker blocker,
                    int64_t timeout)
{
    const char *label = item ? item->label : transfer->peer->name;
    if (blocker == BLOCKER_SHORTAGE)
        transfer_fail(transfer, TL_ERR_STALLED, "'%s' waited for %g s, and " FD_SHORTAGE, label,
                      clock_seconds(timeout));
    else if (blocker == BLOCKER_FENCE)
        transfer_fail(transfer, TL_ERR_STALLED,
                      "an earlier write to '%s' has had no answer for %g s, and could land after "
                      "this one; post it again later",
                      label, clock_seconds(timeout));
    else
        transfer_fail(transfer, TL_ERR_STALLED, "it made no progress for %g s, at '%s'",
                      clock_seconds(timeout), label);
}

/* Failing a transfer can fail others of its group, so the search starts again after each. */
void store_age_waits(struct store *store, int64_t elapsed, bool has_starved)
{
    int64_t timeout = store->context->options.stall_timeout;
    for (struct store_wait *wait = store->waits; wait; wait = wait->hh.next) {
        bool is_starved =
            has_starved && find_blocker(store, wait->transfer, wait->item) == BLOCKER_SHORTAGE;
        wait->time = is_starved ? timeout : wait->time + elapsed;
    }
    for (struct store_wait *wait = store->waits; wait;) {
        if (wait->time < timeout) {
            wait = wait->hh.next;
            continue;
        }
        give_up(wait->transfer, wait->item, find_blocker(store, wait->transfer, wait->item),
                timeout);
        wait = store->waits;
    }
}

void store_fail_waits_for(struct store *store, const struct item *item)
{
    for (struct store_wait *wait = store->waits; wait;) {
        if (wait->item != item) {
            wait = wait->hh.next;
            continue;
        }
        transfer_fail(wait->transfer, TL_ERR_STALE, "'%s' was deregistered", item->label);
        wait = store->waits;
    }
}
