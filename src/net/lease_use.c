/* The last request of a transfer under a lease: whether its owner counts the use. */
#include "net/initiator.h"

/* The number is the same when the request is sent again, and differs for any other post. */
static uint64_t use_number(const struct net *net, const tl_transfer *transfer)
{
    const uint64_t post[] = {(uintptr_t)transfer, (uint64_t)transfer->info.posted_at};
    return XXH3_64bits_withSeed(post, sizeof post, net->use_seed);
}

static void send_use(struct initiator *initiator, tl_transfer *transfer)
{
    struct lane *lane = &initiator->lane;
    struct frame frame = {FRAME_USE, transfer->has_read_by_map ? FRAME_MAPPED : 0,
                          .value = transfer->remote->table.lease.key};
    uint8_t *body = lane_body(lane);
    write_u64(&body, use_number(lane->net, transfer));
    transfer->info.transport = transfer->info.transport ?: lane->transport->name;
    transfer_issued(transfer, 0, true);
    initiator_issue(initiator, (struct request){transfer, &lease_use_payload});
    lane_send_private(lane, frame, body, NULL, 0);
}

static void finish_use(struct initiator *initiator, const struct request *request,
                       const struct frame *frame, const char *reason)
{
    tl_transfer *transfer = request->transfer;
    if (transfer && frame->refusal == REFUSAL_UNMAPPED && transfer->has_read_by_map)
        transfer_fall_back(transfer);
    else if (transfer && frame->refusal)
        transfer_refuse(transfer, frame->refusal, frame->value, reason);
    else if (transfer)
        transfer_advance(transfer, 0);
}

/* An owner may close once its lease is used, and only lane 0 is read to its end after that. */
const struct payload lease_use_payload = {
    .is_control = true, .needs_lane_zero = true, .send = send_use, .finish = finish_use};
