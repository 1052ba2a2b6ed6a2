/* Low-latency dispatch and combine.
 *
 * A token crosses once to each rank, with its index among the sender's rows for each expert there,
 * so the receiver only adds up counts. Results come back a row for each expert, and the token's
 * owner sums them in the order of its picks.
 */
#pragma once

#include "ep/steps/marks.h"

TL_DEVICE tl_u64 ep_rows_per_expert(const struct ep_call *call)
{
    return (tl_u64)call->ranks * call->params[EP_MAX_TOKENS];
}

TL_DEVICE long long *ep_range(const struct ep_call *call, tl_u32 expert, tl_u32 peer)
{
    return &call->ranges[expert * call->ranks + peer];
}

/* ---- Dispatch ---- */

TL_DEVICE void ep_list_tokens(const struct ep_call *call, tl_group block, tl_u32 peer,
                              char *message)
{
    tl_u32 experts = call->params[EP_EXPERTS], top_k = call->top_k, cells = ep_cells(call);
    tl_u64 *to_rank = ep_lists_for(call, block, peer, 1 + experts), *to_expert = to_rank + cells;
    EP_FOR_EACH (pick, block, call->tokens * top_k) {
        int expert = ep_expert_at(call, pick, peer);
        if (expert >= 0) {
            ep_add_token(to_rank, pick / top_k);
            ep_add_token(to_expert + expert * cells, pick / top_k);
        }
    }
    ep_number_lists(call, block, to_rank, 1 + experts);
    EP_FOR_EACH (expert, block, experts)
        ep_counts_in(message)[expert] = ep_index_in(to_expert + expert * cells, call->tokens);
    tl_u32 lane = block.rank % EP_THREADS_PER_TOKEN;
    for (tl_u32 token = block.rank / EP_THREADS_PER_TOKEN; token < call->tokens;
         token += block.size / EP_THREADS_PER_TOKEN) {
        if (!ep_has_token(to_rank, token))
            continue;
        tl_u32 row = ep_index_in(to_rank, token);
        struct ep_pick *picks = ep_picks_of(ep_record_in(call, message, call->picks, row));
        for (tl_u32 column = lane; column < top_k; column += EP_THREADS_PER_TOKEN) {
            struct ep_pick pick = {ep_expert_at(call, token * top_k + column, peer), 0};
            if (pick.expert >= 0)
                pick.detail = ep_index_in(to_expert + pick.expert * cells, token);
            picks[column] = pick;
        }
        if (!lane)
            ep_add_row(call, peer, row, token, token);
    }
    ep_write_header(call, block, peer, ep_index_in(to_rank, call->tokens));
}

TL_DEVICE void ep_check_unused(const struct ep_call *call, tl_group block, tl_u32 peer)
{
    bool is_unused = true;
    EP_FOR_EACH (pick, block, call->tokens * call->top_k)
        is_unused &= ep_expert_at(call, pick, peer) < 0;
    ep_miss_experts_unless(call, block, peer, is_unused);
}

TL_DEVICE void ep_step_keep_tokens(const struct ep_call *call)
{
    tl_group warp = tl_warp_group();
    tl_u64 size = call->input_stride;
    TL_FOR_EACH_STRIDED (token, warp, call->tokens)
        ep_copy(warp, call->context.kept_tokens + token * size, call->input + token * size, size);
}

TL_DEVICE void ep_step_open_dispatch(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u64 start = ep_start_time(block);
    ep_check_experts(call);
    for (tl_u32 token = 0; EP_QUANTISES_ONCE && token < call->tokens; token++)
        call->context.addends[token] = 0;
    EP_FOR_EACH_RANK (peer, block, call) {
        char *message = ep_open(call, block, peer, start);
        if (message)
            ep_list_tokens(call, block, peer, message);
        else if (ep_is_unknown(call, peer))
            ep_check_unused(call, block, peer);
    }
    ep_conclude(call, block, true);
}

TL_DEVICE void ep_step_recv_dispatch(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u64 start = ep_start_time(block);
    EP_FOR_EACH_RANK (peer, block, call) {
        const char *message = ep_recv(call, block, peer, start);
        EP_FOR_EACH (expert, block, call->params[EP_EXPERTS])
            *ep_range(call, expert, peer) =
                message
                    ? (long long)tl_min(ep_counts_in(message)[expert], call->params[EP_MAX_TOKENS])
                    : 0;
    }
    if (!ep_conclude(call, block, false))
        return;
    EP_FOR_EACH (expert, block, call->params[EP_EXPERTS]) {
        long long first = 0;
        for (tl_u32 peer = 0; peer < call->ranks; peer++) {
            long long count = *ep_range(call, expert, peer);
            *ep_range(call, expert, peer) = first << 32 | count;
            first += count;
        }
        call->counts[expert] = (int)first;
        if (call->totals && !(call->starts_over && *call->context.must_repeat))
            call->totals[expert] = (int)((tl_u32)call->totals[expert] + (tl_u32)first);
    }
}

