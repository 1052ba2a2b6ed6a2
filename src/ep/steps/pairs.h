/* The protocol between two ranks: who takes part, waiting, giving up, and starting again.
 *
 * The steps in this folder are written once, for a grid of any size. On the host a block is one
 * thread. A backend first supplies what is not portable: ep_await, ep_publish, ep_set_bits,
 * ep_count_one, ep_copy, ep_copy_out, ep_hold, ep_put, ep_shared_cells, ep_quantise, ep_add_rows
 * and the EP_ constants for them.
 *
 * A call is four steps: open, send, receive, and unpack or sum. In the first and third, one block
 * serves each rank, and the last block to finish does what needs them all.
 */
#pragma once

#include "ep/steps/layout.h"

#include <towline/device/signals.h>

#define EP_FOR_EACH(item, group, count) \
    for (tl_u32 item = (group).rank; (item) < (count); (item) += (group).size)

#define EP_FOR_EACH_RANK(peer, block, call) \
    for (tl_u32 peer = (block).index; (peer) < (call)->ranks; (peer) += (block).count)

TL_DEVICE void ep_report(const struct ep_call *call, tl_u32 fault, tl_u32 peer, tl_u64 ours,
                         tl_u64 theirs)
{
    tl_store_release(call->context.fault, fault | peer << 4 | tl_min(ours, EP_FAULT_MOST) << 16 |
                                              tl_min(theirs, EP_FAULT_MOST) << 40);
}

/* A repeat is always queued, because only the steps learn whether it is needed. */
#define EP_RUN_STEP(name, call)                                 \
    do {                                                        \
        if (!(call)->is_repeat || *(call)->context.must_repeat) \
            ep_step_##name(call);                               \
    } while (0)

/* True in one block, which then sees what all the others did. */
TL_DEVICE bool ep_is_last_block(const struct ep_call *call, tl_group block)
{
    tl_group_gather_stores(block);
    if (block.count == 1)
        return true;
    bool is_last = tl_group_is_leader(block) &&
                   tl_fetch_add_on_gpu(call->context.blocks_done, 1) == block.count - 1;
    if (is_last)
        *call->context.blocks_done = 0;
    return tl_group_broadcast(block, is_last);
}

/* Replaces each value by the sum of those before it, and gives the sum of all. One warp calls it.
 */
TL_DEVICE tl_u32 ep_scan(tl_group warp, tl_u32 *values, tl_u32 count)
{
    tl_u32 before = 0;
    for (tl_u32 first = 0; first < count; first += warp.size) {
        tl_u32 index = first + warp.rank, sum = index < count ? values[index] : 0, own = before;
        for (tl_u32 distance = 1; distance < warp.size; distance *= 2) {
            tl_u32 other = tl_warp_swap(warp.size, sum, distance);
            own += warp.rank & distance ? other : 0;
            sum += other;
        }
        if (index < count)
            values[index] = own;
        before += sum;
    }
    return before;
}

/* A GPU's clock is slow to read, and only a block's leader waits. */
TL_DEVICE tl_u64 ep_start_time(tl_group block)
{
    return tl_group_is_leader(block) ? tl_nanoseconds() : 0;
}

/* ---- One thread makes each of these calls for a pair ---- */

TL_DEVICE void ep_set_pair_state(const struct ep_context *context, tl_u32 peer, tl_u32 state)
{
    context->pairs[peer].state = state;
    tl_store_release(&context->signals[peer].state, state);
}

TL_DEVICE void ep_report_missed(const struct ep_context *context, tl_u32 peer, tl_u32 cause)
{
    if (context->allow_missing_ranks)
        return;
    tl_store_release(&context->signals[peer].missed, cause);
    tl_store_release(context->has_missed, 1);
}

