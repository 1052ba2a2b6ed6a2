/* Checking the memory that a user registers, and making regions of it. */
#include "agent/agent.h"
#include "agent/service.h"
#include "memory/host/shareable.h"
#include "platform/mappings.h"
#include "platform/text.h"

#include <inttypes.h>

#define GIVEN_FLAGS (TL_REGION_READ_ONLY | TL_REGION_LEASE_ONLY)

/* Called without the lock, because the last hold on an allocation unmaps it. */
static void free_region(struct region *region)
{
    if (region)
        shareable_drop(region->allocation);
    free(region);
}

/* On some systems the host can touch a GPU's memory, slowly, so passing the check proves little. */
static tl_status check_host(const uint64_t *addresses, const uint64_t *sizes, size_t count,
                            uint32_t flags, bool *is_file_backed)
{
    tl_status status =
        mappings_check(addresses, sizes, count, !(flags & TL_REGION_READ_ONLY), is_file_backed);
    for (size_t i = 0; i < (status ? count : MIN(count, 1)); i++) {
        int gpu = sizes[i] ? device_claiming(addresses[i]) : -1;
        if (gpu >= 0)
            return FAIL(TL_ERR_INVALID,
                        "cannot register %#" PRIx64 " as host memory: it is on GPU %d; register "
                        "it as that GPU's",
                        addresses[i], gpu);
    }
    return status;
}

static tl_status check_gpu(uint64_t address, uint64_t size, uint32_t flags,
                           struct device_range *range)
{
    bool takes_any = (flags & TL_REGION_ON_ANY_GPU) == TL_REGION_ON_ANY_GPU;
    *range = (struct device_range){.gpu = takes_any ? 0 : TL_REGION_GPU(flags)};
    tl_status status = takes_any ? TL_OK : device_check_number(range->gpu);
    if (!status && size)
        status = device_inspect(address, size, range);
    if (status)
        return status;
    if (!takes_any && range->gpu != TL_REGION_GPU(flags))
        return FAIL(TL_ERR_INVALID, "cannot register %#" PRIx64 " for GPU %d: it is on GPU %d",
                    address, TL_REGION_GPU(flags), range->gpu);
    return device_prepare(range->gpu);
}

static tl_status place_on_gpu(tl_agent *agent, struct region *region)
{
    struct device_range range;
    tl_status status = check_gpu(region->address, region->size, region->flags, &range);
    region->unshareable = agent->context.options.gpu_ipc
                              ? range.unshareable
                              : "its owner has `gpu_ipc` (TOWLINE_GPU_IPC) off";
    region->flags = (region->flags & GIVEN_FLAGS) | TL_REGION_ON_GPU(range.gpu) |
                    (region->unshareable ? 0 : TL_REGION_SHAREABLE);
    /* NVLink would carry the bytes between hosts unencrypted. */
    if (!region->unshareable && range.has_fabric && !agent->context.options.encrypt)
        region->flags |= TL_REGION_FABRIC;
    region->is_swappable = range.is_swappable;
    region->is_divided = range.is_divided;
    return status ?: gpus_prepare(&agent->gpus, range.gpu);
}

static void place_on_host(struct region *region, bool is_file_backed)
{
    region->allocation = shareable_hold(region->address, region->size, &region->loan);
    region->flags |= region->allocation && region->loan.fd >= 0 ? TL_REGION_SHAREABLE : 0;
    region->is_file_backed = is_file_backed;
    if (region->size && device_has_pinned(region->address))
        region->flags |= TL_REGION_PINNED;
}

static tl_status too_many_regions(void)
{
    return FAIL(TL_ERR_LIMIT, "an agent holds at most %d regions; register larger ones",
                TL_MAX_REGIONS);
}

/* Adds all of the regions or none. On success the agent owns them. */
static tl_status add_regions(tl_agent *agent, struct region **regions, size_t count)
{
    tl_status status = context_enter(&agent->context);
    if (status)
        return status;
    if (count > TL_MAX_REGIONS - region_table_count(&agent->registry.regions))
        status = too_many_regions();
    else
        status = registry_add(&agent->registry, regions, count);
    context_unlock(&agent->context);
    return status;
}

