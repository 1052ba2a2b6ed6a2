#include "region/registry.h"

#include "region/access.h"
#include "region/gaps.h"

static tl_status add(struct registry *registry, struct region *region)
{
    if (*region->name && region_by_name(&registry->regions, region->name))
        return FAIL(TL_ERR_INVALID, "region '%s' is registered already", region->name);
    if (!region_table_add(&registry->regions, region))
        return FAIL_NO_MEMORY("the region table");
    gaps_region_added(&registry->gap_ends, region);
    region->loan.id = region->flags & TL_REGION_SHAREABLE ? ++registry->last_loan : 0;
    registry->snapshot++;
    return TL_OK;
}

static void take_out(struct registry *registry, struct region *region)
{
    gaps_region_removed(&registry->gap_ends, region);
    region_table_remove(&registry->regions, region);
    registry->snapshot++;
}

tl_status registry_add(struct registry *registry, struct region **regions, size_t count)
{
    ASSERT_LOCKED(&registry->context->progress);
    tl_status status = TL_OK;
    size_t added = 0;
    while (added < count && !status)
        added += !(status = add(registry, regions[added]));
    /* The lock has been held throughout, so nobody has seen these regions. */
    while (status && added)
        take_out(registry, regions[--added]);
    for (struct region_observer *at = registry->observers; at; at = at->next) {
        for (size_t i = 0; i < added && at->added; i++)
            at->added(at, regions[i]);
    }
    return status;
}

struct removal {
    const struct registry *registry;
    uint64_t key;
};

static bool is_drained(void *argument)
{
    const struct removal *removal = argument;
    for (const struct region_observer *at = removal->registry->observers; at; at = at->next) {
        if (at->is_drained && !at->is_drained(at, removal->key))
            return false;
    }
    return !accesses_use_region(removal->registry, removal->key);
}

struct region *registry_remove(struct registry *registry, uint64_t key)
{
    struct region *region = region_by_key(&registry->regions, key);
    if (region) {
        take_out(registry, region);
        accesses_revoke_region(registry, region);
    }
    for (struct region_observer *at = registry->observers; region && at; at = at->next)
        at->revoke(at, region);
    progress_sleep(&registry->context->progress, is_drained, &(struct removal){registry, key},
                   NEVER);
    return region;
}

tl_status registry_await_peers(struct registry *registry, uint64_t key)
{
    tl_status status = TL_OK;
    for (struct region_observer *at = registry->observers; at && !status; at = at->next)
        status = at->await_peers ? at->await_peers(at, key) : TL_OK;
    return status;
}
