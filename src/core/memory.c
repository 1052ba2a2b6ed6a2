/* Registering the agent's own memory, and looking up anyone's regions. */
#include "core/access.h"
#include "core/lane.h"
#include "core/peer.h"
#include "memory/host/shareable.h"
#include "platform/text.h"

#include <errno.h>
#include <stdio.h>
#include <sys/mman.h>
#include <unistd.h>

/* Without this check, a wrong address would be found by a peer's transfer, as a crash. */
static tl_status check_mapped(void *address, size_t size)
{
    uintptr_t start = (uintptr_t)address, lead = start % (uintptr_t)sysconf(_SC_PAGESIZE);
    if (size && (size > (uintptr_t)INTPTR_MAX || size > UINTPTR_MAX - start ||
                 (msync((void *)(start - lead), size + lead, MS_ASYNC) && errno == ENOMEM)))
        return FAIL(TL_ERR_RANGE, "cannot register %zu bytes at %p: they are not all mapped", size,
                    address);
    return TL_OK;
}

/* The same for rights. A GPU's addresses are mapped with none, and a file's often without writing.
 * Only the two ends are tried, because touching every page would commit them all. */
static tl_status check_rights(const char *start, size_t size, bool is_writable)
{
    if (!size)
        return TL_OK;
    const char *last = start + size - 1;
    if (system_can_touch(start, is_writable) && system_can_touch(last, is_writable))
        return TL_OK;
    bool is_readable = system_can_touch(start, false) && system_can_touch(last, false);
    return FAIL(TL_ERR_DENIED, "cannot register %zu bytes at %p: %s", size, (const void *)start,
                is_readable ? "this process cannot write them; register them read-only"
                            : "this process cannot read them; only host memory will do");
}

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

tl_status tl_register(tl_agent *agent, void *address, size_t size, uint32_t flags, const char *name,
                      tl_region_id *id)
{
    REQUIRE(agent && id);
    if (flags & ~(uint32_t)TL_REGION_READ_ONLY)
        return FAIL(TL_ERR_INVALID, "%#x is not a set of flags for registering", flags);
    name = name ? name : "";
    if (*name && !text_is_name(name, strlen(name)))
        return FAIL(TL_ERR_INVALID, "a region's name is up to %d bytes, with no control characters",
                    TL_MAX_NAME);
    uint64_t key = 0;
    tl_status status = check_mapped(address, size);
    if (!status)
        status = check_rights(address, size, !(flags & TL_REGION_READ_ONLY));
    if (!status)
        status = region_draw_key(&key);
    if (status)
        return status;
    struct region *region = region_new(key, (uintptr_t)address, size, flags, name, strlen(name));
    if (!region)
        return FAIL_NO_MEMORY("a region");
    status = agent_enter(agent);
    if (!status) {
        status = add_region(agent, region);
        agent_unlock(agent);
    }
    if (status)
        free(region);
    else
        *id = key;
    return status;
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
