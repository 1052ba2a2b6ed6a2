#include "rig.h"

#include "platform/address.h"
#include "platform/error.h"
#include "platform/util.h"

#include <stdio.h>
#include <string.h>
#include <unistd.h>

tl_status rig_open(struct rig *rig, struct partner *partner, const struct path *path,
                   uint64_t pool_size)
{
    *rig = (struct rig){.partner = partner, .path = path, .plain = -1};
    struct side_plan plan = {path, pool_size, partner->is_local};
    tl_status status = side_create(&rig->side, &plan);
    plan.number = 1;
    return status ? status
                  : partner_set_up(partner, &plan, rig->side.agent, &rig->peer, &rig->their_region);
}

void rig_close(struct rig *rig)
{
    if (rig->plain >= 0)
        close(rig->plain);
    tl_peer_release(rig->peer);
    side_destroy(&rig->side);
}

static tl_status move_once(tl_layout *source, tl_layout *destination, const struct draw *draw,
                           int64_t *time)
{
    int64_t start = clock_now();
    tl_transfer *transfer;
    tl_status status = draw_post(draw, source, destination, &transfer);
    if (!status)
        status = tl_transfer_wait(transfer, TL_FOREVER);
    tl_transfer_release(transfer);
    *time = clock_now() - start;
    return status;
}

/* Moves one draw `count` times. */
static tl_status move_and_check(struct rig *rig, const struct shape *shape,
                                enum operation operation, uint64_t seed, int64_t *times,
                                size_t count)
{
    tl_run run = shape_run(shape, rig->side.pool.size);
    tl_layout *ours = NULL, *theirs = NULL;
    struct draw draw = {0};
    tl_status status = draw_create(&draw, shape, rig->side.pool.size, seed);
    if (!status)
        status = tl_layout_create(tl_agent_self(rig->side.agent), rig->side.region, &run, 1, &ours);
    if (!status)
        status = tl_layout_create(rig->peer, rig->their_region, &run, 1, &theirs);
    for (size_t i = 0; i < count && !status; i++)
        status = operation == OP_READ ? move_once(theirs, ours, &draw, &times[i])
                                      : move_once(ours, theirs, &draw, &times[i]);
    if (!status)
        status =
            operation == OP_READ
                ? check_bytes(draw_settle(&draw, shape, &rig->side.pool, PARTNER_SEED), "a READ")
                : partner_settle(rig->partner, shape, seed, 0);
    tl_layout_release(ours);
    tl_layout_release(theirs);
    draw_destroy(&draw);
    return status;
}

tl_status rig_transfer(struct rig *rig, const struct shape *shape, enum operation operation,
                       uint64_t seed, int64_t *time)
{
    return move_and_check(rig, shape, operation, seed, time, 1);
}

tl_status rig_latency(struct rig *rig, enum operation operation, int64_t *times, size_t count)
{
    return move_and_check(rig, &(struct shape){NULL, 8, 1, 1}, operation, 0, times, count);
}

tl_status rig_memcpy(struct rig *rig, const struct pool *from, const struct shape *shape,
                     uint64_t seed, int64_t *time)
{
    struct pool *to = &rig->side.pool;
    struct draw draw;
    tl_status status = draw_create(&draw, shape, to->size, seed);
    if (status)
        return status;
    size_t size = shape->block_size;
    int64_t start = clock_now();
    for (size_t i = 0; i < draw.count; i++)
        memcpy(to->bytes + draw.destination[i] * size, from->bytes + draw.source[i] * size, size);
    *time = clock_now() - start;
    status = check_bytes(draw_settle(&draw, shape, to, from->seed), "memcpy");
    draw_destroy(&draw);
    return status;
}

/* To the address that Towline's own link uses. */
static tl_status connect_plainly(struct rig *rig)
{
    tl_peer_info info;
    struct order order = {ORDER_LISTEN};
    struct answer answer;
    union ip_address address;
    size_t count;
    tl_status status = tl_peer_describe(rig->peer, &info, sizeof info);
    memcpy(order.host, info.address, sizeof order.host);
    if (!status)
        status = partner_ask(rig->partner, &order, &answer);
    if (!status)
        status = address_resolve(answer.bytes, 0, &address, 1, &count);
    if (status)
        return status;
    rig->plain = socket(address.any.sa_family, SOCK_STREAM | SOCK_CLOEXEC, 0);
    if (rig->plain < 0 || connect(rig->plain, &address.any, address_size(&address)))
        return FAIL(TL_ERR_UNREACHABLE, "cannot open a plain socket to %s: %m", answer.bytes);
    return TL_OK;
}

tl_status rig_stream(struct rig *rig, const struct shape *shape, uint64_t seed, int64_t *time)
{
    struct pool *pool = &rig->side.pool;
    uint64_t size = shape_bytes(shape), places = (pool->size - size) / (4 * KIB) + 1;
    uint64_t offset = random_at(seed, 0) % places * 4 * KIB;
    struct order order = {ORDER_STREAM, .offset = random_at(seed, 1) % places * 4 * KIB, size};
    tl_status status = rig->plain < 0 ? connect_plainly(rig) : TL_OK;
    if (!status)
        status = partner_ask(rig->partner, &order, NULL);
    if (status)
        return status;
    int64_t start = clock_now();
    if (!write_exactly(rig->plain, "", 1) || !read_exactly(rig->plain, pool->bytes + offset, size))
        return FAIL(TL_ERR_DISCONNECTED, "the plain socket broke");
    *time = clock_now() - start;
    return check_bytes(pool_settle(pool, offset, size, PARTNER_SEED, order.offset),
                       "the plain socket");
}

tl_status rig_audit(struct rig *rig)
{
    tl_status status = check_bytes(pool_is_pristine(&rig->side.pool), "outside its blocks, a READ");
    return status ? status : partner_ask(rig->partner, &(struct order){ORDER_AUDIT}, NULL);
}
