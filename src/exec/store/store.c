/* Opening and closing a store, and giving it work. */
#include "exec/store/store.h"

#include "platform/loader.h"
#include "platform/text.h"
#include "storage/file/file.h"

#include <stdio.h>
#include <strings.h>

/* Any other kind NAME is looked for in the plugin towline-store_NAME.so. */
static const struct kind {
    const char *name;
    const char *plugin; /* NULL for the kind that is built in */
} kinds[] = {{"file", NULL}, {"s3", "objects"}, {"azure", "objects"}};

static struct store *store_of(const struct endpoint *endpoint)
{
    return CONTAINER_OF(endpoint, struct store, endpoint);
}

void store_wake_worker(struct store *store)
{
    if (store->is_closing)
        return;
    if (!store->watchdog.timer.running) {
        store->progressed = true;
        watchdog_start(store->context, &store->watchdog);
    }
    /* A worker that is starting or waking will wake the next one. */
    unsigned starting =
        store->worker_count - store->busy_workers - store->idle_workers + store->wake_ups;
    if (starting >= store->traits.workers || !store_next_queue(store))
        return;
    if (store->wake_ups < store->idle_workers) {
        store->wake_ups++;
        pthread_cond_signal(&store->work);
    } else if (!store->wants_worker && !starting) {
        store->wants_worker = true;
        pthread_cond_signal(&store->supervisor_wakeup);
    }
}

static bool accepts(struct executor *executor, const tl_transfer *transfer)
{
    return transfer->peer->ops == &store_peer_ops;
}

static struct task *submit(struct executor *executor, tl_transfer *transfer)
{
    struct store *store = store_of(transfer->endpoint);
    transfer->info.transport = store->kind;
    if (!store_read_cached(store, transfer)) {
        store_enqueue(store, transfer, false);
        store_wake_worker(store);
    }
    return NULL;
}

static void raise_fences(struct store *store, const tl_transfer *transfer)
{
    for (unsigned i = 0; i < store->worker_count; i++) {
        struct store_batch *batch = &store->workers[i]->batch;
        if (batch->may_land && !batch->is_fence && batch->accesses[0]->owner == &transfer->memory) {
            batch->is_fence = true;
            store->fences++;
        }
    }
}

