/* A store's threads. Each holds the lock except while it is inside the back end. */
#include "exec/store/store.h"
#include "platform/copy_guarded.h"
#include "platform/loader.h"

#include <stdio.h>

#define START_RETRY (100 * MILLISECOND)

/* Makes a call into the back end without the lock, and gives its status. */
#define CALL(worker, call)                                                                 \
    (begin_call(worker), end_call(worker, plugin_result(&(worker)->store->backend->plugin, \
                                                        (worker)->store->backend->call)))

static void begin_call(struct store_worker *worker)
{
    worker->is_in_call = true;
    context_unlock(worker->store->context);
}

static tl_status end_call(struct store_worker *worker, tl_status status)
{
    context_lock(worker->store->context);
    worker->is_in_call = false;
    worker->silent_time = 0;
    if (status == TL_ERR_CANCELLED)
        worker_set_stuck(worker, false);
    else
        worker_note_progress(worker);
    return status;
}

/* Takes the lock, for a back end that calls its job. */
static struct store_worker *enter_job(tl_job *job)
{
    struct store_worker *worker = CONTAINER_OF(job, struct store_worker, job);
    context_lock(worker->store->context);
    return worker;
}

static bool is_abandoned(const struct store_worker *worker)
{
    if (worker->settling)
        return worker->store->context->state >= CONTEXT_STOPPING;
    return worker->query ? worker->query->status != TL_OK : !batch_transfer(&worker->batch);
}

static bool job_is_cancelled(tl_job *job)
{
    struct store_worker *worker = enter_job(job);
    bool cancelled = is_abandoned(worker);
    context_unlock(worker->store->context);
    return cancelled;
}

static bool job_enter(tl_job *job)
{
    struct store_worker *worker = enter_job(job);
    bool allowed = !is_abandoned(worker);
    for (size_t i = 0; allowed && i < worker->batch.access_count; i++)
        access_enter(worker->batch.accesses[i]);
    context_unlock(worker->store->context);
    return allowed;
}

static void job_leave(tl_job *job)
{
    struct store_worker *worker = enter_job(job);
    worker_note_progress(worker);
    for (size_t i = 0; i < worker->batch.access_count; i++)
        access_leave(worker->batch.accesses[i]);
    context_unlock(worker->store->context);
}

static tl_status job_note_version(tl_job *job, const void *item, const char *version)
{
    struct store_worker *worker = enter_job(job);
    tl_status status = versions_note(&worker->batch, item, version);
    context_unlock(worker->store->context);
    return status;
}

static void job_set_starved(tl_job *job, bool is_starved)
{
    struct store_worker *worker = enter_job(job);
    struct store *store = worker->store;
    worker->is_starved = is_starved;
    store->starved_workers += is_starved ? 1 : -1U;
    /* Workers that take turns with a few descriptors are slow, and not stalled. */
    if (!is_starved && !is_abandoned(worker))
        store->starved_time = 0;
    worker_set_stuck(worker, is_starved && !store->traits.needs_connection);
    progress_wake_waiters(&store->context->progress);
    context_unlock(store->context);
}

static void job_note_doubt(tl_job *job)
{
    struct store_worker *worker = enter_job(job);
    struct draft *draft = worker->batch.draft;
    if (!draft->is_unacknowledged) {
        draft->is_unacknowledged = true;
        draft->item->unacknowledged_drafts++;
        worker->store->fences++;
    }
    context_unlock(worker->store->context);
}

static void job_note_fault(tl_job *job)
{
    struct store_worker *worker = enter_job(job);
    tl_transfer *transfer = batch_transfer(&worker->batch);
    if (transfer)
        transfer_fail(transfer, TL_ERR_IO, "its own memory " FAULT_CAUSE);
    context_unlock(worker->store->context);
}

void store_wake_next(struct store *store)
{
    if (store_next_queue(store))
        store_wake_worker(store);
}

/* Queries take turns, a name at a time. */
static void answer(struct store_worker *worker, struct query *query)
{
    size_t index = query->asked++;
    query->unanswered++;
    worker->query = query;
    DL_DELETE(worker->store->queries, query);
    DL_APPEND(worker->store->queries, query);
    store_wake_next(worker->store);
    tl_status status = CALL(
        worker, query(worker->handle, &worker->job, query->names[index], &query->sizes[index]));
    if (status)
        query_fail(query, status, tl_last_error());
    worker->query = NULL;
    query->unanswered--;
    worker_leave_slot(worker);
    progress_wake_waiters(&worker->store->context->progress);
}

