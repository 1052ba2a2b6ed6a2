/* High-throughput calls.
 *
 * They run in rounds, each for a window of every rank's tokens, so that the slots serve any number.
 * All results for a token then come in one round, and are rounded once.
 */
#pragma once

#include "ep/steps/marks.h"

TL_DEVICE bool ep_goes_to(const struct ep_call *call, tl_u32 token, tl_u32 peer)
{
    return call->is_in_rank[(tl_u64)(call->first + token) * call->ranks + peer];
}

/* The handle's rows from a rank, kept inside it whatever its memory holds. */
TL_DEVICE tl_share ep_rows_from(const struct ep_call *call, tl_u32 peer)
{
    tl_share rows;
    rows.end = tl_min((tl_u32)call->ends[peer], call->rows);
    rows.begin = peer ? tl_min((tl_u32)call->ends[peer - 1], rows.end) : 0;
    return rows;
}

/* ---- Planning and counting ---- */

TL_DEVICE void ep_step_make_plan(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u32 experts = call->params[EP_EXPERTS];
    ep_check_experts(call);
    EP_FOR_EACH_RANK (peer, block, call) {
        int *per_expert = call->per_expert + peer * experts;
        EP_FOR_EACH (expert, block, experts)
            per_expert[expert] = 0;
        if (tl_group_is_leader(block))
            call->per_rank[peer] = 0;
        tl_group_sync(block);
        EP_FOR_EACH (token, block, call->tokens) {
            bool goes = false;
            for (tl_u32 column = 0; column < call->top_k; column++) {
                int expert = ep_expert_at(call, (tl_u64)token * call->top_k + column, peer);
                if (expert >= 0)
                    ep_count_one(&per_expert[expert]);
                goes |= expert >= 0;
            }
            call->is_in_rank[(tl_u64)token * call->ranks + peer] = goes;
            if (goes)
                ep_count_one(&call->per_rank[peer]);
        }
    }
}

TL_DEVICE void ep_step_open_count(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u32 experts = call->params[EP_EXPERTS];
    tl_u64 start = ep_start_time(block);
    EP_FOR_EACH_RANK (peer, block, call) {
        char *message = ep_open(call, block, peer, start);
        if (!message)
            continue;
        EP_FOR_EACH (expert, block, experts)
            ep_counts_in(message)[expert] = (tl_u32)call->per_expert[peer * experts + expert];
        if (tl_group_is_leader(block)) {
            ((struct ep_header *)message)->tokens = call->tokens;
            ((struct ep_header *)message)->total = (tl_u32)call->per_rank[peer];
        }
        ep_write_header(call, block, peer, 0);
    }
    ep_conclude(call, block, true);
}

TL_DEVICE void ep_step_recv_count(const struct ep_call *call)
{
    const struct ep_context *context = &call->context;
    tl_group block = tl_block_group();
    tl_u64 start = ep_start_time(block);
    EP_FOR_EACH_RANK (peer, block, call) {
        const struct ep_header *header =
            (const struct ep_header *)ep_recv(call, block, peer, start);
        if (tl_group_is_leader(block)) {
            tl_u32 tokens = header ? header->tokens : 0;
            tl_u32 total = header ? (tl_u32)tl_min(header->total, tokens) : 0;
            context->signals[peer].tokens = tokens;
            context->signals[peer].total = total;
            call->ends[peer] = (int)total;
        }
    }
    if (!ep_conclude(call, block, false))
        return;
    EP_FOR_EACH (expert, block, call->params[EP_EXPERTS]) {
        tl_u32 sum = 0;
        for (tl_u32 peer = 0; peer < call->ranks; peer++)
            sum += context->pairs[peer].incoming
                       ? ep_counts_in(context->pairs[peer].incoming)[expert]
                       : 0;
        context->expert_counts[expert] = sum;
    }
    for (tl_u32 peer = 1; tl_group_is_leader(block) && peer < call->ranks; peer++)
        call->ends[peer] = (int)((tl_u32)call->ends[peer] + (tl_u32)call->ends[peer - 1]);
}

/* ---- Dispatch ---- */

