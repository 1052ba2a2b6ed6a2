/* Finding rows in messages, and the two steps that all calls share: sending and summing. */
#pragma once

#include "ep/steps/pairs.h"

/* Negative if it is unused. One that is too large for an int stays too large. */
TL_DEVICE int ep_expert(const struct ep_call *call, tl_u64 pick)
{
    if (!call->has_wide_experts)
        return ((const int *)call->experts)[pick];
    long long expert = ((const long long *)call->experts)[pick];
    return expert < 0 ? -1 : (int)tl_min((tl_u64)expert, 0x7fffffff);
}

/* The pick's local expert number at that rank, or -1 if the expert is elsewhere. */
TL_DEVICE int ep_expert_at(const struct ep_call *call, tl_u64 pick, tl_u32 peer)
{
    tl_u32 local = (tl_u32)ep_expert(call, pick) - peer * call->params[EP_EXPERTS];
    return local < call->params[EP_EXPERTS] ? (int)local : -1;
}

TL_DEVICE void ep_check_experts(const struct ep_call *call)
{
    int limit = (int)(call->ranks * call->params[EP_EXPERTS]);
    TL_FOR_EACH_STRIDED (pick, tl_thread_group(), (tl_u64)call->tokens * call->top_k) {
        if (ep_expert(call, pick) >= limit)
            ep_report(call, EP_NO_SUCH_EXPERT, call->ranks - 1, pick / call->top_k,
                      (tl_u64)ep_expert(call, pick));
    }
}

TL_DEVICE tl_u32 *ep_counts_in(const char *message)
{
    return (tl_u32 *)(message + sizeof(struct ep_header));
}

TL_DEVICE struct ep_record *ep_record_in(const struct ep_call *call, const char *message,
                                         tl_u32 picks, tl_u32 row)
{
    return (struct ep_record *)(message + ep_rows_offset(call->params[EP_EXPERTS]) +
                                (tl_u64)row * ep_record_stride(picks));
}

/* Where a row's data lies in a message of `rows`. */
TL_DEVICE tl_u64 ep_data_offset(const struct ep_call *call, tl_u32 picks, tl_u32 rows, tl_u32 row)
{
    return ep_rows_offset(call->params[EP_EXPERTS]) + ep_padded(rows * ep_record_stride(picks)) +
           (tl_u64)row * ep_data_stride(call->params);
}

TL_DEVICE struct ep_pick *ep_picks_of(const struct ep_record *record)
{
    return (struct ep_pick *)(record + 1);
}

TL_DEVICE tl_u32 *ep_origin(const struct ep_call *call, tl_u32 peer, tl_u32 row)
{
    return &call->context.origins[(tl_u64)peer * call->context.most_rows + row];
}

/* Makes a row of the input the message's `row`, and gives its picks to fill. */
TL_DEVICE struct ep_pick *ep_add_row(const struct ep_call *call, tl_u32 peer, tl_u32 row,
                                     tl_u32 origin, tl_u32 token)
{
    struct ep_record *record =
        ep_record_in(call, call->context.pairs[peer].outgoing, call->picks, row);
    *ep_origin(call, peer, row) = origin;
    record->token = token;
    return ep_picks_of(record);
}

struct ep_arrival {
    const struct ep_record *record;
    const char *data;
    const tl_u32 *scales;
};

TL_DEVICE struct ep_arrival ep_arrival_from(const struct ep_call *call, tl_u32 peer, tl_u32 row)
{
    const struct ep_pair *pair = &call->context.pairs[peer];
    struct ep_arrival arrival;
    arrival.record = ep_record_in(call, pair->incoming, pair->picks_in, row);
    arrival.data = pair->incoming + ep_data_offset(call, pair->picks_in, pair->rows_in, row);
    arrival.scales = (const tl_u32 *)(arrival.data + ep_data_size(call->params));
    if (peer == call->context.rank && call->keeps_own_rows)
        arrival.data = call->input + *ep_origin(call, peer, row) * call->input_stride;
    return arrival;
}

/* ---- A warp's work: part of a row ---- */

struct ep_tile {
    tl_u32 peer, row;
    tl_u32 offset, size;
};

TL_DEVICE tl_u32 ep_tiles_in(tl_u32 size, tl_u32 tile_size)
{
    return (size + tile_size - 1) / tile_size;
}

TL_DEVICE tl_u64 ep_all_tiles(const struct ep_call *call, tl_u32 size, tl_u32 tile_size)
{
    return (tl_u64)call->context.starts[call->ranks] * ep_tiles_in(size, tile_size);
}

/* The tile with that number, counting through all rows. */
TL_DEVICE struct ep_tile ep_tile_at(tl_u64 number, tl_u32 size, tl_u32 tile_size)
{
    tl_u32 tiles = ep_tiles_in(size, tile_size);
    /* A GPU has no instruction for dividing, and 64 bits take it several times as long. */
    tl_u32 row = number >> 32 ? (tl_u32)(number / tiles) : (tl_u32)number / tiles;
    struct ep_tile tile = {0, row, ((tl_u32)number - row * tiles) * tile_size, 0};
    tile.size = (tl_u32)tl_min(size - tile.offset, tile_size);
    return tile;
}

/* The tile with that number, among the rows that ep_conclude() numbered. */
TL_DEVICE struct ep_tile ep_find_tile(const struct ep_call *call, tl_u64 number, tl_u32 size,
                                      tl_u32 tile_size)
{
    struct ep_tile tile = ep_tile_at(number, size, tile_size);
    for (tl_u32 end = call->ranks; end - tile.peer > 1;) {
        tl_u32 middle = (tile.peer + end) / 2;
        if (call->context.starts[middle] <= tile.row)
            tile.peer = middle;
        else
            end = middle;
    }
    tile.row -= call->context.starts[tile.peer];
    return tile;
}