TL_DEVICE void ep_unpack_scales(const struct ep_call *call, tl_group warp, const tl_u32 *scales,
                                tl_u32 expert, tl_u32 row)
{
    bool packs = call->params[EP_FORMAT] == EP_FP8_UE8M0;
    tl_u32 words = call->params[EP_SCALES] / (packs ? 4 : 1);
    TL_NO_UNROLL
    EP_FOR_EACH (word, warp, words) {
        const tl_u32 *four = scales + (packs ? 4 * word : 0);
        call->output_scales[((tl_u64)expert * words + word) * ep_rows_per_expert(call) + row] =
            packs ? four[0] >> 23 | four[1] >> 23 << 8 | four[2] >> 23 << 16 | four[3] >> 23 << 24
                  : scales[word];
    }
}

/* Where a pick puts its row. `expert` is not below the number of experts if it puts it nowhere. */
struct ep_position {
    tl_u32 expert, row;
};

TL_DEVICE void ep_unpack_tile(const struct ep_call *call, tl_group warp, struct ep_tile tile)
{
    struct ep_arrival arrival = ep_arrival_from(call, tile.peer, tile.row);
    struct ep_held held = ep_hold(warp, arrival.data + tile.offset, tile.size);
    tl_u32 picks = call->context.pairs[tile.peer].picks_in, experts = call->params[EP_EXPERTS];
    int token = (int)arrival.record->token;
    TL_NO_UNROLL
    for (tl_u32 first = 0; first < picks; first += EP_ROWS_IN_FLIGHT) {
        /* Each kind of load is made for several picks before any is waited for. */
        struct ep_position positions[EP_ROWS_IN_FLIGHT];
        TL_UNROLL
        for (tl_u32 i = 0; i < EP_ROWS_IN_FLIGHT; i++) {
            struct ep_pick pick = {-1, 0};
            if (first + i < picks)
                pick = ep_picks_of(arrival.record)[first + i];
            positions[i].expert = (tl_u32)pick.expert;
            positions[i].row = pick.detail;
        }
        tl_compiler_barrier();
        TL_UNROLL
        for (tl_u32 i = 0; i < EP_ROWS_IN_FLIGHT; i++) {
            tl_u64 range = positions[i].expert < experts
                               ? (tl_u64)*ep_range(call, positions[i].expert, tile.peer)
                               : 0;
            if (positions[i].row >= (tl_u32)range)
                positions[i].expert = experts;
            positions[i].row += (tl_u32)(range >> 32);
        }
        TL_UNROLL
        for (tl_u32 i = 0; i < EP_ROWS_IN_FLIGHT; i++) {
            if (positions[i].expert >= experts)
                continue;
            tl_u64 position = positions[i].expert * ep_rows_per_expert(call) + positions[i].row;
            ep_put(call, warp, call->output + position * ep_data_size(call->params) + tile.offset,
                   &held, tile.size);
            if (tile.offset)
                continue;
            ep_unpack_scales(call, warp, arrival.scales, positions[i].expert, positions[i].row);
            if (tl_group_is_leader(warp))
                call->sources[position] = token;
        }
    }
}

TL_DEVICE void ep_step_unpack(const struct ep_call *call)
{
    tl_group warp = tl_warp_group();
    tl_u32 size = ep_data_size(call->params);
    tl_u64 tiles = ep_all_tiles(call, size, EP_HELD_TILE);
    TL_FOR_EACH_STRIDED (number, warp, tiles)
        ep_unpack_tile(call, warp, ep_find_tile(call, number, size, EP_HELD_TILE));
}

/* ---- Combine ---- */

/* How many rows go back to the peer; none if the handle cannot be right. */
TL_DEVICE tl_u32 ep_number_results(const struct ep_call *call, tl_group warp, tl_u32 peer,
                                   tl_u32 *starts)
{
    bool fits = true;
    EP_FOR_EACH (expert, warp, call->params[EP_EXPERTS]) {
        tl_u64 range = (tl_u64)*ep_range(call, expert, peer);
        starts[expert] = (tl_u32)range;
        fits &= (range >> 32) + (tl_u32)range <= ep_rows_per_expert(call);
    }
    fits = tl_group_all(warp, fits); /* and then the sum is below 2^31 */
    tl_u32 rows = ep_scan(warp, starts, call->params[EP_EXPERTS]);
    tl_u64 room = call->context.slot_size - ep_rows_offset(call->params[EP_EXPERTS]);
    if (fits &&
        rows <= tl_min(room / ep_row_room(call->params, call->picks), call->context.most_rows))
        return rows;
    ep_report(call, EP_BAD_HANDLE, peer, 0, 0);
    return 0;
}