TL_DEVICE void ep_list_window(const struct ep_call *call, tl_group block, tl_u32 peer)
{
    tl_u64 *list = ep_lists_for(call, block, peer, 1);
    EP_FOR_EACH (token, block, call->tokens) {
        if (ep_goes_to(call, token, peer))
            ep_add_token(list, token);
    }
    ep_number_lists(call, block, list, 1);
    EP_FOR_EACH (token, block, call->tokens) {
        if (!ep_has_token(list, token))
            continue;
        tl_u32 origin = call->first + token;
        struct ep_pick *picks = ep_add_row(call, peer, ep_index_in(list, token), origin, origin);
        for (tl_u32 column = 0; column < call->picks; column++) {
            tl_u64 index = (tl_u64)origin * call->picks + column;
            struct ep_pick pick = {ep_expert_at(call, index, peer), 0};
            if (pick.expert >= 0)
                pick.detail = ep_bits(call->weights[index]);
            picks[column] = pick;
        }
    }
    ep_write_header(call, block, peer, ep_index_in(list, call->tokens));
}

TL_DEVICE void ep_check_window_unused(const struct ep_call *call, tl_group block, tl_u32 peer)
{
    bool is_unused = true;
    EP_FOR_EACH (token, block, call->tokens)
        is_unused &= !ep_goes_to(call, token, peer);
    ep_miss_experts_unless(call, block, peer, is_unused);
}

TL_DEVICE void ep_step_open_bulk_dispatch(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u64 start = ep_start_time(block);
    EP_FOR_EACH_RANK (peer, block, call) {
        if (ep_open(call, block, peer, start))
            ep_list_window(call, block, peer);
        else if (ep_is_unknown(call, peer))
            ep_check_window_unused(call, block, peer);
    }
    ep_conclude(call, block, true);
}

TL_DEVICE void ep_place_window(const struct ep_call *call, tl_u32 peer)
{
    struct ep_pair *pair = &call->context.pairs[peer];
    tl_share rows = ep_rows_from(call, peer);
    tl_u64 expected = rows.end - rows.begin;
    pair->rows_before = pair->rows_so_far;
    if (pair->rows_so_far + (tl_u64)pair->rows_in > expected) {
        ep_report(call, EP_BAD_HANDLE, peer, 0, 0);
        pair->rows_in = 0;
    }
    pair->rows_so_far += pair->rows_in;
    bool is_lost = pair->loss || pair->state != EP_ACTIVE || pair->is_skipped;
    if (call->is_final && pair->rows_so_far != expected && !is_lost &&
        !tl_load_relaxed(call->context.fault))
        ep_report(call, EP_BAD_HANDLE, peer, 0, 0);
}

TL_DEVICE void ep_step_recv_bulk_dispatch(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u64 start = ep_start_time(block);
    EP_FOR_EACH_RANK (peer, block, call) {
        ep_recv(call, block, peer, start);
        if (tl_group_is_leader(block))
            ep_place_window(call, peer);
    }
    ep_conclude(call, block, false);
}

TL_DEVICE void ep_write_pick(const struct ep_call *call, tl_u64 index, struct ep_pick pick)
{
    if (call->has_wide_experts)
        ((long long *)call->output_experts)[index] = pick.expert;
    else
        ((int *)call->output_experts)[index] = pick.expert;
    call->output_weights[index] = ep_float(pick.detail);
}

/* Rows that a lost rank never sent become zeros that pick no expert. Failing instead would put the
 * ranks that missed some out of step with those that did not. */
TL_DEVICE void ep_blank_missing_rows(const struct ep_call *call, tl_group warp, tl_u32 peer)
{
    tl_share rows = ep_rows_from(call, peer);
    tl_u64 first = tl_min(rows.begin + call->context.pairs[peer].rows_so_far, rows.end);
    tl_u32 size = call->params[EP_ROW_SIZE], scales = call->params[EP_SCALES];
    struct ep_pick none = {-1, 0};
    TL_FOR_EACH_STRIDED (number, warp, rows.end - first) {
        tl_u64 row = first + number;
        EP_FOR_EACH (byte, warp, size)
            call->output[row * size + byte] = 0;
        EP_FOR_EACH (scale, warp, scales)
            call->output_scales[row * scales + scale] = 0;
        EP_FOR_EACH (column, warp, call->picks)
            ep_write_pick(call, row * call->picks + column, none);
        if (tl_group_is_leader(warp))
            call->sources[row] = -1; /* as unsigned, after every token, so in no window */
    }
}

