/* The metadata of two incarnations of one name may arrive in any order, and their hosts' clocks may
 * disagree. So the one that seems to have started later wins unless it does not answer and the
 * other does. Nothing is remembered of a loser, which can therefore always come back.
 */
#include "net/peers.h"

#include "net/session.h"

/* A dead process on a live host is refused within a round trip. Silence proves nothing. */
#define PROBE_TIME SECOND

static struct session *session_to(const tl_peer *peer)
{
    return CONTAINER_OF(peer->endpoint, struct session, endpoint);
}

/* ---- The table ---- */

static void detach(tl_peer *peer)
{
    session_drop(session_to(peer));
    peer->dispatcher->remembered_regions -= region_table_count(&peer->loaded);
    peer_detach(peer);
}

/* Takes a current peer out of the table. If it was `replaced`, its transfers fail. */
static void forget(tl_peer *peer, bool replaced)
{
    HASH_DEL(peer->dispatcher->peers, peer);
    if (replaced)
        session_fail(session_to(peer), TL_ERR_STALE, "it has restarted");
    detach(peer);
    peer->state = replaced ? PEER_REPLACED : PEER_REMOVED;
    tl_peer_release(peer);
}

static tl_status gone_error(const tl_peer *peer)
{
    if (peer->state == PEER_REPLACED)
        return FAIL(TL_ERR_STALE, "peer '%s' has restarted; use handles made from its new metadata",
                    peer->name);
    return FAIL(TL_ERR_NOT_FOUND, "peer '%s' was removed; add it again and make new handles",
                peer->name);
}

static void describe(const tl_peer *peer, tl_peer_info *info)
{
    const struct session *session = session_to(peer);
    info->state = session->state;
    memcpy(info->explanation, session->explanation, sizeof info->explanation);
    if (session->state != TL_PEER_CONNECTED)
        return;
    for (struct protocol *at = session->net->protocols; at && !info->transport; at = at->next)
        info->transport = at->ops->transport_name ? at->ops->transport_name(at, session) : NULL;
    info->transport = info->transport ?: session->transport->name;
    paths_format(&session->paths, info->address, sizeof info->address);
}

static void remove_peer(tl_peer *peer)
{
    forget(peer, false);
}

static tl_peer *make_peer(struct net *net, const struct contact *contact)
{
    static const struct peer_ops ops = {true, true, gone_error, describe, remove_peer};
    struct session *session = session_hold(net, contact);
    tl_peer *peer =
        session ? peer_new(net->dispatcher, &ops, &session->endpoint, contact->name) : NULL;
    if (peer)
        memcpy(peer->incarnation, contact->identity.incarnation, sizeof peer->incarnation);
    else if (session)
        session_drop(session);
    return peer;
}

/* Makes a peer that the table owns. Unless it is listed, no name finds it. */
static tl_status insert(struct net *net, struct metadata *metadata, bool is_listed,
                        tl_peer **result)
{
    tl_peer *peer = make_peer(net, &metadata->contact);
    if (!peer)
        return FAIL_NO_MEMORY("a peer");
    peer->unlisted_key[1] = (uintptr_t)peer;
    const void *key = is_listed ? (void *)peer->name : peer->unlisted_key;
    size_t key_size = is_listed ? strlen(peer->name) : sizeof peer->unlisted_key;
    tl_status status = peer_merge_regions(peer, metadata);
    if (!status)
        HASH_ADD_KEYPTR(hh, net->dispatcher->peers, key, key_size, peer);
    if (!HASH_ADDED(peer, hh)) {
        detach(peer);
        tl_peer_release(peer);
        return status ?: FAIL_NO_MEMORY("a peer");
    }
    *result = peer;
    return TL_OK;
}

tl_status peers_add_self(struct net *net)
{
    tl_peer *self = net->dispatcher->self = make_peer(net, &net->contact);
    if (!self)
        return FAIL_NO_MEMORY("an agent");
    self->regions = &net->registry->regions;
    return TL_OK;
}

void peers_remove_all(struct net *net)
{
    tl_peer *peer, *next;
    HASH_ITER (hh, net->dispatcher->peers, peer, next)
        forget(peer, false);
    if (net->dispatcher->self)
        detach(net->dispatcher->self);
}

tl_status peers_find(struct net *net, const char *name, tl_peer **result)
{
    tl_status status = context_enter(net->context);
    if (status)
        return status;
    tl_peer *peer;
    HASH_FIND_STR(net->dispatcher->peers, name, peer);
    if (peer)
        *result = peer_hold(peer);
    context_unlock(net->context);
    return peer ? TL_OK : FAIL(TL_ERR_NOT_FOUND, "no metadata is loaded for '%s'", name);
}

/* ---- Loading metadata ---- */

static bool same_incarnation(const struct contact *a, const struct contact *b)
{
    return !memcmp(a->identity.incarnation, b->identity.incarnation, TL_INCARNATION_SIZE);
}

static tl_status check_token(const tl_peer *peer, const struct contact *contact)
{
    const struct identity *known = &session_to(peer)->contact.identity;
    if (memcmp(known, &contact->identity, sizeof *known) != 0)
        return FAIL(TL_ERR_DENIED, "this metadata for '%s' has a wrong token", peer->name);
    return TL_OK;
}

