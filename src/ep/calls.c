/* The low-latency calls, and running any call's steps. */
#include "ep/link.h"

#include <inttypes.h>

#define NO_STEP EP_STEP_COUNT

static const struct {
    enum ep_step open, recv, last;
} steps[] = {
    [EP_BARRIER] = {EP_STEP_open_barrier, EP_STEP_recv_barrier, NO_STEP},
    [EP_DISPATCH] = {EP_STEP_open_dispatch, EP_STEP_recv_dispatch, EP_STEP_unpack},
    [EP_COMBINE] = {EP_STEP_open_combine, EP_STEP_recv_combine, EP_STEP_sum},
    [EP_BULK_COUNT] = {EP_STEP_open_count, EP_STEP_recv_count, NO_STEP},
    [EP_BULK_DISPATCH] = {EP_STEP_open_bulk_dispatch, EP_STEP_recv_bulk_dispatch,
                          EP_STEP_bulk_unpack},
    [EP_BULK_COMBINE] = {EP_STEP_open_bulk_combine, EP_STEP_recv_bulk_combine, EP_STEP_sum},
};

tl_status ep_run_send(tl_ep *ep, const struct ep_call *call, void *stream)
{
    tl_status status = ep->backend->run(ep, steps[call->params[EP_OPERATION]].open, call, stream);
    /* Nothing has been sent yet, so on the host a bad argument has no effect. */
    if (!status && ep->gpu < 0 && !call->first && !call->is_repeat)
        status = ep_take_fault(ep);
    if (status)
        return status;
    ep->has_reported_loss = false;
    return ep->backend->run(ep, EP_STEP_send, call, stream);
}

tl_status ep_run_receive(tl_ep *ep, const struct ep_call *call, void *stream)
{
    enum ep_step last = steps[call->params[EP_OPERATION]].last;
    tl_status status = ep->backend->run(ep, steps[call->params[EP_OPERATION]].recv, call, stream);
    return status || last == NO_STEP ? status : ep->backend->run(ep, last, call, stream);
}

struct ep_call ep_repeat_of(const struct ep_call *call)
{
    struct ep_call repeat = *call;
    repeat.starts_over = false;
    repeat.is_repeat = true;
    return repeat;
}

/* `tokens` stands in for the input, should the call be repeated. */
static tl_status finish(tl_ep *ep, const struct ep_call *call, const char *tokens, void *stream)
{
    tl_status status = ep_run_receive(ep, call, stream);
    if (status || !call->starts_over)
        return status;
    struct ep_call repeat = ep_repeat_of(call);
    repeat.input = tokens;
    return ep_run_send(ep, &repeat, stream) ?: ep_run_receive(ep, &repeat, stream);
}

tl_status ep_run_whole(tl_ep *ep, const struct ep_call *call, void *stream)
{
    return ep_run_send(ep, call, stream) ?: finish(ep, call, call->input, stream);
}

tl_status ep_outcome(tl_ep *ep)
{
    if (ep->gpu >= 0)
        return TL_OK;
    ep_log_losses(ep);
    tl_status status = ep_take_fault(ep);
    if (ep->was_interrupted)
        return FAIL(TL_ERR_CANCELLED,
                    "the call was interrupted, and the ranks that had not answered are masked");
    return status;
}

static tl_status run(tl_ep *ep, struct ep_call *call, uint32_t flags, void *stream)
{
    if (flags & ~(uint32_t)TL_EP_SEND_ONLY)
        return FAIL(TL_ERR_INVALID, "%#x is not a set of flags for a call", flags);
    call->keeps_own_rows = !flags && call->params[EP_FORMAT] == EP_PLAIN;
    call->starts_over = ep->has_reported_loss && call->params[EP_OPERATION] != EP_COMBINE;
    tl_status status = ep_check_nothing_pending(ep);
    if (!status && flags && call->starts_over)
        status = ep->backend->run(ep, EP_STEP_keep_tokens, call, stream);
    if (status || (status = ep_run_send(ep, call, stream)))
        return status;
    /* A call that fails leaves nothing pending: its caller is about to free the outputs. */
    if (!flags || ep->was_interrupted)
        return finish(ep, call, call->input, stream) ?: ep_outcome(ep) ?: ep_take_missed(ep);
    ep->pending = *call;
    return TL_OK;
}

/* ---- Checking arguments ---- */

