/* Registering the agent's own memory, and looking up anyone's regions. */
#include "core/access.h"
#include "core/lane.h"
#include "core/peer.h"
#include "memory/host/shareable.h"
#include "platform/mappings.h"
#include "platform/text.h"

#include <stdio.h>

static tl_status add_region(tl_agent *agent, struct region *region)
{
    if (region_table_count(&agent->regions) >= TL_MAX_REGIONS)
        return FAIL(TL_ERR_LIMIT, "an agent holds at most %d regions; register larger ones",
                    TL_MAX_REGIONS);
    if (*region->name && region_by_name(&agent->regions, region->name))
        return FAIL(TL_ERR_INVALID, "region '%s' is registered already", region->name);
    if (!region_table_add(&agent->regions, region))
        return FAIL_NO_MEMORY("the region table");
    region->allocation = shareable_hold(region->address, region->size, &region->loan);
    if (region->allocation) {
        region->flags |= TL_REGION_SHAREABLE;
        region->loan.id = ++agent->last_loan;
    }
    agent->snapshot++;
    return TL_OK;
}

static void remove_region(tl_agent *agent, struct region *region)
{
    region_table_remove(&agent->regions, region);
    agent->snapshot++;
    if (region->allocation)
        lanes_recall(agent, region->loan.id);
    access_revoke_region(agent, region);
    access_await_region(agent, region->key);
    shareable_drop(region->allocation);
    free(region);
}

static tl_status register_ranges(tl_agent *agent, const uint64_t *addresses, const uint64_t *sizes,
                                 size_t count, uint32_t flags, const char *name, tl_region_id *ids)
{
    if (flags & ~(uint32_t)TL_REGION_READ_ONLY)
        return FAIL(TL_ERR_INVALID, "%#x is not a set of flags for registering", flags);
    tl_status status = mappings_check(addresses, sizes, count, !(flags & TL_REGION_READ_ONLY));
    if (!status)
        status = region_draw_keys(ids, count);
    if (!status)
        status = agent_enter(agent);
    if (status)
        return status;
    size_t added = 0;
    for (; added < count; added++) {
        struct region *region =
            region_new(ids[added], addresses[added], sizes[added], flags, name, strlen(name));
        status = region ? add_region(agent, region) : FAIL_NO_MEMORY("a region");
        if (status) {
            free(region);
            break;
        }
    }
    while (status && added)
        remove_region(agent, region_by_key(&agent->regions, ids[--added]));
    agent_unlock(agent);
    return status;
}

tl_status tl_register(tl_agent *agent, void *address, size_t size, uint32_t flags, const char *name,
                      tl_region_id *id)
{
    REQUIRE(agent && id);
    name = name ? name : "";
    if (*name && !text_is_name(name, strlen(name)))
        return FAIL(TL_ERR_INVALID, "a region's name is up to %d bytes, with no control characters",
                    TL_MAX_NAME);
    tl_region_id key;
    tl_status status = register_ranges(agent, &(uint64_t){(uintptr_t)address}, &(uint64_t){size}, 1,
                                       flags, name, &key);
    if (!status)
        *id = key;
    return status;
}

tl_status tl_register_many(tl_agent *agent, const uint64_t *addresses, const uint64_t *sizes,
                           size_t count, uint32_t flags, tl_region_id *ids)
{
    REQUIRE(agent);
    REQUIRE((addresses && sizes && ids) || !count);
    return register_ranges(agent, addresses, sizes, count, flags, "", ids);
}

tl_status tl_deregister(tl_agent *agent, tl_region_id id)
{
    REQUIRE(agent);
    tl_status status = agent_enter(agent);
    if (status) {
        /* Another thread may still be closing it, and the caller is about to reuse the memory. */
        tl_agent_close(agent);
        return agent_closed_error(agent);
    }
    struct region *region = region_by_key(&agent->regions, id);
    if (region)
        remove_region(agent, region);
    else
        access_await_region(agent, id); /* another thread may be half-way through the same call */
    agent_unlock(agent);
    return region ? TL_OK : FAIL(TL_ERR_NOT_FOUND, "that region is not registered");
}

void agent_deregister_all(tl_agent *agent)
{
    while (agent->regions.by_key)
        remove_region(agent, agent->regions.by_key);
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
    agent_unlock(owner->agent);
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
    *count = region_table_count(owner->regions);
    const struct region *region = owner->regions->by_key;
    for (size_t i = 0; i < capacity && region; i++, region = region->by_key.next)
        describe(region, (char *)infos + i * info_size, info_size);
    agent_unlock(owner->agent);
    return TL_OK;
}