/* ---- Sending ---- */

TL_DEVICE void ep_send_tile(const struct ep_call *call, tl_group warp, struct ep_tile tile)
{
    tl_u32 origin = *ep_origin(call, tile.peer, tile.row), format = call->params[EP_FORMAT];
    const char *from = call->input + origin * call->input_stride + tile.offset;
    const struct ep_pair *pair = &call->context.pairs[tile.peer];
    char *data = pair->outgoing + ep_data_offset(call, call->picks, pair->rows_out, tile.row);
    tl_u32 *scales = (tl_u32 *)(data + ep_data_size(call->params));
    /* The address of a finished copy, or 0. Threads that both find none write the same bits. */
    /* NOLINTNEXTLINE(clang-analyzer-deadcode.DeadStores): only the host quantises once */
    tl_u64 *quantised = (tl_u64 *)call->context.addends + origin;
    if (format == EP_PLAIN) {
        ep_copy(warp, data + tile.offset, from, tile.size);
        EP_FOR_EACH (scale, warp, tile.offset ? 0 : call->params[EP_SCALES])
            scales[scale] =
                call->input_scales[origin * call->token_stride + scale * call->scale_stride];
    } else if (EP_QUANTISES_ONCE && tl_load_acquire(quantised)) {
        ep_copy(warp, data, (const char *)tl_load_acquire(quantised),
                tile.size / 2 + 4 * call->params[EP_SCALES]);
    } else {
        ep_quantise(warp, data + tile.offset / 2, scales + tile.offset / 2 / EP_GROUP, from,
                    tile.size / 2, format != EP_FP8);
        if (EP_QUANTISES_ONCE)
            tl_store_release(quantised, (tl_u64)data);
    }
}

TL_DEVICE void ep_step_send(const struct ep_call *call)
{
    const struct ep_context *context = &call->context;
    tl_group block = tl_block_group(), warp = tl_warp_group();
    tl_u32 size = call->params[EP_ROW_SIZE];
    /* NOLINTNEXTLINE(bugprone-branch-clone): they differ on a GPU */
    tl_u32 tile_size = call->params[EP_FORMAT] == EP_PLAIN ? EP_COPY_TILE : EP_COMPUTE_TILE;
    tl_u64 tiles = ep_all_tiles(call, size, tile_size);
    /* Blocks that have no tile are not waited for. */
    block.count = (tl_u32)tl_min(block.count, tiles / tl_group_warps(block) + 1);
    if (block.index >= block.count)
        return;
    TL_FOR_EACH_STRIDED (number, warp, tiles)
        ep_send_tile(call, warp, ep_find_tile(call, number, size, tile_size));
    if (!ep_is_last_block(call, block))
        return;
    EP_FOR_EACH (peer, block, call->ranks) {
        struct ep_pair *pair = &context->pairs[peer];
        if (!pair->outgoing || peer == context->rank)
            continue;
        pair->sequence += EP_NEXT_MESSAGE;
        /* A GPU reaches these over its bus, so it writes only what the host will read. */
        struct ep_signals *signals = &context->signals[peer];
        if (pair->route.out_word == &signals->out_word)
            signals->sizes[ep_slot_of(pair->sequence)] =
                ep_data_offset(call, call->picks, pair->rows_out, pair->rows_out);
        ep_publish(context, peer, pair->sequence);
    }
}

/* ---- Summing ---- */

TL_DEVICE tl_u32 ep_columns(const struct ep_call *call)
{
    return call->window ? EP_BIASES + call->ranks : call->top_k;
}

TL_DEVICE void ep_sum_weights(const struct ep_call *call, tl_group warp, tl_u32 token)
{
    const char *const *addends = call->context.addends + (tl_u64)token * ep_columns(call);
    EP_FOR_EACH (pick, warp, call->picks) {
        float sum = 0;
        for (tl_u32 column = EP_BIASES; column < ep_columns(call); column++) {
            if (!addends[column])
                continue;
            const struct ep_pair *pair = &call->context.pairs[column - EP_BIASES];
            const char *first =
                pair->incoming + ep_data_offset(call, call->picks, pair->rows_in, 0);
            tl_u32 row = (tl_u32)((tl_u64)(addends[column] - first) / 64) /
                         (ep_data_stride(call->params) / 64);
            sum += ep_float(
                ep_picks_of(ep_record_in(call, pair->incoming, call->picks, row))[pick].detail);
        }
        call->output_weights[(tl_u64)(call->first + token) * call->picks + pick] = sum;
    }
}

TL_DEVICE void ep_step_sum(const struct ep_call *call)
{
    tl_group warp = tl_warp_group();
    tl_u32 size = call->params[EP_ROW_SIZE], columns = ep_columns(call);
    TL_FOR_EACH_STRIDED (number, warp, (tl_u64)call->tokens * ep_tiles_in(size, EP_COMPUTE_TILE)) {
        struct ep_tile tile = ep_tile_at(number, size, EP_COMPUTE_TILE);
        tl_u64 first = (tl_u64)tile.row * columns;
        ep_add_rows(warp, call->output + (tl_u64)(call->first + tile.row) * size,
                    call->context.addends + first, call->window ? 0 : call->weights + first,
                    columns, tile.offset, tile.size);
        if (call->output_weights && !tile.offset)
            ep_sum_weights(call, warp, tile.row);
    }
}
