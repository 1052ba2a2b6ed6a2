/* A batch is its gets, or its puts and one flush: a put completes when its source is free, and only
 * the flush says that it has arrived. */
#include "transport/ucx/ucx.h"

#include <stdlib.h>

struct ucx_endpoint {
    ucp_ep_h handle;
    size_t references; /* its batches, and the core until it disconnects */
    bool is_closing;
    ucs_status_t failure;
};

static void endpoint_failed(void *endpoint, ucp_ep_h handle, ucs_status_t result)
{
    (void)handle;
    ((struct ucx_endpoint *)endpoint)->failure = result;
}

tl_status endpoint_connect(void *worker, const void *address, size_t size, void **result)
{
    if (!size)
        return FAIL(TL_ERR_PROTOCOL, "its address is empty");
    struct ucx_endpoint *endpoint = calloc(1, sizeof *endpoint);
    if (!endpoint)
        return FAIL_NO_MEMORY("an endpoint");
    endpoint->references = 1;
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = address,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {endpoint_failed, endpoint}};
    ucs_status_t status =
        ucx.ucp_ep_create(((struct ucx_worker *)worker)->handle, &params, &endpoint->handle);
    if (status) {
        free(endpoint);
        return FAIL(TL_ERR_UNREACHABLE, "ucp_ep_create: %s", ucx.ucs_status_string(status));
    }
    *result = endpoint;
    return TL_OK;
}

static void endpoint_release(struct ucx_endpoint *endpoint)
{
    if (!--endpoint->references)
        free(endpoint);
}

/* With its send queue full, UCX cancels nothing until the NIC has given up on the peer. */
void endpoint_disconnect(void *argument)
{
    struct ucx_endpoint *endpoint = argument;
    endpoint->is_closing = true;
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucx.ucp_ep_close_nbx(endpoint->handle, &forced);
    if (UCS_PTR_IS_PTR(request))
        ucx.ucp_request_free(request);
    endpoint_release(endpoint);
}

tl_status endpoint_import_key(void *endpoint, const void *bytes, size_t size, void **key)
{
    if (size < sizeof(uint64_t))
        return FAIL(TL_ERR_PROTOCOL, "its key is cut short");
    ucs_status_t status =
        ucx.ucp_ep_rkey_unpack(((struct ucx_endpoint *)endpoint)->handle, bytes, (ucp_rkey_h *)key);
    return status
               ? FAIL(TL_ERR_UNREACHABLE, "ucp_ep_rkey_unpack: %s", ucx.ucs_status_string(status))
               : TL_OK;
}

void endpoint_drop_key(void *key)
{
    ucx.ucp_rkey_destroy(key);
}

static void complete_one(tl_rdma_batch *batch, ucs_status_t result)
{
    struct ucx_endpoint *endpoint = batch->own.endpoint;
    if (result && !batch->reason)
        batch->reason = ucx.ucs_status_string(result);
    if (--batch->own.outstanding)
        return;
    batch->status = !batch->reason         ? TL_OK
                    : endpoint->is_closing ? TL_ERR_CANCELLED
                                           : TL_ERR_DISCONNECTED;
    endpoint_release(endpoint);
}

static void request_ended(void *request, ucs_status_t result, void *batch)
{
    complete_one(batch, result);
    ucx.ucp_request_free(request);
}

/* Counts a request as outstanding, unless it has ended already. False if it failed. */
static bool track(tl_rdma_batch *batch, void *request)
{
    if (UCS_PTR_IS_ERR(request))
        batch->reason = ucx.ucs_status_string(UCS_PTR_STATUS(request));
    else if (request)
        batch->own.outstanding++;
    return !batch->reason;
}

void endpoint_post(void *argument, tl_rdma_batch *batch)
{
    struct ucx_endpoint *endpoint = argument;
    endpoint->references++;
    batch->own.endpoint = endpoint;
    batch->own.outstanding = 1; /* until every operation is issued */
    const ucp_request_param_t tracked = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                         UCP_OP_ATTR_FIELD_USER_DATA,
                                         .cb.send = request_ended,
                                         .user_data = batch};
    ucp_request_param_t each = tracked;
    each.op_attr_mask |=
        UCP_OP_ATTR_FIELD_MEMH | (batch->count > 1 ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0);
    bool is_ok = !endpoint->failure;
    for (size_t i = 0; i < batch->count && is_ok; i++) {
        const tl_rdma_operation *operation = &batch->operations[i];
        void *local = (void *)(uintptr_t)operation->local;
        each.memh = operation->registration;
        is_ok = track(batch, batch->is_write
                                 ? ucx.ucp_put_nbx(endpoint->handle, local, operation->size,
                                                   operation->remote, operation->key, &each)
                                 : ucx.ucp_get_nbx(endpoint->handle, local, operation->size,
                                                   operation->remote, operation->key, &each));
    }
    if (is_ok && batch->is_write)
        track(batch, ucx.ucp_ep_flush_nbx(endpoint->handle, &tracked));
    complete_one(batch, endpoint->failure);
}
