/* Opening and closing a store, and giving it work. */
#include "exec/store/store.h"

#include "net/session.h"
#include "platform/loader.h"
#include "platform/text.h"
#include "storage/file/file.h"

#include <strings.h>

static const struct kind {
    const char *name;
    const char *plugin; /* NULL for the one that is built in */
} kinds[] = {{"file", NULL}, {"s3", "objects"}, {"azure", "objects"}};

static void fail_everything(struct store *store, tl_status status, const char *cause)
{
    tl_transfer *transfer, *next;
    DL_FOREACH_SAFE2 (store->peer->session->live, transfer, next, next_live) {
        if (transfer->peer == store->peer)
            transfer_fail(transfer, status, "%s", cause);
    }
    struct query *query;
    DL_FOREACH (store->queries, query)
        query_give_up(store, query, status, cause);
}

void store_wake_worker(struct store *store)
{
    if (store->is_closing)
        return;
    if (!store->watchdog.timer.running) {
        store->progressed = true;
        watchdog_wind(store->agent, &store->watchdog);
    }
    /* A worker that is on its way to the queues gets the next one going. */
    unsigned on_their_way =
        store->worker_count - store->busy_workers - store->idle_workers + store->wake_ups;
    if (on_their_way >= store->traits.workers || !store_next_queue(store))
        return;
    if (store->wake_ups < store->idle_workers) {
        store->wake_ups++;
        pthread_cond_signal(&store->work);
    } else if (!store->wants_worker && !on_their_way) {
        store->wants_worker = true;
        pthread_cond_signal(&store->vacancy);
    }
}

void store_submit(struct store *store, tl_transfer *transfer)
{
    transfer->info.transport = store->kind;
    if (store_read_cached(store, transfer))
        return;
    store_enqueue(store, transfer, false);
    store_wake_worker(store);
}

static void raise_fences(struct store *store, const tl_transfer *transfer)
{
    for (unsigned i = 0; i < store->worker_count; i++) {
        struct store_batch *batch = &store->workers[i]->batch;
        if (batch->may_land && !batch->is_fence && batch->accesses[0]->transfer == transfer) {
            batch->is_fence = true;
            store->fences++;
        }
    }
}

void store_forget(struct store *store, tl_transfer *transfer)
{
    versions_forget(transfer);
    if (store->waits)
        store_forget_wait(store, transfer);
    if (transfer->outcome != TL_OK)
        raise_fences(store, transfer);
    bool needs_worker = false;
    struct draft *draft;
    DL_FOREACH (store->drafts, draft) {
        if (draft->transfer == transfer) {
            draft->transfer = NULL;
            needs_worker |= !draft->workers;
        }
    }
    if (needs_worker)
        store_wake_worker(store);
}

static tl_status open_backend(struct store *store, const char *name, const tl_option *options,
                              size_t count)
{
    char *trimmed = text_trimmed(name);
    if (!trimmed)
        return FAIL_NO_MEMORY("a store");
    const struct kind *kind = kinds;
    while (kind < kinds + COUNT_OF(kinds) && strcasecmp(trimmed, kind->name) != 0)
        kind++;
    free(trimmed);
    if (kind == kinds + COUNT_OF(kinds))
        return FAIL(TL_ERR_INVALID, "there is no store '%s'; choose from file, s3, azure", name);
    const tl_plugin *table = &file_backend.plugin;
    tl_status status =
        kind->plugin ? plugin_load(kind->plugin, sizeof(tl_store_backend), &table) : TL_OK;
    if (status)
        return status;
    store->kind = kind->name;
    store->backend = (const tl_store_backend *)table;
    status = store->backend->open(kind->name, options, count, store->agent->options.stall_timeout,
                                  &store->traits, &store->handle);
    store->traits.workers = MIN(MAX(store->traits.workers, 1), MAX_WORKERS / 2);
    return plugin_result(table, status);
}

/* Called without the lock, once the store is closing. */
static void dismantle(struct store *store)
{
    pthread_join(store->supervisor, NULL);
    store_free_stages(store);
}

void store_free(struct store *store)
{
    if (store->handle)
        store->backend->close(store->handle);
    store_free_disks(store);
    while (store->worker_count)
        free(store->workers[--store->worker_count]);
    pthread_cond_destroy(&store->work);
    pthread_cond_destroy(&store->vacancy);
    free(store);
}

