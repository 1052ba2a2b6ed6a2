/* The high-throughput calls. */
#include "ep/group.h"

#include <inttypes.h>

static tl_status begin(const tl_ep *ep, struct ep_call *call, enum ep_operation operation,
                       const tl_ep_plan *plan)
{
    *call = (struct ep_call){
        .context = ep->context,
        .params = {operation, [EP_EXPERTS] = (tl_u32)plan->experts},
        .ranks = ep->context.ranks,
        .tokens = (tl_u32)plan->tokens,
        .is_in_rank = plan->is_in_rank,
        .per_rank = plan->per_rank,
        .per_expert = plan->per_expert,
    };
    return ep_check_limit("the number of tokens", plan->tokens, 0, INT32_MAX)
               ?: ep_check_limit("the number of experts on a rank", plan->experts, 1,
                                 TL_EP_MAX_EXPERTS)
               ?: ep_check_array(ep, "is_in_rank", plan->is_in_rank, plan->tokens, 1);
}

static tl_status check_counts(const tl_ep *ep, const tl_ep_plan *plan)
{
    return ep_check_array(ep, "per_rank", plan->per_rank, 1, 4)
               ?: ep_check_array(ep, "per_expert", plan->per_expert, 1, 4);
}

static tl_status take_routing(const tl_ep *ep, struct ep_call *call, const tl_ep_routing *routing)
{
    if (routing->tokens != (int)call->tokens)
        return FAIL(TL_ERR_INVALID, "the routing is for %d tokens, and the plan for %u",
                    routing->tokens, call->tokens);
    return ep_take_routing(ep, call, routing);
}

static tl_status make_plan(tl_ep *ep, const tl_ep_routing *routing, const tl_ep_plan *plan,
                           void *stream)
{
    struct ep_call call;
    tl_status status = begin(ep, &call, EP_NO_OPERATION, plan) ?: check_counts(ep, plan);
    if (status || (status = take_routing(ep, &call, routing)))
        return status;
    return ep->backend->run(ep, EP_STEP_make_plan, &call, stream) ?: ep_outcome(ep);
}

tl_status tl_ep_make_plan(tl_ep *ep, const tl_ep_routing *routing, const tl_ep_plan *plan,
                          void *stream)
{
    REQUIRE(ep && routing && plan);
    return ep_enter(ep) ?: ep_leave(ep, make_plan(ep, routing, plan, stream));
}

static tl_status count(tl_ep *ep, const tl_ep_plan *plan, tl_ep_bulk_handle *handle,
                       int32_t *per_expert, void *stream)
{
    struct ep_call call;
    tl_status status;
    if ((status = begin(ep, &call, EP_BULK_COUNT, plan)) || (status = check_counts(ep, plan)) ||
        (status = ep_check_array(ep, "ends", handle->ends, 1, 4)) ||
        (status = ep_check_nothing_pending(ep)))
        return status;
    call.ends = handle->ends;
    call.starts_over = ep->has_reported_loss;
    /* Waiting first refuses a stream that is being captured, before anything is sent. */
    if ((status = ep->backend->await_stream(ep, stream)) || (status = ep_take_fault(ep)) ||
        (status = ep_run_whole(ep, &call, stream)) ||
        (status = ep->backend->await_stream(ep, stream)) || (status = ep_outcome(ep)) ||
        (status = ep_take_fault(ep)))
        return status;
    uint64_t rows = 0, most_tokens = 0;
    for (int rank = 0; rank < ep->config.ranks; rank++) {
        rows += ep->context.signals[rank].total;
        most_tokens = MAX(most_tokens, ep->context.signals[rank].tokens);
    }
    if (MAX(rows, most_tokens) > INT32_MAX)
        return FAIL(TL_ERR_LIMIT, "%" PRIu64 " rows are too many for one call", rows);
    handle->rows = (int)rows;
    handle->most_tokens = (int)most_tokens;
    memcpy(per_expert, ep->context.expert_counts, (size_t)plan->experts * sizeof *per_expert);
    /* The next dispatch reports a lost rank, unless a peer has started over and will skip it. */
    return ep_peer_started_over(ep) ? ep_take_missed(ep) : TL_OK;
}

tl_status tl_ep_bulk_count(tl_ep *ep, const tl_ep_plan *plan, tl_ep_bulk_handle *handle,
                           int32_t *per_expert, void *stream)
{
    REQUIRE(ep && plan && handle && per_expert);
    return ep_enter(ep) ?: ep_leave(ep, count(ep, plan, handle, per_expert, stream));
}

/* `most` is the most tokens that any rank has. */
static tl_status run_windows(tl_ep *ep, struct ep_call call, uint64_t most, void *stream)
{
    tl_status status = TL_OK;
    for (uint64_t first = 0, tokens = call.tokens; first < most && !status; first += call.window) {
        call.first = (tl_u32)first;
        call.tokens = (tl_u32)MIN(tokens - MIN(first, tokens), call.window);
        call.is_last = first + call.window >= tokens;
        call.is_final = first + call.window >= most;
        status = ep_run_send(ep, &call, stream) ?: ep_run_receive(ep, &call, stream);
    }
    return status;
}

