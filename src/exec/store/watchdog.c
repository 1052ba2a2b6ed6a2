/* Noticing stalls, so that each fails only what it holds up.
 *
 * A call is silent while neither it nor any other call for its item moves. After a quarter of the
 * stall timeout another worker takes its slot, and after the whole timeout its transfer fails.
 * Queued work fails only if its disk as a whole, with those new workers, is silent that long.
 */
#include "exec/store/store.h"
#include "platform/fd.h"

#include <stdio.h>

void worker_set_stuck(struct store_worker *worker, bool is_stuck)
{
    struct store *store = worker->store;
    if (worker->is_stuck == is_stuck)
        return;
    worker->is_stuck = is_stuck;
    worker_count_call(worker, is_stuck ? -1 : 1);
    if (!is_stuck) {
        store->stuck_workers--;
        stores_unpark(store->stores);
        return;
    }
    store->stuck_workers++;
    store_wake_next(store);
}

void worker_note_progress(struct store_worker *worker)
{
    struct store *store = worker->store;
    store->progressed = worker->has_progressed = true;
    worker->queue->disk->has_progressed = true;
    if (worker->batch.count)
        worker->batch.items[0]->progress_tick = store->tick;
    worker_set_stuck(worker, false);
}

static void fail_call(struct store_worker *worker, const char *cause)
{
    tl_transfer *transfer = batch_transfer(&worker->batch);
    if (worker->query)
        query_give_up(worker->store, worker->query, TL_ERR_STALLED, cause);
    else if (transfer)
        transfer_fail(transfer, TL_ERR_STALLED, "%s, at '%s'", cause,
                      worker->batch.items[0]->label);
}

static void check_worker(struct store_worker *worker, int64_t elapsed, const char *silence)
{
    const struct store *store = worker->store;
    const struct store_batch *batch = &worker->batch;
    bool has_moved =
        worker->has_progressed || (batch->count && batch->items[0]->progress_tick == store->tick);
    worker->has_progressed = false;
    /* A worker that waits for another to begin their draft is as stuck as that one. */
    bool is_waiting = batch->draft && batch->draft->state == DRAFT_BEGINNING && !worker->is_in_call;
    if (has_moved || worker->is_starved || !(worker->is_in_call || is_waiting)) {
        worker->silent_time = 0;
        return;
    }
    worker->silent_time += elapsed;
    int64_t timeout = store->context->options.stall_timeout;
    if (worker->silent_time >= timeout / 4)
        worker_set_stuck(worker, true);
    /* A store on a network tries a silent request again, and ends it by itself if others move. */
    bool may_recover = store->traits.needs_connection && store->silent_time < timeout;
    if (worker->silent_time >= timeout && !is_waiting && !may_recover)
        fail_call(worker, silence);
}

/* Returns whether work is waiting for the disk. */
static bool check_disk(struct store *store, struct disk *disk, int64_t elapsed, const char *cause)
{
    struct query *unasked;
    DL_SEARCH_SCALAR(store->queries, unasked, asked, 0);
    bool has_queries = disk == &store->any_disk;
    bool has_queued = disk_first_queued(disk) || (has_queries && unasked);
    disk->stalled_time = has_queued && !disk->has_progressed ? disk->stalled_time + elapsed : 0;
    disk->has_progressed = !has_queued; /* work that comes later has not waited for a whole tick */
    if (disk->stalled_time < store->context->options.stall_timeout)
        return has_queued;
    disk->stalled_time = 0;
    for (tl_transfer *transfer; (transfer = disk_first_queued(disk));)
        transfer_fail(transfer, TL_ERR_STALLED, "%s", cause);
    for (struct query *query = store->queries; query && has_queries; query = query->next) {
        if (!query->asked)
            query_give_up(store, query, TL_ERR_STALLED, cause);
    }
    return true;
}

void store_check(struct timer *watchdog)
{
    struct store *store = CONTAINER_OF(watchdog, struct store, watchdog.timer);
    int64_t timeout = store->context->options.stall_timeout;
    int64_t elapsed = watchdog_elapsed(store->context, &store->watchdog);
    char silence[64], cause[sizeof silence + sizeof store->start_failure + sizeof FD_SHORTAGE];
    snprintf(silence, sizeof silence, "it made no progress for %g s", clock_seconds(timeout));
    const char *reason = store->starved_workers ? FD_SHORTAGE : store->start_failure;
    snprintf(cause, sizeof cause, "%s%s%s", silence, *reason ? ": " : "", reason);

    store->silent_time = store->progressed ? 0 : store->silent_time + elapsed;
    store->starved_time = store->starved_workers ? store->starved_time + elapsed : 0;
    bool has_starved = store->starved_time >= timeout;
    for (unsigned i = 0; i < store->worker_count; i++) {
        check_worker(store->workers[i], elapsed, silence);
        if (has_starved && store->workers[i]->is_starved)
            fail_call(store->workers[i], cause);
    }
    store_age_waits(store, elapsed, has_starved);
    if (has_starved)
        store->starved_time = 0;
    /* Where every call needs a descriptor, queued transfers would fail to get one too. */
    int64_t waited = has_starved && store->traits.needs_connection ? timeout : elapsed;
    bool has_work = store->parked || store_next_queue(store);
    for (struct disk *disk = store->disks; disk; disk = disk->next)
        has_work |= check_disk(store, disk, waited, cause);
    store->progressed = false;
    store->tick++;

    if (store->busy_workers > store->settling_workers || has_work)
        watchdog_start(store->context, &store->watchdog);
}
