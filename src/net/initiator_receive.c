/* The answers to an initiator's requests and notifications. */
#include "net/initiator.h"
#include "platform/text.h"

#include <stdio.h>

static struct request *oldest_request(struct initiator *initiator)
{
    return initiator->answered < initiator->sent ? request_at(initiator, initiator->answered)
                                                 : NULL;
}

static const char *data_arrived(struct initiator *initiator, const struct frame *frame,
                                struct reader *body)
{
    struct request *request = oldest_request(initiator);
    if (!request || !request->awaits_data)
        return "it sent data that was not asked for";
    request->awaits_data = false;
    return request->payload->receive(initiator, request, frame, body);
}

static const char *done_arrived(struct initiator *initiator, const struct frame *frame,
                                const struct reader *body)
{
    struct request *oldest = oldest_request(initiator);
    if (!oldest || (!frame->refusal && oldest->awaits_data))
        return "it answered a request that was not made, or left out its data";
    struct request request = *oldest;
    initiator->answered++;
    initiator->bytes_unanswered -= request.weight;
    if (initiator_measures_rate(initiator))
        rate_record(&initiator->rate, request.weight, initiator->lane.long_round_trip);
    struct session *session = initiator->session;
    bool was_last_orphan =
        !request.transfer && request.is_write && !--session->endpoint.outbox->orphaned_writes;
    if (was_last_orphan || session->paths.count > 1)
        session_wake_lanes(session);
    char reason[MAX_REASON + 1];
    reason[0] = '\0';
    if (frame->refusal && text_is_name((const char *)body->next, body->left))
        snprintf(reason, sizeof reason, "%.*s", (int)body->left, (const char *)body->next);
    request.payload->finish(initiator, &request, frame, reason);
    return NULL;
}

static const char *ack_arrived(struct initiator *initiator, const struct frame *frame)
{
    uint64_t count = frame->value;
    if (count < initiator->notifications_confirmed || count > initiator->notifications_sent)
        return "it confirmed a notification that was not sent";
    if (initiator->ping == PING_SENT)
        initiator->ping = PING_NONE;
    if (initiator->is_probing) {
        initiator->is_probing = false;
        session_lane_ready(initiator->session, initiator->number);
    }
    while (initiator->notifications_confirmed < count) {
        struct notification *notification = initiator->notifications;
        DL_DELETE(initiator->notifications, notification);
        initiator->notification_bytes -= notification->size;
        if (++initiator->notifications_confirmed == count && frame->refusal)
            notification_refuse(&initiator->session->outbox, notification);
        else
            notification_confirm(&initiator->session->outbox, notification,
                                 initiator->lane.transport->name);
    }
    return NULL;
}

const char *initiator_frame_arrived(struct lane *lane, const struct frame *frame,
                                    struct reader *body)
{
    const struct frame_handler *handler = lane_handler(lane, frame->type, true);
    initiator_of(lane)->was_answered = true;
    switch (frame->type) {
    case FRAME_DATA:
        return data_arrived(initiator_of(lane), frame, body);
    case FRAME_DONE:
        return done_arrived(initiator_of(lane), frame, body);
    case FRAME_ACK:
        return ack_arrived(initiator_of(lane), frame);
    case FRAME_GOAWAY:
        initiator_close_if_idle(lane);
        return NULL;
    default:
        return handler ? handler->arrived(lane, frame, body) : "it sent an unknown frame";
    }
}