/* Waits until the draft can no longer land. That may take long, so the worker gives up its slot. */
static void settle(struct store_worker *worker, struct draft *draft)
{
    struct store *store = worker->store;
    worker->settling = draft;
    store->settling_workers++;
    worker_set_stuck(worker, true);
    progress_wake_waiters(&store->context->progress);
    context_unlock(store->context);
    store->backend->settle(worker->handle, &worker->job, draft->handle);
    context_lock(store->context);
    worker->settling = NULL;
    store->settling_workers--;
    store->fences--;
    draft->item->unacknowledged_drafts--;
    worker_set_stuck(worker, false);
}

static void end_draft(struct store_worker *worker, struct draft *draft)
{
    struct store *store = worker->store;
    DL_DELETE(store->drafts, draft);
    store_wake_next(store);
    if (draft->is_unacknowledged)
        settle(worker, draft);
    if (draft->state == DRAFT_OPEN) {
        begin_call(worker);
        store->backend->end(worker->handle, draft->handle);
        end_call(worker, TL_ERR_CANCELLED); /* tidying up shows nothing about the store */
    }
    item_release(store, draft->item);
    free(draft);
    worker_leave_slot(worker);
    progress_wake_waiters(&store->context->progress);
}

static bool has_begun(void *worker)
{
    return ((struct store_worker *)worker)->batch.draft->state != DRAFT_BEGINNING;
}

static bool has_begun_or_starves(void *worker)
{
    return has_begun(worker) || ((struct store_worker *)worker)->store->starved_workers;
}

/* The descriptor that the draft waits for may be another draft's, which needs workers to end. */
static void await_beginning(struct store_worker *worker)
{
    struct store *store = worker->store;
    progress_sleep(&store->context->progress, has_begun_or_starves, worker, NEVER);
    if (!has_begun(worker) && !store->traits.needs_connection)
        worker_set_stuck(worker, true);
    progress_sleep(&store->context->progress, has_begun, worker, NEVER);
    worker_set_stuck(worker, false);
}

/* The first worker on a draft begins it, and the last one commits it. */
static tl_status write_part(struct store_worker *worker, struct draft *draft)
{
    struct progress *progress = &worker->store->context->progress;
    tl_extent *extent = worker->batch.extents;
    tl_status status = TL_OK;
    if (draft->state == DRAFT_NEW) {
        draft->state = DRAFT_BEGINNING;
        status = CALL(worker, begin(worker->handle, &worker->job, extent->item, draft->size,
                                    draft->part_size, &draft->handle));
        draft->state = status ? DRAFT_REFUSED : DRAFT_OPEN;
        progress_wake_waiters(progress);
    }
    await_beginning(worker);
    /* If begin() failed, its worker has failed the transfer before any other gets the lock. */
    if (status || !draft->transfer)
        return status;
    extent->draft = draft->handle;
    worker->batch.may_land = draft->size <= draft->part_size; /* the only part may publish it */
    status = CALL(worker, write(worker->handle, &worker->job, extent, 1));
    if (status || !draft->transfer || draft->bytes_issued < draft->size || draft->workers > 1)
        return status;
    worker->batch.may_land = true;
    status = CALL(worker, commit(worker->handle, &worker->job, draft->handle));
    target_note_replaced(worker->store->stores, draft->item->target);
    draft->transfer = NULL;
    return status;
}

/* A write to a file that has lost its name to a draft would be lost with that file. */
static tl_status reopen_replaced(struct store_worker *worker)
{
    const struct store_batch *batch = &worker->batch;
    tl_status status = TL_OK;
    for (size_t i = 0; i < batch->count && !status; i++) {
        struct item *item = batch->items[i];
        if (!item_is_replaced(item))
            continue;
        uint64_t replacements = item->target->replacements;
        status = CALL(worker, reopen_item(worker->handle, &worker->job, item->handle));
        if (!status)
            item->replacements = replacements;
    }
    return status;
}

static tl_status move_batch(struct store_worker *worker)
{
    struct store_batch *batch = &worker->batch;
    tl_status status = TL_OK;
    if (!batch->count || (batch->is_write && (status = batch_move_staged(worker->store, batch))))
        return status;
    if (batch->draft)
        return write_part(worker, batch->draft);
    if (batch->has_replaced_item && (status = reopen_replaced(worker)))
        return status;
    batch->may_land = batch->is_write && batch_transfer(batch);
    if (batch->is_write)
        status = CALL(worker, write(worker->handle, &worker->job, batch->extents, batch->count));
    else
        status = CALL(worker, read(worker->handle, &worker->job, batch->extents, batch->count));
    return status || batch->is_write ? status : batch_move_staged(worker->store, batch);
}

