/* Which sessions get an RDMA link, and which transfers take it. */
#include "exec/rdma/link.h"

#define RDMA_SMALL_BYTES (64 * KIB)

static struct rdma_link *find_link(const struct rdma_executor *executor,
                                   const struct session *session)
{
    struct rdma_link *link;
    HASH_FIND_PTR(executor->links, &session, link);
    return link;
}

/* ---- Transfers ---- */

/* An rkey opens a whole region, so only the owner's lanes can stop a write at a lease's end. A read
 * is confirmed afterwards; a small one is not worth asking for a map. */
static bool lease_allows(const tl_transfer *transfer)
{
    return transfer->kind == TRANSFER_READ && !transfer->remote->table.has_lease_only &&
           transfer->info.bytes > RDMA_SMALL_BYTES;
}

static struct rdma_link *link_for(struct executor *executor, const tl_transfer *transfer)
{
    return find_link(CONTAINER_OF(executor, struct rdma_executor, executor),
                     session_of(transfer->endpoint));
}

static bool accepts(struct executor *executor, const tl_transfer *transfer)
{
    struct rdma_link *link = link_for(executor, transfer);
    if (!link || !transfer->info.bytes ||
        (layout_is_leased(transfer->remote) && !lease_allows(transfer)))
        return false;
    if (link->state == LINK_UNUSABLE &&
        (link->is_strict || transfer->info.posted_at >= link->usable_at))
        link->state = LINK_IDLE;
    return link->is_strict ||
           (link->state != LINK_UNUSABLE &&
            (rdma_state_of(transfer)->map || !link_prefers_packing(link, transfer)));
}

static struct task *submit(struct executor *executor, tl_transfer *transfer)
{
    struct rdma_link *link = link_for(executor, transfer);
    uint64_t bytes = transfer->info.bytes;
    if (layout_is_leased(transfer->remote) && !rdma_state_of(transfer)->map) {
        link_locate(link, transfer);
        return NULL;
    }
    transfer_enqueue(transfer, bytes <= RDMA_SMALL_BYTES ? &link->small : &link->large, bytes);
    if (link->state == LINK_READY)
        link_wake(link);
    else
        rkey_client_wake(link);
    return NULL;
}

/* Batches in flight hold the transfer, and end by themselves. */
static void cancel(struct executor *executor, tl_transfer *transfer)
{
    tl_layout_release(rdma_state_of(transfer)->map);
}

/* ---- Sessions ---- */

/* Whether `transports` puts RDMA before that transport, which it allows. */
static bool is_preferred_to(const struct options *options, const tl_transport *transport)
{
    for (size_t i = 0; i < options->rdma.rank; i++) {
        if (known_transports[options->transports[i]] == transport)
            return false;
    }
    return true;
}

static struct rdma_link *add_link(struct rdma_executor *executor, struct session *session)
{
    /* NOLINTNEXTLINE(bugprone-sizeof-expression): the pointer itself is the key */
    struct rdma_link *link = HASH_ADD_NEW(executor->links, session, session);
    if (link) {
        link->rdma = executor->running;
        link->is_strict = session->transport->encrypt && session->context->options.rdma.is_strict;
    }
    return link;
}

static void connected(struct protocol *protocol, struct session *session)
{
    struct rdma_executor *executor = CONTAINER_OF(protocol, struct rdma_executor, protocol);
    if (executor->running && is_preferred_to(&session->context->options, session->transport)) {
        struct rdma_link *link = find_link(executor, session) ?: add_link(executor, session);
        if (!link || !rkey_client_open(link, &session->initiators[0]->lane))
            session_fail(session, TL_ERR_NO_MEMORY, "out of memory for an RDMA link");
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

/* The driver frees the link, once its batches have ended. */
static void disconnected(struct protocol *protocol, struct session *session)
{
    struct rdma_executor *executor = CONTAINER_OF(protocol, struct rdma_executor, protocol);
    struct rdma_link *link = find_link(executor, session);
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
        find_link(CONTAINER_OF(protocol, struct rdma_executor, protocol), session);
    if (link)
        link_record_rate(link, transfer);
}

static const char *transport_name(struct protocol *protocol, const struct session *session)
{
    const struct rdma_link *link =
        find_link(CONTAINER_OF(protocol, struct rdma_executor, protocol), session);
    return link && link->address && link->state != LINK_UNUSABLE ? rdma_names[link->rdma->library]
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
    *executor = (struct rdma_executor){{&ops}, {&protocol_ops}, {mr_revoke, mr_is_released}, net};
    net_add_protocol(net, &executor->protocol);
    LL_APPEND(net->registry->observers, &executor->observer);
    return &executor->executor;
}