/* Only the first call that goes without a rank's experts reports it. */
TL_DEVICE void ep_miss_experts(const struct ep_context *context, tl_u32 peer)
{
    struct ep_pair *pair = &context->pairs[peer];
    if (!pair->is_known_missing)
        ep_report_missed(context, peer, 1 + pair->state);
    pair->is_known_missing = 1;
}

/* Ranks do not all learn of a loss in the same call, and a caller that has been told of one may
 * drop the rest of its layer. So its next call, unless that is a combine, says that it starts over.
 * A peer that is making another kind of call goes without that rank, and is told so; and the rank
 * repeats its call, to pair with the peer's next. */
TL_DEVICE void ep_skip_pair(const struct ep_call *call, tl_u32 peer)
{
    struct ep_pair *pair = &call->context.pairs[peer];
    pair->is_done = pair->is_skipped = 1;
    if (call->starts_over)
        tl_store_release(call->context.must_repeat, 1);
    else
        ep_report_missed(&call->context, peer, EP_STARTED_OVER);
}

/* Moves to the peer's epoch, or to `least` if that is later. */
TL_DEVICE void ep_catch_up(const struct ep_context *context, tl_u32 peer, tl_u64 least)
{
    struct ep_pair *pair = &context->pairs[peer];
    tl_u64 theirs = ep_epoch_start(tl_load_acquire(pair->route.in_word));
    tl_u64 start = theirs > least ? theirs : least;
    if (start > pair->sequence)
        ep_publish(context, peer, pair->sequence = start);
}

/* Tells peers that a third rank delays us, so that those in their next call do not time out. */
TL_DEVICE void ep_announce_delay(const struct ep_call *call)
{
    for (tl_u32 peer = 0; peer < call->ranks; peer++) {
        if (call->context.pairs[peer].state == EP_ACTIVE)
            ep_publish(&call->context, peer, call->context.pairs[peer].sequence | EP_DELAYED);
    }
}

/* 0 once the peer's sequence number has reached `wanted` in the same epoch; otherwise, why it is
 * lost. */
TL_DEVICE tl_u32 ep_wait_for(const struct ep_call *call, tl_u32 peer, tl_u64 wanted, tl_u64 start)
{
    const struct ep_context *context = &call->context;
    if (peer == context->rank)
        return 0;
    const tl_u64 *word = context->pairs[peer].route.in_word;
    tl_u32 loss = ep_await(context, peer, wanted, start + context->timeout / 2);
    if (loss == EP_TIMED_OUT) {
        ep_announce_delay(call);
        loss = ep_await(context, peer, wanted, start + context->timeout);
    }
    if (loss == EP_TIMED_OUT && (tl_load_relaxed(word) & EP_DELAYED))
        loss = ep_await(context, peer, wanted, start + 2 * context->timeout);
    return !loss && ep_epoch_start(tl_load_relaxed(word)) > wanted ? (tl_u32)EP_GAVE_UP : loss;
}

TL_DEVICE void ep_open_pair(const struct ep_call *call, tl_u32 peer, tl_u64 start)
{
    struct ep_pair *pair = &call->context.pairs[peer];
    pair->outgoing = 0;
    pair->incoming = 0;
    pair->rows_out = pair->rows_in = 0;
    if (!call->first)
        pair->rows_so_far = pair->is_done = pair->is_skipped = 0;
    if (pair->state != EP_ACTIVE || pair->is_done)
        return;
    if (peer != call->context.rank)
        pair->loss = (tl_u32)tl_load_relaxed(&call->context.signals[peer].gone);
    if (!pair->loss)
        pair->loss = ep_wait_for(call, peer, ep_epoch_start(pair->sequence), start);
    if (!pair->loss)
        pair->outgoing = pair->route.out[ep_slot_of(pair->sequence + EP_NEXT_MESSAGE)];
}

