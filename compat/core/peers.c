/* Metadata, peers and notifications. */
#include "agent.h"

#define MOST_TAKEN 65536 /* so that a sender as fast as the reader cannot hold a call for ever */

bool peer_forget_if_lost(tl_peer *peer)
{
    tl_peer_info info;
    return !tl_peer_describe(peer, &info, sizeof info) && info.state == TL_PEER_LOST &&
           !tl_peer_remove(peer);
}

nx_status nx_metadata_export(nx_agent *agent, const nx_descs *only, void **metadata, size_t *size)
{
    tl_agent *engine;
    tl_region_id *regions;
    TRY(nx_agent_engine(agent, &engine));
    if (!only)
        return outcome(tl_metadata_export(engine, metadata, size));
    TRY(regions_find(agent, only, &regions));
    nx_status status =
        outcome(tl_metadata_export_partial(engine, regions, only->count, metadata, size));
    free(regions);
    return status;
}

nx_status nx_metadata_load(nx_agent *agent, const void *metadata, size_t size,
                           char name[TL_MAX_NAME + 1])
{
    tl_agent *engine;
    tl_peer *peer;
    TRY(nx_agent_engine(agent, &engine));
    TRY(outcome(tl_peer_add(engine, size ? metadata : "", size, &peer)));
    snprintf(name, TL_MAX_NAME + 1, "%s", tl_peer_name(peer));
    bool has_our_name = !strcmp(name, agent->name);
    if (has_our_name && peer != tl_agent_self(engine))
        tl_peer_remove(peer);
    tl_peer_release(peer);
    return has_our_name ? REFUSE(NX_ERR_INVALID_PARAM, "'%s' is this agent's own name", name)
                        : NX_SUCCESS;
}

nx_status nx_peer_remove(nx_agent *agent, const char *name)
{
    tl_agent *engine;
    tl_peer *peer;
    TRY(nx_agent_engine(agent, &engine));
    errands_forget(agent, name);
    TRY(outcome_as(NX_ERR_NOT_FOUND, tl_peer_find(engine, name, &peer)));
    nx_status status = outcome_as(NX_ERR_NOT_FOUND, tl_peer_remove(peer));
    tl_peer_release(peer);
    return status;
}

static nx_status check_known(tl_peer *peer, void *argument)
{
    const nx_descs *descs = argument;
    tl_layout *layout = NULL;
    if (peer_forget_if_lost(peer) || (descs->count && !is_memory(descs->memory)))
        return NX_ERR_NOT_FOUND;
    nx_status status = outcome(descs_to_layout(descs, peer, NULL, &layout));
    tl_layout_release(layout);
    return status;
}

nx_status nx_peer_check(nx_agent *agent, const char *name, const nx_descs *descs)
{
    TRY(memory_check(descs->memory));
    nx_status status = peer_use(agent, name, check_known, (void *)descs);
    return status == NX_ERR_NOT_FOUND ? errands_poll(agent, name) : status;
}

/* An empty read makes the link. */
static nx_status ping(tl_peer *peer, void *agent)
{
    static const tl_run empty = {.count = 1};
    tl_peer *self = tl_agent_self(((nx_agent *)agent)->engine);
    tl_layout *theirs = NULL, *ours = NULL;
    tl_transfer *read = NULL;
    tl_status status = tl_layout_create(peer, TL_BY_ADDRESS, &empty, 1, &theirs);
    status = status ?: tl_layout_create(self, TL_BY_ADDRESS, &empty, 1, &ours);
    status = status ?: tl_transfer_create(theirs, ours, &read);
    nx_status result = outcome(status ?: tl_transfer_post(read));
    tl_transfer_detach(read);
    tl_layout_release(ours);
    tl_layout_release(theirs);
    return result;
}

nx_status nx_peer_connect(nx_agent *agent, const char *name)
{
    return peer_use(agent, name, ping, agent);
}

static nx_status notify(tl_peer *peer, void *argument)
{
    const nx_text *message = argument;
    return outcome(tl_notify(peer, message->bytes ?: "", message->size, NULL));
}

nx_status nx_notify(nx_agent *agent, const char *name, nx_text message)
{
    return peer_use(agent, name, notify, &message);
}

nx_status nx_notifications_take(nx_agent *agent,
                                bool (*accept)(void *argument, const char *sender, nx_text message),
                                void *argument)
{
    tl_agent *engine;
    TRY(nx_agent_engine(agent, &engine));
    tl_status status = TL_OK;
    size_t accepted = 0;
    pthread_mutex_lock(&agent->inbox_lock);
    for (bool has_more = true; accepted < MOST_TAKEN; accepted++) {
        if (agent->inbox_first == agent->inbox_count) {
            agent->inbox_first = agent->inbox_count = 0;
            if (!has_more ||
                (status = tl_notification_take(engine, 0, agent->inbox, NOTIFICATION_BATCH,
                                               &agent->inbox_count)))
                break;
            has_more = agent->inbox_count == NOTIFICATION_BATCH;
        }
        tl_notification *next = agent->inbox[agent->inbox_first];
        if (!accept(argument, next->sender, (nx_text){next->message, next->size}))
            break;
        tl_notification_release(next);
        agent->inbox_first++;
    }
    pthread_mutex_unlock(&agent->inbox_lock);
    return status < 0 && !accepted ? outcome(status) : NX_SUCCESS;
}
