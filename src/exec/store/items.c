/* Registering a store's items, and asking about them. */
#include "exec/store/store.h"
#include "platform/loader.h"

#include <inttypes.h>
#include <stdio.h>

#define WRITING (TL_ITEM_WRITE | TL_ITEM_CREATE | TL_ITEM_ATOMIC)
#define ALL_FLAGS (WRITING | TL_ITEM_DIRECT | TL_ITEM_SYNC | TL_ITEM_NO_ATIME | TL_ITEM_ONE_VERSION)

/* Takes the lock, and keeps the store allocated until leave(), even across unlocked calls. */
static tl_status enter(tl_peer *peer, struct store **store)
{
    if (peer->ops != &store_peer_ops)
        return FAIL(TL_ERR_INVALID, "'%s' is not a store", peer->name);
    tl_status status = peer_enter(peer);
    if (!status) {
        *store = CONTAINER_OF(peer->endpoint, struct store, endpoint);
        (*store)->callers++;
    }
    return status;
}

static void leave(struct store *store)
{
    struct context *context = store->context;
    store->callers--;
    bool is_last = store->has_no_threads && !store->detached_callers;
    progress_wake_waiters(&context->progress);
    context_unlock(context);
    if (is_last)
        store_free(store);
}

/* Drops the lock for a call that may hang on a disk. The store may be closed meanwhile. */
static void detach_caller(struct store *store)
{
    store->callers--;
    store->detached_callers++;
    progress_wake_waiters(&store->context->progress);
    context_unlock(store->context);
}

static void attach_caller(struct store *store)
{
    context_lock(store->context);
    store->detached_callers--;
    store->callers++;
}

static tl_status was_closed(const struct store *store)
{
    return FAIL(TL_ERR_CLOSED, "store '%s' was closed", store->traits.name);
}

void query_fail(struct query *query, tl_status status, const char *message)
{
    if (query->status)
        return;
    query->status = status;
    query->asked = query->count;
    snprintf(query->failure, sizeof query->failure, "%s", message);
}

void query_give_up(struct store *store, struct query *query, tl_status status, const char *cause)
{
    char message[TL_MAX_MESSAGE + 1];
    snprintf(message, sizeof message, "the query of '%s' failed: %.600s", store->peer->name, cause);
    query_fail(query, status, message);
    progress_wake_waiters(&store->context->progress);
}

static bool is_answered(void *argument)
{
    const struct query *query = argument;
    return query->asked == query->count && !query->unanswered;
}

/* Drops the lock meanwhile. */
static tl_status ask(struct store *store, const char *const *names, size_t count, int64_t *sizes)
{
    tl_status status = TL_OK;
    if (store->traits.answers_at_once) {
        detach_caller(store);
        for (size_t i = 0; i < count && !status; i++)
            status = store->backend->query(NULL, NULL, names[i], &sizes[i]);
        attach_caller(store);
        return plugin_result(&store->backend->plugin, status);
    }
    if (store->is_closing)
        return was_closed(store);
    struct query query = {.names = names, .sizes = sizes, .count = count};
    DL_APPEND(store->queries, &query);
    store_wake_worker(store);
    progress_sleep(&store->context->progress, is_answered, &query, NEVER);
    DL_DELETE(store->queries, &query);
    return query.status ? FAIL(query.status, "%s", query.failure) : TL_OK;
}

tl_status tl_store_query(tl_peer *peer, const char *const *names, size_t count, int64_t *sizes)
{
    REQUIRE(peer);
    REQUIRE((names && sizes) || !count);
    for (size_t i = 0; i < count; i++)
        REQUIRE(names[i]);
    struct store *store;
    tl_status status = enter(peer, &store);
    if (status)
        return status;
    status = ask(store, names, count, sizes);
    leave(store);
    return status;
}

