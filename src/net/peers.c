/* Loading metadata, and deciding which of two incarnations keeps a name.
 *
 * Their metadata may arrive in any order, and their hosts' clocks may disagree. So the one that
 * seems to have started later wins unless it does not answer and the other does. Nothing is
 * remembered of a loser, which can therefore always come back.
 */
#include "net/session.h"
#include "region/metadata.h"

/* A dead process on a live host is refused within a round trip. Silence proves nothing. */
#define PROBE_TIME SECOND

static bool same_incarnation(const struct contact *a, const struct contact *b)
{
    return !memcmp(a->identity.incarnation, b->identity.incarnation, TL_INCARNATION_SIZE);
}

static tl_status check_token(const tl_peer *peer, const struct contact *contact)
{
    const struct identity *known = &peer->session->contact.identity;
    if (memcmp(known, &contact->identity, sizeof *known) != 0)
        return FAIL(TL_ERR_DENIED, "this metadata for '%s' has a wrong token", peer->name);
    return TL_OK;
}

static tl_status refresh(tl_peer *peer, struct metadata *metadata)
{
    tl_status status = check_token(peer, &metadata->contact);
    if (!status)
        session_renew(peer->session);
    return status || peer_is_self(peer) ? status : peer_merge_regions(peer, metadata);
}

/* Makes a round trip: TL_OK, TL_PENDING after silence, or why it failed. Drops the lock. */
static tl_status ping(tl_peer *peer)
{
    tl_agent *agent = peer->agent;
    agent_unlock(agent);
    tl_transfer *empty = NULL;
    tl_status status =
        transfer_create_empty(peer, &empty) || tl_transfer_post(empty)
            ? TL_PENDING
            : tl_transfer_wait(empty, MIN(PROBE_TIME, agent->options.stall_timeout / 2));
    tl_transfer_release(empty);
    agent_lock(agent);
    return status;
}

/* The same over a link of its own, whose failure touches nothing else. */
static tl_status probe(tl_agent *agent, const struct contact *contact)
{
    tl_peer *peer;
    if (peer_insert(agent, &(struct metadata){*contact}, false, &peer))
        return TL_PENDING;
    tl_status status = ping(peer_hold(peer));
    if (peer->state == PEER_CURRENT)
        peer_forget(peer, false);
    tl_peer_release(peer);
    return status;
}

/* Whether the newcomer is to replace the known incarnation. Drops the lock. */
static bool takes_name(const struct contact *newcomer, tl_peer *known)
{
    const struct contact contact = known->session->contact;
    bool was_lost = known->session->state == TL_PEER_LOST;
    bool seems_later = newcomer->started_at >= contact.started_at;
    /* Usually the one that seems later answers, or the one that seems earlier does not. */
    if ((probe(known->agent, newcomer) == TL_OK) == seems_later)
        return seems_later;
    /* A link that is up needs no descriptor. */
    tl_status status = known->state == PEER_CURRENT && known->session->state == TL_PEER_CONNECTED
                           ? ping(known)
                           : probe(known->agent, &contact);
    return seems_later ? status != TL_OK : status < 0 || (status && was_lost);
}

static tl_peer *holder_of_name(tl_agent *agent, const struct contact *contact)
{
    tl_peer *known = agent->self;
    if (!same_incarnation(&agent->contact, contact))
        HASH_FIND_STR(agent->peers, contact->name, known);
    return known;
}

/* TL_PENDING if the name has changed hands meanwhile. Drops the lock. */
static tl_status replace(tl_peer *known, struct metadata *metadata, tl_peer **result)
{
    tl_agent *agent = known->agent;
    peer_hold(known);
    bool wins = takes_name(&metadata->contact, known);
    tl_status status;
    if (agent->state != AGENT_OPEN)
        status = agent_closed_error(agent);
    else if (known->state != PEER_CURRENT)
        status = TL_PENDING;
    else if (!wins)
        status =
            FAIL(TL_ERR_STALE,
                 metadata->contact.started_at < known->session->contact.started_at
                     ? "this metadata is from before '%s' restarted"
                     : "this metadata is of a '%s' that cannot be reached, and the one that is "
                       "loaded still answers",
                 known->name);
    else if (!(status = peer_insert(agent, metadata, true, result)))
        peer_forget(known, true);
    tl_peer_release(known);
    return status;
}

static tl_status load(tl_agent *agent, struct metadata *metadata, tl_peer **result)
{
    tl_peer *known = *result = holder_of_name(agent, &metadata->contact);
    if (known && same_incarnation(&known->session->contact, &metadata->contact))
        return refresh(known, metadata);
    if (known)
        return replace(known, metadata, result);
    if (HASH_COUNT(agent->peers) >= TL_MAX_PEERS)
        return FAIL(TL_ERR_LIMIT, "agent '%s' has %d peers, the most that it may; remove some",
                    agent->contact.name, TL_MAX_PEERS);
    return peer_insert(agent, metadata, true, result);
}

tl_status peer_add(tl_agent *agent, const void *bytes, size_t size, tl_peer **result)
{
    struct metadata metadata;
    tl_status status = metadata_parse(&metadata, bytes, size) ?: agent_enter(agent);
    if (!status) {
        tl_peer *peer;
        while ((status = load(agent, &metadata, &peer)) == TL_PENDING)
            continue;
        if (!status && result)
            *result = peer_hold(peer);
        agent_unlock(agent);
    }
    metadata_free(&metadata);
    return status;
}

tl_status peer_add_unlisted(tl_agent *agent, const void *bytes, size_t size, tl_peer **result)
{
    struct metadata metadata;
    tl_status status = metadata_parse(&metadata, bytes, size) ?: agent_enter(agent);
    if (!status) {
        if (!(status = peer_insert(agent, &metadata, false, result)))
            peer_hold(*result)->session->is_watched = true;
        agent_unlock(agent);
    }
    metadata_free(&metadata);
    return status;
}

tl_status tl_peer_add(tl_agent *agent, const void *bytes, size_t size, tl_peer **result)
{
    REQUIRE(agent && result);
    REQUIRE(bytes || !size);
    return peer_add(agent, bytes, size, result);
}

tl_status peer_withdraw(tl_agent *agent, const void *bytes, size_t size)
{
    struct metadata metadata;
    tl_status status = metadata_parse(&metadata, bytes, size) ?: agent_enter(agent);
    if (!status) {
        tl_peer *peer;
        HASH_FIND_STR(agent->peers, metadata.contact.name, peer);
        if (peer && same_incarnation(&peer->session->contact, &metadata.contact) &&
            !(status = check_token(peer, &metadata.contact)))
            peer_forget(peer, false);
        agent_unlock(agent);
    }
    metadata_free(&metadata);
    return status;
}
