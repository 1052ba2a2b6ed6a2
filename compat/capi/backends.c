/* Plugins, backends, and the lists that describe them. */
#include "front.h"

/* Both lists only ever describe plugins, which are static, so neither copies anything. */

struct nixl_capi_string_list_s {
    size_t count; /* of plugins */
};

struct nixl_capi_mem_list_s {
    const nx_plugin *plugin;
};

nixl_capi_status_t nixl_capi_get_available_plugins(nixl_capi_agent_t agent,
                                                   nixl_capi_string_list_t *plugins)
{
    REQUIRE(agent && plugins);
    nixl_capi_string_list_t list = calloc(1, sizeof *list);
    if (!list)
        return out_of_memory();
    while (nx_plugin_at(list->count))
        list->count++;
    *plugins = list;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_string_list_size(nixl_capi_string_list_t list, size_t *size)
{
    REQUIRE(list && size);
    *size = list->count;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_string_list_get(nixl_capi_string_list_t list, size_t index,
                                             const char **string)
{
    REQUIRE(list && string && index < list->count);
    *string = nx_plugin_at(index)->name;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_destroy_string_list(nixl_capi_string_list_t list)
{
    REQUIRE(list);
    free(list);
    return NIXL_CAPI_SUCCESS;
}

static nixl_capi_status_t describe(const nx_plugin *plugin, const tl_option *options, size_t count,
                                   nixl_capi_mem_list_t *mems, nixl_capi_params_t *params)
{
    nixl_capi_mem_list_t list = malloc(sizeof *list);
    nixl_capi_params_t copy = list ? params_copy(options, count) : NULL;
    if (!copy) {
        free(list);
        return out_of_memory();
    }
    list->plugin = plugin;
    *mems = list;
    *params = copy;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_get_plugin_params(nixl_capi_agent_t agent, const char *plugin,
                                               nixl_capi_mem_list_t *mems,
                                               nixl_capi_params_t *params)
{
    REQUIRE(agent && plugin && mems && params);
    const nx_plugin *found;
    nx_status status = nx_plugin_find(plugin, &found);
    if (status != NX_SUCCESS)
        return coarse_outcome(status);
    return describe(found, found->defaults, found->default_count, mems, params);
}

nixl_capi_status_t nixl_capi_get_backend_params(nixl_capi_agent_t agent,
                                                nixl_capi_backend_t backend,
                                                nixl_capi_mem_list_t *mems,
                                                nixl_capi_params_t *params)
{
    REQUIRE(agent && backend && mems && params);
    const nx_backend *made = backend->backend;
    nx_status status = nx_backend_check(core_of(agent), made);
    if (status)
        return coarse_outcome(status);
    return describe(made->plugin, made->parameters, made->parameter_count, mems, params);
}

nixl_capi_status_t nixl_capi_create_backend(nixl_capi_agent_t agent, const char *plugin,
                                            nixl_capi_params_t params, nixl_capi_backend_t *backend)
{
    REQUIRE(agent && plugin && params && backend);
    nixl_capi_backend_t handle = malloc(sizeof *handle);
    if (!handle)
        return out_of_memory();
    nx_status status = nx_backend_create(core_of(agent), plugin, params->options.at,
                                         params->options.count, &handle->backend);
    if (status == NX_SUCCESS)
        *backend = handle;
    else
        free(handle);
    return coarse_outcome(status);
}

nixl_capi_status_t nixl_capi_destroy_backend(nixl_capi_backend_t backend)
{
    REQUIRE(backend);
    free(backend);
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_mem_list_is_empty(nixl_capi_mem_list_t list, bool *is_empty)
{
    REQUIRE(list && is_empty);
    *is_empty = list->plugin->memory_count == 0;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_mem_list_size(nixl_capi_mem_list_t list, size_t *size)
{
    REQUIRE(list && size);
    *size = list->plugin->memory_count;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_mem_list_get(nixl_capi_mem_list_t list, size_t index,
                                          nixl_capi_mem_type_t *mem_type)
{
    REQUIRE(list && mem_type && index < list->plugin->memory_count);
    *mem_type = (nixl_capi_mem_type_t)list->plugin->memory[index];
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_destroy_mem_list(nixl_capi_mem_list_t list)
{
    REQUIRE(list);
    free(list);
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_mem_type_to_string(nixl_capi_mem_type_t mem_type, const char **string)
{
    static const char *const names[] = {"DRAM", "VRAM", "BLOCK", "OBJECT", "FILE", "UNKNOWN"};
    REQUIRE(string && (unsigned)mem_type <= NIXL_CAPI_MEM_UNKNOWN);
    *string = names[mem_type];
    return NIXL_CAPI_SUCCESS;
}