static tl_status join_target(struct store *store, struct item *item, const char *name)
{
    struct item_target *target;
    size_t length = strlen(name);
    HASH_FIND(hh, store->targets, name, length, target);
    if (!target && (target = calloc(1, sizeof *target + length + 1))) {
        memcpy(target->name, name, length);
        HASH_ADD(hh, store->targets, name[0], length, target);
    }
    if (!target || !HASH_ADDED(target, hh)) {
        free(target);
        return FAIL_NO_MEMORY("an item");
    }
    target->items++;
    item->target = target;
    item->replacements = target->replacements;
    return TL_OK;
}

void target_note_replaced(struct stores *stores, const struct item_target *replaced)
{
    for (struct store *store = stores->list; store; store = store->next) {
        struct item_target *target;
        HASH_FIND_STR(store->targets, replaced->name, target);
        if (target)
            target->replacements++;
        store->commits++;
    }
}

/* Drops the lock. `is_caller` says that this thread came through enter(). */
static void close_item(struct store *store, struct item *item, bool is_caller)
{
    if (item->target && !--item->target->items) {
        HASH_DEL(store->targets, item->target); /* NOLINT(clang-analyzer-core.NullDereference) */
        free(item->target);
    }
    if (is_caller)
        detach_caller(store);
    else
        context_unlock(store->context);
    store->backend->close_item(item->handle);
    versions_forget(&item->versions);
    free(item);
    if (is_caller)
        attach_caller(store);
    else
        context_lock(store->context);
}

/* Closes the item, or leaves that to the last of its unacknowledged drafts. May drop the lock. */
static void retire_item(struct store *store, struct item *item, bool is_caller)
{
    item->is_orphan = true;
    if (!item->users)
        close_item(store, item, is_caller);
}

void item_release(struct store *store, struct item *item)
{
    if (!--item->users && item->is_orphan)
        close_item(store, item, false);
}

static tl_status add_region(struct store *store, const tl_item *spec, bool writable,
                            struct item *item, tl_region_info *info)
{
    if (store->is_closing)
        return was_closed(store);
    struct region_table *table = store->peer->regions;
    if (region_table_count(table) >= TL_MAX_REGIONS)
        return FAIL(TL_ERR_LIMIT, "a store holds at most %d items at once", TL_MAX_REGIONS);
    *info =
        (tl_region_info){.size = (uint64_t)spec->size, .flags = writable ? 0 : TL_REGION_READ_ONLY};
    tl_status status = region_random_keys(&info->id, 1);
    if (status)
        return status;
    struct region *region = region_new(info->id, 0, info->size, info->flags, "", 0);
    if (!region || !region_table_add(table, region)) {
        free(region);
        return FAIL_NO_MEMORY("an item");
    }
    region->item = item;
    region->label = item->label;
    return TL_OK;
}

/* Drops the lock meanwhile. */
static tl_status open_item(struct store *store, tl_item *spec, struct item **result)
{
    char described[32];
    snprintf(described, sizeof described, "descriptor %d", spec->fd);
    const char *label = spec->fd < 0 ? spec->name : described;
    struct item *item = calloc(1, sizeof *item + strlen(label) + 1);
    if (!item)
        return FAIL_NO_MEMORY("an item");
    memcpy(item->label, label, strlen(label) + 1);
    uint64_t commits = store->commits;
    detach_caller(store);
    tl_status status = store->backend->open_item(store->handle, spec, &item->handle);
    attach_caller(store);
    if (status) {
        free(item);
        return plugin_result(&store->backend->plugin, status);
    }
    item->is_atomic = spec->flags & TL_ITEM_ATOMIC;
    item->is_durable = spec->flags & (TL_ITEM_ATOMIC | TL_ITEM_SYNC);
    item->has_one_version = spec->flags & TL_ITEM_ONE_VERSION;
    item->is_cached = spec->is_cached;
    item->writes_in_turn = spec->writes_in_turn;
    item->takes_gpu_memory = spec->takes_gpu_memory;
    *result = item;
    if (!(item->disk = disk_find(store, spec->disk)))
        return FAIL_NO_MEMORY("an item");
    if (spec->target)
        status = join_target(store, item, spec->target);
    item->replacements -= commits != store->commits; /* a commit may have followed the open */
    if (!status && spec->size == TL_ITEM_SIZE)
        status = ask(store, &spec->name, 1, &spec->size);
    if (!status && spec->size < 0)
        status = FAIL(TL_ERR_NOT_FOUND, "'%s' has no item '%s'; to write one, give its size",
                      store->traits.name, spec->name);
    return status;
}

