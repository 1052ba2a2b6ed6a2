/* The calls that make, set up, post and release a transfer. transfer.c runs and ends it. */
#include "exec/group/group.h"
#include "gpu/gate.h"
#include "net/session.h"
#include "transfer/pairing.h"
#include "transfer/transfer.h"

static void deadline_passed(struct timer *timer)
{
    tl_transfer *transfer = CONTAINER_OF(timer, tl_transfer, deadline);
    transfer_fail(transfer, TL_ERR_DEADLINE, "its deadline of %g s passed",
                  clock_seconds(transfer->timeout));
}

static tl_status create(tl_layout *local, tl_layout *remote, enum transfer_kind kind,
                        tl_transfer **result)
{
    tl_transfer *transfer = malloc(sizeof *transfer);
    if (!transfer)
        return FAIL_NO_MEMORY("a transfer");
    tl_layout *own_local, *own_remote;
    bool are_new = shapes_swap_transpose(local, remote, &own_local, &own_remote) ||
                   shapes_swap_transpose(remote, local, &own_remote, &own_local);
    *transfer = (tl_transfer){.peer = remote->owner,
                              .local = are_new ? own_local : layout_hold(local),
                              .remote = are_new ? own_remote : layout_hold(remote),
                              .kind = kind,
                              .timeout = TL_FOREVER,
                              .status = TL_ERR_INVALID,
                              .deadline.fire = deadline_passed,
                              .info.bytes = local->bytes};
    *result = transfer;
    return TL_OK;
}

tl_status tl_transfer_create(tl_layout *source, tl_layout *destination, tl_transfer **result)
{
    REQUIRE(source && destination && result);
    tl_status status = pairing_check(source, destination);
    if (status)
        return status;
    if (!peer_is_self(destination->owner) || layout_is_leased(destination))
        return create(source, destination, TRANSFER_WRITE, result);
    /* Lanes have all that leases and GPU memory need, so the agent reads those from itself. */
    if (!peer_is_self(source->owner) || layout_is_leased(source) || source->table.has_gpu ||
        destination->table.has_gpu)
        return create(destination, source, TRANSFER_READ, result);
    return create(source, destination, TRANSFER_COPY, result);
}

tl_status transfer_create_empty(tl_peer *peer, tl_transfer **result)
{
    tl_layout *local = NULL, *remote = NULL;
    tl_status status = tl_layout_create(peer->agent->self, TL_BY_ADDRESS, NULL, 0, &local)
                       ?: tl_layout_create(peer, TL_BY_ADDRESS, NULL, 0, &remote)
                       ?: tl_transfer_create(local, remote, result);
    tl_layout_release(local);
    tl_layout_release(remote);
    return status;
}

tl_status transfer_create_add(tl_layout *word, uint64_t addend, tl_transfer **result)
{
    tl_status status = create(word, word, TRANSFER_WRITE, result);
    if (!status) {
        (*result)->is_add = true;
        (*result)->addend = addend;
    }
    return status;
}

/* Takes the lock if the transfer may be changed or posted. */
static tl_status enter_idle(tl_transfer *transfer)
{
    tl_status status = peer_enter(transfer->peer);
    if (status || transfer_has_ended(transfer))
        return status;
    agent_unlock(transfer->peer->agent);
    return FAIL(TL_ERR_BUSY, "the transfer with '%s' is still running; wait for it or cancel it",
                transfer->peer->name);
}

tl_status tl_transfer_set_notification(tl_transfer *transfer, const void *message, size_t size)
{
    REQUIRE(transfer);
    REQUIRE(message || !size);
    tl_status status = notification_check_size(size);
    if (status)
        return status;
    void *copy = message ? malloc(size + 1) : NULL;
    if (message && !copy)
        return FAIL_NO_MEMORY("a notification");
    if (message)
        memcpy(copy, message, size);
    status = enter_idle(transfer);
    if (status) {
        free(copy);
        return status;
    }
    free(transfer->message);
    transfer->message = copy;
    transfer->message_size = size;
    agent_unlock(transfer->peer->agent);
    return TL_OK;
}