static tl_status run_rounds(tl_ep *ep, struct ep_call *call, const tl_ep_bulk_handle *handle,
                            void *stream)
{
    tl_status status;
    if ((status = ep_check_nothing_pending(ep)) ||
        (status = ep_check_limit("the handle's number of rows", handle->rows, 0, INT32_MAX)) ||
        (status = ep_check_array(ep, "ends", handle->ends, 1, 4)) ||
        (status = ep_check_array(ep, "sources", handle->sources, handle->rows, 4)))
        return status;
    uint64_t most = MAX(call->tokens, (uint64_t)MAX(handle->most_tokens, 1));
    uint64_t room = ep->context.slot_size - ep_rows_offset(call->params[EP_EXPERTS]);
    call->window = (tl_u32)MIN(room / ep_row_room(call->params, call->picks), EP_WINDOW);
    if (!call->window)
        return FAIL(TL_ERR_LIMIT, "one row of %u bytes needs a buffer of %" PRIu64 " bytes",
                    call->params[EP_ROW_SIZE],
                    roundup(ep_message_size(call->params, call->picks, 1), 128) *
                        (2 * ep->context.ranks - 1));
    call->params[EP_BULK_TOP_K] = call->picks;
    call->input_stride = call->params[EP_ROW_SIZE];
    call->rows = (tl_u32)handle->rows;
    call->ends = handle->ends;
    call->sources = handle->sources;
    call->starts_over = ep->has_reported_loss && call->params[EP_OPERATION] != EP_BULK_COMBINE;
    status = run_windows(ep, *call, most, stream);
    if (!status && call->starts_over)
        status = run_windows(ep, ep_repeat_of(call), most, stream);
    return status ?: ep_outcome(ep) ?: ep_take_missed(ep);
}

static tl_status take_scales(const tl_ep *ep, struct ep_call *call,
                             const tl_ep_bulk_dispatch_args *args)
{
    call->params[EP_SCALES] = (tl_u32)args->scales_per_token;
    call->input_scales = args->scales;
    call->token_stride = args->token_stride;
    call->scale_stride = args->scale_stride;
    call->output_scales = args->row_scales;
    return ep_check_limit("the number of scales in a row", args->scales_per_token, 1,
                          TL_EP_MAX_HIDDEN)
               ?: ep_check_array(ep, "scales", args->scales, call->tokens, 4)
               ?: ep_check_array(ep, "row_scales", args->row_scales, args->handle.rows, 4);
}

static tl_status take_picks(const tl_ep *ep, struct ep_call *call,
                            const tl_ep_bulk_dispatch_args *args)
{
    call->picks = (tl_u32)args->routing.top_k;
    call->weights = args->weights;
    call->output_experts = args->row_experts;
    call->output_weights = args->row_weights;
    return take_routing(ep, call, &args->routing)
               ?: ep_check_array(ep, "weights", args->weights, call->tokens, 4)
               ?: ep_check_array(ep, "row_weights", args->row_weights, args->handle.rows, 4)
               ?: ep_check_array(ep, "row_experts", args->row_experts, args->handle.rows,
                                 (size_t)-args->routing.type);
}

static tl_status dispatch(tl_ep *ep, const tl_ep_bulk_dispatch_args *args, void *stream)
{
    struct ep_call call;
    tl_status status = begin(ep, &call, EP_BULK_DISPATCH, &args->plan);
    if (status)
        return status;
    if (!args->row_size || args->row_size % ROW_ALIGNMENT || args->row_size > 4 * TL_EP_MAX_HIDDEN)
        return FAIL(TL_ERR_INVALID,
                    "a row has %" PRIu64 " bytes; it takes a multiple of 16, up to "
                    "4 MiB",
                    args->row_size);
    if ((status = ep_check_array(ep, "tokens", args->tokens, call.tokens, 1)) ||
        (status = ep_check_array(ep, "rows", args->rows, args->handle.rows, 1)) ||
        (args->scales_per_token && (status = take_scales(ep, &call, args))) ||
        (args->routing.top_k && (status = take_picks(ep, &call, args))))
        return status;
    call.params[EP_ROW_SIZE] = (tl_u32)args->row_size;
    call.input = args->tokens;
    call.output = args->rows;
    call.keeps_own_rows = !args->scales_per_token;
    return run_rounds(ep, &call, &args->handle, stream);
}

DEFINE_SIZED_CALL(tl_ep_bulk_dispatch, dispatch)

static tl_status combine(tl_ep *ep, const tl_ep_bulk_combine_args *args, void *stream)
{
    struct ep_call call;
    tl_status status = begin(ep, &call, EP_BULK_COMBINE, &args->plan);
    if (status || (status = ep_check_limit("the hidden size", args->hidden, 1, TL_EP_MAX_HIDDEN)) ||
        (status = ep_check_limit("top-k", args->top_k, 0, TL_EP_MAX_TOP_K)))
        return status;
    if (args->hidden % 8)
        return FAIL(TL_ERR_INVALID, "the hidden size, %d, is not a multiple of 8", args->hidden);
    int rows = args->handle.rows, top_k = args->top_k;
    if ((status = ep_check_array(ep, "rows", args->rows, rows, ROW_ALIGNMENT)) ||
        (status = ep_check_array(ep, "sums", args->sums, call.tokens, ROW_ALIGNMENT)) ||
        (status = ep_check_array(ep, "row_weights", args->row_weights, top_k ? rows : 0, 4)) ||
        (status = ep_check_array(ep, "weights", args->weights, top_k ? call.tokens : 0, 4)))
        return status;
    for (size_t i = 0; i < COUNT_OF(args->biases) && !status; i++)
        status = ep_check_array(ep, "biases", args->biases[i], !!args->biases[i], ROW_ALIGNMENT);
    call.params[EP_ROW_SIZE] = 2 * (tl_u32)args->hidden;
    call.picks = (tl_u32)top_k;
    call.input = args->rows;
    call.weights = args->row_weights;
    call.bias = args->biases[0];
    call.second_bias = args->biases[1];
    call.output = args->sums;
    call.output_weights = top_k ? args->weights : NULL;
    call.keeps_own_rows = !top_k; /* a row's weights are found from where its data is */
    return status ?: run_rounds(ep, &call, &args->handle, stream);
}

DEFINE_SIZED_CALL(tl_ep_bulk_combine, combine)