static tl_status register_item(tl_peer *peer, tl_item spec, tl_region_info *result, size_t size)
{
    if (spec.size < TL_ITEM_SIZE)
        return FAIL(TL_ERR_INVALID, "%" PRId64 " is not a size", spec.size);
    /* A descriptor's own flags decide, so the back end reports them. */
    bool writable = spec.flags & WRITING;
    struct store *store;
    tl_status status = enter(peer, &store);
    if (status)
        return status;
    struct item *item = NULL;
    tl_region_info info;
    status = open_item(store, &spec, &item);
    if (!status)
        status =
            add_region(store, &spec, spec.fd < 0 ? writable : spec.flags & WRITING, item, &info);
    if (status && item)
        close_item(store, item, true);
    leave(store);
    if (!status)
        copy_out(result, size, &info, sizeof info);
    return status;
}

tl_status tl_store_register(tl_peer *store, const char *name, uint32_t flags, int64_t size,
                            tl_region_info *info, size_t info_size)
{
    REQUIRE(store && name && info);
    if (flags & ~(uint32_t)ALL_FLAGS)
        return FAIL(TL_ERR_INVALID, "%#x is not a set of flags for an item", flags);
    return register_item(store, (tl_item){name, -1, flags, size}, info, info_size);
}

tl_status tl_store_register_fd(tl_peer *store, int fd, int64_t size, tl_region_info *info,
                               size_t info_size)
{
    REQUIRE(store && info);
    if (fd < 0)
        return FAIL(TL_ERR_INVALID, "%d is not a descriptor", fd);
    return register_item(store, (tl_item){"", fd, 0, size}, info, info_size);
}

static void fail_users(const struct store *store, const struct item *item)
{
    for (unsigned i = 0; i < store->worker_count; i++) {
        const struct store_batch *batch = &store->workers[i]->batch;
        for (size_t extent = 0; extent < batch->count; extent++) {
            if (batch->items[extent] == item && batch_transfer(batch))
                transfer_fail(batch_transfer(batch), TL_ERR_STALE, "'%s' was deregistered",
                              item->label);
        }
    }
    const struct draft *draft;
    DL_FOREACH (store->drafts, draft) {
        if (draft->item == item && draft->transfer)
            transfer_fail(draft->transfer, TL_ERR_STALE, "'%s' was deregistered", item->label);
    }
}

static bool is_unused(void *argument)
{
    const struct item *item = argument;
    return item->users == item->unacknowledged_drafts;
}

tl_status tl_store_deregister(tl_peer *peer, tl_region_id id)
{
    REQUIRE(peer);
    struct store *store;
    tl_status status = enter(peer, &store);
    if (status)
        return status;
    struct region *region = region_by_key(peer->regions, id);
    if (region) {
        struct item *item = region->item;
        region_table_remove(peer->regions, region);
        free(region);
        if (item->users)
            fail_users(store, item);
        store_fail_waits_for(store, item);
        progress_sleep(&store->context->progress, is_unused, item, NEVER);
        retire_item(store, item, true);
    } else {
        status = FAIL(TL_ERR_NOT_FOUND, "that item is not registered with '%s'", peer->name);
    }
    leave(store);
    return status;
}

void store_close_items(struct store *store)
{
    for (struct region *region = store->peer->regions->by_key; region; region = region->by_key.next)
        retire_item(store, region->item, false);
}