static void cancel(struct executor *executor, tl_transfer *transfer)
{
    struct store *store = store_of(transfer->endpoint);
    versions_forget(&EXECUTOR_STATE(transfer, struct store_state)->versions);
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

static tl_status find_backend(struct store *store, const char *name, const tl_plugin **table)
{
    for (const struct kind *kind = kinds; kind < kinds + COUNT_OF(kinds); kind++) {
        if (strcasecmp(name, kind->name) != 0)
            continue;
        store->kind = kind->name;
        *table = &file_backend.plugin;
        return kind->plugin ? plugin_load(kind->plugin, sizeof(tl_store_backend), table) : TL_OK;
    }
    char plugin[32];
    if (name[strspn(name, "abcdefghijklmnopqrstuvwxyz0123456789_")] ||
        snprintf(plugin, sizeof plugin, "store_%s", name) >= (int)sizeof plugin ||
        plugin_load(plugin, sizeof(tl_store_backend), table))
        return FAIL(TL_ERR_INVALID, "there is no store '%s'; choose from file, s3, azure", name);
    store->kind = ((const tl_store_backend *)*table)->kind;
    return TL_OK;
}

static tl_status open_backend(struct store *store, const char *kind, const tl_option *options,
                              size_t count)
{
    const tl_plugin *table;
    char *trimmed = text_trimmed(kind);
    tl_status status = trimmed ? find_backend(store, trimmed, &table) : FAIL_NO_MEMORY("a store");
    free(trimmed);
    if (status)
        return status;
    store->backend = (const tl_store_backend *)table;
    status =
        store->backend->open(store->kind, options, count, store->context->options.stall_timeout,
                             &store->traits, &store->handle);
    store->traits.workers = MIN(MAX(store->traits.workers, 1), MAX_WORKERS / 2);
    return plugin_result(table, status);
}

void store_free(struct store *store)
{
    if (store->handle)
        store->backend->close(store->handle);
    for (struct disk *disk; (disk = store->any_disk.next); free(disk))
        store->any_disk.next = disk->next;
    while (store->worker_count)
        free(store->workers[--store->worker_count]);
    pthread_cond_destroy(&store->work);
    pthread_cond_destroy(&store->supervisor_wakeup);
    free(store);
}

static void stop_threads(struct store *store)
{
    store->is_closing = true;
    pthread_cond_broadcast(&store->work);
    pthread_cond_signal(&store->supervisor_wakeup);
}

/* Drops the lock. The store stays listed meanwhile, so that closing the agent waits for it. */
static void destroy(struct store *store)
{
    struct context *context = store->context;
    store->is_lingering = false;
    context_unlock(context);
    pthread_join(store->supervisor, NULL);
    context_lock(context);
    DL_DELETE(store->stores->list, store);
    store->has_no_threads = true;
    progress_wake_waiters(&context->progress);
    if (store->detached_callers)
        return;
    context_unlock(context);
    store_free(store);
    context_lock(context);
}

/* Frees the closed stores whose drafts have settled since. May drop the lock. */
static void destroy_settled(struct stores *stores)
{
    for (struct store *store = stores->list; store;) {
        if (store->is_lingering && !store->fences) { /* NOLINT(clang-analyzer-unix.Malloc) */
            destroy(store);
            store = stores->list;
        } else {
            store = store->next;
        }
    }
}

static tl_status add_store(struct store *store, tl_peer **result)
{
    struct context *context = store->context;
    tl_status status = context_enter(context);
    if (status)
        return status;
    store->peer =
        peer_new(store->stores->dispatcher, &store_peer_ops, &store->endpoint, store->traits.name);
    if (store->peer) {
        DL_APPEND(store->stores->list, store);
        *result = peer_hold(store->peer);
        destroy_settled(store->stores);
    } else {
        status = FAIL_NO_MEMORY("a store");
    }
    context_unlock(context);
    return status;
}

tl_status stores_open(struct stores *stores, const char *kind, const tl_option *options,
                      size_t option_count, tl_peer **result)
{
    struct context *context = stores->dispatcher->context;
    if (!context_is_ours(context))
        return context_closed_error(context);
    struct store *store = calloc(1, sizeof *store);
    if (!store)
        return FAIL_NO_MEMORY("a store");
    store->endpoint.outbox = &stores->dispatcher->local_outbox;
    store->stores = stores;
    store->context = context;
    store->tick = 1; /* so that a new item has not moved */
    store->watchdog.timer.fire = store_check;
    disk_add(store, &store->any_disk, 0);
    condition_init(&store->work);
    condition_init(&store->supervisor_wakeup);
    tl_status status = open_backend(store, kind, options, option_count)
                           ?: system_start_thread(&store->supervisor, &context->progress.cores,
                                                  store_supervise, store);
    if (!status && (status = add_store(store, result))) {
        context_lock(context);
        stop_threads(store);
        context_unlock(context);
        pthread_join(store->supervisor, NULL);
    }
    if (status)
        store_free(store);
    return status;
}

/* Whether only unacknowledged drafts are left, each with the worker that settles it. */
static bool is_quiet(void *argument)
{
    const struct store *store = argument;
    return !store->callers && !store->drafts && store->busy_workers == store->settling_workers;
}

/* A server's answer can take minutes, and closing does not wait for it. The store then stays in the
 * agent's list, where its fences still hold back the writes of other stores. */
static void store_close(struct store *store)
{
    struct context *context = store->context;
    store->peer->state = PEER_REMOVED;
    stop_threads(store);
    timer_stop(&context->progress.timers, &store->watchdog.timer);
    const char *cause = "the store was closed";
    while (store->endpoint.active)
        transfer_fail(store->endpoint.active, TL_ERR_CLOSED, "%s", cause);
    for (struct query *query = store->queries; query; query = query->next)
        query_give_up(store, query, TL_ERR_CLOSED, cause);
    progress_sleep(&context->progress, is_quiet, store, NEVER);
    store_close_items(store);
    peer_detach(store->peer);
    tl_peer_release(store->peer);
    store->peer = NULL;
    store->is_lingering = true;
    progress_wake_waiters(&context->progress);
    destroy_settled(store->stores);
}

static bool can_close_first_store(void *stores)
{
    const struct store *first = ((struct stores *)stores)->list;
    return !first || !first->is_closing || first->is_lingering;
}

static void close_all(struct executor *executor)
{
    struct stores *stores = CONTAINER_OF(executor, struct stores, executor);
    struct progress *progress = &stores->dispatcher->context->progress;
    /* Another thread may be in the middle of closing a store. */
    while (progress_sleep(progress, can_close_first_store, stores, NEVER) && stores->list)
        (stores->list->is_lingering ? destroy : store_close)(stores->list);
}

static tl_status gone_error(const tl_peer *peer)
{
    return FAIL(TL_ERR_CLOSED, "store '%s' is closed", peer->name);
}

static void describe(const tl_peer *peer, tl_peer_info *info)
{
    const struct store *store = store_of(peer->endpoint);
    info->state = TL_PEER_CONNECTED;
    info->transport = store->kind;
    memcpy(info->explanation, store->traits.detail, sizeof info->explanation);
}

static void remove_peer(tl_peer *peer)
{
    store_close(store_of(peer->endpoint));
}

const struct peer_ops store_peer_ops = {false, false, gone_error, describe, remove_peer};

struct executor *stores_init(struct stores *stores, struct dispatcher *dispatcher,
                             struct gpus *gpus)
{
    static const struct executor_ops ops = {accepts, submit, cancel, close_all, .needs_core = true};
    *stores = (struct stores){{&ops}, dispatcher, gpus};
    return &stores->executor;
}
