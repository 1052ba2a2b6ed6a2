/* Prepared lists and requests. */
#include "agent.h"

#include <inttypes.h>

static nx_status refuse_released(const char *what)
{
    return REFUSE(NX_ERR_INVALID_PARAM, "the %s handle has been released", what);
}

/* Takes the first store that has the rows registered. */
static nx_status prepare_storage(const struct stores *stores, const nx_descs *descs, nx_list *list)
{
    nx_status status = NX_ERR_NOT_FOUND;
    for (size_t i = 0; status == NX_ERR_NOT_FOUND && i < stores->count; i++) {
        list->store = stores->at[i];
        status = storage_layout(list->store->storage, descs, &list->layout);
    }
    return status;
}

struct preparation {
    nx_agent *agent;
    const nx_descs *descs;
    nx_backends backends;
    nx_list list;
};

static nx_status prepare(tl_peer *owner, void *argument)
{
    struct preparation *it = argument;
    struct stores stores;
    TRY(stores_for(it->agent, it->descs->memory, it->backends, &stores));
    if (!stores.count)
        return outcome(descs_to_layout(it->descs, owner, NULL, &it->list.layout));
    if (owner != tl_agent_self(it->agent->engine))
        return REFUSE(NX_ERR_NOT_SUPPORTED, "storage is reached under the agent's own name");
    return prepare_storage(&stores, it->descs, &it->list);
}

nx_status nx_list_prepare(nx_agent *agent, const char *owner, const nx_descs *descs,
                          nx_backends backends, nx_list *list)
{
    struct preparation it = {agent, descs, backends, {.agent = agent, .is_local = !*owner}};
    TRY(peer_use(agent, *owner ? owner : agent->name, prepare, &it));
    *list = it.list;
    return NX_SUCCESS;
}

void nx_list_release(nx_list *list)
{
    tl_layout_release(list->layout);
    *list = (nx_list){0};
}

static nx_status check_lists(const nx_agent *agent, nx_operation operation, const nx_list *local,
                             const nx_list *remote)
{
    if (operation != NX_READ && operation != NX_WRITE)
        return REFUSE(NX_ERR_INVALID_PARAM, "%d is not an operation", (int)operation);
    if (!local->layout || !remote->layout)
        return refuse_released("list");
    if (local->agent != agent || remote->agent != agent)
        return REFUSE(NX_ERR_INVALID_PARAM, "the list was prepared through another agent");
    if (!local->is_local || remote->is_local)
        return REFUSE(NX_ERR_INVALID_PARAM, "the local list must be prepared for NIXL_INIT_AGENT, "
                                            "and the remote one for a name");
    return NX_SUCCESS;
}

/* An index or a length that does not fit is the caller's mistake, and not a missing region. */
static nx_status pairing_outcome(tl_status status)
{
    return status == TL_ERR_RANGE ? outcome_as(NX_ERR_INVALID_PARAM, status) : outcome(status);
}

static nx_status pair_up(nx_agent *agent, nx_operation operation, tl_layout *ours,
                         tl_layout *theirs, nx_request *request)
{
    uint64_t here = tl_layout_blocks(ours), there = tl_layout_blocks(theirs);
    if (here != there)
        return REFUSE(NX_ERR_INVALID_PARAM,
                      "there are %" PRIu64 " local descriptors and %" PRIu64 " remote ones", here,
                      there);
    tl_peer *peer = tl_layout_owner(theirs);
    request->peer = request->store || peer == tl_agent_self(agent->engine) ? NULL : peer;
    return pairing_outcome(operation == NX_READ
                               ? tl_transfer_create(theirs, ours, &request->transfer)
                               : tl_transfer_create(ours, theirs, &request->transfer));
}

static nx_status select_blocks(const nx_side *side, tl_layout **chosen)
{
    return pairing_outcome(
        tl_layout_select(side->list->layout, side->indices, side->count, side->type, chosen));
}

