#include "sweep/stream.h"

#include "platform/error.h"

#include <inttypes.h>

tl_status batch_layout(const struct batch *batch, tl_layout **layout)
{
    static const uint64_t zero = 0, one = 1;
    const struct block *first = batch->blocks;
    tl_run_columns columns = {{&first->region, sizeof *first},
                              {&first->start, sizeof *first},
                              {&batch->step.block_size},
                              {&zero},
                              {&one}};
    return tl_layout_from_columns(batch->owner, &columns, batch->step.batch_size, layout);
}

/* The batch itself, or else its stand-in in the staging memory. */
static struct pool within_reach(const struct batch *batch, const struct staging *staging)
{
    return (struct pool){batch->bytes ? batch->bytes : staging->pool.bytes,
                         batch->step.block_size * batch->step.batch_size, batch->seed};
}

/* A READ brings the batch to the staging memory, and a WRITE takes it back. */
static tl_status stage(const struct batch *batch, struct staging *staging, enum operation operation)
{
    if (batch->bytes)
        return TL_OK;
    tl_run run = {0, batch->step.block_size, batch->step.block_size, batch->step.batch_size};
    tl_layout *near = NULL, *far = NULL;
    tl_status status =
        tl_layout_create(tl_agent_self(staging->agent), staging->region, &run, 1, &near);
    if (!status)
        status = batch_layout(batch, &far);
    if (!status)
        status = operation == OP_READ ? move_layouts(far, near) : move_layouts(near, far);
    tl_layout_release(near);
    tl_layout_release(far);
    return status;
}

tl_status batch_fill(const struct batch *batch, struct staging *staging)
{
    struct pool pool = within_reach(batch, staging);
    pool_fill(&pool, 0, pool.size);
    return stage(batch, staging, OP_WRITE);
}

tl_status batch_settle(const struct batch *batch, const struct batch *source,
                       struct staging *staging)
{
    struct pool pool = within_reach(batch, staging);
    tl_status status = stage(batch, staging, OP_READ);
    if (!status && !pool_settle(&pool, 0, pool.size, source->seed, 0))
        status = FAIL(TL_ERR_PROTOCOL,
                      "a batch of %" PRIu64 " blocks of %" PRIu64 " bytes left WRONG BYTES",
                      batch->step.batch_size, batch->step.block_size);
    return status ? status : stage(batch, staging, OP_WRITE);
}
