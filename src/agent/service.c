#include "agent/agent.h"
#include "net/peers.h"
#include "transfer/trace.h"

struct context *agent_context(tl_agent *agent)
{
    return &agent->context;
}

tl_status agent_check_ours(tl_agent *agent)
{
    return context_is_ours(&agent->context) ? TL_OK : context_closed_error(&agent->context);
}

tl_status agent_check_open(tl_agent *agent)
{
    tl_status status = context_enter(&agent->context);
    if (!status)
        context_unlock(&agent->context);
    return status;
}

void agent_add_executor(tl_agent *agent, struct executor *executor)
{
    context_lock(&agent->context);
    LL_PREPEND(agent->dispatcher.executors, executor);
    context_unlock(&agent->context);
}

static uint16_t port_of(const tl_agent *agent, void (*stop)(struct service *))
{
    const struct service *found;
    LL_SEARCH_SCALAR(agent->services, found, stop, stop);
    return found ? found->port : 0;
}

/* Adds `service` if it is not NULL and one of that `kind` may be added. */
static tl_status admit(tl_agent *agent, const struct service *kind, struct service *service)
{
    tl_status status = context_enter(&agent->context);
    if (status)
        return status;
    unsigned port = kind->activity ? port_of(agent, kind->stop) : 0;
    if (!port && service)
        LL_PREPEND(agent->services, service);
    context_unlock(&agent->context);
    return port ? FAIL(TL_ERR_INVALID, "agent '%s' %s on port %u already", agent->context.name,
                       kind->activity, port)
                : TL_OK;
}

tl_status agent_check_service(tl_agent *agent, const struct service *service)
{
    return admit(agent, service, NULL);
}

tl_status agent_add_service(tl_agent *agent, struct service *service)
{
    return admit(agent, service, service);
}

bool agent_remove_service(tl_agent *agent, struct service *service)
{
    context_lock(&agent->context);
    struct service **link = &agent->services;
    while (*link && *link != service)
        link = &(*link)->next;
    bool is_listed = *link;
    if (is_listed)
        *link = service->next;
    context_unlock(&agent->context);
    return is_listed;
}

tl_status agent_service_port(tl_agent *agent, void (*stop)(struct service *), uint16_t *port)
{
    tl_status status = context_enter(&agent->context);
    if (!status) {
        *port = port_of(agent, stop);
        context_unlock(&agent->context);
    }
    return status;
}

struct callees *agent_callees(tl_agent *agent)
{
    return &agent->callees;
}

const struct contact *agent_contact(const tl_agent *agent)
{
    return &agent->net.contact;
}

tl_status metadata_contact(const void *bytes, size_t size, struct contact *contact)
{
    struct metadata metadata;
    tl_status status = metadata_parse(&metadata, bytes, size);
    *contact = metadata.contact;
    metadata_free(&metadata);
    return status;
}

bool agent_has_peer(const tl_agent *agent, const tl_peer *peer)
{
    return agent_of(peer) == agent;
}

bool peer_is_store(const tl_peer *peer)
{
    return !peer->ops->has_addresses;
}

tl_peer *peer_duplicate(tl_peer *peer)
{
    return peer_hold(peer);
}

tl_status agent_add_peer(tl_agent *agent, const void *metadata, size_t size, tl_peer **peer)
{
    return peers_add(&agent->net, metadata, size, peer);
}

tl_status agent_add_unlisted_peer(tl_agent *agent, const void *metadata, size_t size,
                                  tl_peer **peer)
{
    return peers_add_unlisted(&agent->net, metadata, size, peer);
}

tl_status agent_withdraw_peer(tl_agent *agent, const void *metadata, size_t size)
{
    return peers_withdraw(&agent->net, metadata, size);
}

bool region_has_fabric(tl_peer *owner, tl_region_id id)
{
    if (peer_enter(owner))
        return false;
    const struct region *region = region_by_key(owner->regions, id);
    bool has_fabric = region && region->flags & TL_REGION_FABRIC;
    context_unlock(owner->context);
    return has_fabric;
}

tl_status agent_borrow_from(tl_peer *owner, bool has_fabric, int64_t patience,
                            struct borrower **borrower)
{
    return borrower_open_to(owner, has_fabric, patience, borrower);
}

bool agent_has_region_back(tl_agent *agent, tl_region_id region, int64_t patience)
{
    if (context_enter(&agent->context))
        return false;
    bool is_back = lenders_have_back(&agent->gpu, region, patience);
    context_unlock(&agent->context);
    return is_back;
}

bool transfer_has_failed(const tl_transfer *transfer)
{
    return transfer_status(transfer) < 0;
}

bool transfer_has_ended(const tl_transfer *transfer)
{
    return transfer_status(transfer) != TL_PENDING;
}

uint64_t agent_ended_transfers(const tl_agent *agent)
{
    return atomic_load_explicit(&agent->dispatcher.ended_transfers, memory_order_acquire);
}

tl_status agent_create_fence(tl_agent *agent, tl_transfer **transfer)
{
    return transfer_create_empty(agent->dispatcher.self, transfer);
}

void agent_count_pull(tl_agent *agent, tl_status outcome, uint64_t bytes, int64_t duration)
{
    if (!context_is_ours(&agent->context))
        return;
    context_lock(&agent->context);
    count_pull(&agent->dispatcher, outcome, bytes, duration);
    struct span span = {"pull weights", NULL, clock_now() - duration, 0, duration, bytes, outcome};
    if (agent->dispatcher.trace)
        trace_add(agent->dispatcher.trace, &span, "", "");
    context_unlock(&agent->context);
}

tl_status agent_totals(tl_agent *agent, struct totals *totals)
{
    return counters_totals(&agent->dispatcher, totals);
}
