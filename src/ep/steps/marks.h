/* Numbering tokens in order, without a sort or a sequence of atomic counters.
 *
 * A list is a bitmap with a 64-bit cell for every 32 tokens: their bits, and in the high half the
 * count of bits set in earlier cells. Each rank has a list of the tokens that go to it, then one
 * for each of its experts.
 */
#pragma once

#include "ep/steps/rows.h"

TL_DEVICE tl_u32 ep_cells(const struct ep_call *call)
{
    return call->tokens / 32 + 1;
}

TL_DEVICE tl_u64 *ep_lists_for(const struct ep_call *call, tl_group block, tl_u32 peer,
                               tl_u32 lists)
{
    tl_u64 *cells = ep_shared_cells();
    if (!cells || lists * ep_cells(call) > EP_SHARED_CELLS)
        cells = call->context.bitmaps + (tl_u64)peer * lists * ep_cells(call);
    EP_FOR_EACH (cell, block, lists * ep_cells(call))
        cells[cell] = 0;
    tl_group_sync(block);
    return cells;
}

TL_DEVICE void ep_add_token(tl_u64 *list, tl_u32 token)
{
    ep_set_bits(&list[token / 32], 1u << token % 32);
}

TL_DEVICE bool ep_has_token(const tl_u64 *list, tl_u32 token)
{
    return list[token / 32] >> token % 32 & 1;
}

TL_DEVICE tl_u32 ep_bits_set(tl_u32 bits)
{
    bits -= bits >> 1 & 0x55555555u;
    bits = (bits & 0x33333333u) + (bits >> 2 & 0x33333333u);
    return ((bits + (bits >> 4)) & 0x0f0f0f0fu) * 0x01010101u >> 24;
}

TL_DEVICE void ep_number_lists(const struct ep_call *call, tl_group block, tl_u64 *cells,
                               tl_u32 lists)
{
    tl_group_sync(block);
    EP_FOR_EACH (number, block, lists) {
        tl_u64 *list = cells + number * ep_cells(call), before = 0;
        for (tl_u32 cell = 0; cell < ep_cells(call); cell++) {
            tl_u32 bits = (tl_u32)list[cell];
            list[cell] = before << 32 | bits;
            before += ep_bits_set(bits);
        }
    }
    tl_group_sync(block);
}

/* How many come before that token. The token after the last gives the list's length. */
TL_DEVICE tl_u32 ep_index_in(const tl_u64 *list, tl_u32 token)
{
    tl_u64 cell = list[token / 32];
    return (tl_u32)(cell >> 32) + ep_bits_set((tl_u32)cell & ((1u << token % 32) - 1));
}
