/* Prepared lists, and transfer requests. */
#include "front.h"

struct nixl_capi_xfer_dlist_handle_s {
    nx_list list;
};

struct nixl_capi_xfer_req_s {
    nx_request request;
    bool is_released;
};

nixl_capi_status_t nixl_capi_prep_xfer_dlist(nixl_capi_agent_t agent, const char *agent_name,
                                             nixl_capi_xfer_dlist_t descs,
                                             nixl_capi_xfer_dlist_handle_t *handle,
                                             nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && agent_name && descs && handle);
    nixl_capi_xfer_dlist_handle_t made = calloc(1, sizeof *made);
    if (!made)
        return out_of_memory();
    nx_descs rows = descs_of(&descs->list);
    nx_status status =
        nx_list_prepare(core_of(agent), agent_name, &rows, backends_of(opt_args), &made->list);
    if (status == NX_SUCCESS)
        *handle = made;
    else
        free(made);
    return outcome(status);
}

nixl_capi_status_t nixl_capi_release_xfer_dlist_handle(nixl_capi_agent_t agent,
                                                       nixl_capi_xfer_dlist_handle_t handle)
{
    REQUIRE(agent && handle);
    nx_list_release(&handle->list);
    free(handle);
    return NIXL_CAPI_SUCCESS;
}

static nx_status take_notification(nx_request *request, nixl_capi_opt_args_t args)
{
    if (!args)
        return NX_SUCCESS;
    nx_text message = args->notification.bytes ? args->notification : (nx_text){"", 0};
    return nx_request_set_notification(request, args->has_notification ? &message : NULL);
}

/* Gives the caller a request that has been made with that status, or frees it. */
static nx_status hand_over(nx_status status, nixl_capi_xfer_req_t made, nixl_capi_opt_args_t args,
                           nixl_capi_xfer_req_t *req)
{
    if (status == NX_SUCCESS)
        status = take_notification(&made->request, args);
    if (status == NX_SUCCESS) {
        *req = made;
    } else {
        nx_request_release(&made->request);
        free(made);
    }
    return status;
}

nixl_capi_status_t nixl_capi_make_xfer_req(nixl_capi_agent_t agent, nixl_capi_xfer_op_t operation,
                                           nixl_capi_xfer_dlist_handle_t local,
                                           const int *local_indices, size_t local_count,
                                           nixl_capi_xfer_dlist_handle_t remote,
                                           const int *remote_indices, size_t remote_count,
                                           nixl_capi_xfer_req_t *req, nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && local && remote && req);
    REQUIRE((local_indices || !local_count) && (remote_indices || !remote_count));
    nixl_capi_xfer_req_t made = calloc(1, sizeof *made);
    if (!made)
        return out_of_memory();
    nx_side local_side = {&local->list, local_indices, local_count, TL_INT32};
    nx_side remote_side = {&remote->list, remote_indices, remote_count, TL_INT32};
    nx_status status =
        nx_request_make(core_of(agent), (nx_operation)operation, &local_side, &remote_side,
                        opt_args && opt_args->skips_merge, &made->request);
    return outcome(hand_over(status, made, opt_args, req));
}

nixl_capi_status_t nixl_capi_create_xfer_req(nixl_capi_agent_t agent, nixl_capi_xfer_op_t operation,
                                             nixl_capi_xfer_dlist_t local,
                                             nixl_capi_xfer_dlist_t remote,
                                             const char *remote_agent, nixl_capi_xfer_req_t *req,
                                             nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && local && remote && remote_agent && req);
    nixl_capi_xfer_req_t made = calloc(1, sizeof *made);
    if (!made)
        return out_of_memory();
    nx_descs local_rows = descs_of(&local->list), remote_rows = descs_of(&remote->list);
    nx_status status =
        nx_request_create(core_of(agent), (nx_operation)operation, &local_rows, &remote_rows,
                          remote_agent, backends_of(opt_args), &made->request);
    return coarse_outcome(hand_over(status, made, opt_args, req));
}

nixl_capi_status_t nixl_capi_post_xfer_req(nixl_capi_agent_t agent, nixl_capi_xfer_req_t req,
                                           nixl_capi_opt_args_t opt_args)
{
    REQUIRE(agent && req && !req->is_released);
    nx_status status = take_notification(&req->request, opt_args);
    return outcome(status == NX_SUCCESS ? nx_request_post(&req->request) : status);
}

nixl_capi_status_t nixl_capi_get_xfer_status(nixl_capi_agent_t agent, nixl_capi_xfer_req_t req)
{
    REQUIRE(agent && req && !req->is_released);
    return outcome(nx_request_status(&req->request));
}

nixl_capi_status_t nixl_capi_query_xfer_backend(nixl_capi_agent_t agent, nixl_capi_xfer_req_t req,
                                                nixl_capi_backend_t *backend)
{
    REQUIRE(agent && req && !req->is_released && backend);
    nixl_capi_backend_t handle = malloc(sizeof *handle);
    if (!handle)
        return out_of_memory();
    nx_status status = nx_request_backend(core_of(agent), &req->request, &handle->backend);
    if (status == NX_SUCCESS)
        *backend = handle;
    else
        free(handle);
    return outcome(status);
}

nixl_capi_status_t nixl_capi_estimate_xfer_cost(nixl_capi_agent_t agent, nixl_capi_xfer_req_t req,
                                                nixl_capi_opt_args_t opt_args, int64_t *duration_us,
                                                int64_t *err_margin_us, nixl_capi_cost_t *method)
{
    REQUIRE(agent && req && !req->is_released && duration_us && err_margin_us && method);
    *duration_us = *err_margin_us = 0;
    *method = NIXL_CAPI_COST_UNKNOWN;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_get_xfer_telemetry(nixl_capi_agent_t agent, nixl_capi_xfer_req_t req,
                                                nixl_capi_xfer_telemetry_t telemetry)
{
    REQUIRE(agent && req && !req->is_released && telemetry);
    nx_telemetry measured;
    nx_status status = nx_request_telemetry(core_of(agent), &req->request, &measured);
    if (status == NX_SUCCESS)
        *telemetry =
            (struct nixl_capi_xfer_telemetry_s){.start_time_us = measured.start / 1000,
                                                .post_duration_us = measured.post_duration / 1000,
                                                .xfer_duration_us = measured.duration / 1000,
                                                .total_bytes = measured.bytes,
                                                .desc_count = measured.descs};
    return outcome(status);
}

nixl_capi_status_t nixl_capi_release_xfer_req(nixl_capi_agent_t agent, nixl_capi_xfer_req_t req)
{
    REQUIRE(agent && req && !req->is_released);
    nx_request_release(&req->request);
    req->is_released = true;
    return NIXL_CAPI_SUCCESS;
}

nixl_capi_status_t nixl_capi_destroy_xfer_req(nixl_capi_xfer_req_t req)
{
    REQUIRE(req);
    if (!req->is_released) {
        nx_refuse(NX_ERR_NOT_ALLOWED, "release a request before destroying it");
        return NIXL_CAPI_ERROR_INVALID_STATE;
    }
    free(req);
    return NIXL_CAPI_SUCCESS;
}
