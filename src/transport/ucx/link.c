/* A batch is its gets, or its puts and one flush: a put completes when its source is free, and only
 * the flush says that it has arrived. */
#include "transport/ucx/ucx.h"

#include <stdlib.h>

struct link {
    ucp_ep_h endpoint;
    size_t users; /* its batches, and the core until it disconnects */
    bool is_closing;
    ucs_status_t failure;
};

static void endpoint_failed(void *link, ucp_ep_h endpoint, ucs_status_t result)
{
    (void)endpoint;
    ((struct link *)link)->failure = result;
}

tl_status link_connect(void *engine, const void *address, size_t size, void **result)
{
    if (!size)
        return FAIL(TL_ERR_PROTOCOL, "its address is empty");
    struct link *link = calloc(1, sizeof *link);
    if (!link)
        return FAIL_NO_MEMORY("an endpoint");
    link->users = 1;
    ucp_ep_params_t wanted = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = address,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = {endpoint_failed, link}};
    ucs_status_t status =
        ucx.ucp_ep_create(((struct engine *)engine)->worker, &wanted, &link->endpoint);
    if (status) {
        free(link);
        return FAIL(TL_ERR_UNREACHABLE, "ucp_ep_create: %s", ucx.ucs_status_string(status));
    }
    *result = link;
    return TL_OK;
}

static void count_off_user(struct link *link)
{
    if (!--link->users)
        free(link);
}

/* With its send queue full, UCX takes nothing back until the NIC has given up on the peer. */
void link_disconnect(void *argument)
{
    struct link *link = argument;
    link->is_closing = true;
    ucp_request_param_t at_once = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                   .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucx.ucp_ep_close_nbx(link->endpoint, &at_once);
    if (UCS_PTR_IS_PTR(request))
        ucx.ucp_request_free(request);
    count_off_user(link);
}

tl_status link_import_key(void *link, const void *bytes, size_t size, void **key)
{
    if (size < sizeof(uint64_t))
        return FAIL(TL_ERR_PROTOCOL, "its key is cut short");
    ucs_status_t status =
        ucx.ucp_ep_rkey_unpack(((struct link *)link)->endpoint, bytes, (ucp_rkey_h *)key);
    return status
               ? FAIL(TL_ERR_UNREACHABLE, "ucp_ep_rkey_unpack: %s", ucx.ucs_status_string(status))
               : TL_OK;
}

void link_drop_key(void *key)
{
    ucx.ucp_rkey_destroy(key);
}

static void count_off(tl_rdma_batch *batch, ucs_status_t result)
{
    struct link *link = batch->own.link;
    if (result && !batch->reason)
        batch->reason = ucx.ucs_status_string(result);
    if (--batch->own.outstanding)
        return;
    batch->status = !batch->reason     ? TL_OK
                    : link->is_closing ? TL_ERR_CANCELLED
                                       : TL_ERR_DISCONNECTED;
    count_off_user(link);
}

static void request_ended(void *request, ucs_status_t result, void *batch)
{
    count_off(batch, result);
    ucx.ucp_request_free(request);
}

/* False if it failed at once. */
static bool track(tl_rdma_batch *batch, void *request)
{
    if (UCS_PTR_IS_ERR(request))
        batch->reason = ucx.ucs_status_string(UCS_PTR_STATUS(request));
    else if (request)
        batch->own.outstanding++;
    return !batch->reason;
}

void link_post(void *argument, tl_rdma_batch *batch)
{
    struct link *link = argument;
    link->users++;
    batch->own.link = link;
    batch->own.outstanding = 1; /* until all is issued */
    const ucp_request_param_t tracked = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                         UCP_OP_ATTR_FIELD_USER_DATA,
                                         .cb.send = request_ended,
                                         .user_data = batch};
    ucp_request_param_t each = tracked;
    each.op_attr_mask |=
        UCP_OP_ATTR_FIELD_MEMH | (batch->count > 1 ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0);
    bool is_well = !link->failure;
    for (size_t i = 0; i < batch->count && is_well; i++) {
        const tl_rdma_operation *operation = &batch->operations[i];
        void *near = (void *)(uintptr_t)operation->near;
        each.memh = operation->pin;
        is_well =
            track(batch, batch->is_write ? ucx.ucp_put_nbx(link->endpoint, near, operation->size,
                                                           operation->far, operation->key, &each)
                                         : ucx.ucp_get_nbx(link->endpoint, near, operation->size,
                                                           operation->far, operation->key, &each));
    }
    if (is_well && batch->is_write)
        track(batch, ucx.ucp_ep_flush_nbx(link->endpoint, &tracked));
    count_off(batch, link->failure);
}
