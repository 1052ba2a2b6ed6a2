/* The target's side of READs and WRITEs of host memory. */
#include "exec/stream/stream.h"
#include "net/target.h"

static const char malformed[] = "it sent a malformed list of blocks";

/* False if the list is malformed. A refusal is left in the access. */
static bool open_request(struct lane *lane, struct access *access, unsigned mode,
                         const struct frame *frame, struct reader *body)
{
    bool is_tiled = frame->flags & FRAME_TILED;
    if (is_tiled ? frame->flags & FRAME_LENT ||
                       !tiles_decode(body, frame->value, &access->tiling, &access->pieces)
                 : !pieces_decode(body, frame->value, &access->pieces))
        return false;
    mode |= (is_tiled ? ACCESS_TILED : 0) | (frame->flags & FRAME_BULK ? ACCESS_BULK : 0);
    access_open(lane->net->registry, access, mode | lane_trust(lane), NULL);
    return true;
}

static void send_data(struct lane *lane)
{
    struct frame frame = {FRAME_DATA, .value = lane->out->access.vector.bytes};
    uint8_t *body = lane_body(lane);
    if (lane->in->frame.flags & FRAME_LENT && lane_lend_payload(lane, &body))
        frame.flags = FRAME_LENT;
    lane_send(lane, frame, body);
    target_owe(lane, target_finish_read);
}

static const char *read_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    struct access *access = &lane->out->access;
    if (!open_request(lane, access, 0, frame, body))
        return malformed;
    if (!access->refusal && (frame->flags & (FRAME_EXPOSE | FRAME_TILED)) == FRAME_EXPOSE)
        cma_expose(lane, access);
    target_owe(lane, access->refusal ? target_finish_read : send_data);
    return NULL;
}

static const char *write_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    bool is_sound = open_request(lane, &lane->in->access, ACCESS_WRITE, frame, body) &&
                    (!(frame->flags & FRAME_LENT) || lane_copy_lent(lane, body));
    return is_sound ? NULL : malformed;
}

static void write_received(struct lane *lane, const struct frame *frame)
{
    target_owe(lane, target_finish_write);
}

static const char *tally_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    target_count(lane, false, read_u64(body), frame->value, false);
    return NULL;
}

const struct frame_handler stream_handlers[] = {
    {FRAME_READ, .arrived = read_arrived},
    {FRAME_WRITE, .arrived = write_arrived, write_received},
    {FRAME_TALLY, .arrived = tally_arrived},
    {0}};