TL_DEVICE bool ep_params_agree(const struct ep_call *call, tl_u32 peer,
                               const struct ep_header *header)
{
    TL_UNROLL
    for (tl_u32 param = 0; param < EP_PARAMS; param++) {
        if (header->params[param] != call->params[param]) {
            ep_report(call, 1 + param, peer, call->params[param], header->params[param]);
            return false;
        }
    }
    return true;
}

/* A peer can change its message at any time, so what bounds an access is read once, and kept. */
TL_DEVICE void ep_recv_pair(const struct ep_call *call, tl_u32 peer, tl_u64 start)
{
    struct ep_pair *pair = &call->context.pairs[peer];
    if (!pair->outgoing)
        return;
    pair->loss = ep_wait_for(call, peer, pair->sequence, start);
    if (call->waits)
        call->waits[peer] += (long long)(tl_nanoseconds() - start);
    if (pair->loss)
        return;
    const char *message = pair->route.in[ep_slot_of(pair->sequence)];
    struct ep_header header = *(const struct ep_header *)message;
    tl_compiler_barrier();
    pair->is_done = call->is_last && header.is_last;
    bool is_another_call = header.params[EP_OPERATION] != call->params[EP_OPERATION];
    if (is_another_call && header.starts_over != call->starts_over) {
        ep_skip_pair(call, peer);
        return;
    }
    if (!ep_params_agree(call, peer, &header)) {
        /* Ranks that count their calls or rounds differently must not pair up later ones. */
        if (is_another_call || call->window)
            pair->loss = EP_OUT_OF_STEP;
        return;
    }
    tl_u64 size = ep_rows_offset(call->params[EP_EXPERTS]) +
                  (tl_u64)header.rows * ep_row_room(call->params, header.picks & 63);
    bool has_own_picks = call->params[EP_OPERATION] == EP_DISPATCH;
    if (header.rows > call->context.most_rows || size > call->context.slot_size ||
        (has_own_picks ? header.picks > 63 : header.picks != call->picks)) {
        ep_report(call, EP_DAMAGED, peer, 0, 0);
        return;
    }
    pair->incoming = message;
    pair->rows_in = header.rows;
    pair->picks_in = header.picks;
}

/* ---- A block makes each of these calls ---- */

/* The message to fill, or null. */
TL_DEVICE char *ep_open(const struct ep_call *call, tl_group block, tl_u32 peer, tl_u64 start)
{
    if (tl_group_is_leader(block))
        ep_open_pair(call, peer, start);
    tl_group_sync(block);
    return call->context.pairs[peer].outgoing;
}

TL_DEVICE void ep_write_header(const struct ep_call *call, tl_group block, tl_u32 peer, tl_u32 rows)
{
    if (!tl_group_is_leader(block))
        return;
    struct ep_pair *pair = &call->context.pairs[peer];
    struct ep_header *header = (struct ep_header *)pair->outgoing;
    TL_UNROLL
    for (tl_u32 param = 0; param < EP_PARAMS; param++)
        header->params[param] = call->params[param];
    header->rows = pair->rows_out = rows;
    header->picks = call->picks;
    header->is_last = call->is_last;
    header->starts_over = call->starts_over;
}

/* Whether tokens that go to the rank have to be reported, because it was never connected. */
TL_DEVICE bool ep_is_unknown(const struct ep_call *call, tl_u32 peer)
{
    const struct ep_pair *pair = &call->context.pairs[peer];
    return pair->state == EP_ABSENT && !pair->is_known_missing &&
           !call->context.allow_missing_ranks;
}

TL_DEVICE void ep_miss_experts_unless(const struct ep_call *call, tl_group block, tl_u32 peer,
                                      bool is_unused)
{
    if (!tl_group_all(block, is_unused) && tl_group_is_leader(block))
        ep_miss_experts(&call->context, peer);
}

/* The message that came, or null. */
TL_DEVICE const char *ep_recv(const struct ep_call *call, tl_group block, tl_u32 peer, tl_u64 start)
{
    if (tl_group_is_leader(block))
        ep_recv_pair(call, peer, start);
    tl_group_sync(block);
    return call->context.pairs[peer].incoming;
}

