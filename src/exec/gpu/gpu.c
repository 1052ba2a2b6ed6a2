#include "exec/gpu/gpu.h"

#include "platform/fd.h"

static bool can_map(const struct session *session, const tl_transfer *transfer)
{
    const tl_layout *source = transfer->kind == TRANSFER_WRITE ? transfer->local : transfer->remote;
    return session && transfer->local->table.has_gpu && transfer->info.bytes &&
           (session->transport->pass || !source->table.lacks_fabric) &&
           !transfer->local->table.has_host && !transfer->remote->table.has_host &&
           !transfer->rebinds_pieces;
}

static bool accepts_mapped(struct executor *executor, const tl_transfer *transfer)
{
    const struct session *session = session_of(transfer->endpoint);
    return can_map(session, transfer) && !mapping_has_failed(session);
}

static bool accepts_staged(struct executor *executor, const tl_transfer *transfer)
{
    return transfer->local->table.has_gpu && transfer->info.bytes && session_of(transfer->endpoint);
}

static struct task *submit(struct executor *executor, tl_transfer *transfer)
{
    return session_enqueue(CONTAINER_OF(transfer->endpoint, struct session, endpoint), transfer,
                           executor->ops->accepts == accepts_mapped ? &mapped_payload
                                                                    : &staged_payload);
}

/* Only a success is reported, because a peer that has died cannot be mapped either. */
static void end_staged(struct executor *executor, tl_transfer *transfer)
{
    struct session *session = CONTAINER_OF(transfer->endpoint, struct session, endpoint);
    if (transfer->outcome == TL_OK && can_map(session, transfer))
        report_staging(session);
}

static void close_lenders(struct executor *executor)
{
    lenders_close_all(CONTAINER_OF(executor, struct gpu_executor, mapped));
}

static void socket_passed(struct protocol *protocol, int socket)
{
    lender_open(CONTAINER_OF(protocol, struct gpu_executor, protocol), socket, false);
}

static void revoke_region(struct region_observer *observer, const struct region *region)
{
    lenders_recall(CONTAINER_OF(observer, struct gpu_executor, observer), region->key);
}

static tl_status await_borrowers(struct region_observer *observer, uint64_t key)
{
    return lenders_await(CONTAINER_OF(observer, struct gpu_executor, observer), key);
}

static const struct protocol_ops protocol_ops = {gpu_handlers, .socket_passed = socket_passed};

struct gpu_executor *gpu_executor_of(const struct net *net)
{
    return CONTAINER_OF(net_protocol(net, &protocol_ops), struct gpu_executor, protocol);
}

void gpu_executor_init(struct gpu_executor *gpu, struct net *net, struct gpus *gpus)
{
    static const struct executor_ops mapped = {accepts_mapped, submit, .close = close_lenders},
                                     staged = {accepts_staged, submit, end_staged};
    *gpu = (struct gpu_executor){.mapped = {&mapped},
                                 .staged = {&staged},
                                 .protocol = {&protocol_ops},
                                 .observer = {revoke_region, .await_peers = await_borrowers},
                                 .net = net,
                                 .gpus = gpus};
    local_copier_init(&gpu->local, gpus);
    net_add_protocol(net, &gpu->protocol);
    LL_APPEND(net->registry->observers, &gpu->observer);
}

tl_status lane_open_borrower(struct lane *lane, bool is_target, int64_t patience,
                             struct borrower **borrower)
{
    int ends[2];
    if (!fd_open_pair(ends))
        return FAIL(TL_ERR_SYSTEM, "cannot open a socket pair: %m");
    tl_status status = TL_OK;
    if (!lane->transport->pass) {
        status = relay_open(lane, is_target, ends[1]);
    } else {
        if (!lane->transport->pass(lane->stream, ends[1]))
            status = FAIL(TL_ERR_SYSTEM, "cannot pass a socket to the peer: %m");
        fd_close(&ends[1]);
    }
    if (status)
        fd_close(&ends[0]);
    return status ?: borrower_open(ends[0], !lane->transport->pass, patience, borrower);
}

tl_status borrower_open_to(tl_peer *owner, bool has_fabric, int64_t patience,
                           struct borrower **borrower)
{
    tl_status status = peer_enter(owner);
    if (status)
        return status;
    const struct session *session = session_of(owner->endpoint);
    struct initiator *first = session ? session->initiators[0] : NULL;
    if (!first)
        status = FAIL(TL_ERR_DISCONNECTED, "the link to '%s' was lost", owner->name);
    else if (first->lane.transport->pass || has_fabric)
        status = lane_open_borrower(&first->lane, false, patience, borrower);
    context_unlock(owner->context);
    return status;
}
