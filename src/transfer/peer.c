#include "transfer/peer.h"

#include <stdio.h>

static void destroy(struct owner *owner)
{
    tl_peer *peer = CONTAINER_OF(owner, tl_peer, owner);
    struct context *context = peer->context;
    free(peer);
    context_drop(context);
}

tl_peer *peer_new(struct dispatcher *dispatcher, const struct peer_ops *ops,
                  struct endpoint *endpoint, const char *name)
{
    tl_peer *peer = malloc(sizeof *peer);
    if (!peer)
        return NULL;
    *peer = (tl_peer){.owner = {1, destroy, peer->name},
                      .ops = ops,
                      .context = dispatcher->context,
                      .registry = dispatcher->registry,
                      .dispatcher = dispatcher,
                      .endpoint = endpoint,
                      .regions = &peer->loaded,
                      .loaded.seed = dispatcher->registry->regions.seed};
    snprintf(peer->name, sizeof peer->name, "%s", name);
    context_hold(peer->context);
    return peer;
}

void peer_detach(tl_peer *peer)
{
    peer->endpoint = NULL;
    peer->state = PEER_REMOVED;
    region_table_free(&peer->loaded);
    heard_gaps_clear(&peer->gaps);
}

void tl_peer_release(tl_peer *peer)
{
    if (peer)
        owner_release(&peer->owner);
}

tl_status peer_check(const tl_peer *peer)
{
    return peer->state == PEER_CURRENT ? TL_OK : peer->ops->gone_error(peer);
}

tl_status peer_enter(tl_peer *peer)
{
    tl_status status = context_enter(peer->context);
    if (!status && (status = peer_check(peer)))
        context_unlock(peer->context);
    return status;
}

tl_status tl_peer_remove(tl_peer *peer)
{
    REQUIRE(peer);
    if (peer_is_self(peer))
        return FAIL(TL_ERR_INVALID, "agent '%s' cannot remove itself", peer->name);
    struct context *context = peer->context;
    tl_status status = context_enter(context);
    if (status)
        return status;
    if (peer->state == PEER_CURRENT)
        peer->ops->remove(peer);
    context_unlock(context);
    return TL_OK;
}

const char *tl_peer_name(const tl_peer *peer)
{
    return peer ? peer->name : NULL;
}

tl_peer *tl_layout_owner(const tl_layout *layout)
{
    return layout ? layout_peer(layout) : NULL;
}

tl_status tl_peer_describe(tl_peer *peer, tl_peer_info *result, size_t result_size)
{
    REQUIRE(peer && result);
    tl_status status = context_enter(peer->context);
    if (status)
        return status;
    tl_peer_info info = {.state = TL_PEER_REMOVED};
    if (peer->endpoint)
        peer->ops->describe(peer, &info);
    context_unlock(peer->context);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}

static void describe(const struct region *region, void *result, size_t result_size)
{
    tl_region_info info = {region->key, region->address, region->size, region->flags, ""};
    snprintf(info.name, sizeof info.name, "%s", region->name);
    copy_out(result, result_size, &info, sizeof info);
}

tl_status tl_region_find(tl_peer *owner, const char *name, tl_region_info *info, size_t info_size)
{
    REQUIRE(owner && name && info);
    tl_status status = peer_enter(owner);
    if (status)
        return status;
    const struct region *region = region_by_name(owner->regions, name);
    if (region)
        describe(region, info, info_size);
    context_unlock(owner->context);
    return region ? TL_OK
                  : FAIL(TL_ERR_NOT_FOUND, "'%s' has no region '%s'%s", owner->name, name,
                         peer_is_self(owner) ? "" : " in the metadata that is loaded");
}

tl_status tl_region_list(tl_peer *owner, tl_region_info *infos, size_t info_size, size_t capacity,
                         size_t *count)
{
    REQUIRE(owner && count);
    REQUIRE(infos || !capacity);
    tl_status status = peer_enter(owner);
    if (status)
        return status;
    *count = 0;
    for (const struct region *region = owner->regions->by_key; region;
         region = region->by_key.next) {
        if (!region->is_unlisted && (*count)++ < capacity)
            describe(region, (char *)infos + (*count - 1) * info_size, info_size);
    }
    context_unlock(owner->context);
    return TL_OK;
}
