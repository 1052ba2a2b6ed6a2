/* The calls that make, set up, post and release a transfer. transfer.c runs and ends it. */
#include "transfer/executor.h"
#include "transfer/pairing.h"

tl_status transfer_new(tl_layout *local, tl_layout *remote, enum transfer_kind kind,
                       tl_transfer **result)
{
    tl_transfer *transfer = malloc(sizeof *transfer);
    if (!transfer)
        return FAIL_NO_MEMORY("a transfer");
    tl_peer *peer = layout_peer(remote);
    tl_layout *own_local, *own_remote;
    bool are_new = peer->ops->has_addresses &&
                   (shapes_swap_transpose(local, remote, &own_local, &own_remote) ||
                    shapes_swap_transpose(remote, local, &own_remote, &own_local));
    *transfer = (tl_transfer){.peer = peer,
                              .local = are_new ? own_local : layout_hold(local),
                              .remote = are_new ? own_remote : layout_hold(remote),
                              .kind = kind,
                              .timeout = TL_FOREVER,
                              .info.bytes = local->bytes};
    transfer_init(transfer);
    *result = transfer;
    return TL_OK;
}

tl_status tl_transfer_create(tl_layout *source, tl_layout *destination, tl_transfer **result)
{
    REQUIRE(source && destination && result);
    tl_status status = pairing_check(source, destination);
    if (status)
        return status;
    if (!peer_is_self(layout_peer(destination)) || layout_is_leased(destination))
        return transfer_new(source, destination, TRANSFER_WRITE, result);
    /* Lanes have all that leases and GPU memory need, so the agent reads those from itself. */
    if (!peer_is_self(layout_peer(source)) || layout_is_leased(source) || source->table.has_gpu ||
        destination->table.has_gpu)
        return transfer_new(destination, source, TRANSFER_READ, result);
    return transfer_new(source, destination, TRANSFER_COPY, result);
}

tl_status transfer_create_empty(tl_peer *peer, tl_transfer **result)
{
    tl_layout *local = NULL, *remote = NULL;
    tl_status status = tl_layout_create(peer->dispatcher->self, TL_BY_ADDRESS, NULL, 0, &local)
                       ?: tl_layout_create(peer, TL_BY_ADDRESS, NULL, 0, &remote)
                       ?: tl_transfer_create(local, remote, result);
    tl_layout_release(local);
    tl_layout_release(remote);
    return status;
}

tl_status peer_round_trip(tl_peer *peer, int64_t timeout)
{
    tl_transfer *empty = NULL;
    tl_status status =
        transfer_create_empty(peer, &empty) ?: tl_transfer_post(empty) ?: tl_transfer_wait(empty, timeout);
    tl_transfer_release(empty);
    return status;
}

tl_status transfer_enter(tl_transfer *transfer)
{
    tl_status status = peer_enter(transfer->peer);
    if (status || transfer_is_idle(transfer))
        return status;
    context_unlock(transfer->peer->context);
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
    status = transfer_enter(transfer);
    if (status) {
        free(copy);
        return status;
    }
    free(transfer->message);
    transfer->message = copy;
    transfer->message_size = size;
    context_unlock(transfer->peer->context);
    return TL_OK;
}

tl_status tl_transfer_set_deadline(tl_transfer *transfer, int64_t timeout)
{
    REQUIRE(transfer);
    tl_status status = transfer_enter(transfer);
    if (status)
        return status;
    transfer->timeout = timeout;
    context_unlock(transfer->peer->context);
    return TL_OK;
}

tl_status tl_transfer_post(tl_transfer *transfer)
{
    REQUIRE(transfer);
    int64_t now = clock_now();
    tl_status status = transfer_enter(transfer);
    if (status)
        return status;
    struct context *context = transfer->peer->context;
    status = transfer_post(transfer, now, NULL);
    context_unlock(context);
    return status;
}

