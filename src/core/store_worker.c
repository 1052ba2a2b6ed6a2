/* A store's threads. Each holds the lock except while it is inside the back end. */
#include "core/store.h"
#include "platform/loader.h"

#define MOST_ACCESSES 384 /* 15 MiB */

/* Makes a call into the back end without the lock, and stores its status. */
#define CALL(worker, status, call)                                                            \
    do {                                                                                      \
        agent_unlock((worker)->store->agent);                                                 \
        (status) =                                                                            \
            plugin_result(&(worker)->store->backend->plugin, (worker)->store->backend->call); \
        agent_lock((worker)->store->agent);                                                   \
        (worker)->store->progressed = true;                                                   \
    } while (0)

static struct worker *worker_of(tl_job *job)
{
    return CONTAINER_OF(job, struct worker, job);
}

static bool is_abandoned(const struct worker *worker)
{
    return worker->query ? worker->query->status != TL_OK : !batch_transfer(&worker->batch);
}

static bool job_is_cancelled(tl_job *job)
{
    struct worker *worker = worker_of(job);
    agent_lock(worker->store->agent);
    bool cancelled = is_abandoned(worker);
    agent_unlock(worker->store->agent);
    return cancelled;
}

static bool job_enter(tl_job *job)
{
    struct worker *worker = worker_of(job);
    agent_lock(worker->store->agent);
    bool allowed = !is_abandoned(worker);
    for (size_t i = 0; allowed && i < worker->batch.access_count; i++)
        access_enter(worker->batch.accesses[i]);
    agent_unlock(worker->store->agent);
    return allowed;
}

static void job_leave(tl_job *job)
{
    struct worker *worker = worker_of(job);
    tl_agent *agent = worker->store->agent;
    agent_lock(agent);
    worker->store->progressed = true;
    for (size_t i = 0; i < worker->batch.access_count; i++)
        access_leave(agent, worker->batch.accesses[i]);
    agent_unlock(agent);
}

static tl_status job_note_version(tl_job *job, const void *item, const char *version)
{
    struct worker *worker = worker_of(job);
    agent_lock(worker->store->agent);
    tl_transfer *transfer = batch_transfer(&worker->batch);
    tl_status status = transfer ? versions_note(transfer, item, version) : TL_OK;
    agent_unlock(worker->store->agent);
    return status;
}

static struct query *open_query(const struct store *store)
{
    struct query *query;
    DL_FOREACH (store->queries, query) {
        if (query->asked < query->count)
            break;
    }
    return query;
}

/* One that is committed, or whose transfer has failed, and that no worker is writing. */
static struct draft *finished_draft(const struct store *store)
{
    struct draft *draft;
    DL_FOREACH (store->drafts, draft) {
        if (!draft->transfer && !draft->workers)
            break;
    }
    return draft;
}

/* Tiny pieces make long lists, so fewer workers take them. One that ends a batch looks again. */
static bool can_cut(const struct store *store)
{
    return store->line && store->access_count < MOST_ACCESSES;
}

bool store_has_work(const struct store *store)
{
    return can_cut(store) || open_query(store) || finished_draft(store);
}

/* Work spreads one worker at a time: each that takes some gets another going for the rest. */
static void pass_on(struct store *store)
{
    if (store_has_work(store))
        store_rouse(store);
}

static void answer(struct worker *worker, struct query *query)
{
    size_t index = query->asked++;
    query->unanswered++;
    worker->query = query;
    pass_on(worker->store);
    tl_status status;
    CALL(worker, status,
         query(worker->handle, &worker->job, query->names[index], &query->sizes[index]));
    if (status)
        query_fail(query, status, tl_last_error());
    worker->query = NULL;
    query->unanswered--;
    progress_announce(&worker->store->agent->progress);
}

static void end_draft(struct worker *worker, struct draft *draft)
{
    struct store *store = worker->store;
    DL_DELETE(store->drafts, draft);
    if (draft->state == DRAFT_OPEN) {
        agent_unlock(store->agent);
        store->backend->end(worker->handle, draft->handle);
        agent_lock(store->agent);
    }
    draft->item->users--;
    free(draft);
    progress_announce(&store->agent->progress);
}

