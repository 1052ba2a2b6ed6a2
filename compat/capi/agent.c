/* Agents, and the registration and views of their memory. */
#include "front.h"

#define ETCD_TIMEOUT 5000000000 /* NIXL's default, which its C API cannot change */

bool nixl_capi_is_stub(void)
{
    return false;
}

nixl_capi_status_t nixl_capi_create_agent(const char *name, nixl_capi_agent_t *agent)
{
    return nixl_capi_create_configured_agent(name, &(nixl_capi_agent_config_t){0}, agent);
}

nixl_capi_status_t nixl_capi_create_configured_agent(const char *name,
                                                     const nixl_capi_agent_config_t *config,
                                                     nixl_capi_agent_t *agent)
{
    REQUIRE(name && config && agent);
    nx_config settings = {.listens = config->enable_listen_thread,
                          .port = config->listen_port,
                          .captures_telemetry = config->capture_telemetry,
                          .etcd_timeout = ETCD_TIMEOUT};
    nx_agent *made;
    nx_status status = nx_agent_create(name, &settings, &made);
    if (status == NX_SUCCESS)
        *agent = (nixl_capi_agent_t)made;
    return coarse_outcome(status);
}

nixl_capi_status_t nixl_capi_destroy_agent(nixl_capi_agent_t agent)
{
    REQUIRE(agent);
    nx_agent_release(core_of(agent));
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_register_mem(nixl_capi_agent_t agent, nixl_capi_reg_dlist_t dlist,
                                          nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && dlist);
    nx_descs rows = descs_of(&dlist->list);
    return outcome(nx_register(core_of(agent), &rows, backends_of(opt_args)));
}

nixl_capi_status_t nixl_capi_deregister_mem(nixl_capi_agent_t agent, nixl_capi_reg_dlist_t dlist,
                                            nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && dlist);
    nx_descs rows = descs_of(&dlist->list);
    return outcome(nx_deregister(core_of(agent), &rows, backends_of(opt_args)));
}

static nixl_capi_status_t make_view(nixl_capi_agent_t agent, const struct dlist *list,
                                    bool is_remote, nixl_capi_mem_view_t *view)
{
    nx_descs rows = descs_of(list);
    const void *handle;
    nx_status status = nx_view_create(core_of(agent), &rows, is_remote, -1, &handle);
    if (status == NX_SUCCESS)
        *view = (nixl_capi_mem_view_t)handle;
    return outcome(status);
}

nixl_capi_status_t nixl_capi_prep_mem_view_local(nixl_capi_agent_t agent,
                                                 nixl_capi_xfer_dlist_t descs,
                                                 nixl_capi_mem_view_t *view,
                                                 nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && descs && view);
    return make_view(agent, &descs->list, false, view);
}

nixl_capi_status_t nixl_capi_prep_mem_view_remote(nixl_capi_agent_t agent,
                                                  nixl_capi_remote_dlist_t descs,
                                                  nixl_capi_mem_view_t *view,
                                                  nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && descs && view);
    return make_view(agent, &descs->list, true, view);
}

nixl_capi_status_t nixl_capi_release_mem_view(nixl_capi_agent_t agent, nixl_capi_mem_view_t view)
{
    REQUIRE(agent && view);
    nx_view_release(core_of(agent), view);
    return NIXL_CAPI_SUCCESS;
}
