/* The public calls that need more of an agent than one handle leads to. Each checks its arguments,
 * and goes on to the layer that does the work. */
#include "agent/agent.h"
#include "exec/gpu/view.h"
#include "gpu/gate.h"
#include "net/acceptor.h"
#include "net/peers.h"
#include "platform/copy.h"

tl_peer *tl_agent_self(tl_agent *agent)
{
    return agent ? agent->dispatcher.self : NULL;
}

tl_status tl_agent_describe(tl_agent *agent, tl_agent_info *result, size_t result_size)
{
    REQUIRE(agent && result);
    tl_status status = context_enter(&agent->context);
    if (status)
        return status;
    const struct dispatcher *dispatcher = &agent->dispatcher;
    tl_agent_info info = {.regions = region_table_count(&agent->registry.regions),
                          .peers = HASH_COUNT(dispatcher->peers),
                          .live_transfers = dispatcher->live_transfers,
                          .notifications_waiting = dispatcher->inbox.waiting,
                          .notifications_dropped = dispatcher->inbox.refused,
                          .notifications_unconfirmed = dispatcher->unconfirmed,
                          .copy_kernel = copy_kernel_in_use()->name};
    context_unlock(&agent->context);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}

tl_status tl_agent_transport(tl_agent *agent, size_t index, tl_transport_info *result,
                             size_t result_size)
{
    REQUIRE(agent && result);
    if (index >= MAX_TRANSPORTS + RDMA_LIBRARIES)
        return FAIL(TL_ERR_NOT_FOUND, "there are %d transports", MAX_TRANSPORTS + RDMA_LIBRARIES);
    tl_status status = context_enter(&agent->context);
    if (status)
        return status;
    tl_transport_info info = {0};
    if (index < MAX_TRANSPORTS)
        acceptor_describe(&agent->net, index, &info);
    else
        rdma_describe(&agent->rdma, index - MAX_TRANSPORTS, &info);
    context_unlock(&agent->context);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}

tl_status tl_metadata_export(tl_agent *agent, void **metadata, size_t *size)
{
    REQUIRE(agent && metadata && size);
    return metadata_export(&agent->registry, &agent->net.contact, true, NULL, 0, metadata, size);
}

tl_status tl_metadata_export_partial(tl_agent *agent, const tl_region_id *regions, size_t count,
                                     void **metadata, size_t *size)
{
    REQUIRE(agent && metadata && size);
    REQUIRE(regions || !count);
    if (count > TL_MAX_REGIONS)
        return FAIL(TL_ERR_LIMIT, "metadata lists at most %d regions", TL_MAX_REGIONS);
    return metadata_export(&agent->registry, &agent->net.contact, false, regions, count, metadata,
                           size);
}

tl_status tl_peer_add(tl_agent *agent, const void *bytes, size_t size, tl_peer **result)
{
    REQUIRE(agent && result);
    REQUIRE(bytes || !size);
    return peers_add(&agent->net, bytes, size, result);
}

tl_status tl_peer_find(tl_agent *agent, const char *name, tl_peer **result)
{
    REQUIRE(agent && name && result);
    return peers_find(&agent->net, name, result);
}

tl_status tl_store_open(tl_agent *agent, const char *kind, const tl_option *options,
                        size_t option_count, tl_peer **result)
{
    REQUIRE(agent && kind && result);
    REQUIRE(options || !option_count);
    for (size_t i = 0; i < option_count; i++)
        REQUIRE(options[i].name && options[i].value);
    return stores_open(&agent->stores, kind, options, option_count, result);
}

tl_status tl_transfer_post_after(tl_transfer *transfer, int gpu, void *stream)
{
    REQUIRE(transfer);
    return gate_post(&agent_of(transfer->peer)->gpus, transfer, gpu, stream);
}

tl_status tl_view_create(tl_agent *agent, int gpu, tl_layout *const *layouts, size_t count,
                         tl_view **result)
{
    REQUIRE(agent && result);
    REQUIRE(layouts || !count);
    return view_create(&agent->gpus, gpu, layouts, count, result);
}

tl_status tl_queue_create(tl_agent *agent, tl_queue **result)
{
    REQUIRE(agent && result);
    return completion_queue_create(&agent->context, result);
}

tl_status tl_notification_take(tl_agent *agent, int64_t timeout, tl_notification **taken,
                               size_t capacity, size_t *count)
{
    REQUIRE(agent && count);
    REQUIRE(taken || !capacity);
    struct dispatcher *dispatcher = &agent->dispatcher;
    return inbox_take(&dispatcher->inbox, &dispatcher->local_outbox, timeout, taken, capacity,
                      count);
}

tl_status tl_notification_fd(tl_agent *agent, int *fd)
{
    REQUIRE(agent && fd);
    return inbox_fd(&agent->dispatcher.inbox, fd);
}

tl_status tl_metrics_traffic(tl_agent *agent, tl_traffic *entries, size_t entry_size,
                             size_t capacity, size_t *count)
{
    REQUIRE(agent && count);
    REQUIRE(entries || !capacity);
    return counters_traffic(&agent->dispatcher, entries, entry_size, capacity, count);
}

tl_status tl_metrics_fallbacks(tl_agent *agent, tl_fallbacks *entries, size_t entry_size,
                               size_t capacity, size_t *count)
{
    REQUIRE(agent && count);
    REQUIRE(entries || !capacity);
    return counters_fallbacks(&agent->dispatcher, entries, entry_size, capacity, count);
}