void tl_transfer_cancel(tl_transfer *transfer)
{
    if (!transfer || transfer_is_idle(transfer) || !context_is_ours(transfer->peer->context))
        return;
    struct context *context = transfer->peer->context;
    context_lock(context);
    transfer_fail(transfer, TL_ERR_CANCELLED, "it was cancelled");
    progress_sleep(&context->progress, transfer_is_idle, transfer, NEVER);
    context_unlock(context);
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
    struct context *context = transfer->peer->context;
    bool runs_on = false;
    if (!transfer_is_idle(transfer) && context_is_ours(context)) {
        context_lock(context);
        runs_on = transfer->is_detached = !transfer_is_idle(transfer);
        transfer->peer->dispatcher->unattended += runs_on;
        context_unlock(context);
    }
    if (!runs_on)
        transfer_destroy(transfer);
}

static tl_status notify_with_handle(tl_peer *peer, const void *message, size_t size,
                                    tl_transfer **result)
{
    tl_transfer *transfer = NULL;
    tl_status status = transfer_create_empty(peer, &transfer)
                       ?: tl_transfer_set_notification(transfer, message, size)
                       ?: tl_transfer_post(transfer);
    if (status)
        tl_transfer_release(transfer);
    else
        *result = transfer;
    return status;
}

tl_status tl_notify(tl_peer *peer, const void *message, size_t size, tl_transfer **transfer)
{
    REQUIRE(peer);
    REQUIRE(message || !size);
    message = message ? message : "";
    if (transfer)
        return notify_with_handle(peer, message, size, transfer);
    tl_status status = notification_check_size(size) ?: peer_enter(peer);
    if (status)
        return status;
    status = outbox_send(peer->endpoint->outbox, message, size);
    context_unlock(peer->context);
    return status;
}

/* The transfers that carry this one's bytes: its parts, or else itself. */
static tl_transfer *const *parts_of(const tl_transfer *const *transfer, size_t *count)
{
    *count = *transfer != NULL;
    if (*transfer && (*transfer)->is_bound && (*transfer)->executor->ops->parts)
        return (*transfer)->executor->ops->parts(*transfer, count);
    return (tl_transfer *const *)transfer;
}

tl_status tl_transfer_describe(tl_transfer *transfer, tl_transfer_info *result, size_t result_size)
{
    REQUIRE(transfer && result);
    tl_status status = context_enter_any(transfer->peer->context);
    if (status)
        return status;
    tl_transfer_info info = transfer->info;
    info.status = transfer_status(transfer);
    size_t count;
    tl_transfer *const *parts = parts_of((const tl_transfer **)&transfer, &count);
    for (size_t i = 0; i < count && parts[i] != transfer; i++) {
        const tl_transfer_info *part = &parts[i]->info;
        info.bytes_done += part->bytes_done;
        info.bytes_mapped += part->bytes_mapped;
        info.bytes_direct += part->bytes_direct;
        if (part->transport && info.transport && strcmp(part->transport, info.transport) != 0)
            info.transport = "mixed";
        else
            info.transport = info.transport ?: part->transport;
    }
    context_unlock(transfer->peer->context);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}

int tl_transfer_gpu(const tl_transfer *transfer)
{
    size_t count;
    tl_transfer *const *parts = parts_of(&transfer, &count);
    for (size_t i = 0; i < count; i++) {
        if (peer_is_self(parts[i]->peer) && parts[i]->remote->table.has_gpu)
            return parts[i]->remote->table.gpu;
        if (parts[i]->local->table.has_gpu)
            return parts[i]->local->table.gpu;
    }
    return -1;
}

uint64_t tl_transfer_segments(const tl_transfer *transfer)
{
    size_t count;
    tl_transfer *const *parts = parts_of(&transfer, &count);
    uint64_t segments = 0;
    for (size_t i = 0; i < count; i++)
        segments += pairing_segments(parts[i]->local, parts[i]->remote);
    return segments;
}