tl_status ep_check_array(const tl_ep *ep, const char *name, const void *array, int64_t count,
                         size_t alignment)
{
    if (!array && count)
        return FAIL(TL_ERR_INVALID, "`%s` is NULL", name);
    alignment = ep->gpu < 0 && alignment == ROW_ALIGNMENT ? 1 : alignment;
    if (count && (uintptr_t)array % alignment)
        return FAIL(TL_ERR_INVALID, "`%s` is not aligned to %zu bytes", name, alignment);
    return TL_OK;
}

tl_status ep_take_routing(const tl_ep *ep, struct ep_call *call, const tl_ep_routing *routing)
{
    if (routing->type != TL_INT32 && routing->type != TL_INT64)
        return FAIL(TL_ERR_INVALID, "experts are numbered with signed integers of 32 or 64 bits");
    call->experts = routing->experts;
    call->has_wide_experts = routing->type == TL_INT64;
    call->tokens = (tl_u32)routing->tokens;
    call->top_k = (tl_u32)routing->top_k;
    return ep_check_limit("the number of tokens", routing->tokens, 0, INT32_MAX)
               ?: ep_check_limit("top-k", routing->top_k, 1, TL_EP_MAX_TOP_K)
               ?: ep_check_array(ep, "experts", routing->experts, routing->tokens,
                                 (size_t)-routing->type);
}

static tl_status check_room(const tl_ep *ep, const tl_ep_handle *handle, int top_k)
{
    uint64_t slot = ep_slot_for(ep->config.experts, handle->max_tokens, handle->hidden, top_k);
    if (slot <= ep->context.slot_size)
        return TL_OK;
    return FAIL(TL_ERR_LIMIT,
                "%d tokens with a hidden size of %d and top-%d need a buffer of %" PRIu64
                " bytes, and the group has %" PRIu64,
                handle->max_tokens, handle->hidden, top_k, slot * (2 * ep->context.ranks - 1),
                ep->config.buffer_size);
}

/* Fills in and checks the arguments that dispatch and combine share. */
static tl_status begin(const tl_ep *ep, struct ep_call *call, enum ep_operation operation,
                       const tl_ep_handle *handle, const tl_ep_routing *routing, int64_t *waits)
{
    *call = (struct ep_call){
        .context = ep->context,
        .params = {operation, [EP_ROW_SIZE] = 2 * (tl_u32)handle->hidden,
                   [EP_MAX_TOKENS] = (tl_u32)handle->max_tokens,
                   [EP_EXPERTS] = (tl_u32)ep->config.experts},
        .ranks = (tl_u32)handle->ranks,
        .input_stride = 2 * (tl_u64)handle->hidden,
        .sources = handle->sources,
        .ranges = (long long *)handle->ranges,
        .waits = (long long *)waits,
    };
    tl_status status;
    if ((status = ep_take_routing(ep, call, routing)) ||
        (status = ep_check_limit("the hidden size", handle->hidden, 1, TL_EP_MAX_HIDDEN)) ||
        (status =
             ep_check_limit("the most tokens in a call", handle->max_tokens, 0, TL_EP_MAX_TOKENS)))
        return status;
    if (handle->hidden % EP_GROUP)
        return FAIL(TL_ERR_INVALID, "the hidden size, %d, is not a multiple of 128",
                    handle->hidden);
    if (routing->tokens > handle->max_tokens)
        return FAIL(TL_ERR_INVALID, "there are %d tokens, and the most in a call is %d",
                    routing->tokens, handle->max_tokens);
    if (handle->ranks < ep->span || handle->ranks > ep->config.ranks)
        return FAIL(TL_ERR_INVALID,
                    "the call is laid out for %d ranks; with rank %d unmasked, it takes %d to %d",
                    handle->ranks, ep->span - 1, ep->span, ep->config.ranks);
    if ((int64_t)handle->ranks * handle->max_tokens * ep->config.experts > INT32_MAX)
        return FAIL(TL_ERR_LIMIT, "the experts of a rank have room for at most 2^31 rows");
    return check_room(ep, handle, routing->top_k)
               ?: ep_check_array(ep, "sources", handle->sources, handle->max_tokens, 4)
               ?: ep_check_array(ep, "ranges", handle->ranges, 1, 8) ?: ep_check_array(ep, "waits", waits, !!waits, 8);
}

/* ---- Calls ---- */

