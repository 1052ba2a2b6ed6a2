/* The backends that an agent can create, and which of them serves a list. */
#include "agent.h"

static const tl_option network_defaults[] = {{"device_list", ""}};

static const struct plugin {
    nx_plugin head;
    const char *store; /* Towline's kind */
} plugins[PLUGIN_COUNT] = {
    /* Either of these two stands for the best transport to each peer. */
    {{"UCX", {NX_DRAM, NX_VRAM}, 2, network_defaults, 1}},
    {{"LIBFABRIC", {NX_DRAM, NX_VRAM}, 2, network_defaults, 1}},
    {{"POSIX", {NX_DRAM, NX_VRAM, NX_FILE}, 3}, "file"},
    {{"GDS", {NX_DRAM, NX_VRAM, NX_FILE}, 3}, "file"},
    {{"GDS_MT", {NX_DRAM, NX_VRAM, NX_FILE}, 3}, "file"},
    {{"OBJ", {NX_DRAM, NX_VRAM, NX_OBJ}, 3}, "s3"},
    {{"AZURE_BLOB", {NX_DRAM, NX_VRAM, NX_OBJ}, 3}, "azure"},
};

const nx_plugin *nx_plugin_at(size_t index)
{
    return index < PLUGIN_COUNT ? &plugins[index].head : NULL;
}

nx_status nx_plugin_find(const char *name, const nx_plugin **plugin)
{
    for (size_t i = 0; (*plugin = nx_plugin_at(i)); i++) {
        if (!strcmp((*plugin)->name, name))
            return NX_SUCCESS;
    }
    return REFUSE(strcmp(name, "HF3FS") ? NX_ERR_NOT_FOUND : NX_ERR_NOT_SUPPORTED,
                  "Towline has no backend '%s'; it has UCX, LIBFABRIC, POSIX, GDS, GDS_MT, OBJ and "
                  "AZURE_BLOB",
                  name);
}

void backend_free(nx_backend *backend)
{
    storage_free(backend->storage);
    free(backend);
}

/* One allocation holds the parameters and their texts too. */
static nx_backend *backend_new(const nx_plugin *plugin, const tl_option *parameters, size_t count)
{
    size_t size = sizeof(nx_backend) + count * sizeof *parameters;
    for (size_t i = 0; i < count; i++)
        size += strlen(parameters[i].name) + strlen(parameters[i].value) + 2;
    nx_backend *backend = malloc(size);
    if (!backend)
        return NULL;
    *backend = (nx_backend){plugin, (tl_option *)(backend + 1), count};
    char *text = (char *)(backend->parameters + count);
    for (size_t i = 0; i < count; i++) {
        char *value = stpcpy(text, parameters[i].name) + 1;
        backend->parameters[i] = (tl_option){text, value};
        text = stpcpy(value, parameters[i].value) + 1;
    }
    return backend;
}

static nx_status check_is_new(const nx_agent *agent, const nx_plugin *plugin)
{
    for (size_t i = 0; i < agent->backend_count; i++) {
        if (agent->backends[i]->plugin == plugin)
            return REFUSE(NX_ERR_INVALID_PARAM, "backend '%s' exists already", plugin->name);
    }
    return NX_SUCCESS;
}

/* A store is opened without the lock, so another thread may have come first. */
static nx_status add(nx_agent *agent, const tl_agent *engine, nx_backend *backend)
{
    pthread_mutex_lock(&agent->lock);
    nx_status status = check_is_new(agent, backend->plugin);
    if (!status && engine != agent->engine)
        status = REFUSE(NX_ERR_INVALID_PARAM, "choose devices with the agent's first backend");
    if (!status) {
        agent->backends[agent->backend_count] = backend;
        agent->backend_count++;
    }
    pthread_mutex_unlock(&agent->lock);
    return status;
}

nx_status nx_backend_create(nx_agent *agent, const char *name, const tl_option *parameters,
                            size_t count, const nx_backend **result)
{
    const nx_plugin *plugin;
    tl_agent *engine;
    TRY(nx_plugin_find(name, &plugin));
    TRY(check_is_new(agent, plugin));
    const char *store = ((const struct plugin *)plugin)->store;
    if (!store)
        TRY(agent_start(agent, parameters, count));
    TRY(nx_agent_engine(agent, &engine));
    nx_backend *backend = backend_new(plugin, parameters, count);
    if (!backend)
        return OUT_OF_MEMORY();
    nx_status status = store
                           ? storage_open(engine, name, store, parameters, count, &backend->storage)
                           : NX_SUCCESS;
    if (status || (status = add(agent, engine, backend)))
        backend_free(backend);
    else
        *result = backend;
    return status;
}