static bool has_begun(void *draft)
{
    return ((struct draft *)draft)->state != DRAFT_BEGINNING;
}

/* The first worker on a draft begins it, and the last one commits it. */
static tl_status write_part(struct worker *worker, struct draft *draft)
{
    struct progress *progress = &worker->store->agent->progress;
    tl_extent *extent = worker->batch.extents;
    tl_status status = TL_OK;
    if (draft->state == DRAFT_NEW) {
        draft->state = DRAFT_BEGINNING;
        CALL(worker, status,
             begin(worker->handle, &worker->job, extent->item, draft->size, draft->part_size,
                   &draft->handle));
        draft->state = status ? DRAFT_REFUSED : DRAFT_OPEN;
        progress_announce(progress);
    }
    progress_sleep(progress, has_begun, draft, NEVER);
    /* Whoever was refused has failed the transfer before anyone else gets the lock. */
    if (status || !draft->transfer)
        return status;
    extent->draft = draft->handle;
    CALL(worker, status, write(worker->handle, &worker->job, extent, 1));
    if (status || !draft->transfer || draft->bytes_cut < draft->size || draft->workers > 1)
        return status;
    CALL(worker, status, commit(worker->handle, &worker->job, draft->handle));
    draft->transfer = NULL;
    return status;
}

static tl_status move_batch(struct worker *worker)
{
    struct batch *batch = &worker->batch;
    pass_on(worker->store);
    tl_status status = TL_OK;
    if (!batch->count || (batch->is_write && (status = batch_move_staged(worker->store, batch))))
        return status;
    if (batch->draft)
        return write_part(worker, batch->draft);
    if (batch->is_write)
        CALL(worker, status, write(worker->handle, &worker->job, batch->extents, batch->count));
    else
        CALL(worker, status, read(worker->handle, &worker->job, batch->extents, batch->count));
    return status || batch->is_write ? status : batch_move_staged(worker->store, batch);
}

static void serve_line(struct worker *worker)
{
    struct batch *batch = &worker->batch;
    tl_status status = batch_cut(worker->store, batch) ? move_batch(worker) : TL_OK;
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
}

/* False if there was nothing to do. */
static bool work(struct worker *worker)
{
    struct store *store = worker->store;
    struct draft *draft = finished_draft(store);
    struct query *query = open_query(store);
    if (draft)
        end_draft(worker, draft);
    else if (query)
        answer(worker, query);
    else if (can_cut(store))
        serve_line(worker);
    else
        return false;
    return true;
}

static void *run(void *argument)
{
    struct worker *worker = argument;
    struct store *store = worker->store;
    agent_lock(store->agent);
    for (;;) {
        worker->is_busy = true;
        while (work(worker))
            continue;
        worker->is_busy = false;
        if (store->is_closing)
            break;
        store->idle_workers++;
        condition_wait(&store->work, &store->agent->progress.mutex, NEVER);
        store->idle_workers--;
        store->wake_ups -= store->wake_ups > 0;
    }
    agent_unlock(store->agent);
    store->backend->stop_worker(worker->handle);
    batch_free(&worker->batch);
    return NULL;
}

tl_status worker_start(struct store *store)
{
    struct worker *worker = malloc(sizeof *worker);
    if (!worker)
        return FAIL_NO_MEMORY("a worker");
    size_t extents = MAX(store->traits.batch_extents, SORTED_BATCH_EXTENTS);
    *worker = (struct worker){.job = {job_enter, job_leave, job_is_cancelled, job_note_version},
                              .store = store,
                              .batch = {.extents = calloc(extents, sizeof(tl_extent)),
                                        .items = calloc(extents, sizeof(struct item *))}};
    const tl_store_backend *backend = store->backend;
    tl_status status =
        worker->batch.extents && worker->batch.items
            ? plugin_result(&backend->plugin, backend->start_worker(store->handle, &worker->handle))
            : FAIL_NO_MEMORY("a worker");
    if (!status &&
        (status = system_start_thread(&worker->thread, &store->agent->progress.cores, run, worker)))
        backend->stop_worker(worker->handle);
    if (status) {
        batch_free(&worker->batch);
        free(worker);
    } else {
        store->workers[store->worker_count++] = worker;
    }
    return status;
}