static tl_status refresh(tl_peer *peer, struct metadata *metadata)
{
    tl_status status = check_token(peer, &metadata->contact);
    if (!status)
        session_renew(session_to(peer));
    return status || peer_is_self(peer) ? status : peer_merge_regions(peer, metadata);
}

/* Makes a round trip: TL_OK, TL_PENDING after silence, or why it failed. Drops the lock. */
static tl_status ping(tl_peer *peer)
{
    struct context *context = peer->context;
    context_unlock(context);
    tl_status status = peer_round_trip(peer, MIN(PROBE_TIME, context->options.stall_timeout / 2));
    context_lock(context);
    return status == TL_ERR_NO_MEMORY ? TL_PENDING : status;
}

/* Pings over a link of its own, whose failure touches nothing else. */
static tl_status probe(struct net *net, const struct contact *contact)
{
    tl_peer *peer;
    if (insert(net, &(struct metadata){*contact}, false, &peer))
        return TL_PENDING;
    tl_status status = ping(peer_hold(peer));
    if (peer->state == PEER_CURRENT)
        forget(peer, false);
    tl_peer_release(peer);
    return status;
}

/* Whether the newcomer is to replace the known incarnation. Drops the lock. */
static bool takes_name(struct net *net, const struct contact *newcomer, tl_peer *known)
{
    bool was_lost = session_to(known)->state == TL_PEER_LOST;
    bool seems_later = newcomer->started_at >= session_to(known)->contact.started_at;
    /* Usually the one that seems later answers, or the one that seems earlier does not. */
    if ((probe(net, newcomer) == TL_OK) == seems_later || known->state != PEER_CURRENT)
        return seems_later;
    /* A link that is up needs no descriptor. */
    struct session *session = session_to(known);
    tl_status status =
        session->state == TL_PEER_CONNECTED ? ping(known) : probe(net, &session->contact);
    return seems_later ? status != TL_OK : status < 0 || (status && was_lost);
}

static tl_peer *holder_of_name(struct net *net, const struct contact *contact)
{
    tl_peer *known = net->dispatcher->self;
    if (!same_incarnation(&net->contact, contact))
        HASH_FIND_STR(net->dispatcher->peers, contact->name, known);
    return known;
}

/* TL_PENDING if the name has changed hands meanwhile. Drops the lock. */
static tl_status replace(tl_peer *known, struct metadata *metadata, tl_peer **result)
{
    struct net *net = session_to(known)->net;
    peer_hold(known);
    bool wins = takes_name(net, &metadata->contact, known);
    tl_status status;
    if (net->context->state != CONTEXT_OPEN)
        status = context_closed_error(net->context);
    else if (known->state != PEER_CURRENT)
        status = TL_PENDING;
    else if (!wins)
        status =
            FAIL(TL_ERR_STALE,
                 metadata->contact.started_at < session_to(known)->contact.started_at
                     ? "this metadata is from before '%s' restarted"
                     : "this metadata is of a '%s' that cannot be reached, and the one that is "
                       "loaded still answers",
                 known->name);
    else if (!(status = insert(net, metadata, true, result)))
        forget(known, true);
    tl_peer_release(known);
    return status;
}

static tl_status load(struct net *net, struct metadata *metadata, tl_peer **result)
{
    tl_peer *known = *result = holder_of_name(net, &metadata->contact);
    if (known && same_incarnation(&session_to(known)->contact, &metadata->contact))
        return refresh(known, metadata);
    if (known)
        return replace(known, metadata, result);
    if (HASH_COUNT(net->dispatcher->peers) >= TL_MAX_PEERS)
        return FAIL(TL_ERR_LIMIT, "agent '%s' has %d peers, the most that it may; remove some",
                    net->context->name, TL_MAX_PEERS);
    return insert(net, metadata, true, result);
}

tl_status peers_add(struct net *net, const void *bytes, size_t size, tl_peer **result)
{
    struct metadata metadata;
    tl_status status = metadata_parse(&metadata, bytes, size) ?: context_enter(net->context);
    if (!status) {
        tl_peer *peer;
        while ((status = load(net, &metadata, &peer)) == TL_PENDING)
            continue;
        if (!status && result)
            *result = peer_hold(peer);
        context_unlock(net->context);
    }
    metadata_free(&metadata);
    return status;
}

tl_status peers_add_unlisted(struct net *net, const void *bytes, size_t size, tl_peer **result)
{
    struct metadata metadata;
    tl_status status = metadata_parse(&metadata, bytes, size) ?: context_enter(net->context);
    if (!status) {
        if (!(status = insert(net, &metadata, false, result)))
            session_to(peer_hold(*result))->is_watched = true;
        context_unlock(net->context);
    }
    metadata_free(&metadata);
    return status;
}

tl_status peers_withdraw(struct net *net, const void *bytes, size_t size)
{
    struct metadata metadata;
    tl_status status = metadata_parse(&metadata, bytes, size) ?: context_enter(net->context);
    if (!status) {
        tl_peer *peer;
        HASH_FIND_STR(net->dispatcher->peers, metadata.contact.name, peer);
        if (peer && same_incarnation(&session_to(peer)->contact, &metadata.contact) &&
            !(status = check_token(peer, &metadata.contact)))
            forget(peer, false);
        context_unlock(net->context);
    }
    metadata_free(&metadata);
    return status;
}
