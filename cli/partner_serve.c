/* What the partner does with each order. */
#include "commands.h"
#include "partner.h"
#include "platform/address.h"
#include "platform/error.h"
#include "platform/fd.h"

#include <poll.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

struct state {
    struct side side;
    int listener, plain;
};

static tl_status set_up(struct state *state, const struct order *order, struct answer *answer)
{
    side_destroy(&state->side);
    struct side_plan plan = {&paths[order->path % PATH_COUNT], order->pool_size, order->is_local,
                             (unsigned)order->number, (unsigned)order->streams};
    tl_status status = side_create(&state->side, &plan);
    void *metadata;
    size_t size;
    if (!status)
        status = tl_metadata_export(state->side.agent, &metadata, &size);
    if (status)
        return status;
    answer->size = size < sizeof answer->bytes ? size : 0;
    memcpy(answer->bytes, metadata, answer->size);
    free(metadata);
    return TL_OK;
}

static tl_status settle(struct pool *pool, const struct order *order)
{
    struct shape shape = {NULL, order->block_size, order->layers, order->blocks_per_layer};
    struct draw draw;
    tl_status status = draw_create(&draw, &shape, pool->size, order->seed);
    if (status)
        return status;
    draw_shift(draw.source, draw.count, order->first_block);
    bool right = draw_settle(&draw, &shape, pool, OUR_SEED);
    draw_destroy(&draw);
    return check_bytes(right, "a WRITE");
}

static tl_status listen_plainly(struct state *state, const char *host, struct answer *answer)
{
    union ip_address address;
    size_t count;
    tl_status status = address_resolve(host, 0, &address, 1, &count);
    if (status)
        return status;
    socklen_t size = address_size(&address);
    address_set_port(&address, 0);
    fd_close(&state->listener);
    fd_close(&state->plain);
    state->listener = address_listen(&address, size, SOCK_STREAM);
    if (state->listener < 0 || getsockname(state->listener, &address.any, &size))
        return FAIL(TL_ERR_SYSTEM, "cannot listen beside %s: %m", host);
    answer->size = strlen(address_format(&address, size, answer->bytes));
    return TL_OK;
}

/* The other side has connected before it orders this. */
static tl_status accept_plain(struct state *state)
{
    if (state->plain < 0 && poll(&(struct pollfd){state->listener, POLLIN}, 1, 1000) >= 0) {
        state->plain = FD_OPEN(accept4(state->listener, NULL, NULL, SOCK_CLOEXEC));
        fd_close(&state->listener);
    }
    return state->plain < 0 ? FAIL(TL_ERR_SYSTEM, "cannot accept the plain socket: %m") : TL_OK;
}

static tl_status obey(struct state *state, const struct order *order, struct answer *answer)
{
    switch (order->type) {
    case ORDER_SET_UP:
        return set_up(state, order, answer);
    case ORDER_SETTLE:
        return settle(&state->side.pool, order);
    case ORDER_AUDIT:
        return pool_is_pristine(&state->side.pool)
                   ? TL_OK
                   : FAIL(TL_ERR_PROTOCOL, "there are WRONG BYTES outside the blocks written");
    case ORDER_LISTEN:
        return listen_plainly(state, order->host, answer);
    case ORDER_STREAM:
        return accept_plain(state);
    case ORDER_SWEEP:
        return TL_OK;
    default:
        return FAIL(TL_ERR_PROTOCOL, "run the same version of towline on both hosts");
    }
}

int partner_command(void)
{
    if (isatty(STDIN_FILENO)) {
        error_set("this is the far end of `towline bench --peer`, which starts it");
        return complain("partner", EXIT_USAGE);
    }
    struct state state = {.listener = -1, .plain = -1};
    struct order order;
    while (read_exactly(STDIN_FILENO, &order, sizeof order)) {
        struct answer answer = {0};
        answer.status = obey(&state, &order, &answer);
        if (answer.status)
            answer.size =
                (size_t)snprintf(answer.bytes, sizeof answer.bytes, "%s", tl_last_error());
        write_exactly(STDOUT_FILENO, &answer, offsetof(struct answer, bytes) + answer.size);
        if (order.type == ORDER_SWEEP)
            return bench_sweep_partner();
        char go;
        if (order.type == ORDER_STREAM && !answer.status && read_exactly(state.plain, &go, 1))
            write_exactly(state.plain, state.side.pool.bytes + order.offset, order.size);
    }
    side_destroy(&state.side);
    return EXIT_SUCCESS;
}
