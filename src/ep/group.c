/* Making and closing a group. */
#include "ep/link.h"

#include <errno.h>
#include <stdio.h>

#define SHORTEST_ROW 256 /* in a low-latency message */
#define LONGEST_TIMEOUT (INT64_MAX / 4)

_Static_assert((int)EP_DEAD == TL_EP_DEAD && (int)EP_GAVE_UP == TL_EP_GAVE_UP &&
                   (int)EP_FP8_UE8M0 == TL_EP_FP8_UE8M0,
               "the steps' names stand for the public ones");

tl_status ep_closed_error(const tl_ep *ep)
{
    return FAIL(TL_ERR_CLOSED, "rank %d's group is closed", ep->config.rank);
}

tl_status ep_enter(tl_ep *ep)
{
    if (agent_check_ours(ep->agent))
        return TL_ERR_CLOSED;
    if (pthread_mutex_lock(&ep->call_lock))
        return FAIL(TL_ERR_BUSY, "this thread is inside another call of the group");
    if (ep->is_closing)
        return ep_leave(ep, ep_closed_error(ep));
    ep->was_interrupted = false;
    return TL_OK;
}

tl_status ep_leave(tl_ep *ep, tl_status status)
{
    pthread_mutex_unlock(&ep->call_lock);
    return status;
}

static void *carve(char *memory, size_t *used, size_t size)
{
    size_t offset = *used;
    *used += roundup(size, 128);
    return (void *)((uintptr_t)memory + offset);
}

/* Returns the workspace's size. Pass NULL for `memory` to learn only that. */
static size_t lay_out_workspace(tl_ep *ep, char *memory)
{
    struct ep_context *context = &ep->context;
    size_t ranks = context->ranks, experts = (size_t)ep->config.experts, used = 0;
    size_t tokens = MAX(MIN(context->most_rows, TL_EP_MAX_TOKENS), EP_WINDOW);
    size_t addends = MAX(tokens * TL_EP_MAX_TOP_K, EP_WINDOW * (EP_BIASES + ranks));
    context->pairs = carve(memory, &used, ranks * sizeof *context->pairs);
    context->blocks_done = carve(memory, &used, sizeof *context->blocks_done);
    context->must_repeat = carve(memory, &used, sizeof *context->must_repeat);
    context->starts = carve(memory, &used, (ranks + 1) * sizeof *context->starts);
    context->expert_starts = carve(memory, &used, ranks * experts * sizeof *context->expert_starts);
    context->bitmaps =
        carve(memory, &used, ranks * (1 + experts) * (tokens / 32 + 1) * sizeof(tl_u64));
    context->addends = carve(memory, &used, addends * sizeof *context->addends);
    context->origins = carve(memory, &used, ranks * context->most_rows * sizeof *context->origins);
    context->kept_tokens =
        carve(memory, &used, context->allow_missing_ranks ? 0 : context->slot_size);
    return used;
}

static size_t lay_out_signals(struct ep_context *context, char *memory)
{
    size_t used = 0;
    context->signals = carve(memory, &used, context->ranks * sizeof *context->signals);
    context->fault = carve(memory, &used, sizeof *context->fault);
    context->has_missed = carve(memory, &used, sizeof *context->has_missed);
    context->expert_counts =
        carve(memory, &used, TL_EP_MAX_EXPERTS * sizeof *context->expert_counts);
    return used;
}

static tl_status allocate_all(tl_ep *ep)
{
    const struct ep_backend *backend = ep->backend;
    struct ep_context sizing = ep->context;
    void *signals;
    tl_status status = backend->allocate(ep, lay_out_signals(&sizing, NULL), true, &signals);
    if (status)
        return status;
    lay_out_signals(&ep->context, signals);
    status = backend->allocate(ep, lay_out_workspace(ep, NULL), false, &ep->workspace);
    lay_out_workspace(ep, ep->workspace);
    return status ?: backend->allocate(ep, ep->context.slot_size, false, &ep->own_slot);
}

