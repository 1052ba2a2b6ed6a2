/* Reads and writes. */
#include "transport/ucx/ucx.h"

#include <stdlib.h>

/* Blocks seldom alternate among more regions than this. A miss only unpacks a key again. */
#define KEYS_SEARCHED 4

struct ucx_endpoint {
    struct ucx_worker *worker;
    ucp_ep_h handle;
    size_t references; /* its batches, and the core until it disconnects */
    bool is_closing;
    ucs_status_t failure;
};

/* An rkey that has been unpacked for one batch. */
struct unpacked_key {
    struct unpacked_key *next;
    const void *packed;
    ucp_rkey_h handle;
};

tl_status ucx_create_worker(struct ucx_worker *worker, ucp_worker_h *handle)
{
    ucp_worker_params_t params = {.field_mask = UCP_WORKER_PARAM_FIELD_THREAD_MODE |
                                                UCP_WORKER_PARAM_FIELD_EVENT_FD,
                                  .thread_mode = UCS_THREAD_MODE_SERIALIZED,
                                  .event_fd = worker->epoll};
    return check(ucx.ucp_worker_create(worker->context, &params, handle), "ucp_worker_create");
}

tl_status ucx_create_ep(ucp_worker_h from, const void *address, size_t size,
                        ucp_err_handler_t on_failure, ucp_ep_h *handle)
{
    if (!size)
        return FAIL(TL_ERR_PROTOCOL, "its address is empty");
    ucp_ep_params_t params = {.field_mask = UCP_EP_PARAM_FIELD_REMOTE_ADDRESS |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLING_MODE |
                                            UCP_EP_PARAM_FIELD_ERR_HANDLER,
                              .address = address,
                              .err_mode = UCP_ERR_HANDLING_MODE_PEER,
                              .err_handler = on_failure};
    return check(ucx.ucp_ep_create(from, &params, handle), "ucp_ep_create") ? TL_ERR_UNREACHABLE
                                                                            : TL_OK;
}

/* With its send queue full, UCX cancels nothing until the NIC has given up on the peer. */
void ucx_abort_ep(ucp_ep_h handle)
{
    ucp_request_param_t forced = {.op_attr_mask = UCP_OP_ATTR_FIELD_FLAGS,
                                  .flags = UCP_EP_CLOSE_FLAG_FORCE};
    void *request = ucx.ucp_ep_close_nbx(handle, &forced);
    if (UCS_PTR_IS_PTR(request))
        ucx.ucp_request_free(request);
}

static void endpoint_failed(void *endpoint, ucp_ep_h handle, ucs_status_t result)
{
    (void)handle;
    ((struct ucx_endpoint *)endpoint)->failure = result;
}

tl_status endpoint_connect(void *argument, const void *address, size_t size, void **result)
{
    struct ucx_worker *worker = argument;
    if (!worker->initiator && ucx_create_worker(worker, &worker->initiator))
        return TL_ERR_UNREACHABLE;
    struct ucx_endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return FAIL_NO_MEMORY("an endpoint");
    *endpoint = (struct ucx_endpoint){worker, .references = 1};
    tl_status status =
        ucx_create_ep(worker->initiator, address, size,
                      (ucp_err_handler_t){endpoint_failed, endpoint}, &endpoint->handle);
    if (status)
        free(endpoint);
    else
        *result = endpoint;
    return status;
}

static void endpoint_release(struct ucx_endpoint *endpoint)
{
    if (!--endpoint->references)
        free(endpoint);
}

void endpoint_disconnect(void *argument)
{
    struct ucx_endpoint *endpoint = argument;
    endpoint->is_closing = endpoint->worker->initiator_may_have_events = true;
    ucx_abort_ep(endpoint->handle);
    endpoint_release(endpoint);
}

static void complete_one(tl_rdma_batch *batch, ucs_status_t result)
{
    struct ucx_endpoint *endpoint = batch->own.endpoint;
    if (result && !batch->reason)
        batch->reason = ucx.ucs_status_string(result);
    if (--batch->own.outstanding)
        return;
    for (struct unpacked_key *key; (key = batch->own.keys); free(key)) {
        batch->own.keys = key->next;
        ucx.ucp_rkey_destroy(key->handle);
    }
    batch->status = !batch->reason         ? TL_OK
                    : endpoint->is_closing ? TL_ERR_CANCELLED
                                           : TL_ERR_DISCONNECTED;
    struct ucx_worker *worker = endpoint->worker;
    worker->batches--;
    worker->events.ended(worker->events.owner, batch);
    endpoint_release(endpoint);
}

static void request_ended(void *request, ucs_status_t result, void *batch)
{
    complete_one(batch, result);
    ucx.ucp_request_free(request);
}

/* Counts a request as outstanding, unless it has ended already. */
static void track(tl_rdma_batch *batch, void *request)
{
    if (UCS_PTR_IS_ERR(request))
        batch->reason = ucx.ucs_status_string(UCS_PTR_STATUS(request));
    else if (request)
        batch->own.outstanding++;
}

/* NULL if that fails the batch. */
static ucp_rkey_h unpack_key(ucp_ep_h handle, tl_rdma_batch *batch,
                             const tl_rdma_operation *operation)
{
    struct unpacked_key *key = batch->own.keys;
    for (int left = KEYS_SEARCHED; key && left; key = key->next, left--) {
        if (key->packed == operation->key)
            return key->handle;
    }
    key = malloc(sizeof *key);
    ucs_status_t result = !key ? UCS_ERR_NO_MEMORY
                          : operation->key_size < sizeof(uint64_t)
                              ? UCS_ERR_INVALID_PARAM
                              : ucx.ucp_ep_rkey_unpack(handle, operation->key, &key->handle);
    if (result) {
        batch->reason = ucx.ucs_status_string(result);
        free(key);
        return NULL;
    }
    key->packed = operation->key;
    key->next = batch->own.keys;
    batch->own.keys = key;
    return key->handle;
}

/* A batch is its gets, or its puts and one flush: a put completes when its source is free, and only
 * the flush says that it has arrived. */
void endpoint_post(void *argument, tl_rdma_batch *batch)
{
    struct ucx_endpoint *endpoint = argument;
    ucp_ep_h handle = endpoint->handle;
    endpoint->references++;
    endpoint->worker->batches++;
    batch->own.endpoint = endpoint;
    batch->own.outstanding = 1; /* until every operation is issued */
    const ucp_request_param_t tracked = {.op_attr_mask = UCP_OP_ATTR_FIELD_CALLBACK |
                                                         UCP_OP_ATTR_FIELD_USER_DATA,
                                         .cb.send = request_ended,
                                         .user_data = batch};
    ucp_request_param_t each = tracked;
    each.op_attr_mask |=
        UCP_OP_ATTR_FIELD_MEMH | (batch->count > 1 ? UCP_OP_ATTR_FLAG_MULTI_SEND : 0);
    for (size_t i = 0; i < batch->count && !batch->reason && !endpoint->failure; i++) {
        const tl_rdma_operation *at = &batch->operations[i];
        void *local = (void *)(uintptr_t)at->local;
        ucp_rkey_h key = unpack_key(handle, batch, at);
        each.memh = at->registration;
        if (key)
            track(batch, batch->is_write
                             ? ucx.ucp_put_nbx(handle, local, at->size, at->remote, key, &each)
                             : ucx.ucp_get_nbx(handle, local, at->size, at->remote, key, &each));
    }
    if (batch->is_write && !batch->reason && !endpoint->failure)
        track(batch, ucx.ucp_ep_flush_nbx(handle, &tracked));
    complete_one(batch, endpoint->failure);
}
