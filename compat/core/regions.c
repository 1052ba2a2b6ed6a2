/* NIXL registers and deregisters by value. Equal descriptors share one region, and are counted. */
#include "agent.h"

#include <inttypes.h>

struct key {
    nx_desc desc;
    uint64_t memory;
};

struct registration {
    struct key key;
    tl_region_id region; /* 0 until the library has it */
    size_t times;
    size_t wanted; /* by the call that is being checked */
    UT_hash_handle hh;
};

static struct registration *find(nx_agent *agent, const nx_descs *descs, size_t row)
{
    struct key key = {*desc_at(descs, row), descs->memory};
    struct registration *found;
    HASH_FIND(hh, agent->registrations, &key, sizeof key, found);
    return found;
}

int regions_gpu(tl_agent *engine, const uint64_t *address)
{
    size_t capacity = 0, count = 0;
    tl_region_list(tl_agent_self(engine), NULL, sizeof(tl_region_info), 0, &capacity);
    tl_region_info *infos = capacity ? calloc(capacity, sizeof *infos) : NULL;
    if (infos)
        tl_region_list(tl_agent_self(engine), infos, sizeof *infos, capacity, &count);
    int gpu = -1;
    for (size_t i = 0; gpu < 0 && i < MIN(count, capacity); i++) {
        if (!address || *address - infos[i].address < infos[i].size)
            gpu = TL_REGION_GPU(infos[i].flags);
    }
    free(infos);
    return gpu;
}

static tl_status register_one(nx_agent *agent, tl_agent *engine, struct registration *entry)
{
    const nx_desc *desc = &entry->key.desc;
    void *address = (void *)(uintptr_t)desc->address;
    if (entry->key.memory == NX_DRAM) {
        tl_status status = tl_register(engine, address, desc->length, 0, NULL, &entry->region);
        /* Clients cannot say that memory, as of weights, is read-only. */
        return status == TL_ERR_DENIED ? tl_register(engine, address, desc->length,
                                                     TL_REGION_READ_ONLY, NULL, &entry->region)
                                       : status;
    }
    tl_status status = desc->device >= TL_MAX_GPUS
                           ? TL_ERR_INVALID
                           : tl_register(engine, address, desc->length,
                                         TL_REGION_ON_GPU(desc->device), NULL, &entry->region);
    if (status != TL_ERR_INVALID)
        return status;
    /* Some clients give their rank as the device, which NIXL lets pass. */
    status = tl_register(engine, address, desc->length, TL_REGION_ON_ANY_GPU, NULL, &entry->region);
    if (!status && !agent->has_warned_of_gpu) {
        agent->has_warned_of_gpu = true;
        log_line(TL_LOG_WARN, "VRAM given as device %" PRIu64 " is on GPU %d; using that",
                 desc->device, regions_gpu(engine, &desc->address));
    }
    return status;
}

/* For the usual list, of writable host memory. False leaves the entries to be tried one by one. */
static bool register_together(tl_agent *engine, struct registration *first, size_t count)
{
    uint64_t *addresses = count > 1 ? calloc(count, 3 * sizeof *addresses) : NULL;
    if (!addresses)
        return false;
    uint64_t *sizes = addresses + count, *regions = sizes + count;
    size_t i = 0;
    for (const struct registration *entry = first; entry; entry = entry->hh.next, i++) {
        addresses[i] = entry->key.desc.address;
        sizes[i] = entry->key.desc.length;
    }
    bool is_done = !tl_register_many(engine, addresses, sizes, count, 0, regions);
    for (; is_done && first; first = first->hh.next)
        first->region = *regions++;
    free(addresses);
    return is_done;
}

/* A busy region stays listed, for another try. */
static tl_status drop(nx_agent *agent, tl_agent *engine, struct registration *entry)
{
    if (entry->times > 1) {
        entry->times--;
        return TL_OK;
    }
    if (entry->region && tl_deregister(engine, entry->region) == TL_ERR_BUSY)
        return TL_ERR_BUSY;
    HASH_DEL(agent->registrations, entry);
    free(entry);
    return TL_OK;
}

