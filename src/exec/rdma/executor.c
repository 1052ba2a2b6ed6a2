/* Which sessions get an RDMA link, and which transfers take it. */
#include "exec/rdma/link.h"

#define RDMA_SMALL_BYTES (64 * KIB)

/* ---- Transfers ---- */

/* An rkey opens a whole region, so only the owner's lanes can stop a write at a lease's end. A read
 * is confirmed afterwards; a small one is not worth asking for a map. */
static bool may_go_directly(const tl_transfer *transfer)
{
    return !transfer->remote->table.has_lease_only &&
           (!layout_is_leased(transfer->remote) ||
            (transfer->kind == TRANSFER_READ && transfer->info.bytes > RDMA_SMALL_BYTES));
}

static struct rdma_link *link_for(struct executor *executor, const tl_transfer *transfer)
{
    struct rdma_executor *rdma = CONTAINER_OF(executor, struct rdma_executor, executor);
    return rdma->links ? rdma_link_find(rdma, session_of(transfer->endpoint)) : NULL;
}

static bool accepts(struct executor *executor, const tl_transfer *transfer)
{
    return transfer->info.bytes && link_for(executor, transfer);
}

static struct task *enqueue(struct rdma_link *link, tl_transfer *transfer)
{
    uint64_t bytes = transfer->info.bytes;
    transfer_enqueue(transfer, bytes <= RDMA_SMALL_BYTES ? &link->small : &link->large, bytes);
    rkey_client_wake(link);
    link_wake(link);
    return &link->rdma->task;
}

static struct task *submit(struct executor *executor, tl_transfer *transfer)
{
    struct rdma_link *link = link_for(executor, transfer);
    struct rdma_state *state = rdma_state_of(transfer);
    if (link_retries_nics(link, transfer))
        return NULL;
    if (link->state == LINK_UNUSABLE && transfer->info.posted_at >= link->usable_at)
        link->state = LINK_IDLE;
    /* The peer's answer to the request for its addresses says why it has declined the upgrade. */
    if (link_is_on_tcp(link))
        return *link->lack || link->state >= LINK_READY ? link_pass_on(link, transfer)
                                                        : enqueue(link, transfer);
    if (!state->direct_classes && link->state != LINK_UNUSABLE && may_go_directly(transfer))
        state->direct_classes = costs_choose(link->rdma, transfer);
    if (!state->direct_classes || link->state == LINK_UNUSABLE)
        return link_pass_on(link, transfer);
    if (!layout_is_leased(transfer->remote) || state->map)
        return enqueue(link, transfer);
    link_locate(link, transfer);
    return NULL;
}

/* Batches in flight hold the transfer, and end by themselves. */
static void cancel(struct executor *executor, tl_transfer *transfer)
{
    tl_layout_release(rdma_state_of(transfer)->map);
}

/* ---- Sessions ---- */

static void connected(struct protocol *protocol, struct session *session)
{
    struct rdma_executor *executor = CONTAINER_OF(protocol, struct rdma_executor, protocol);
    if (executor->running && rdma_is_preferred_to(&session->context->options, session->transport)) {
        struct rdma_link *link = rdma_link_find(executor, session);
        /* NOLINTNEXTLINE(bugprone-sizeof-expression): the pointer itself is the key */
        if (!link && (link = HASH_ADD_NEW(executor->links, session, session)))
            link->rdma = executor->running;
        if (!link || !rkey_client_open(link, &session->initiators[0]->lane))
            session_fail(session, TL_ERR_NO_MEMORY, "out of memory for an RDMA link");
        else if (*link->lack)
            memcpy(session->explanation, link->lack, sizeof link->lack);
    } else if (session->transport->encrypt) { /* it leaves the host, so RDMA would have helped */
        char reason[TL_MAX_MESSAGE + 1] = "RDMA: `transports` prefers another";
        if (!executor->running)
            rdma_explain(executor, reason, sizeof reason);
        session_explain(session, reason);
        if (executor->is_missed)
            warn_of_tcp(session, reason);
        executor->is_missed = false;
    }
}

/* The task frees the link, once its batches have ended. */
static void disconnected(struct protocol *protocol, struct session *session)
{
    struct rdma_executor *executor = CONTAINER_OF(protocol, struct rdma_executor, protocol);
    struct rdma_link *link = rdma_link_find(executor, session);
    if (!link)
        return;
    HASH_DEL(executor->links, link);
    link->session = NULL;
    link_wake(link);
}

static void succeeded(struct protocol *protocol, struct session *session,
                      const tl_transfer *transfer)
{
    struct rdma_link *link =
        rdma_link_find(CONTAINER_OF(protocol, struct rdma_executor, protocol), session);
    if (link && !link_is_on_tcp(link))
        costs_record(link->rdma, transfer);
}

static const char *transport_name(struct protocol *protocol, const struct session *session)
{
    const struct rdma_link *link =
        rdma_link_find(CONTAINER_OF(protocol, struct rdma_executor, protocol), session);
    return link && link->rails && link->state != LINK_UNUSABLE ? rdma_names[link->rdma->library]
                                                               : NULL;
}

static const struct frame_handler handlers[] = {
    {FRAME_GET_RKEY, .arrived = rkey_request_arrived, .is_unordered = true},
    {FRAME_LOCATE, .arrived = locate_arrived},
    {FRAME_RKEY, .arrived = rkey_arrived, .is_from_target = true},
    {FRAME_RKEY_REVOKED, .arrived = rkey_arrived, .is_from_target = true},
    {0}};

static const struct protocol_ops protocol_ops = {handlers, connected, disconnected, succeeded,
                                                 transport_name};

struct rdma_executor *rdma_executor_of(const struct net *net)
{
    return CONTAINER_OF(net_protocol(net, &protocol_ops), struct rdma_executor, protocol);
}

struct executor *rdma_executor_init(struct rdma_executor *executor, struct net *net)
{
    static const struct executor_ops ops = {accepts, submit, cancel, rdma_stop};
    *executor = (struct rdma_executor){
        {&ops}, {&protocol_ops}, {mr_revoke, mr_is_released, .added = mr_region_added}, net};
    net_add_protocol(net, &executor->protocol);
    LL_APPEND(net->registry->observers, &executor->observer);
    return &executor->executor;
}
