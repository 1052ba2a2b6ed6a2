/* Opening and closing a store, and giving it work. */
#include "core/store.h"

#include "core/session.h"
#include "platform/loader.h"
#include "platform/text.h"
#include "storage/file/file.h"

#include <stdio.h>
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
    char message[TL_MAX_MESSAGE + 1];
    snprintf(message, sizeof message, "the query of '%s' failed: %.600s", store->peer->name, cause);
    struct query *query;
    DL_FOREACH (store->queries, query)
        query_fail(query, status, message);
    progress_announce(&store->agent->progress);
}

static bool is_busy(const struct store *store)
{
    for (unsigned i = 0; i < store->worker_count; i++) {
        if (store->workers[i]->is_busy)
            return true;
    }
    return store_has_work(store);
}

static void check(struct timer *watchdog)
{
    struct store *store = CONTAINER_OF(watchdog, struct store, watchdog.timer);
    int64_t stall_timeout = store->agent->options.stall_timeout;
    int64_t elapsed = watchdog_elapsed(store->agent, &store->watchdog);
    store->silent_time = store->progressed ? 0 : store->silent_time + elapsed;
    store->progressed = false;
    if (store->silent_time >= stall_timeout) {
        error_set("it made no progress for %g s", clock_seconds(stall_timeout));
        fail_everything(store, TL_ERR_STALLED, tl_last_error());
        store->silent_time = 0;
    }
    if (is_busy(store))
        watchdog_wind(store->agent, &store->watchdog);
}

void store_rouse(struct store *store)
{
    if (!store->watchdog.timer.running && !store->is_closing) {
        store->progressed = true;
        watchdog_wind(store->agent, &store->watchdog);
    }
    if (store->wake_ups < store->idle_workers) {
        store->wake_ups++;
        pthread_cond_signal(&store->work);
    } else if (store->worker_count < store->traits.workers && !store->is_closing) {
        tl_status status = worker_start(store);
        if (status && !store->worker_count)
            fail_everything(store, status, tl_last_error());
    }
}

void store_submit(struct store *store, tl_transfer *transfer)
{
    transfer->info.transport = store->kind;
    transfer_join_line(transfer, &store->line);
    store_rouse(store);
}

void store_forget(struct store *store, tl_transfer *transfer)
{
    versions_forget(transfer);
    bool needs_worker = false;
    struct draft *draft;
    DL_FOREACH (store->drafts, draft) {
        if (draft->transfer == transfer) {
            draft->transfer = NULL;
            needs_worker |= !draft->workers;
        }
    }
    /* A draft exists only once a worker does, and a busy one will look again by itself. */
    if (needs_worker)
        pthread_cond_broadcast(&store->work);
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
    store->traits.workers = MIN(MAX(store->traits.workers, 1), MAX_WORKERS);
    return plugin_result(table, status);
}

tl_status tl_store_open(tl_agent *agent, const char *kind, const tl_option *options,
                        size_t option_count, tl_peer **result)
{
    REQUIRE(agent && kind && result);
    REQUIRE(options || !option_count);
    for (size_t i = 0; i < option_count; i++)
        REQUIRE(options[i].name && options[i].value);
    struct store *store = calloc(1, sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY("a store");
    store->agent = agent;
    store->watchdog.timer.fire = check;
    tl_status status = open_backend(store, kind, options, option_count);
    if (status) {
        free(store);
        return status;
    }
    status = agent_enter(agent);
    if (!status) {
        store->peer = peer_create_for_store(agent, store, store->traits.name);
        if (store->peer) {
            condition_init(&store->work);
            DL_APPEND(agent->stores, store);
            *result = peer_hold(store->peer);
        } else {
            status = FAIL_NO_MEMORY("a store");
        }
        agent_unlock(agent);
    }
    if (status) {
        store->backend->close(store->handle);
        free(store);
    }
    return status;
}

static bool has_no_callers(void *store)
{
    return !((struct store *)store)->callers;
}

void store_close(struct store *store)
{
    tl_agent *agent = store->agent;
    store->is_closing = true;
    store->peer->state = PEER_REMOVED;
    timer_stop(&agent->progress.timers, &store->watchdog.timer);
    fail_everything(store, TL_ERR_CLOSED, "the store was closed");
    pthread_cond_broadcast(&store->work);
    progress_sleep(&agent->progress, has_no_callers, store, NEVER);

    agent_unlock(agent);
    for (unsigned i = 0; i < store->worker_count; i++)
        pthread_join(store->workers[i]->thread, NULL);
    store_close_items(store);
    store_free_stages(store);
    store->backend->close(store->handle);
    agent_lock(agent);

    for (unsigned i = 0; i < store->worker_count; i++)
        free(store->workers[i]);
    peer_end_store(store->peer);
    pthread_cond_destroy(&store->work);
    DL_DELETE(agent->stores, store);
    free(store);
    progress_announce(&agent->progress);
}

static bool first_store_is_open_or_gone(void *agent)
{
    const struct store *first = ((tl_agent *)agent)->stores;
    return !first || !first->is_closing;
}

void stores_close_all(tl_agent *agent)
{
    /* Another thread may be in the middle of closing one. */
    while (progress_sleep(&agent->progress, first_store_is_open_or_gone, agent, NEVER) &&
           agent->stores)
        store_close(agent->stores);
}