TL_DEVICE void ep_step_bulk_unpack(const struct ep_call *call)
{
    tl_group warp = tl_warp_group();
    tl_u32 size = call->params[EP_ROW_SIZE], scales = call->params[EP_SCALES];
    tl_u64 tiles = ep_all_tiles(call, size, EP_COPY_TILE);
    TL_FOR_EACH_STRIDED (number, warp, tiles) {
        struct ep_tile tile = ep_find_tile(call, number, size, EP_COPY_TILE);
        struct ep_arrival arrival = ep_arrival_from(call, tile.peer, tile.row);
        tl_u64 row = ep_rows_from(call, tile.peer).begin +
                     call->context.pairs[tile.peer].rows_before + tile.row;
        ep_copy_out(call, warp, call->output + row * size + tile.offset, arrival.data + tile.offset,
                    tile.size);
        if (tile.offset)
            continue;
        EP_FOR_EACH (scale, warp, scales)
            call->output_scales[row * scales + scale] = arrival.scales[scale];
        EP_FOR_EACH (column, warp, call->picks)
            ep_write_pick(call, row * call->picks + column, ep_picks_of(arrival.record)[column]);
        if (tl_group_is_leader(warp))
            call->sources[row] = (int)arrival.record->token;
    }
    for (tl_u32 peer = 0; call->is_final && peer < call->ranks; peer++)
        ep_blank_missing_rows(call, warp, peer);
}

/* ---- Combine ---- */

TL_DEVICE tl_u32 ep_first_row_from(const struct ep_call *call, tl_share rows, tl_u64 token)
{
    while (rows.begin < rows.end) {
        tl_u64 middle = (rows.begin + rows.end) / 2;
        if ((tl_u32)call->sources[middle] < token)
            rows.begin = middle + 1;
        else
            rows.end = middle;
    }
    return (tl_u32)rows.begin;
}

TL_DEVICE void ep_list_window_results(const struct ep_call *call, tl_group block, tl_u32 peer)
{
    tl_share rest = ep_rows_from(call, peer);
    tl_u32 first = ep_first_row_from(call, rest, call->first);
    rest.begin = first;
    rest.end = tl_min(rest.end, (tl_u64)first + call->window);
    tl_u32 rows = ep_first_row_from(call, rest, (tl_u64)call->first + call->window) - first;
    EP_FOR_EACH (row, block, rows) {
        tl_u32 origin = first + row;
        struct ep_pick *picks = ep_add_row(call, peer, row, origin, (tl_u32)call->sources[origin]);
        for (tl_u32 column = 0; column < call->picks; column++)
            picks[column].detail = ep_bits(call->weights[(tl_u64)origin * call->picks + column]);
    }
    ep_write_header(call, block, peer, rows);
}

TL_DEVICE void ep_step_open_bulk_combine(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u32 columns = ep_columns(call);
    tl_u64 start = ep_start_time(block);
    TL_FOR_EACH_STRIDED (cell, tl_thread_group(), call->tokens * columns) {
        tl_u32 column = (tl_u32)cell % columns, token = call->first + (tl_u32)cell / columns;
        const char *bias = column == 0 ? call->bias : column == 1 ? call->second_bias : 0;
        call->context.addends[cell] = bias ? bias + (tl_u64)token * call->params[EP_ROW_SIZE] : 0;
    }
    EP_FOR_EACH_RANK (peer, block, call) {
        if (ep_open(call, block, peer, start))
            ep_list_window_results(call, block, peer);
    }
    ep_conclude(call, block, true);
}

TL_DEVICE void ep_step_recv_bulk_combine(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u32 columns = ep_columns(call);
    tl_u64 start = ep_start_time(block);
    EP_FOR_EACH_RANK (peer, block, call) {
        if (!ep_recv(call, block, peer, start))
            continue;
        const char **column = call->context.addends + EP_BIASES + peer;
        EP_FOR_EACH (row, block, call->context.pairs[peer].rows_in) {
            struct ep_arrival arrival = ep_arrival_from(call, peer, row);
            tl_u32 token = arrival.record->token - call->first;
            tl_compiler_barrier();
            if (token < call->tokens)
                column[token * columns] = arrival.data;
        }
        tl_group_sync(block);
        EP_FOR_EACH (token, block, call->tokens) {
            if (ep_goes_to(call, token, peer) && !column[token * columns])
                ep_report(call, EP_ROW_MISSING, peer, call->first + token, 0);
        }
    }
    ep_conclude(call, block, false);
}
