/* Asking a lease's owner where its blocks are, so that the NIC can read them. */
#include "exec/rdma/lease_map.h"
#include "exec/rdma/link.h"

static const struct payload payload;

static void send_locate(struct initiator *initiator, tl_transfer *transfer)
{
    struct frame frame = {FRAME_LOCATE, .value = transfer->remote->table.lease.key};
    transfer_issued(transfer, 0, true);
    initiator_issue(initiator, (struct request){transfer, &payload, .awaits_data = true});
    lane_send_private(&initiator->lane, frame, NULL, NULL, 0);
}

static const char *receive_map(struct initiator *initiator, struct request *request,
                               const struct frame *frame, struct reader *body)
{
    struct rkey_client *client = rkey_client_of(&initiator->lane);
    if (!frame->value || frame->value > MAX_MAP_SIZE)
        return "it sent a map past the limits";
    if (!(client->map = malloc(client->map_size = frame->value)))
        return "there is no memory for its map";
    access_private(&initiator->lane.in->access, client->map, client->map_size);
    return NULL;
}

/* Drops the lock. The next executor needs no map, and finds out what is wrong, if anything is. */
static void take_map(const struct rdma_link *link, tl_transfer *transfer, const uint8_t *bytes,
                     size_t size)
{
    transfer_hold(transfer);
    context_unlock(transfer->peer->context);
    tl_layout *map = lease_map_decode(transfer->peer, bytes, size);
    context_lock(transfer->peer->context);
    if (!transfer_unhold(transfer)) {
        tl_layout_release(map);
    } else if (!map || layout_piece_size(map) != transfer->remote->table.lease.grain ||
               link->state == LINK_UNUSABLE) {
        tl_layout_release(map);
        transfer_fall_back(transfer);
    } else {
        tl_layout_release(rdma_state_of(transfer)->map);
        rdma_state_of(transfer)->map = map;
        if (!transfer->retry)
            transfer_resubmit(transfer);
        transfer_advance(transfer, 0);
    }
}

static void finish_locate(struct initiator *initiator, const struct request *request,
                          const struct frame *frame, const char *reason)
{
    struct rkey_client *client = rkey_client_of(&initiator->lane);
    uint8_t *map = client->map;
    client->map = NULL;
    if (request->transfer && frame->refusal == REFUSAL_UNMAPPED)
        transfer_fall_back(request->transfer);
    else if (request->transfer && frame->refusal)
        transfer_refuse(request->transfer, frame->refusal, frame->value, reason);
    else if (request->transfer)
        take_map(client->link, request->transfer, map, client->map_size);
    free(map);
}

static const struct payload payload = {.is_control = true,
                                       .needs_lane_zero = true,
                                       .send = send_locate,
                                       .receive = receive_map,
                                       .finish = finish_locate};

void link_locate(struct rdma_link *link, tl_transfer *transfer)
{
    rdma_state_of(transfer)->unsent_at_locate = transfer->bytes_unsent;
    session_enqueue(link->session, transfer, &payload);
}