static void stop_threads(struct store *store)
{
    store->is_closing = true;
    pthread_cond_broadcast(&store->work);
    pthread_cond_signal(&store->vacancy);
}

/* Drops the lock. The store stays listed meanwhile, so that closing the agent waits for it. */
static void destroy(struct store *store)
{
    tl_agent *agent = store->agent;
    store->is_lingering = false;
    agent_unlock(agent);
    dismantle(store);
    agent_lock(agent);
    DL_DELETE(agent->stores, store);
    store->is_dismantled = true;
    progress_wake_waiters(&agent->progress);
    if (store->detached_callers)
        return;
    agent_unlock(agent);
    store_free(store);
    agent_lock(agent);
}

/* Frees the closed stores whose drafts have settled since. May drop the lock. */
static void destroy_settled(tl_agent *agent)
{
    for (struct store *store = agent->stores; store;) {
        if (store->is_lingering && !store->fences) { /* NOLINT(clang-analyzer-unix.Malloc) */
            destroy(store);
            store = agent->stores;
        } else {
            store = store->next;
        }
    }
}

static tl_status enlist(struct store *store, tl_peer **result)
{
    tl_agent *agent = store->agent;
    tl_status status = agent_enter(agent);
    if (status)
        return status;
    store->peer = peer_create_for_store(agent, store, store->traits.name);
    if (store->peer) {
        DL_APPEND(agent->stores, store);
        *result = peer_hold(store->peer);
        destroy_settled(agent);
    } else {
        status = FAIL_NO_MEMORY("a store");
    }
    agent_unlock(agent);
    return status;
}

tl_status tl_store_open(tl_agent *agent, const char *kind, const tl_option *options,
                        size_t option_count, tl_peer **result)
{
    REQUIRE(agent && kind && result);
    REQUIRE(options || !option_count);
    for (size_t i = 0; i < option_count; i++)
        REQUIRE(options[i].name && options[i].value);
    if (!agent_is_ours(agent))
        return agent_closed_error(agent);
    struct store *store = calloc(1, sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY("a store");
    store->agent = agent;
    store->tick = 1; /* so that a new item has not moved */
    store->watchdog.timer.fire = store_check;
    disk_add(store, &store->any_disk, 0);
    condition_init(&store->work);
    condition_init(&store->vacancy);
    tl_status status = open_backend(store, kind, options, option_count);
    if (!status)
        status =
            system_start_thread(&store->supervisor, &agent->progress.cores, store_supervise, store);
    if (!status && (status = enlist(store, result))) {
        agent_lock(agent);
        stop_threads(store);
        agent_unlock(agent);
        dismantle(store);
    }
    if (status)
        store_free(store);
    return status;
}

/* Whether nothing is left but drafts in doubt, each with the worker that settles it. */
static bool is_quiet(void *argument)
{
    const struct store *store = argument;
    return !store->callers && !store->drafts && store->busy_workers == store->settling_workers;
}

/* A server's answer can take minutes, and closing does not wait for it. The store then stays in the
 * agent's list, where its fences still hold back the writes of other stores. */
void store_close(struct store *store)
{
    tl_agent *agent = store->agent;
    store->peer->state = PEER_REMOVED;
    stop_threads(store);
    timer_stop(&agent->progress.timers, &store->watchdog.timer);
    fail_everything(store, TL_ERR_CLOSED, "the store was closed");
    progress_sleep(&agent->progress, is_quiet, store, NEVER);
    store_close_items(store);
    peer_end_store(store->peer);
    store->peer = NULL;
    store->is_lingering = true;
    progress_wake_waiters(&agent->progress);
    destroy_settled(agent);
}

static bool first_store_is_unattended(void *agent)
{
    const struct store *first = ((tl_agent *)agent)->stores;
    return !first || !first->is_closing || first->is_lingering;
}

void stores_close_all(tl_agent *agent)
{
    /* Another thread may be in the middle of closing one. */
    while (progress_sleep(&agent->progress, first_store_is_unattended, agent, NEVER) &&
           agent->stores)
        (agent->stores->is_lingering ? destroy : store_close)(agent->stores);
}
