/* Message sizes, and the division of `buffer_size`: two slots for each peer, one for this rank. */
#include "ep/link.h"

#include <inttypes.h>

#define SLOT_GRAIN ((uint64_t)128)
#define LEAST_SLOT (8 * KIB) /* holds any count */
#define LARGEST_BUFFER ((uint64_t)1 << 44)

tl_status ep_check_limit(const char *what, int64_t value, int64_t least, int64_t most)
{
    if (value >= least && value <= most)
        return TL_OK;
    return FAIL(value < least ? TL_ERR_INVALID : TL_ERR_LIMIT,
                "%s is %" PRId64 ", and must be from %" PRId64 " to %" PRId64, what, value, least,
                most);
}

uint64_t ep_message_size(const tl_u32 *params, uint32_t picks, uint64_t rows)
{
    return ep_rows_offset(params[EP_EXPERTS]) + rows * ep_row_room(params, picks);
}

/* FP8 rows are never larger than bf16 ones. */
uint64_t ep_slot_for(int experts, int max_tokens, int hidden, int top_k)
{
    tl_u32 params[EP_PARAMS] = {[EP_ROW_SIZE] = 2 * (tl_u32)hidden, [EP_EXPERTS] = (tl_u32)experts};
    uint64_t out = ep_message_size(params, (uint32_t)top_k, (uint64_t)max_tokens);
    uint64_t back =
        ep_message_size(params, 1, (uint64_t)max_tokens * (uint64_t)MIN(top_k, experts));
    return roundup(MAX(MAX(out, back), LEAST_SLOT), SLOT_GRAIN);
}

static tl_status check_group(int ranks, int experts)
{
    return ep_check_limit("the number of ranks", ranks, 1, TL_EP_MAX_RANKS)
               ?: ep_check_limit("the number of experts on a rank", experts, 1, TL_EP_MAX_EXPERTS);
}

tl_status tl_ep_buffer_size(int ranks, int experts, int max_tokens, int hidden, int top_k,
                            uint64_t *size)
{
    REQUIRE(size);
    tl_status status = check_group(ranks, experts);
    if (status ||
        (status = ep_check_limit("the most tokens in a call", max_tokens, 0, TL_EP_MAX_TOKENS)) ||
        (status = ep_check_limit("the hidden size", hidden, 1, TL_EP_MAX_HIDDEN)) ||
        (status = ep_check_limit("top-k", top_k, 1, TL_EP_MAX_TOP_K)))
        return status;
    *size = (2 * (uint64_t)ranks - 1) * ep_slot_for(experts, max_tokens, hidden, top_k);
    return TL_OK;
}

tl_status ep_divide_buffer(const tl_ep_config *config, uint64_t *slot_size)
{
    tl_status status = check_group(config->ranks, config->experts);
    if (status)
        return status;
    uint64_t slots = 2 * (uint64_t)config->ranks - 1;
    *slot_size = config->buffer_size / slots / SLOT_GRAIN * SLOT_GRAIN;
    return ep_check_limit("the buffer's size", (int64_t)MIN(config->buffer_size, INT64_MAX),
                          (int64_t)(slots * LEAST_SLOT), LARGEST_BUFFER);
}
