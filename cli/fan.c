#include "fan.h"

#include "platform/util.h"

static tl_status add_peer(struct fan *fan, const struct fan_plan *plan)
{
    struct fan_peer *added = &fan->peers[fan->count];
    tl_status status = partner_start(&added->partner, plan->peer_command);
    if (status)
        return status;
    struct side_plan theirs = {plan->path, fan->share, .number = (unsigned)++fan->count,
                               .streams = plan->streams};
    tl_region_id region;
    tl_run run = shape_run(&fan->shape, fan->share);
    status = partner_set_up(&added->partner, &theirs, fan->side.agent, &added->peer, &region);
    return status ? status : tl_layout_create(added->peer, region, &run, 1, &added->blocks);
}

tl_status fan_open(struct fan *fan, const struct fan_plan *plan, uint64_t block_size)
{
    *fan = (struct fan){.share = plan->pool_size / plan->peers / block_size * block_size};
    struct side_plan ours = {plan->path, plan->pool_size, !plan->peer_command,
                             .streams = plan->streams};
    tl_run run = {.size = block_size, .stride = block_size, .count = plan->pool_size / block_size};
    tl_status status = shape_of_size(&fan->shape, block_size, fan->share);
    if (!status)
        status = side_create(&fan->side, &ours);
    if (!status)
        status =
            tl_layout_create(tl_agent_self(fan->side.agent), fan->side.region, &run, 1, &fan->ours);
    while (!status && fan->count < plan->peers)
        status = add_peer(fan, plan);
    return status;
}

void fan_close(struct fan *fan)
{
    for (size_t i = 0; i < fan->count; i++) {
        tl_layout_release(fan->peers[i].blocks);
        tl_peer_release(fan->peers[i].peer);
    }
    tl_layout_release(fan->ours);
    side_destroy(&fan->side);
    for (size_t i = 0; i < fan->count; i++)
        partner_stop(&fan->peers[i].partner);
}

static tl_status move_all(struct fan *fan, enum operation operation, const struct draw *draws)
{
    tl_transfer *transfers[MOST_PEERS] = {0};
    tl_status status = TL_OK;
    for (size_t i = 0; i < fan->count && !status; i++) {
        tl_layout *theirs = fan->peers[i].blocks;
        status = operation == OP_READ ? draw_post(&draws[i], theirs, fan->ours, &transfers[i])
                                      : draw_post(&draws[i], fan->ours, theirs, &transfers[i]);
    }
    for (size_t i = 0; i < fan->count; i++) {
        if (!status)
            status = tl_transfer_wait(transfers[i], TL_FOREVER);
        tl_transfer_release(transfers[i]);
    }
    return status;
}

static uint64_t first_block_of(const struct fan *fan, size_t peer)
{
    return peer * (fan->share / fan->shape.block_size);
}

tl_status fan_transfer(struct fan *fan, enum operation operation, uint64_t seed, int64_t *time)
{
    struct draw draws[MOST_PEERS] = {0};
    tl_status status = TL_OK;
    seed *= MOST_PEERS;
    for (size_t i = 0; i < fan->count && !status; i++) {
        if (!(status = draw_create(&draws[i], &fan->shape, fan->share, seed + i)))
            draw_shift(operation == OP_READ ? draws[i].destination : draws[i].source,
                       draws[i].count, first_block_of(fan, i));
    }
    int64_t start = clock_now();
    if (!status)
        status = move_all(fan, operation, draws);
    *time = clock_now() - start;
    for (size_t i = 0; i < fan->count; i++) {
        if (!status && operation == OP_READ)
            status = check_bytes(draw_settle(&draws[i], &fan->shape, &fan->side.pool, PARTNER_SEED),
                                 "a READ");
        else if (!status)
            status = partner_settle(&fan->peers[i].partner, &fan->shape, seed + i,
                                    first_block_of(fan, i));
        draw_destroy(&draws[i]);
    }
    return status;
}

tl_status fan_audit(struct fan *fan)
{
    tl_status status = check_bytes(pool_is_pristine(&fan->side.pool), "outside its blocks, a READ");
    for (size_t i = 0; i < fan->count && !status; i++)
        status = partner_ask(&fan->peers[i].partner, &(struct order){ORDER_AUDIT}, NULL);
    return status;
}
