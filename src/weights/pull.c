#include "weights/pull.h"

#include "loop/completion_queue.h"
#include "platform/loader.h"
#include "weights/model.h"
#include "weights/safetensors.h"

#include <stdio.h>

/* ---- The thread ---- */

struct pause {
    const tl_pull *pull;
    uint64_t seen;
};

static bool has_news(void *argument)
{
    const struct pause *pause = argument;
    const tl_pull *pull = pause->pull;
    return pull->is_woken || pull->is_cancelled ||
           agent_ended_transfers(pull->lifetime.agent) != pause->seen;
}

void pull_wake(tl_pull *pull)
{
    pull->is_woken = true;
    progress_wake_waiters(&pull->lifetime.context->progress);
}

tl_status pull_pause(tl_pull *pull, uint64_t seen, int64_t timeout)
{
    struct context *context = pull->lifetime.context;
    context_lock(context);
    progress_wait(&context->progress, has_news, &(struct pause){pull, seen}, timeout);
    pull->is_woken = false;
    bool is_wanted = pull->relay.is_wanted;
    tl_status status = context->state != CONTEXT_OPEN ? context_closed_error(context)
                       : pull->is_cancelled           ? FAIL(TL_ERR_CANCELLED, "it was cancelled")
                                                      : TL_OK;
    context_unlock(context);
    if (is_wanted && !status)
        relay_prepare(pull);
    return status;
}

tl_status pull_await(tl_pull *pull, tl_transfer *transfer, int64_t silence)
{
    int64_t until = clock_after(clock_now(), silence);
    for (uint64_t done = 0;;) {
        uint64_t seen = agent_ended_transfers(pull->lifetime.agent);
        if (transfer_has_ended(transfer))
            return tl_transfer_wait(transfer, 0);
        int64_t now = clock_now();
        tl_transfer_info info;
        if (now >= until) {
            if (tl_transfer_describe(transfer, &info, sizeof info) || info.bytes_done == done)
                return FAIL(TL_ERR_STALLED, "there was no answer for %g s", clock_seconds(silence));
            done = info.bytes_done;
            until = now + silence;
        }
        tl_status status = pull_pause(pull, seen, until == NEVER ? TL_FOREVER : until - now);
        if (status)
            return status;
    }
}

void route_clear(struct route *route)
{
    plan_free(&route->plan);
    matches_free(&route->matches);
    for (size_t i = 0; i < route->source_count; i++) {
        struct source *source = &route->sources[i];
        call_release(&source->call);
        shards_free(&source->manifest.shards);
        if (source->memory && source->memory != source->peer) {
            tl_peer_remove(source->memory);
            tl_peer_release(source->memory);
        }
        source->memory = NULL;
    }
}

tl_status pull_plan(tl_pull *pull, enum source_kind kind, const char *where)
{
    struct route *route = &pull->route;
    tl_status status = matches_make(&route->matches, &pull->tensors.shards, route->sources,
                                    route->source_count, where)
                           ?: plan_make(&route->plan, &route->matches, route->sources,
                                        route->source_count, kind, 0);
    context_lock(pull->lifetime.context);
    pull->info.plan_duration = clock_now() - pull->posted_at;
    pull->info.bytes = route->plan.bytes;
    context_unlock(pull->lifetime.context);
    return status;
}

/* The one place where a post ends. */
static void finish(tl_pull *pull, tl_status status)
{
    struct context *context = pull->lifetime.context;
    int64_t duration = MAX(clock_now() - pull->posted_at, 1);
    agent_count_pull(pull->lifetime.agent, status, pull->info.bytes_done, duration);
    context_lock(context);
    if (status)
        snprintf(pull->failure, sizeof pull->failure, "the %s of '%.255s' failed: %s",
                 pull->safetensors ? "load" : "pull", pull->name, tl_last_error());
    pull->info.status = status;
    pull->info.version = status ? 0 : pull->version;
    pull->info.duration = duration;
    completions_deliver(&pull->watchers);
    progress_wake_waiters(&context->progress);
    context_unlock(context);
}

static void *run(void *argument)
{
    tl_pull *pull = argument;
    tl_status status = pull->fence ? pull_await(pull, pull->fence, TL_FOREVER) : TL_OK;
    tl_transfer_release(pull->fence);
    if (!status)
        status = pull->safetensors ? load_run(pull) : publishers_pull(pull);
    finish(pull, status);
    return NULL;
}

/* ---- Life ---- */

static tl_pull *pull_of(struct lifetime *lifetime)
{
    return CONTAINER_OF(lifetime, tl_pull, lifetime);
}

static void join(tl_pull *pull)
{
    if (pull->has_thread)
        pthread_join(pull->thread, NULL);
    pull->has_thread = false;
}

