#include "runner/request.h"

#include "platform/error.h"
#include "platform/util.h"

#include <stdlib.h>

struct descriptor {
    tl_region_id region;
    uint64_t start;
};

void block_list_clear(struct block_list *list)
{
    free(list->descriptors);
    free(list->numbers);
    tl_layout_release(list->all_blocks);
    *list = (struct block_list){0};
}

tl_status block_list_in_order(struct block_list *list, const struct pool *pool, uint64_t start,
                              struct step step)
{
    block_list_clear(list);
    *list = (struct block_list){pool, start, step.block_size, step.batch_size};
    if (!(list->descriptors = malloc(list->count * sizeof *list->descriptors)))
        return FAIL_NO_MEMORY("descriptors");
    for (size_t i = 0; i < list->count; i++) {
        uint64_t offset = block_list_offset(list, i), number = offset / step.block_size;
        list->descriptors[i] =
            pool->item_count ? (struct descriptor){pool->items[number % pool->item_count],
                                                   number / pool->item_count * step.block_size}
                             : (struct descriptor){pool->region, offset};
    }
    return TL_OK;
}

tl_status block_list_draw(struct block_list *list, const struct pool *pool, uint64_t start,
                          uint64_t size, const struct shape *shape, uint64_t seed)
{
    uint64_t available = shape_layer_blocks(shape, size);
    block_list_clear(list);
    *list = (struct block_list){pool, start, shape->block_size, shape_blocks(shape)};
    if (!(list->numbers = malloc((list->count + available) * sizeof *list->numbers)))
        return FAIL_NO_MEMORY("block numbers");
    /* The first steps of a Fisher-Yates shuffle. */
    uint32_t *unchosen = list->numbers + list->count;
    for (uint32_t i = 0; i < available; i++)
        unchosen[i] = i;
    for (uint64_t i = 0; i < MIN(shape->blocks_per_layer, available); i++) {
        uint64_t pick = i + random_at(seed, i) % (available - i);
        for (uint64_t layer = 0; layer < shape->layers; layer++)
            list->numbers[layer * shape->blocks_per_layer + i] =
                (uint32_t)(layer * available + unchosen[pick]);
        unchosen[pick] = unchosen[i];
    }
    tl_run run = {start, shape->block_size, shape->block_size, available * shape->layers};
    return pool->owner ? tl_layout_create(pool->owner, pool->region, &run, 1, &list->all_blocks)
                       : TL_OK;
}

static tl_status make_layout(const struct block_list *list, tl_layout **layout)
{
    if (list->numbers)
        return tl_layout_select(list->all_blocks, list->numbers, list->count, TL_UINT32, layout);
    static const uint64_t zero = 0, one = 1;
    const struct descriptor *first = list->descriptors;
    tl_run_columns columns = {{&first->region, sizeof *first},
                              {&first->start, sizeof *first},
                              {&list->block_size},
                              {&zero},
                              {&one}};
    return tl_layout_from_columns(list->pool->owner, &columns, list->count, layout);
}

tl_status bench_request_make_layouts(struct bench_request *request)
{
    return make_layout(&request->ends[INITIATOR], &request->layouts[INITIATOR])
               ?: make_layout(&request->ends[TARGET], &request->layouts[TARGET]);
}

tl_status bench_request_prepare(struct bench_request *request, enum operation operation)
{
    enum role destination = destination_of(operation);
    tl_status status = request->layouts[INITIATOR] ? TL_OK : bench_request_make_layouts(request);
    return status
               ?: tl_transfer_create(request->layouts[!destination], request->layouts[destination],
                                     &request->transfer);
}

void bench_request_release(struct bench_request *request, bool keeps_layouts)
{
    tl_transfer_release(request->transfer);
    request->transfer = NULL;
    for (enum role role = INITIATOR; role <= TARGET && !keeps_layouts; role++) {
        tl_layout_release(request->layouts[role]);
        request->layouts[role] = NULL;
    }
}

tl_status bench_requests_move(struct bench_request *requests, size_t count,
                              enum operation operation)
{
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && !status; i++) {
        if (!(status = bench_request_prepare(&requests[i], operation)))
            status = tl_transfer_post(requests[i].transfer);
    }
    for (size_t i = 0; i < count; i++) {
        if (!status)
            status = tl_transfer_wait(requests[i].transfer, TL_FOREVER);
        bench_request_release(&requests[i], false);
    }
    return status;
}
