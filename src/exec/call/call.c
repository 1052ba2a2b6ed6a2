/* The caller's side of a call. */
#include "exec/call/call.h"

#include "net/initiator.h"
#include "platform/text.h"

/* A lane's unanswered calls, by their number on the wire. */
struct outbound {
    struct lane_extension extension;
    unsigned count;
    struct slot {
        bool is_used;
        tl_transfer *transfer; /* NULL once it has failed */
    } slots[CALL_WINDOW];
};

struct call_state {
    struct remote_call *call;
    struct slot *slot; /* while the call is on a lane */
};

static struct call_state *state_of(const tl_transfer *transfer)
{
    return EXECUTOR_STATE(transfer, struct call_state);
}

/* Parts the slot from its transfer, which it returns. */
static tl_transfer *orphan(struct slot *slot)
{
    tl_transfer *transfer = slot->transfer;
    if (transfer)
        state_of(transfer)->slot = NULL;
    slot->transfer = NULL;
    return transfer;
}

static bool has_no_frame(const struct lane_extension *extension)
{
    return false;
}

static bool awaits_replies(const struct lane_extension *extension)
{
    return ((const struct outbound *)extension)->count;
}

static void give_back(struct lane_extension *extension)
{
    for (size_t i = 0; i < CALL_WINDOW; i++) {
        tl_transfer *transfer = orphan(&((struct outbound *)extension)->slots[i]);
        if (transfer)
            initiator_give_back(initiator_of(extension->lane), transfer, (struct byte_range){0});
    }
}

/* The session has failed the calls by now, or has had them given back. */
static const struct lane_extension_ops extension_ops = {
    has_no_frame, .is_busy = awaits_replies, .give_back = give_back, .close = lane_drop_extension,
    .answers_are_held = true};

static bool may_send(const struct initiator *initiator, const tl_transfer *transfer)
{
    const struct outbound *outbound = lane_extension(&initiator->lane, &extension_ops);
    return !outbound || outbound->count < CALL_WINDOW;
}

static void send_call(struct initiator *initiator, tl_transfer *transfer)
{
    struct lane *lane = &initiator->lane;
    struct outbound *outbound = lane_extension(lane, &extension_ops)
                                    ?: lane_add_extension(lane, &extension_ops, sizeof *outbound);
    if (!outbound) {
        transfer_fail(transfer, TL_ERR_NO_MEMORY, "out of memory for a call");
        return;
    }
    uint64_t number = 0;
    while (outbound->slots[number].is_used)
        number++;
    outbound->count++;
    outbound->slots[number] = (struct slot){true, transfer};
    state_of(transfer)->slot = &outbound->slots[number];
    transfer->info.transport = lane->transport->name;
    transfer_issued(transfer, 0, true);

    const struct remote_call *call = state_of(transfer)->call;
    uint8_t *body = lane_body(lane);
    write_u64(&body, call->key);
    write_bytes(&body, call->request.iov_base, call->request.iov_len);
    lane_send_private(lane, (struct frame){FRAME_CALL, .value = number}, body, NULL, 0);
}

static void take_reply(tl_transfer *transfer, tl_status status, const struct reader *body)
{
    struct iovec *reply = &state_of(transfer)->call->reply;
    const char *text = (const char *)body->next;
    if (status) {
        transfer_fail(transfer, status, "%.*s",
                      text_is_name(text, body->left) ? (int)body->left : 0, text);
    } else if ((reply->iov_base = malloc(body->left + 1))) {
        memcpy(reply->iov_base, body->next, reply->iov_len = body->left);
        transfer_advance(transfer, 0);
    } else {
        transfer_fail(transfer, TL_ERR_NO_MEMORY, "out of memory for a reply");
    }
}

const char *reply_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    struct outbound *outbound = lane_extension(lane, &extension_ops);
    int error = read_u8(body);
    if (!outbound || frame->value >= CALL_WINDOW || !outbound->slots[frame->value].is_used ||
        body->overrun || error > -TL_ERR_LEASE_ENDED)
        return "it sent a malformed reply, or one to no call";
    outbound->count--;
    outbound->slots[frame->value].is_used = false;
    tl_transfer *transfer = orphan(&outbound->slots[frame->value]);
    if (transfer)
        take_reply(transfer, (tl_status)-error, body);
    return NULL;
}

static struct task *submit(struct executor *executor, tl_transfer *transfer)
{
    static const struct payload payload = {
        .is_control = true, .needs_lane_zero = true, .may_send = may_send, .send = send_call};
    return session_enqueue(CONTAINER_OF(transfer->endpoint, struct session, endpoint), transfer,
                           &payload);
}

static void cancel(struct executor *executor, tl_transfer *transfer)
{
    if (state_of(transfer)->slot)
        orphan(state_of(transfer)->slot);
}

tl_status call_post(struct remote_call *call, tl_peer *peer, uint64_t key, const void *request,
                    size_t size)
{
    static const struct executor_ops ops = {.submit = submit, .cancel = cancel};
    static struct executor executor = {&ops};
    assert(size && size <= CALL_BYTES);
    call_release(call);
    *call = (struct remote_call){.key = key, .request = {malloc(size), size}};
    tl_status status = call->request.iov_base ? transfer_create_empty(peer, &call->transfer)
                                              : FAIL_NO_MEMORY("a call");
    if (!status) {
        memcpy(call->request.iov_base, request, size);
        call->transfer->kind = TRANSFER_READ; /* so that a call to the agent itself takes a lane */
        call->transfer->executor = &executor;
        call->transfer->is_bound = true;
        state_of(call->transfer)->call = call;
        status = tl_transfer_post(call->transfer);
    }
    if (status)
        call_release(call);
    return status;
}

void call_release(struct remote_call *call)
{
    tl_transfer_release(call->transfer);
    free(call->request.iov_base);
    free(call->reply.iov_base);
    *call = (struct remote_call){0};
}
