#include "transfer/peer.h"

#include "exec/store/store.h"
#include "net/session.h"
#include "region/metadata.h"

#include <stdio.h>

tl_peer *peer_hold(tl_peer *peer)
{
    atomic_fetch_add_explicit(&peer->references, 1, memory_order_relaxed);
    return peer;
}

void tl_peer_release(tl_peer *peer)
{
    if (!peer || atomic_fetch_sub_explicit(&peer->references, 1, memory_order_acq_rel) > 1)
        return;
    tl_agent *agent = peer->agent;
    free(peer);
    agent_drop(agent);
}

tl_status peer_check(const tl_peer *peer)
{
    if (peer->state == PEER_CURRENT)
        return TL_OK;
    if (peer->is_store)
        return FAIL(TL_ERR_CLOSED, "store '%s' is closed", peer->name);
    if (peer->state == PEER_REPLACED)
        return FAIL(TL_ERR_STALE, "peer '%s' has restarted; use handles made from its new metadata",
                    peer->name);
    return FAIL(TL_ERR_NOT_FOUND, "peer '%s' was removed; add it again and make new handles",
                peer->name);
}

tl_status peer_enter(tl_peer *peer)
{
    tl_status status = agent_enter(peer->agent);
    if (!status && (status = peer_check(peer)))
        agent_unlock(peer->agent);
    return status;
}

static tl_peer *peer_new(tl_agent *agent, const struct contact *contact)
{
    tl_peer *peer = calloc(1, sizeof *peer);
    if (!peer || !(peer->session = session_hold(agent, contact))) {
        free(peer);
        return NULL;
    }
    agent_hold(agent);
    peer->references = 1;
    peer->agent = agent;
    peer->regions = &peer->loaded;
    peer->loaded.seed = agent->regions.seed;
    memcpy(peer->name, contact->name, sizeof peer->name);
    return peer;
}

tl_status peer_create_self(tl_agent *agent)
{
    agent->self = peer_new(agent, &agent->contact);
    if (!agent->self)
        return FAIL_NO_MEMORY("an agent");
    agent->self->regions = &agent->regions;
    return TL_OK;
}

static void detach(tl_peer *peer)
{
    session_drop(peer->session);
    peer->session = NULL;
    peer->state = PEER_REMOVED;
    if (!peer->is_store)
        peer->agent->remembered_regions -= region_table_count(&peer->loaded);
    region_table_free(&peer->loaded);
    heard_gaps_clear(&peer->gaps);
}

tl_peer *peer_create_for_store(tl_agent *agent, struct store *store, const char *name)
{
    tl_peer *peer = peer_new(agent, &agent->contact);
    if (peer) {
        peer->is_store = true;
        peer->store = store;
        snprintf(peer->name, sizeof peer->name, "%s", name);
    }
    return peer;
}

void peer_end_store(tl_peer *peer)
{
    peer->store = NULL;
    detach(peer);
    tl_peer_release(peer);
}

void peer_forget(tl_peer *peer, bool replaced)
{
    HASH_DEL(peer->agent->peers, peer);
    if (replaced)
        session_fail(peer->session, TL_ERR_STALE, "it has restarted");
    detach(peer);
    peer->state = replaced ? PEER_REPLACED : PEER_REMOVED;
    tl_peer_release(peer);
}

void peers_remove_all(tl_agent *agent)
{
    tl_peer *peer, *next;
    HASH_ITER (hh, agent->peers, peer, next)
        peer_forget(peer, false);
    if (agent->self)
        detach(agent->self);
}

tl_status peer_insert(tl_agent *agent, struct metadata *metadata, bool is_listed, tl_peer **result)
{
    tl_peer *peer = peer_new(agent, &metadata->contact);
    if (!peer)
        return FAIL_NO_MEMORY("a peer");
    peer->unlisted_key[1] = (uintptr_t)peer;
    const void *key = is_listed ? (void *)peer->name : peer->unlisted_key;
    size_t key_size = is_listed ? strlen(peer->name) : sizeof peer->unlisted_key;
    tl_status status = peer_merge_regions(peer, metadata);
    if (!status)
        HASH_ADD_KEYPTR(hh, agent->peers, key, key_size, peer);
    if (!HASH_ADDED(peer, hh)) {
        detach(peer);
        tl_peer_release(peer);
        return status ?: FAIL_NO_MEMORY("a peer");
    }
    *result = peer;
    return TL_OK;
}

tl_status tl_peer_find(tl_agent *agent, const char *name, tl_peer **result)
{
    REQUIRE(agent && name && result);
    tl_status status = agent_enter(agent);
    if (status)
        return status;
    tl_peer *peer;
    HASH_FIND_STR(agent->peers, name, peer);
    if (peer)
        *result = peer_hold(peer);
    agent_unlock(agent);
    return peer ? TL_OK : FAIL(TL_ERR_NOT_FOUND, "no metadata is loaded for '%s'", name);
}

tl_status tl_peer_remove(tl_peer *peer)
{
    REQUIRE(peer);
    if (peer_is_self(peer))
        return FAIL(TL_ERR_INVALID, "agent '%s' cannot remove itself", peer->name);
    tl_agent *agent = peer->agent;
    tl_status status = agent_enter(agent);
    if (status)
        return status;
    if (peer->state == PEER_CURRENT && peer->is_store)
        store_close(peer->store);
    else if (peer->state == PEER_CURRENT)
        peer_forget(peer, false);
    agent_unlock(agent);
    return TL_OK;
}

const char *tl_peer_name(const tl_peer *peer)
{
    return peer ? peer->name : NULL;
}

tl_status tl_peer_describe(tl_peer *peer, tl_peer_info *result, size_t result_size)
{
    REQUIRE(peer && result);
    tl_status status = agent_enter(peer->agent);
    if (status)
        return status;
    tl_peer_info info = {.state = TL_PEER_REMOVED};
    const struct session *session = peer->session;
    if (peer->store) {
        info.state = TL_PEER_CONNECTED;
        info.transport = peer->store->kind;
        memcpy(info.explanation, peer->store->traits.detail, sizeof info.explanation);
    } else if (session) {
        info.state = session->state;
        if (session->state == TL_PEER_CONNECTED)
            info.transport = rdma_link_name(session->rdma) ?: session->transport->name;
        if (info.transport)
            paths_format(&session->paths, info.address, sizeof info.address);
        memcpy(info.explanation, session->explanation, sizeof info.explanation);
    }
    agent_unlock(peer->agent);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}
