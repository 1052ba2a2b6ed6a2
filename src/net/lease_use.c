/* A holder's two questions about a lease: where its blocks are, and whether a use counts. */
#include "exec/rdma/lease_map.h"
#include "net/initiator_state.h"

void initiator_ask_of_lease(struct initiator *initiator, tl_transfer *transfer)
{
    struct lane *lane = &initiator->lane;
    struct frame frame = {FRAME_LOCATE, .value = transfer->remote->table.lease.key};
    uint8_t *body = lane_body(lane);
    if (transfer->question == QUESTION_USE) {
        frame.type = FRAME_USE;
        frame.flags = transfer->has_read_by_map ? FRAME_MAPPED : 0;
        write_u64(&body, transfer->use);
        transfer->info.transport = transfer->info.transport ?: lane->transport->name;
    }
    transfer_issued(transfer, 0, true);
    initiator_issue(initiator, (struct request){transfer, .question = transfer->question});
    access_private(&lane->out->access, NULL, 0);
    lane_send(lane, frame, body);
}

const char *initiator_map_arrived(struct initiator *initiator, const struct frame *frame)
{
    if (!frame->value || frame->value > MAX_MAP_SIZE)
        return "it sent a map past the limits";
    if (!(initiator->map = malloc(initiator->map_size = frame->value)))
        return "there is no memory for its map";
    access_private(&initiator->lane.in->access, initiator->map, initiator->map_size);
    return NULL;
}

/* The lanes need no map, and know what is wrong, if anything is. */
static void go_without_map(tl_transfer *transfer)
{
    struct session *session = transfer->session;
    transfer->question = QUESTION_NONE;
    transfer->avoids_rdma = true;
    transfer_start_over(transfer);
    session_dial_streams(session);
}

static void take_map(tl_transfer *transfer, const uint8_t *bytes, size_t size)
{
    tl_agent *agent = transfer->peer->agent;
    transfer->accesses_in_use++;
    agent_unlock(agent);
    tl_layout *map = lease_map_decode(transfer->peer, bytes, size);
    agent_lock(agent);
    transfer->accesses_in_use--;
    if (transfer->outcome != TL_PENDING) {
        tl_layout_release(map);
        transfer_settle(transfer);
    } else if (!map || layout_piece_size(map) != transfer->remote->table.lease.grain) {
        tl_layout_release(map);
        go_without_map(transfer);
    } else {
        tl_layout_release(transfer->map);
        transfer->map = map;
        transfer->question = QUESTION_NONE;
        struct session *session = transfer->session;
        if (!transfer->starts_over)
            session_resubmit(session, transfer);
        transfer_advance(transfer, 0);
        session_dial_streams(session);
    }
}

void initiator_lease_answered(struct initiator *initiator, const struct request *request,
                              const struct frame *frame)
{
    tl_transfer *transfer = request->transfer;
    uint8_t *map = initiator->map;
    initiator->map = NULL;
    if (transfer && frame->refusal == REFUSAL_UNMAPPED &&
        (request->question == QUESTION_LOCATE || transfer->has_read_by_map))
        go_without_map(transfer);
    else if (transfer && frame->refusal)
        transfer_refuse(transfer, frame->refusal, frame->value, "");
    else if (transfer && request->question == QUESTION_LOCATE)
        take_map(transfer, map, initiator->map_size);
    else if (transfer)
        transfer_advance(transfer, 0);
    free(map);
}
