/* Messages, as eager active messages. All channels to one address are the same object. */
#include "platform/util.h"
#include "transport/ucx/ucx.h"

#include <stdlib.h>

#define MESSAGE_ID 0

struct ucx_channel {
    struct ucx_worker *worker;
    ucp_ep_h handle;
    size_t users;
    ucs_status_t failure; /* once this is set, the channel is not in the table */
    UT_hash_handle hh;
    struct ucx_channel *next; /* in `dead_channels` */
    uint8_t address[];
};

struct sending {
    struct ucx_worker *worker;
    void *message;
    size_t size;
};

/* UCX would register a contiguous message with the NIC for each send. It copies a generic datatype
 * through buffers of its own. */

static void *start_pack(void *context, const void *sending, size_t count)
{
    (void)context, (void)count;
    return (void *)sending;
}

static size_t packed_size(void *sending)
{
    return ((struct sending *)sending)->size;
}

static size_t pack(void *state, size_t offset, void *into, size_t capacity)
{
    const struct sending *sending = state;
    size_t size = MIN(capacity, sending->size - offset);
    memcpy(into, (const char *)sending->message + offset, size);
    return size;
}

static void finish_pack(void *sending)
{
    (void)sending;
}

static ucs_status_t message_arrived(void *argument, const void *header, size_t header_size,
                                    void *message, size_t size, const ucp_am_recv_param_t *param)
{
    (void)header, (void)header_size;
    const struct ucx_worker *worker = argument;
    if (!(param->recv_attr & UCP_AM_RECV_ATTR_FLAG_RNDV))
        worker->events.received(worker->events.owner, message, size);
    return UCS_OK;
}

tl_status channels_start(struct ucx_worker *worker, const tl_nic *nic)
{
    static const ucp_generic_dt_ops_t copying = {
        .start_pack = start_pack, .packed_size = packed_size, .pack = pack, .finish = finish_pack};
    ucp_am_handler_param_t handler = {
        .field_mask = UCP_AM_HANDLER_PARAM_FIELD_ID | UCP_AM_HANDLER_PARAM_FIELD_FLAGS |
                      UCP_AM_HANDLER_PARAM_FIELD_CB | UCP_AM_HANDLER_PARAM_FIELD_ARG,
        .id = MESSAGE_ID,
        .flags = UCP_AM_FLAG_WHOLE_MSG,
        .cb = message_arrived,
        .arg = worker};
    tl_status status = check(ucx.ucp_worker_set_am_recv_handler(worker->target, &handler),
                             "ucp_worker_set_am_recv_handler");
    if (status || nic->kind == TL_NIC_TCP)
        return status;
    return check(ucx.ucp_dt_create_generic(&copying, NULL, &worker->copied),
                 "ucp_dt_create_generic");
}

/* UCX calls this too, and its endpoint must not be closed from there. */
static void channel_failed(void *argument, ucp_ep_h handle, ucs_status_t result)
{
    (void)handle;
    struct ucx_channel *channel = argument;
    if (channel->failure)
        return;
    channel->failure = result;
    HASH_DEL(channel->worker->channels, channel);
    if (!channel->users)
        LL_PREPEND(channel->worker->dead_channels, channel);
}

void channels_sweep(struct ucx_worker *worker, bool all)
{
    while (all && worker->channels)
        channel_failed(worker->channels, NULL, UCS_ERR_CANCELED);
    for (struct ucx_channel *channel; (channel = worker->dead_channels); free(channel)) {
        worker->dead_channels = channel->next;
        ucx_abort_ep(channel->handle);
    }
}

static tl_status add_channel(struct ucx_worker *worker, const void *address, size_t size,
                             struct ucx_channel **result)
{
    struct ucx_channel *channel = calloc(1, sizeof *channel + size);
    if (channel) {
        channel->worker = worker;
        memcpy(channel->address, address, size);
        HASH_ADD(hh, worker->channels, address, size, channel);
    }
    if (!channel || !HASH_ADDED(channel, hh)) {
        free(channel);
        return FAIL_NO_MEMORY("a channel");
    }
    tl_status status =
        ucx_create_ep(worker->target, address, size, (ucp_err_handler_t){channel_failed, channel},
                      &channel->handle);
    if (status) {
        HASH_DEL(worker->channels, channel);
        free(channel);
        return status;
    }
    *result = channel;
    return TL_OK;
}

tl_status channel_open(void *argument, const void *address, size_t size, void **result)
{
    struct ucx_worker *worker = argument;
    struct ucx_channel *channel;
    HASH_FIND(hh, worker->channels, address, size, channel);
    tl_status status = channel ? TL_OK : add_channel(worker, address, size, &channel);
    if (!status) {
        channel->users++;
        *result = channel;
    }
    return status;
}

/* A channel also counts as broken when its peer is only slow. Closing a sound endpoint would break
 * the peer's channel to us, so only a failure that UCX has reported ends one. */
void channel_close(void *argument, bool is_broken)
{
    (void)is_broken;
    struct ucx_channel *channel = argument;
    if (!--channel->users && channel->failure)
        LL_PREPEND(channel->worker->dead_channels, channel);
}

static void send_ended(void *request, ucs_status_t result, void *argument)
{
    (void)result;
    struct sending *sending = argument;
    sending->worker->sends--;
    free(sending->message);
    free(sending);
    if (request)
        ucx.ucp_request_free(request);
}

tl_status channel_send(void *argument, void *message, size_t size)
{
    struct ucx_channel *channel = argument;
    struct ucx_worker *worker = channel->worker;
    struct sending *sending = channel->failure ? NULL : malloc(sizeof *sending);
    ucs_status_t result = channel->failure ?: UCS_ERR_NO_MEMORY;
    if (sending) {
        *sending = (struct sending){worker, message, size};
        bool is_copied = worker->copied && size >= ZCOPY_FROM / 2;
        ucp_request_param_t param = {.op_attr_mask =
                                         UCP_OP_ATTR_FIELD_CALLBACK | UCP_OP_ATTR_FIELD_USER_DATA |
                                         UCP_OP_ATTR_FIELD_FLAGS | UCP_OP_ATTR_FIELD_MEMORY_TYPE |
                                         (is_copied ? UCP_OP_ATTR_FIELD_DATATYPE : 0),
                                     .flags = UCP_AM_SEND_FLAG_EAGER,
                                     .cb.send = send_ended,
                                     .datatype = worker->copied,
                                     .user_data = sending,
                                     .memory_type = UCS_MEMORY_TYPE_HOST};
        worker->sends++;
        void *request =
            ucx.ucp_am_send_nbx(channel->handle, MESSAGE_ID, NULL, 0, is_copied ? sending : message,
                                is_copied ? 1 : size, &param);
        if (UCS_PTR_IS_PTR(request))
            return TL_OK;
        result = UCS_PTR_STATUS(request);
        send_ended(NULL, result, sending);
    } else {
        free(message);
    }
    return result ? FAIL(TL_ERR_DISCONNECTED, "%s", ucx.ucs_status_string(result)) : TL_OK;
}