static void stop(struct lifetime *lifetime)
{
    tl_pull_cancel(pull_of(lifetime));
    join(pull_of(lifetime));
}

static tl_status deregister(struct lifetime *lifetime)
{
    tl_pull *pull = pull_of(lifetime);
    const struct tensors *tensors = &pull->tensors;
    route_clear(&pull->route);
    buffer_close(&pull->staging, lifetime->agent);
    buffer_close(&pull->scratch, lifetime->agent);
    agent_deregister_many(lifetime->agent, tensors->regions,
                          tensors->regions ? tensors->spans.count : 0);
    return relay_deregister(pull);
}

static void destroy(struct lifetime *lifetime)
{
    tl_pull *pull = pull_of(lifetime);
    for (size_t i = 0; i < pull->route.source_count; i++)
        tl_peer_release(pull->route.sources[i].peer);
    free(pull->route.sources);
    tensors_free(&pull->tensors);
    free(pull->name);
    free(pull);
}

/* Release the pull after a failure too, if there is one. */
static tl_status begin_making(tl_agent *agent, const char *name, size_t source_count,
                              tl_pull **result)
{
    static const struct lifetime_ops ops = {stop, deregister, destroy};
    tl_status status = agent_check_open(agent);
    tl_pull *pull = *result = status ? NULL : calloc(1, sizeof *pull);
    if (!pull)
        return status ?: FAIL_NO_MEMORY("a pull");
    lifetime_init(&pull->lifetime, &ops, agent);
    pull->info.status = TL_ERR_INVALID;
    pull->relay.held.context = pull->lifetime.context;
    pull->name = strdup(name);
    pull->route.sources = calloc(source_count, sizeof *pull->route.sources);
    return pull->name && pull->route.sources ? TL_OK : FAIL_NO_MEMORY("a pull");
}

static tl_status end_making(tl_pull *pull, tl_status status, const tl_tensor *into, size_t count,
                            tl_pull **result)
{
    if (!status)
        status = tensors_register(&pull->tensors, pull->lifetime.agent, into, count,
                                  TL_REGION_LEASE_ONLY)
                     ?: lifetime_start(&pull->lifetime);
    if (status)
        tl_pull_release(pull);
    else
        *result = pull;
    return status;
}

/* Keeps the sources in the order of their keys, which is the same for every receiver. */
static tl_status add_publisher(tl_pull *pull, tl_peer *peer, const char *region_name)
{
    struct route *route = &pull->route;
    if (!peer || !agent_has_peer(pull->lifetime.agent, peer) || peer_is_store(peer))
        return FAIL(TL_ERR_INVALID, "each of a pull's peers must be an agent that '%s' has loaded",
                    pull->lifetime.context->name);
    tl_region_info region;
    tl_peer_info info;
    tl_status status = tl_region_find(peer, region_name, &region, sizeof region);
    if (status == TL_ERR_NOT_FOUND && !tl_peer_describe(peer, &info, sizeof info) &&
        info.state != TL_PEER_REMOVED)
        return FAIL(status,
                    "the metadata of '%s' has no model '%s'; if it was published later, load the "
                    "peer's metadata again",
                    tl_peer_name(peer), pull->name);
    if (status)
        return status;
    size_t place = 0;
    while (place < route->source_count && route->sources[place].key < region.id)
        place++;
    struct source *source = &route->sources[place];
    if (place < route->source_count && source->key == region.id)
        return TL_OK;
    memmove(source + 1, source, (route->source_count++ - place) * sizeof *source);
    *source = (struct source){peer_duplicate(peer), region.id, region.id, region.size};
    return TL_OK;
}

tl_status tl_pull_create(tl_agent *agent, const char *name, tl_peer *const *peers,
                         size_t peer_count, const tl_tensor *into, size_t count, tl_pull **result)
{
    REQUIRE(agent && name && result);
    REQUIRE(into || !count);
    if (!peers || !peer_count)
        return FAIL(TL_ERR_INVALID, "a pull needs at least one peer");
    if (peer_count > TL_MAX_PUBLISHERS)
        return FAIL(TL_ERR_LIMIT, "a pull has at most %d peers", TL_MAX_PUBLISHERS);
    char region_name[TL_MAX_NAME + 1];
    tl_pull *pull = NULL;
    tl_status status =
        model_region_name(name, region_name) ?: begin_making(agent, name, peer_count, &pull);
    for (size_t i = 0; i < peer_count && !status; i++)
        status = add_publisher(pull, peers[i], region_name);
    return end_making(pull, status, into, count, result);
}