/* Sets `counted` to the rows that the caller must drop after a failure. */
static nx_status add_locked(nx_agent *agent, tl_agent *engine, const nx_descs *descs,
                            size_t *counted)
{
    struct registration *first_new = NULL; /* the table keeps the order of adding */
    size_t new_count = 0;
    for (; *counted < descs->count; ++*counted) {
        struct key key = {*desc_at(descs, *counted), descs->memory};
        struct registration *entry =
            find(agent, descs, *counted) ?: HASH_ADD_NEW(agent->registrations, key, key);
        if (!entry)
            return OUT_OF_MEMORY();
        if (!entry->times++ && !new_count++)
            first_new = entry;
    }
    if (descs->memory == NX_DRAM && register_together(engine, first_new, new_count))
        return NX_SUCCESS;
    for (; first_new; first_new = first_new->hh.next)
        TRY(outcome_as(NX_ERR_BACKEND, register_one(agent, engine, first_new)));
    return NX_SUCCESS;
}

nx_status regions_add(nx_agent *agent, tl_agent *engine, const nx_descs *descs)
{
    if (descs->count > TL_MAX_REGIONS) {
        failure_set(TL_ERR_LIMIT, "an agent holds at most %d regions, not %zu", TL_MAX_REGIONS,
                    descs->count);
        return NX_ERR_BACKEND;
    }
    size_t counted = 0;
    pthread_mutex_lock(&agent->regions_lock);
    nx_status status = add_locked(agent, engine, descs, &counted);
    while (status && counted)
        drop(agent, engine, find(agent, descs, --counted));
    pthread_mutex_unlock(&agent->regions_lock);
    return status;
}

static nx_status refuse_row(const nx_desc *desc, const struct registration *entry)
{
    return REFUSE(NX_ERR_NOT_FOUND,
                  "%" PRIu64 " bytes at %#" PRIx64 " on device %" PRIu64 " are %s", desc->length,
                  desc->address, desc->device,
                  entry ? "named more often than they were registered" : "not registered");
}

static nx_status check_all_held(nx_agent *agent, const nx_descs *descs)
{
    nx_status status = NX_SUCCESS;
    size_t row = 0;
    for (; !status && row < descs->count; row++) {
        struct registration *entry = find(agent, descs, row);
        if (!entry || ++entry->wanted > entry->times)
            status = refuse_row(desc_at(descs, row), entry);
    }
    while (row) {
        struct registration *entry = find(agent, descs, --row);
        if (entry)
            entry->wanted = 0;
    }
    return status;
}

nx_status regions_remove(nx_agent *agent, tl_agent *engine, const nx_descs *descs)
{
    pthread_mutex_lock(&agent->regions_lock);
    nx_status status = check_all_held(agent, descs);
    for (size_t row = 0; !status && row < descs->count; row++)
        status = outcome_as(NX_ERR_BACKEND, drop(agent, engine, find(agent, descs, row)));
    pthread_mutex_unlock(&agent->regions_lock);
    return status;
}

nx_status regions_find(nx_agent *agent, const nx_descs *descs, tl_region_id **regions)
{
    TRY(agent_check(agent));
    TRY(memory_check(descs->memory));
    if (!agent->backend_count)
        return REFUSE(NX_ERR_NOT_FOUND, "the agent has no backend; create one first");
    if (!(*regions = calloc(descs->count + 1, sizeof **regions)))
        return OUT_OF_MEMORY();
    nx_status status = NX_SUCCESS;
    pthread_mutex_lock(&agent->regions_lock);
    for (size_t row = 0; !status && row < descs->count; row++) {
        const struct registration *entry = find(agent, descs, row);
        if (entry)
            (*regions)[row] = entry->region;
        else
            status = refuse_row(desc_at(descs, row), NULL);
    }
    pthread_mutex_unlock(&agent->regions_lock);
    if (status) {
        free(*regions);
        *regions = NULL;
    }
    return status;
}

void regions_free(nx_agent *agent)
{
    HASH_DESTROY_ALL(hh, agent->registrations, free);
}