TL_DEVICE void ep_list_results(const struct ep_call *call, tl_group block, tl_u32 peer)
{
    tl_group warp = tl_warp_group();
    tl_u32 experts = call->params[EP_EXPERTS],
           *starts = call->context.expert_starts + peer * experts;
    tl_u32 rows = warp.place ? 0 : ep_number_results(call, warp, peer, starts);
    rows = (tl_u32)tl_group_broadcast(block, rows);
    for (tl_u32 expert = warp.place; rows && expert < experts; expert += tl_group_warps(block)) {
        tl_u64 range = (tl_u64)*ep_range(call, expert, peer);
        EP_FOR_EACH (row, warp, (tl_u32)range) {
            tl_u32 origin = (tl_u32)(expert * ep_rows_per_expert(call) + (range >> 32) + row);
            ep_add_row(call, peer, starts[expert] + row, origin, (tl_u32)call->sources[origin])
                ->expert = (int)expert;
        }
    }
    ep_write_header(call, block, peer, rows);
}

TL_DEVICE void ep_step_open_combine(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u64 start = ep_start_time(block);
    ep_check_experts(call);
    TL_FOR_EACH_STRIDED (pick, tl_thread_group(), call->tokens * call->top_k)
        call->context.addends[pick] = 0;
    EP_FOR_EACH_RANK (peer, block, call) {
        if (ep_open(call, block, peer, start))
            ep_list_results(call, block, peer);
    }
    ep_conclude(call, block, true);
}

/* Makes the rows from `first` the addends of those picks in the lane's columns that they answer. */
TL_DEVICE void ep_match_rows(const struct ep_call *call, tl_u32 peer, tl_u32 first, tl_u32 lane)
{
    tl_u32 rows = call->context.pairs[peer].rows_in, top_k = call->top_k;
    /* Each kind of load is made for several rows before any is waited for. */
    tl_u32 tokens[EP_RECORDS_IN_FLIGHT];
    int experts[EP_RECORDS_IN_FLIGHT];
    const char *data[EP_RECORDS_IN_FLIGHT];
    TL_UNROLL
    for (tl_u32 i = 0; i < EP_RECORDS_IN_FLIGHT; i++) {
        struct ep_arrival arrival =
            ep_arrival_from(call, peer, first + i < rows ? first + i : first);
        tokens[i] = arrival.record->token;
        experts[i] = ep_picks_of(arrival.record)->expert;
        data[i] = arrival.data;
    }
    tl_compiler_barrier();
    TL_UNROLL
    for (tl_u32 i = 0; i < EP_RECORDS_IN_FLIGHT; i++) {
        experts[i] = tokens[i] < call->tokens ? experts[i] : -1;
        tokens[i] = tokens[i] < call->tokens ? tokens[i] : 0;
    }
    TL_NO_UNROLL
    for (tl_u32 column = lane; column < top_k; column += EP_THREADS_PER_TOKEN) {
        int picked[EP_RECORDS_IN_FLIGHT];
        TL_UNROLL
        for (tl_u32 i = 0; i < EP_RECORDS_IN_FLIGHT; i++)
            picked[i] = ep_expert_at(call, tokens[i] * top_k + column, peer);
        TL_UNROLL
        for (tl_u32 i = 0; i < EP_RECORDS_IN_FLIGHT; i++) {
            if (picked[i] >= 0 && picked[i] == experts[i])
                call->context.addends[tokens[i] * top_k + column] = data[i];
        }
    }
}

TL_DEVICE void ep_match_results(const struct ep_call *call, tl_group block, tl_u32 peer)
{
    tl_u32 top_k = call->top_k, rows = call->tokens ? call->context.pairs[peer].rows_in : 0;
    tl_u32 stride = block.size / EP_THREADS_PER_TOKEN * EP_RECORDS_IN_FLIGHT;
    for (tl_u32 first = block.rank / EP_THREADS_PER_TOKEN * EP_RECORDS_IN_FLIGHT; first < rows;
         first += stride)
        ep_match_rows(call, peer, first, block.rank % EP_THREADS_PER_TOKEN);
    tl_group_sync(block);
    EP_FOR_EACH (pick, block, call->tokens * top_k) {
        if (ep_expert_at(call, pick, peer) >= 0 && !call->context.addends[pick])
            ep_report(call, EP_ROW_MISSING, peer, pick / top_k, 0);
    }
}

TL_DEVICE void ep_step_recv_combine(const struct ep_call *call)
{
    tl_group block = tl_block_group();
    tl_u64 start = ep_start_time(block);
    /* As one loop, these need more scalar registers than an AMD GPU has. */
    EP_FOR_EACH_RANK (peer, block, call)
        ep_recv(call, block, peer, start);
    EP_FOR_EACH_RANK (peer, block, call) {
        if (call->context.pairs[peer].incoming)
            ep_match_results(call, block, peer);
    }
    ep_conclude(call, block, false);
}