tl_status tl_transfer_set_deadline(tl_transfer *transfer, int64_t timeout)
{
    REQUIRE(transfer);
    tl_status status = enter_idle(transfer);
    if (status)
        return status;
    transfer->timeout = timeout;
    agent_unlock(transfer->peer->agent);
    return TL_OK;
}

/* Takes over the gate, if there is one, on success. */
static tl_status post(tl_transfer *transfer, int64_t now, struct gate *gate, int gpu)
{
    tl_status status = enter_idle(transfer);
    if (status)
        return status;
    tl_agent *agent = transfer->peer->agent;
    if (gate)
        status = gpus_start(agent, gpu);
    if (!status)
        status = transfer_prepare(transfer);
    if (!status) {
        progress_enter(&agent->progress, now);
        transfer_start(transfer, now);
        if (gate)
            gate_hold(gate, transfer);
        else
            transfer_dispatch(transfer);
        int64_t end = clock_now();
        transfer->info.post_duration = MAX(end - now, 1);
        progress_leave(&agent->progress, end);
    }
    agent_unlock(agent);
    return status;
}

tl_status tl_transfer_post(tl_transfer *transfer)
{
    REQUIRE(transfer);
    return post(transfer, clock_now(), NULL, -1);
}

tl_status tl_transfer_post_after(tl_transfer *transfer, int gpu, void *stream)
{
    REQUIRE(transfer);
    int64_t now = clock_now();
    if (!agent_is_ours(transfer->peer->agent))
        return agent_closed_error(transfer->peer->agent);
    struct gate *gate;
    tl_status status = gate_open(gpu, stream, &gate);
    if (!status && (status = post(transfer, now, gate, gpu)))
        gate_close(gate);
    return status;
}

static bool has_ended(void *transfer)
{
    return transfer_has_ended(transfer);
}

void tl_transfer_cancel(tl_transfer *transfer)
{
    if (!transfer || transfer_has_ended(transfer) || !agent_is_ours(transfer->peer->agent))
        return;
    tl_agent *agent = transfer->peer->agent;
    agent_lock(agent);
    transfer_fail(transfer, TL_ERR_CANCELLED, "it was cancelled");
    progress_sleep(&agent->progress, has_ended, transfer, NEVER);
    agent_unlock(agent);
}

void tl_transfer_release(tl_transfer *transfer)
{
    if (!transfer)
        return;
    tl_transfer_cancel(transfer);
    transfer_destroy(transfer);
}

void tl_transfer_detach(tl_transfer *transfer)
{
    if (!transfer)
        return;
    tl_agent *agent = transfer->peer->agent;
    bool runs_on = false;
    if (!transfer_has_ended(transfer) && agent_is_ours(agent)) {
        agent_lock(agent);
        runs_on = transfer->detached = !transfer_has_ended(transfer);
        agent->unattended += runs_on;
        agent_unlock(agent);
    }
    if (!runs_on)
        transfer_destroy(transfer);
}

tl_status tl_transfer_describe(tl_transfer *transfer, tl_transfer_info *result, size_t result_size)
{
    REQUIRE(transfer && result);
    tl_agent *agent = transfer->peer->agent;
    if (!agent_is_ours(agent))
        return agent_closed_error(agent);
    agent_lock(agent);
    tl_transfer_info info = transfer->info;
    info.status = transfer->status;
    if (transfer->group)
        group_describe(transfer->group, &info);
    agent_unlock(agent);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}

int tl_transfer_gpu(const tl_transfer *transfer)
{
    if (transfer && transfer->group)
        return group_gpu(transfer->group);
    if (transfer && peer_is_self(transfer->peer) && transfer->remote->table.has_gpu)
        return transfer->remote->table.gpu;
    return transfer && transfer->local->table.has_gpu ? transfer->local->table.gpu : -1;
}

uint64_t tl_transfer_segments(const tl_transfer *transfer)
{
    if (transfer && transfer->group)
        return group_segments(transfer->group);
    return transfer ? pairing_segments(transfer->local, transfer->remote) : 0;
}