static tl_status dispatch(tl_ep *ep, const tl_ep_dispatch_args *args, void *stream)
{
    struct ep_call call;
    tl_status status = begin(ep, &call, EP_DISPATCH, &args->handle, &args->routing, args->waits);
    if (status)
        return status;
    if ((unsigned)args->format > TL_EP_FP8_UE8M0)
        return FAIL(TL_ERR_INVALID, "%d is not a format", args->format);
    if (args->format == TL_EP_FP8_UE8M0 && args->handle.hidden % (4 * EP_GROUP))
        return FAIL(TL_ERR_INVALID,
                    "ue8m0 scales need a hidden size that is a multiple of 512, not %d",
                    args->handle.hidden);
    int rows = args->handle.max_tokens;
    if ((status = ep_check_array(ep, "tokens", args->tokens, call.tokens, ROW_ALIGNMENT)) ||
        (status = ep_check_array(ep, "rows", args->rows, rows, ROW_ALIGNMENT)) ||
        (status = ep_check_array(ep, "scales", args->scales, args->format ? rows : 0, 4)) ||
        (status = ep_check_array(ep, "counts", args->counts, 1, 4)) ||
        (status = ep_check_array(ep, "totals", args->totals, !!args->totals, 4)))
        return status;
    call.params[EP_FORMAT] = args->format;
    call.params[EP_SCALES] = args->format ? (tl_u32)args->handle.hidden / EP_GROUP : 0;
    call.picks = call.top_k;
    call.input = args->tokens;
    call.output = args->rows;
    call.output_scales = args->scales;
    call.counts = args->counts;
    call.totals = args->totals;
    return run(ep, &call, args->flags, stream);
}

DEFINE_SIZED_CALL(tl_ep_dispatch, dispatch)

static tl_status combine(tl_ep *ep, const tl_ep_combine_args *args, void *stream)
{
    struct ep_call call;
    tl_status status = begin(ep, &call, EP_COMBINE, &args->handle, &args->routing, args->waits);
    if (status ||
        (status = ep_check_array(ep, "rows", args->rows, args->handle.max_tokens, ROW_ALIGNMENT)) ||
        (status = ep_check_array(ep, "weights", args->weights, call.tokens, 4)) ||
        (status = ep_check_array(ep, "sums", args->sums, call.tokens, ROW_ALIGNMENT)))
        return status;
    if (args->row_stride && (args->row_stride < call.input_stride ||
                             (ep->gpu >= 0 && args->row_stride % ROW_ALIGNMENT)))
        return FAIL(TL_ERR_INVALID,
                    "rows of %llu bytes cannot be %" PRIu64 " apart; on a GPU, that is a multiple "
                    "of 16",
                    call.input_stride, args->row_stride);
    call.picks = 1;
    call.input = args->rows;
    call.input_stride = args->row_stride ?: call.input_stride;
    call.weights = args->weights;
    call.output = args->sums;
    return run(ep, &call, args->flags, stream);
}

DEFINE_SIZED_CALL(tl_ep_combine, combine)

static tl_status receive(tl_ep *ep, void *stream)
{
    struct ep_call call = ep->pending;
    if (!call.params[EP_OPERATION])
        return FAIL(TL_ERR_INVALID, "no call is waiting to be received; a hook is called once");
    ep->pending.params[EP_OPERATION] = 0;
    return finish(ep, &call, ep->context.kept_tokens, stream) ?: ep_outcome(ep) ?: ep_take_missed(ep);
}

tl_status tl_ep_receive(tl_ep *ep, void *stream)
{
    REQUIRE(ep);
    return ep_enter(ep) ?: ep_leave(ep, receive(ep, stream));
}

tl_status tl_ep_barrier(tl_ep *ep, void *stream)
{
    REQUIRE(ep);
    struct ep_call call = {
        .context = ep->context, .params = {EP_BARRIER}, .ranks = ep->context.ranks};
    return ep_enter(ep) ?: ep_leave(ep, run(ep, &call, 0, stream));
}

tl_status tl_ep_check(tl_ep *ep)
{
    REQUIRE(ep);
    return ep_enter(ep) ?: ep_leave(ep, ep_take_fault(ep) ?: ep_take_missed(ep));
}

tl_status tl_ep_check_misuse(tl_ep *ep)
{
    REQUIRE(ep);
    return ep->gpu < 0 ? TL_OK : ep_enter(ep) ?: ep_leave(ep, ep_take_fault(ep));
}