/* A NULL `name` makes the regions unlisted. `file_backed` may be NULL. */
static tl_status register_ranges(tl_agent *agent, const uint64_t *addresses, const uint64_t *sizes,
                                 size_t count, uint32_t flags, const char *name, tl_region_id *ids,
                                 bool *file_backed)
{
    if (flags & ~(uint32_t)(GIVEN_FLAGS | TL_REGION_ON_ANY_GPU))
        return FAIL(TL_ERR_INVALID, "%#x is not a set of flags for registering", flags);
    if (!context_is_ours(&agent->context))
        return context_closed_error(&agent->context);
    if (count > TL_MAX_REGIONS)
        return too_many_regions();
    struct region **regions = calloc(count + 1, sizeof(struct region *) + sizeof(bool));
    if (!regions)
        return FAIL_NO_MEMORY("a region");
    bool is_on_gpu = TL_REGION_GPU(flags) >= 0, *is_file_backed = (bool *)(regions + count);
    tl_status status =
        is_on_gpu ? TL_OK : check_host(addresses, sizes, count, flags, is_file_backed);
    if (!status)
        status = region_random_keys(ids, count);
    for (size_t i = 0; i < count && !status; i++) {
        regions[i] =
            region_new(ids[i], addresses[i], sizes[i], flags, name ?: "", name ? strlen(name) : 0);
        if (!regions[i]) {
            status = FAIL_NO_MEMORY("a region");
            break;
        }
        regions[i]->is_unlisted = !name;
        if (file_backed)
            file_backed[i] = is_file_backed[i];
        if (is_on_gpu)
            status = place_on_gpu(agent, regions[i]);
        else
            place_on_host(regions[i], is_file_backed[i]);
    }
    if (!status)
        status = add_regions(agent, regions, count);
    for (size_t i = 0; status && i < count; i++)
        free_region(regions[i]);
    free(regions);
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
                                       flags, name, &key, NULL);
    if (!status)
        *id = key;
    return status;
}

tl_status tl_register_many(tl_agent *agent, const uint64_t *addresses, const uint64_t *sizes,
                           size_t count, uint32_t flags, tl_region_id *ids)
{
    REQUIRE(agent);
    REQUIRE((addresses && sizes && ids) || !count);
    return register_ranges(agent, addresses, sizes, count, flags, "", ids, NULL);
}

tl_status agent_register_unlisted(tl_agent *agent, const uint64_t *addresses, const uint64_t *sizes,
                                  size_t count, uint32_t flags, tl_region_id *ids,
                                  bool *is_file_backed)
{
    tl_status status =
        register_ranges(agent, addresses, sizes, count, flags, NULL, ids, is_file_backed);
    if (status)
        memset(ids, 0, count * sizeof *ids);
    return status;
}

tl_status tl_deregister(tl_agent *agent, tl_region_id id)
{
    REQUIRE(agent);
    tl_status status = context_enter(&agent->context);
    if (status) {
        /* Another thread may still be closing it, and the caller is about to reuse the memory. */
        tl_agent_close(agent);
        return context_closed_error(&agent->context);
    }
    struct region *region = registry_remove(&agent->registry, id);
    status = registry_await_peers(&agent->registry, id);
    context_unlock(&agent->context);
    if (!region && !status)
        return FAIL(TL_ERR_NOT_FOUND, "that region is not registered");
    free_region(region);
    return status;
}

tl_status agent_deregister_many(tl_agent *agent, const tl_region_id *ids, size_t count)
{
    struct context *context = &agent->context;
    tl_status status = TL_OK;
    for (size_t i = 0; i < count && context_is_ours(context); i++) {
        if (!ids[i])
            continue;
        context_lock(context);
        if (context->state > CONTEXT_LINGERING) {
            context_unlock(context);
            tl_agent_close(agent); /* waits for a close in another thread */
            break;
        }
        struct region *region = registry_remove(&agent->registry, ids[i]);
        status = status ?: registry_await_peers(&agent->registry, ids[i]);
        context_unlock(context);
        free_region(region);
    }
    return status;
}

void agent_abandon_region(tl_agent *agent, tl_region_id id)
{
    if (context_enter(&agent->context)) {
        tl_agent_close(agent); /* waits for a close in another thread */
        return;
    }
    struct region *region = registry_remove(&agent->registry, id);
    context_unlock(&agent->context);
    free_region(region);
}

void agent_deregister_all(tl_agent *agent)
{
    for (struct region *region; (region = agent->registry.regions.by_key);) {
        registry_remove(&agent->registry, region->key);
        context_unlock(&agent->context);
        free_region(region);
        context_lock(&agent->context);
    }
}