/* Ends an open or a receive step. In the last block, it gives up on the ranks that were lost,
 * numbers the rows of the next step, and returns true. */
TL_DEVICE bool ep_conclude(const struct ep_call *call, tl_group block, bool is_opening)
{
    const struct ep_context *context = &call->context;
    if (!ep_is_last_block(call, block))
        return false;
    bool needs_experts = call->params[EP_ROW_SIZE];
    EP_FOR_EACH (peer, block, call->ranks) {
        struct ep_pair *pair = &context->pairs[peer];
        context->starts[peer + 1] = is_opening ? pair->rows_out : pair->rows_in;
        if (is_opening && peer == context->rank && call->keeps_own_rows)
            context->starts[peer + 1] = 0;
        if (pair->loss) {
            /* Ranks that are out of step both see it, in a message that a new epoch would hide. */
            if (pair->loss != EP_OUT_OF_STEP && pair->loss < EP_LEFT)
                ep_catch_up(context, peer, ep_epoch_start(pair->sequence) + EP_NEXT_EPOCH);
            ep_set_pair_state(context, peer, pair->loss);
            /* These losses are reported as other errors. */
            if (pair->loss == EP_OUT_OF_STEP || (pair->loss == EP_INTERRUPTED && needs_experts))
                pair->is_known_missing = 1;
            pair->loss = 0;
        }
        if (needs_experts && !is_opening && pair->state > EP_MASKED)
            ep_miss_experts(context, peer);
    }
    tl_group_sync(block);
    if (tl_group_is_leader(block)) {
        if (call->starts_over && is_opening && !call->first)
            *context->must_repeat = 0;
        for (tl_u32 peer = 0, sum = 0; peer < call->ranks; peer++)
            context->starts[peer + 1] = sum += context->starts[peer + 1];
    }
    return true;
}

/* ---- Steps ---- */

TL_DEVICE void ep_step_set_state(const struct ep_call *call)
{
    const struct ep_context *context = &call->context;
    struct ep_pair *pair = &context->pairs[call->peer];
    if (tl_thread_group().index)
        return;
    pair->is_known_missing = call->state != EP_ACTIVE;
    if (call->state == EP_ACTIVE) {
        if (pair->state == EP_ABSENT) {
            pair->route = call->route;
            pair->sequence = 0;
        }
        ep_catch_up(context, call->peer, 0);
    }
    /* A mask does not hide why a rank was lost, and one that has gone does not come back. */
    if (call->state == EP_ABSENT ||
        (call->state == EP_MASKED ? pair->state == EP_ACTIVE : pair->state < EP_LEFT))
        ep_set_pair_state(context, call->peer, call->state);
}

/* A rank that has left in good order counts until a call misses it. */
TL_DEVICE void ep_step_write_mask(const struct ep_call *call)
{
    const struct ep_context *context = &call->context;
    TL_FOR_EACH_STRIDED (peer, tl_thread_group(), context->ranks) {
        const struct ep_pair *pair = &context->pairs[peer];
        call->counts[peer] = pair->state != EP_ACTIVE ||
                             tl_load_relaxed(&context->signals[peer].gone) == EP_DEAD ||
                             ep_epoch_start(tl_load_relaxed(pair->route.in_word)) > pair->sequence;
    }
}

TL_DEVICE void ep_step_open_barrier(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u64 start = ep_start_time(block);
    EP_FOR_EACH_RANK (peer, block, call) {
        if (ep_open(call, block, peer, start))
            ep_write_header(call, block, peer, 0);
    }
    ep_conclude(call, block, true);
}

TL_DEVICE void ep_step_recv_barrier(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u64 start = ep_start_time(block);
    EP_FOR_EACH_RANK (peer, block, call)
        ep_recv(call, block, peer, start);
    ep_conclude(call, block, false);
}
