/* The initiator's side of the stream executor. */
#include "exec/stream/stream.h"

/* A lent request carries no data, so it can stand for more. */
#define LENT_REQUEST_BYTES (2 * MIB)

static const struct payload in_stream, lent;

static void send_request(struct initiator *initiator, tl_transfer *transfer)
{
    struct lane *lane = &initiator->lane;
    struct access *access = &lane->out->access;
    bool is_write = transfer->kind == TRANSFER_WRITE, is_bulk = transfer_is_bulk(transfer);
    bool wants_cma = cma_suits(initiator, transfer), lends = transfer->payload == &lent;
    if (wants_cma && !is_bulk && cma_read(initiator, transfer))
        return;
    struct request request = {transfer, &in_stream, transfer_seek(transfer), .is_write = is_write,
                              .awaits_data = !is_write};
    struct frame frame = {is_write ? FRAME_WRITE : FRAME_READ};
    if (transfer->bytes_unsent && layout_gpu(transfer->remote, transfer->remote_cursor) >= 0)
        frame.type = is_write ? FRAME_GPU_WRITE : FRAME_GPU_READ;
    frame.value = transfer_split_tiled(
        transfer, lends ? LENT_REQUEST_BYTES : initiator_request_limit(initiator, transfer));
    transfer->info.transport = lane->transport->name;

    uint8_t *body = lane_body(lane);
    transfer_encode_remote(transfer, &transfer->remote_cursor, frame.value, &access->pieces, &body);
    if (!is_write) {
        layout_skip(transfer->local, &transfer->local_cursor, frame.value);
    } else if (transfer_open_next(transfer, access, 0, transfer->local, &transfer->local_cursor,
                                  frame.value)) {
        request.was_lent = lends = lends && lane_lend_payload(lane, &body);
    } else {
        access_private(access, NULL, 0);
        return;
    }
    request.range.bytes = request.weight = (uint32_t)frame.value;
    request.streams = is_bulk && !lends;
    initiator_issue(initiator, request);
    frame.flags = (is_bulk ? FRAME_BULK : 0) | (lends ? FRAME_LENT : 0) |
                  (transfer_tiles(transfer, transfer->remote) ? FRAME_TILED : 0) |
                  (request.streams && transfer->bytes_unsent ? FRAME_MORE : 0) |
                  (wants_cma && cma_is_worth_asking(initiator) ? FRAME_EXPOSE : 0);
    lane_send(lane, frame, body);
}

static bool read_ahead(struct initiator *initiator, tl_transfer *transfer)
{
    return cma_suits(initiator, transfer) && cma_read(initiator, transfer);
}

static const char *receive_data(struct initiator *initiator, struct request *request,
                                const struct frame *frame, struct reader *body)
{
    struct access *access = &initiator->lane.in->access;
    tl_transfer *transfer = request->transfer;
    request->was_lent = frame->flags & FRAME_LENT;
    if (frame->value != request->range.bytes)
        return "it sent data that was not asked for";
    if (request->was_lent && transfer && transfer->payload != &lent)
        return "it lent data that was not asked for so";
    struct cursor start = request->range.local;
    if (transfer)
        transfer_open_next(transfer, access, ACCESS_WRITE, transfer->local, &start, frame->value);
    else
        access_nothing(access, request->range.bytes);
    if (!request->was_lent)
        return NULL;
    if (!lane_copy_lent(&initiator->lane, body))
        return "it sent a malformed list of blocks";
    request->refusal = (uint8_t)access->refusal;
    return NULL;
}

static void finish_request(struct initiator *initiator, const struct request *request,
                           const struct frame *frame, const char *reason)
{
    tl_transfer *transfer = request->transfer;
    enum refusal refusal = frame->refusal ?: request->refusal;
    if (!transfer)
        return;
    if (request->was_lent && (refusal == REFUSAL_UNMAPPED || refusal == REFUSAL_RECALLED)) {
        /* If the source has really gone, the copy through the stream says so. */
        EXECUTOR_STATE(transfer, struct stream_state)->avoids_one_copy = true;
        transfer_retry(transfer);
        return;
    }
    transfer->info.bytes_mapped += request->was_lent && !refusal ? request->range.bytes : 0;
    transfer_answered(transfer, request->range.bytes, refusal, frame->value, reason);
}

static const struct payload in_stream = {.send = send_request,
                                         .work_ahead = read_ahead,
                                         .receive = receive_data,
                                         .finish = finish_request};

/* Its requests are taken in as those of `in_stream`, since the source may decline to lend. */
static const struct payload lent = {.is_one_copy = true, .send = send_request};

static bool can_lend(const struct session *session, const tl_transfer *transfer)
{
    const tl_layout *source = transfer->kind == TRANSFER_READ ? transfer->remote : transfer->local;
    return session->transport->lend && !source->table.has_unshareable &&
           transfer->info.bytes > SMALL_BYTES && !transfer->remote->table.has_gpu &&
           !EXECUTOR_STATE(transfer, struct stream_state)->avoids_one_copy &&
           !layout_is_tiled(transfer->local) && !layout_is_tiled(transfer->remote);
}

static bool accepts(struct executor *executor, const tl_transfer *transfer)
{
    return session_of(transfer->endpoint) && transfer_needs_requests(transfer);
}

static struct task *submit(struct executor *executor, tl_transfer *transfer)
{
    struct session *session = CONTAINER_OF(transfer->endpoint, struct session, endpoint);
    return session_enqueue(session, transfer, can_lend(session, transfer) ? &lent : &in_stream);
}

/* A peer looks again after each copy, so withdrawing a region needs no wait. */
static void revoke_region(struct region_observer *observer, const struct region *region)
{
    if (!region->loan.id && !region->was_exposed)
        return;
    struct lane *lane;
    DL_FOREACH (CONTAINER_OF(observer, struct stream_executor, observer)->net->lanes, lane) {
        if (lane->transport->recall && region->loan.id)
            lane->transport->recall(lane->stream, region->loan.id);
        if (lane->transport->conceal && region->was_exposed)
            lane->transport->conceal(lane->stream, region->key);
    }
}

struct executor *stream_executor_init(struct stream_executor *stream, struct net *net)
{
    static const struct executor_ops ops = {accepts, submit};
    static const struct protocol_ops protocol_ops = {stream_handlers};
    *stream = (struct stream_executor){{&ops}, {&protocol_ops}, {revoke_region}, net};
    net->host_payload = &in_stream;
    net_add_protocol(net, &stream->protocol);
    LL_APPEND(net->registry->observers, &stream->observer);
    return &stream->executor;
}