static tl_status read_config(tl_ep *ep)
{
    const tl_ep_config *config = &ep->config;
    uint64_t slot_size;
    tl_status status = ep_divide_buffer(config, &slot_size);
    if (status || (status = ep_check_limit("the rank", config->rank, 0, config->ranks - 1)) ||
        (status = ep_check_limit("the number of threads", config->threads, 0, TL_EP_MAX_THREADS)))
        return status;
    if (config->timeout < 0 || config->timeout > LONGEST_TIMEOUT)
        return FAIL(TL_ERR_INVALID, "a group needs a timeout: every wait has a deadline");
    ep->gpu = TL_REGION_GPU(config->memory);
    if (config->memory != (ep->gpu < 0 ? 0 : TL_REGION_ON_GPU(ep->gpu)))
        return FAIL(TL_ERR_INVALID, "%#x is neither 0 nor TL_REGION_ON_GPU()", config->memory);
    uint64_t most_rows =
        (uint64_t)TL_EP_MAX_TOKENS * (uint64_t)MIN(config->experts, TL_EP_MAX_TOP_K);
    ep->context = (struct ep_context){
        .rank = (tl_u32)config->rank,
        .ranks = (tl_u32)config->ranks,
        .timeout = (tl_u64)config->timeout,
        .slot_size = slot_size,
        .most_rows = (tl_u32)MAX(MIN(slot_size / SHORTEST_ROW, most_rows), EP_WINDOW),
        .allow_missing_ranks = config->allow_missing_ranks != 0,
        .group = ep,
    };
    ep->backend = ep->gpu < 0 ? &ep_cpu_backend : &ep_gpu_backend;
    return TL_OK;
}

static void init_locks(tl_ep *ep)
{
    /* `is_interrupted` may run a signal's handler, which may call in again. */
    pthread_mutexattr_t checked;
    pthread_mutexattr_init(&checked);
    pthread_mutexattr_settype(&checked, PTHREAD_MUTEX_ERRORCHECK);
    pthread_mutex_init(&ep->call_lock, &checked);
    pthread_mutex_init(&ep->connect_lock, &checked);
    pthread_mutexattr_destroy(&checked);
    pthread_mutex_init(&ep->link_lock, NULL);
}

tl_status tl_ep_create(tl_agent *agent, const tl_ep_config *config, size_t config_size,
                       tl_ep **result)
{
    REQUIRE(agent && config && result);
    tl_status status = agent_check_open(agent);
    if (status)
        return status;
    tl_ep *ep = calloc(1, sizeof *ep);
    if (!ep)
        return FAIL_NO_MEMORY("a group");
    copy_out(&ep->config, sizeof ep->config, config, config_size);
    if ((status = read_config(ep))) {
        free(ep);
        return status;
    }
    context_hold(agent_context(ep->agent = agent));
    ep->host = system_place().host;
    ep->cores = agent_context(agent)->progress.cores;
    ep->core_count = agent_context(agent)->progress.core_count;
    init_locks(ep);
    if ((status = allocate_all(ep)) || (status = ep->backend->open(ep))) {
        char cause[TL_MAX_MESSAGE + 1];
        snprintf(cause, sizeof cause, "%s", tl_last_error());
        tl_ep_release(ep);
        return FAIL(status, "%s", cause);
    }
    *result = ep;
    return TL_OK;
}

static void free_all(tl_ep *ep)
{
    /* Unmaps all peers' GPU buffers first, because peers that are closing too wait for that. */
    pthread_mutex_lock(&ep->link_lock);
    for (int rank = 0; ep->gpu >= 0 && rank < ep->config.ranks; rank++) {
        if (ep->links[rank] && ep->links[rank]->remote_buffer)
            link_close_borrower(ep->links[rank]);
    }
    pthread_mutex_unlock(&ep->link_lock);
    for (int rank = 0; rank < ep->config.ranks; rank++)
        link_retire(ep, rank);
    links_close(ep);
    ep->backend->close(ep);
    for (int rank = 0; rank < ep->config.ranks; rank++)
        tl_notification_release(ep->hellos[rank]);
    ep->backend->free(ep, false, ep->own_slot);
    ep->backend->free(ep, false, ep->workspace);
    ep->backend->free(ep, true, ep->context.signals);
}

void tl_ep_close(tl_ep *ep)
{
    if (!ep || agent_check_ours(ep->agent))
        return;
    ep->is_closing = true;
    if (pthread_mutex_lock(&ep->connect_lock) == EDEADLK)
        return;
    if (pthread_mutex_lock(&ep->call_lock) != EDEADLK) {
        if (!ep->is_closed)
            free_all(ep);
        ep->is_closed = true;
        pthread_mutex_unlock(&ep->call_lock);
    }
    pthread_mutex_unlock(&ep->connect_lock);
}

void tl_ep_release(tl_ep *ep)
{
    if (!ep || agent_check_ours(ep->agent))
        return;
    tl_ep_close(ep);
    pthread_mutex_destroy(&ep->call_lock);
    pthread_mutex_destroy(&ep->connect_lock);
    pthread_mutex_destroy(&ep->link_lock);
    context_drop(agent_context(ep->agent));
    free(ep);
}