tl_status tl_pull_create_load(tl_agent *agent, tl_peer *store, const char *path,
                              const tl_tensor *into, size_t count, tl_pull **result)
{
    REQUIRE(agent && store && path && result);
    REQUIRE(into || !count);
    if (!agent_has_peer(agent, store) || !peer_is_store(store))
        return FAIL(TL_ERR_INVALID, "a load needs a store that its agent has opened");
    const tl_plugin *plugin;
    tl_pull *pull = NULL;
    tl_status status = plugin_load("safetensors", sizeof *pull->safetensors, &plugin)
                           ?: begin_making(agent, path, 1, &pull);
    if (!status) {
        pull->safetensors = (const struct safetensors_table *)plugin;
        pull->route.sources[pull->route.source_count++].peer = peer_duplicate(store);
    }
    return end_making(pull, status, into, count, result);
}

tl_status tl_pull_close(tl_pull *pull)
{
    return pull ? lifetime_close(&pull->lifetime) : TL_OK;
}

void tl_pull_release(tl_pull *pull)
{
    if (pull)
        lifetime_release(&pull->lifetime);
}

/* ---- Posting and waiting ---- */

static bool is_idle(void *pull)
{
    return ((tl_pull *)pull)->info.status != TL_PENDING;
}

static tl_status start(tl_pull *pull, const int *gpu, void *stream)
{
    struct context *context = pull->lifetime.context;
    tl_status status = lifetime_enter(&pull->lifetime, "pull");
    if (status)
        return status;
    bool was_idle = is_idle(pull);
    context_unlock(context);
    if (!was_idle)
        return FAIL(TL_ERR_BUSY, "the pull of '%s' is still running; wait for it or cancel it",
                    pull->name);
    join(pull);
    pull->fence = NULL;
    if (gpu && (status = agent_create_fence(pull->lifetime.agent, &pull->fence)
                             ?: tl_transfer_post_after(pull->fence, *gpu, stream))) {
        tl_transfer_release(pull->fence);
        return status;
    }
    pull->posted_at = clock_now();
    context_lock(context);
    pull->info = (tl_pull_info){TL_PENDING, .bytes = pull->route.plan.bytes};
    pull->is_cancelled = false;
    context_unlock(context);
    status = system_start_thread(&pull->thread, &context->progress.cores, run, pull);
    pull->has_thread = !status;
    if (status) {
        tl_transfer_release(pull->fence);
        finish(pull, status);
    }
    return status;
}

static tl_status post(tl_pull *pull, const int *gpu, void *stream)
{
    REQUIRE(pull);
    tl_status status = agent_check_ours(pull->lifetime.agent);
    if (status)
        return status;
    pthread_mutex_lock(&pull->lifetime.stopping);
    status = start(pull, gpu, stream);
    pthread_mutex_unlock(&pull->lifetime.stopping);
    return status;
}

tl_status tl_pull_post(tl_pull *pull)
{
    return post(pull, NULL, NULL);
}

tl_status tl_pull_post_after(tl_pull *pull, int gpu, void *stream)
{
    return post(pull, &gpu, stream);
}

tl_status tl_pull_wait(tl_pull *pull, int64_t timeout)
{
    REQUIRE(pull);
    struct context *context = pull->lifetime.context;
    tl_status status = context_enter_any(context);
    if (status)
        return status;
    if (timeout)
        progress_sleep(&context->progress, is_idle, pull, clock_after(clock_now(), timeout));
    status = pull->info.status;
    if (status < 0)
        error_set("%s", pull->info.duration ? pull->failure : "the pull has not been posted");
    context_unlock(context);
    return status;
}

void tl_pull_cancel(tl_pull *pull)
{
    if (!pull || !context_is_ours(pull->lifetime.context))
        return;
    struct context *context = pull->lifetime.context;
    context_lock(context);
    /* Again after each wait, since another thread may have posted it anew. */
    while (!is_idle(pull)) {
        pull->is_cancelled = true;
        pull_wake(pull);
        progress_sleep(&context->progress, is_idle, pull, clock_now() + 100 * MILLISECOND);
    }
    context_unlock(context);
}

tl_status tl_pull_describe(tl_pull *pull, tl_pull_info *result, size_t result_size)
{
    REQUIRE(pull && result);
    tl_status status = context_enter_any(pull->lifetime.context);
    if (status)
        return status;
    tl_pull_info info = pull->info;
    context_unlock(pull->lifetime.context);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}

tl_status tl_queue_watch_pull(tl_queue *queue, tl_pull *pull, uint64_t tag)
{
    REQUIRE(queue && pull);
    if (!completion_queue_is_of(queue, pull->lifetime.context))
        return FAIL(TL_ERR_INVALID, "a queue watches pulls of its own agent");
    return completion_queue_watch(queue, &pull->watchers, is_idle, pull, tag);
}
