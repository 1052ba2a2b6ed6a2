/* Metadata and peers. */
#include "front.h"

nixl_capi_status_t nixl_capi_get_local_md(nixl_capi_agent_t agent, void **data, size_t *len)
{
    REQUIRE(agent && data && len);
    return outcome(nx_metadata_export(core_of(agent), NULL, data, len));
}

nixl_capi_status_t nixl_capi_get_local_partial_md(nixl_capi_agent_t agent,
                                                  nixl_capi_reg_dlist_t descs, void **data,
                                                  size_t *len, nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && descs && data && len);
    nx_descs rows = descs_of(&descs->list);
    return outcome(nx_metadata_export(core_of(agent), &rows, data, len));
}

nixl_capi_status_t nixl_capi_load_remote_md(nixl_capi_agent_t agent, const void *data, size_t len,
                                            char **agent_name)
{
    REQUIRE(agent && data && len && agent_name);
    char *name = malloc(TL_MAX_NAME + 1);
    if (!name)
        return out_of_memory();
    nx_status status = nx_metadata_load(core_of(agent), data, len, name);
    if (status == NX_SUCCESS)
        *agent_name = name;
    else
        free(name);
    return outcome(status);
}

nixl_capi_status_t nixl_capi_invalidate_remote_md(nixl_capi_agent_t agent, const char *remote_agent)
{
    REQUIRE(agent && remote_agent);
    nx_status status = nx_peer_remove(core_of(agent), remote_agent);
    return status == NX_ERR_NOT_FOUND ? NIXL_CAPI_ERROR_NOT_FOUND : outcome(status);
}

nixl_capi_status_t nixl_capi_agent_make_connection(nixl_capi_agent_t agent,
                                                   const char *remote_agent,
                                                   nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && remote_agent);
    return outcome(nx_peer_connect(core_of(agent), remote_agent));
}

nixl_capi_status_t nixl_capi_send_local_md(nixl_capi_agent_t agent, nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent);
    return outcome(nx_metadata_send(core_of(agent), NULL, place_of(opt_args)));
}

nixl_capi_status_t nixl_capi_send_local_partial_md(nixl_capi_agent_t agent,
                                                   nixl_capi_reg_dlist_t descs,
                                                   nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && descs);
    nx_descs rows = descs_of(&descs->list);
    return outcome(nx_metadata_send(core_of(agent), &rows, place_of(opt_args)));
}

nixl_capi_status_t nixl_capi_invalidate_local_md(nixl_capi_agent_t agent,
                                                 nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent);
    return outcome(nx_metadata_withdraw(core_of(agent), place_of(opt_args)));
}

nixl_capi_status_t nixl_capi_fetch_remote_md(nixl_capi_agent_t agent, const char *remote_agent,
                                             nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && remote_agent);
    return outcome(nx_metadata_fetch(core_of(agent), remote_agent, place_of(opt_args)));
}

nixl_capi_status_t nixl_capi_check_remote_md(nixl_capi_agent_t agent, const char *remote_agent,
                                             nixl_capi_xfer_dlist_t descs)
{
    REQUIRE(agent && remote_agent);
    nx_descs rows = descs_of(descs ? &descs->list : &(struct dlist){NIXL_CAPI_MEM_DRAM});
    nx_status status = nx_peer_check(core_of(agent), remote_agent, &rows);
    if (status == NX_ERR_NOT_FOUND) /* a failed fetch, which must not read as "keep polling" */
        return coarse_outcome(status);
    return status == NX_IN_PROG ? NIXL_CAPI_ERROR_NOT_FOUND : outcome(status);
}
