/* Atomic adds to a peer's GPU memory. Each is a WRITE whose local side only repeats the remote. */
#include "exec/gpu/gpu.h"

static const struct payload payload;

static void send_add(struct initiator *initiator, tl_transfer *transfer)
{
    struct lane *lane = &initiator->lane;
    struct request request = {transfer, &payload, transfer_seek(transfer), .is_write = true};
    request.range.bytes = request.weight = (uint32_t)transfer_split(transfer, sizeof(uint64_t));
    transfer->info.transport = lane->transport->name;
    uint8_t *body = lane_body(lane);
    transfer_encode_remote(transfer, &transfer->remote_cursor, request.weight,
                           &lane->out->access.pieces, &body);
    /* The addend lies behind the body, so that it outlasts a transfer that is released. */
    write_u64(&(uint8_t *){body}, *EXECUTOR_STATE(transfer, uint64_t));
    initiator_issue(initiator, request);
    lane_send_private(lane, (struct frame){FRAME_GPU_ADD, .value = request.weight}, body, body,
                      request.weight);
}

static void finish_add(struct initiator *initiator, const struct request *request,
                       const struct frame *frame, const char *reason)
{
    if (request->transfer)
        transfer_answered(request->transfer, request->weight, frame->refusal, frame->value, reason);
}

static const struct payload payload = {
    .is_at_most_once = true, .send = send_add, .finish = finish_add};

static struct task *submit(struct executor *executor, tl_transfer *transfer)
{
    return session_enqueue(CONTAINER_OF(transfer->endpoint, struct session, endpoint), transfer,
                           &payload);
}

tl_status transfer_create_add(tl_layout *word, uint64_t addend, tl_transfer **result)
{
    static const struct executor_ops ops = {.submit = submit};
    static struct executor executor = {&ops};
    tl_status status = transfer_new(word, word, TRANSFER_WRITE, result);
    if (!status) {
        (*result)->executor = &executor;
        (*result)->is_bound = true;
        *EXECUTOR_STATE(*result, uint64_t) = addend;
    }
    return status;
}
