#include "exec/gpu/gpu.h"

static bool can_map(const struct session *session, const tl_transfer *transfer)
{
    return session && transfer->local->table.has_gpu && transfer->info.bytes &&
           session->transport->pass && !transfer->local->table.has_host &&
           !transfer->remote->table.has_host && !transfer->rebinds_pieces;
}

static bool accepts_mapped(struct executor *executor, const tl_transfer *transfer)
{
    return can_map(session_of(transfer->endpoint), transfer);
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
    lender_open(CONTAINER_OF(protocol, struct gpu_executor, protocol), socket);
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

struct executor *gpu_executor_init(struct gpu_executor *gpu, struct net *net, struct gpus *gpus)
{
    static const struct executor_ops mapped = {accepts_mapped, submit, .close = close_lenders},
                                     staged = {accepts_staged, submit, end_staged};
    *gpu = (struct gpu_executor){.mapped = {&mapped, &gpu->staged},
                                 .staged = {&staged},
                                 .protocol = {&protocol_ops},
                                 .observer = {revoke_region, .await_peers = await_borrowers},
                                 .net = net,
                                 .gpus = gpus};
    net_add_protocol(net, &gpu->protocol);
    LL_APPEND(net->registry->observers, &gpu->observer);
    return &gpu->mapped;
}

tl_status borrower_open_to(tl_peer *owner, int64_t patience, struct borrower **borrower)
{
    tl_status status = peer_enter(owner);
    if (status)
        return status;
    const struct session *session = session_of(owner->endpoint);
    const struct initiator *first = session ? session->initiators[0] : NULL;
    if (!first)
        status = FAIL(TL_ERR_DISCONNECTED, "the link to '%s' was lost", owner->name);
    else if (first->lane.transport->pass)
        status = borrower_open(first->lane.transport, first->lane.stream, patience, borrower);
    context_unlock(owner->context);
    return status;
}