nx_status nx_request_make(nx_agent *agent, nx_operation operation, const nx_side *local,
                          const nx_side *remote, bool skips_merge, nx_request *request)
{
    TRY(check_lists(agent, operation, local->list, remote->list));
    nx_request made = {.store = remote->list->store ?: local->list->store,
                       .unmerged = skips_merge ? local->count : 0};
    tl_layout *ours = NULL, *theirs = NULL;
    nx_status status = select_blocks(local, &ours)
                           ?: select_blocks(remote, &theirs)
                                  ?: pair_up(agent, operation, ours, theirs, &made);
    tl_layout_release(ours);
    tl_layout_release(theirs);
    if (!status)
        *request = made;
    return status;
}

nx_status nx_request_create(nx_agent *agent, nx_operation operation, const nx_descs *local,
                            const nx_descs *remote, const char *owner, nx_backends backends,
                            nx_request *request)
{
    nx_list ours = {0}, theirs = {0};
    nx_status status = nx_list_prepare(agent, "", local, backends, &ours)
                           ?: nx_list_prepare(agent, owner, remote, backends, &theirs)
                                  ?: check_lists(agent, operation, &ours, &theirs);
    nx_request made = {.store = theirs.store ?: ours.store, .unmerged = local->count};
    if (!status && !(status = pair_up(agent, operation, ours.layout, theirs.layout, &made)))
        *request = made;
    nx_list_release(&ours);
    nx_list_release(&theirs);
    return status;
}

nx_status nx_request_set_notification(nx_request *request, const nx_text *message)
{
    if (!request->transfer)
        return refuse_released("request");
    if (!message && !request->has_notification)
        return NX_SUCCESS;
    TRY(outcome(tl_transfer_set_notification(
        request->transfer, message ? message->bytes ?: "" : NULL, message ? message->size : 0)));
    request->has_notification = message;
    return NX_SUCCESS;
}

/* NIXL's clients order transfers with their GPU streams themselves. */
nx_status nx_request_post(nx_request *request)
{
    if (!request->transfer)
        return refuse_released("request");
    return outcome(tl_transfer_post(request->transfer)) ?: NX_IN_PROG;
}

static __attribute__((cold)) nx_status status_after_failure(nx_request *request, tl_status cause)
{
    nx_status status = outcome(cause);
    tl_transfer_info info;
    if (!tl_transfer_describe(request->transfer, &info, sizeof info) &&
        info.status == TL_ERR_INVALID && !info.posted_at)
        return NX_ERR_NOT_POSTED;
    if (request->store)
        return NX_ERR_BACKEND;
    return request->peer && peer_forget_if_lost(request->peer) ? NX_ERR_REMOTE_DISCONNECT : status;
}

nx_status nx_request_status(nx_request *request)
{
    if (!request->transfer)
        return refuse_released("request");
    tl_status status = tl_transfer_wait(request->transfer, 0);
    if (status < 0)
        return status_after_failure(request, status);
    return status == TL_PENDING ? NX_IN_PROG : NX_SUCCESS;
}

nx_status nx_request_telemetry(nx_agent *agent, nx_request *request, nx_telemetry *telemetry)
{
    /* vLLM's object tier asks after each transfer, unguarded, without turning telemetry on. */
    if (!agent->has_telemetry && !request->store)
        return REFUSE(NX_ERR_NO_TELEMETRY, "the agent does not capture telemetry");
    nx_status status = nx_request_status(request);
    if (status < 0)
        return status;
    tl_transfer_info info;
    TRY(outcome(tl_transfer_describe(request->transfer, &info, sizeof info)));
    int64_t duration = info.duration ?: clock_now() - info.posted_at;
    *telemetry = (nx_telemetry){info.posted_at, MAX(info.post_duration, MICROSECOND),
                                MAX(duration, MICROSECOND), info.bytes,
                                request->unmerged ?: tl_transfer_segments(request->transfer)};
    return status;
}

void nx_request_release(nx_request *request)
{
    tl_transfer_release(request->transfer);
    *request = (nx_request){0};
}