nx_status nx_backend_check(const nx_agent *agent, const nx_backend *backend)
{
    for (size_t i = 0; i < agent->backend_count; i++) {
        if (agent->backends[i] == backend)
            return NX_SUCCESS;
    }
    return REFUSE(NX_ERR_INVALID_PARAM, "the handle is not of a backend of this agent");
}

static bool is_allowed(nx_backends allowed, const nx_backend *backend)
{
    for (size_t i = 0; i < allowed.count; i++) {
        if (allowed.at[i] == backend)
            return true;
    }
    return !allowed.count;
}

nx_status stores_for(nx_agent *agent, nx_memory memory, nx_backends allowed, struct stores *stores)
{
    stores->count = 0;
    for (size_t i = 0; i < allowed.count; i++)
        TRY(nx_backend_check(agent, allowed.at[i]));
    if (is_memory(memory))
        return NX_SUCCESS;
    TRY(memory_check(memory));
    for (size_t i = 0; i < agent->backend_count; i++) {
        const nx_backend *each = agent->backends[i];
        if (each->storage && each->plugin->memory[2] == memory && is_allowed(allowed, each))
            stores->at[stores->count++] = each;
    }
    if (stores->count)
        return NX_SUCCESS;
    if (memory == NX_BLK)
        return REFUSE(NX_ERR_NOT_FOUND, "this version of Towline has no BLK_SEG");
    return REFUSE(NX_ERR_NOT_FOUND, "%s needs the backend %s", nx_memory_name(memory),
                  memory == NX_OBJ ? "OBJ or AZURE_BLOB" : "POSIX, GDS or GDS_MT");
}

/* As in NIXL, storage goes to each backend that has its type, and one that takes it is enough. An
 * agent that has a backend has its last engine. */
static nx_status change_registry(nx_agent *agent, const nx_descs *descs, nx_backends allowed,
                                 bool adds)
{
    struct stores stores;
    TRY(agent_check(agent));
    TRY(stores_for(agent, descs->memory, allowed, &stores));
    if (!agent->backend_count)
        return REFUSE(NX_ERR_NOT_FOUND, "the agent has no backend; create one first");
    if (!stores.count)
        return (adds ? regions_add : regions_remove)(agent, agent->engine, descs);
    nx_status status = NX_ERR_NOT_FOUND;
    for (size_t i = 0; i < stores.count; i++) {
        nx_status own = (adds ? storage_add : storage_remove)(stores.at[i]->storage, descs);
        status = status ? own : status;
    }
    return status;
}

nx_status nx_register(nx_agent *agent, const nx_descs *descs, nx_backends backends)
{
    return change_registry(agent, descs, backends, true);
}

nx_status nx_deregister(nx_agent *agent, const nx_descs *descs, nx_backends backends)
{
    return change_registry(agent, descs, backends, false);
}

nx_status nx_query(nx_agent *agent, const nx_descs *descs, const nx_backend *backend,
                   nx_item *items)
{
    TRY(nx_backend_check(agent, backend));
    TRY(memory_check(descs->memory));
    return backend->storage ? storage_query(backend->storage, descs, items)
                            : REFUSE(NX_ERR_NOT_SUPPORTED, "only storage can be queried");
}

nx_status nx_request_backend(nx_agent *agent, const nx_request *request, const nx_backend **backend)
{
    if (!agent->backend_count)
        return REFUSE(NX_ERR_NOT_FOUND, "the agent has no backend");
    if (request->store)
        TRY(nx_backend_check(agent, request->store));
    *backend = request->store ?: agent->backends[0];
    for (size_t i = 0; !request->store && i < agent->backend_count; i++) {
        if (!agent->backends[i]->storage && (*backend)->plugin != &plugins->head)
            *backend = agent->backends[i];
    }
    return NX_SUCCESS;
}