static void serve_queue(struct store_worker *worker)
{
    struct store_batch *batch = &worker->batch;
    tl_status status = batch_take(worker->store, worker->queue, batch) ? move_batch(worker) : TL_OK;
    worker_leave_slot(worker);
    tl_transfer *transfer = batch_transfer(batch);
    uint64_t bytes = batch->bytes;
    if (transfer && !status && batch->gpu >= 0)
        transfer->info.bytes_mapped += bytes;
    batch_clear(worker->store, batch);
    if (transfer && status)
        /* As an outcome, TL_ERR_INVALID would mean that it was never posted. */
        transfer_fail(transfer, status == TL_ERR_INVALID ? TL_ERR_IO : status, "%s",
                      tl_last_error());
    else if (transfer)
        transfer_advance(transfer, bytes);
    batch_trim(worker->store, batch);
}

/* False if there was nothing to do. Once the store is closing, no worker is woken for a draft. */
static bool work(struct store_worker *worker)
{
    struct store *store = worker->store;
    struct store_queue *queue = store_next_queue(store);
    if (!queue && store->is_closing && store_finished_draft(store))
        queue = &store->any_disk.queues[QUEUE_FINISHED_DRAFTS];
    if (!queue)
        return false;
    worker_take_slot(worker, queue);
    if (queue->kind == QUEUE_FINISHED_DRAFTS)
        end_draft(worker, store_finished_draft(store));
    else if (queue->kind == QUEUE_QUERIES)
        answer(worker, store_next_query(store));
    else
        serve_queue(worker);
    return true;
}

static void *run(void *argument)
{
    struct store_worker *worker = argument;
    struct store *store = worker->store;
    context_lock(store->context);
    /* Listed only now, so that the supervisor has nothing to undo if the thread cannot start. */
    store->workers[store->worker_count++] = worker;
    store->wants_worker = false;
    pthread_cond_signal(&store->supervisor_wakeup);
    for (;;) {
        while (work(worker))
            continue;
        if (store->is_closing)
            break;
        store->idle_workers++;
        condition_wait(&store->work, &store->context->progress.mutex, NEVER);
        store->idle_workers--;
        store->wake_ups -= store->wake_ups > 0;
    }
    progress_wake_waiters(&store->context->progress);
    context_unlock(store->context);
    store->backend->stop_worker(worker->handle);
    batch_free(&worker->batch);
    return NULL;
}

/* Called without the lock. */
static tl_status start_worker(struct store *store)
{
    struct store_worker *worker = malloc(sizeof *worker);
    if (!worker)
        return FAIL_NO_MEMORY("a worker");
    size_t extents = MAX(store->traits.batch_extents, SORTED_BATCH_EXTENTS);
    *worker = (struct store_worker){.job = {job_enter, job_leave, job_is_cancelled,
                                            job_note_version, job_set_starved, job_note_doubt,
                                            job_note_fault, copy_guarded},
                                    .store = store,
                                    .batch = {.extents = calloc(extents, sizeof(tl_extent)),
                                              .items = calloc(extents, sizeof(struct item *))}};
    const tl_store_backend *backend = store->backend;
    tl_status status =
        worker->batch.extents && worker->batch.items
            ? plugin_result(&backend->plugin, backend->start_worker(store->handle, &worker->handle))
            : FAIL_NO_MEMORY("a worker");
    if (!status && (status = system_start_thread(&worker->thread, &store->context->progress.cores,
                                                 run, worker)))
        backend->stop_worker(worker->handle);
    if (status) {
        batch_free(&worker->batch);
        free(worker);
    }
    return status;
}

/* If a worker cannot start, the store runs without it, and retries while there is work. */
void *store_supervise(void *argument)
{
    struct store *store = argument;
    struct context *context = store->context;
    unsigned started = 0;
    context_lock(context);
    while (!store->is_closing || store->worker_count < started) {
        if (store->worker_count < started || !store->wants_worker || started == MAX_WORKERS) {
            condition_wait(&store->supervisor_wakeup, &context->progress.mutex, NEVER);
            continue;
        }
        context_unlock(context);
        tl_status status = start_worker(store);
        context_lock(context);
        started += !status;
        snprintf(store->start_failure, sizeof store->start_failure, "%s",
                 status ? tl_last_error() : "");
        if (status && !store->is_closing) {
            condition_wait(&store->supervisor_wakeup, &context->progress.mutex,
                           clock_now() + START_RETRY);
            store->wants_worker =
                store->busy_workers == store->worker_count && store_next_queue(store);
        }
    }
    context_unlock(context);
    for (unsigned i = 0; i < started; i++)
        pthread_join(store->workers[i]->thread, NULL);
    store_free_stages(store);
    return NULL;
}
