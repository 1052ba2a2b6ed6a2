/* An initiator's life, and what its session asks of it. */
#include "net/initiator.h"

#define MOST_SILENT_ALONE SECOND

static bool is_streaming(const struct lane *lane)
{
    const struct initiator *initiator = initiator_of(lane);
    return initiator->answered < initiator->issued &&
           request_at(initiator, initiator->answered)->streams;
}

static bool is_idle(const struct lane *lane)
{
    return initiator_of(lane)->answered == initiator_of(lane)->issued;
}

static void lost(struct lane *lane, tl_status status, const char *reason)
{
    session_lane_lost(initiator_of(lane)->session, initiator_of(lane)->number, status, reason);
}

static void destroy(struct lane *lane)
{
    struct initiator *initiator = initiator_of(lane);
    struct notification *notification, *next;
    DL_FOREACH_SAFE (initiator->notifications, notification, next)
        notification_free(lane->net->dispatcher, notification);
    free(initiator);
}

bool initiator_close_if_idle(struct lane *lane)
{
    struct initiator *initiator = initiator_of(lane);
    const struct lane_extension *keeper;
    LL_SEARCH_SCALAR(lane->extensions, keeper, keeps_lane, true);
    return !keeper && !initiator_awaits_answer(initiator) &&
           session_close_idle_lane(initiator->session, initiator->number);
}

static const struct lane_role role = {.space = WINDOW * sizeof(struct request),
                                      .is_idle = is_idle,
                                      .shed = initiator_close_if_idle,
                                      .next_frame = initiator_next_frame,
                                      .has_frame = initiator_has_frame,
                                      .frame_sent = initiator_frame_sent,
                                      .frame_arrived = initiator_frame_arrived,
                                      .is_streaming = is_streaming,
                                      .lost = lost,
                                      .destroy = destroy};

tl_status initiator_prepare(struct connection *connection, unsigned lane)
{
    return connection_prepare(connection, lane, lane_pages_size(&role));
}

tl_status initiator_open(struct session *session, struct connection *connection, bool probes,
                         struct initiator **result)
{
    struct initiator *initiator = calloc(1, sizeof *initiator);
    if (!initiator)
        return FAIL_NO_MEMORY("a connection");
    initiator->session = session;
    initiator->number = connection->lane;
    initiator->is_probing = probes;
    initiator->ping = probes ? PING_DUE : PING_NONE;
    tl_status status = lane_open(&initiator->lane, &role, connection, session);
    if (status)
        free(initiator);
    else
        *result = initiator;
    return status;
}

void initiator_wake_if_useful(struct initiator *initiator)
{
    if (initiator_has_frame(&initiator->lane))
        task_wake(&initiator->lane.task);
}

void initiator_orphan(struct initiator *initiator, const tl_transfer *transfer)
{
    for (uint64_t i = initiator->answered; i < initiator->issued; i++) {
        struct request *request = request_at(initiator, i);
        if (request->transfer == transfer) {
            request->transfer = NULL;
            initiator->session->endpoint.outbox->orphaned_writes += request->is_write;
        }
    }
}

bool initiator_awaits_answer(const struct initiator *initiator)
{
    return initiator->answered < initiator->issued || initiator->notifications ||
           lane_has_busy_extension(&initiator->lane);
}

size_t initiator_unattended_notifications(const struct initiator *initiator)
{
    size_t count = 0;
    const struct notification *notification;
    DL_FOREACH (initiator->notifications, notification)
        count += notification->unattended;
    return count;
}

void initiator_ping(struct initiator *initiator)
{
    if (initiator->is_probing)
        return;
    initiator->ping = PING_DUE;
    task_wake(&initiator->lane.task);
}

void initiator_request_ack(struct initiator *initiator)
{
    if (initiator->notifications)
        initiator_ping(initiator);
}

static bool awaits_held_answer(const struct lane *lane)
{
    const struct lane_extension *at = lane->extensions;
    while (at && !(at->ops->answers_are_held && at->ops->is_busy(at)))
        at = at->next;
    return at;
}

int64_t initiator_check(struct initiator *initiator, int64_t elapsed)
{
    /* A peer that holds notifications or calls back still answers pings, so back-pressure is no
     * stall. */
    if (initiator->ping == PING_NONE &&
        (initiator->notifications || awaits_held_answer(&initiator->lane)))
        initiator_ping(initiator);
    bool awaits = initiator_awaits_answer(initiator) || initiator->is_probing;
    initiator->silent_time =
        awaits && !initiator->lane.heard ? initiator->silent_time + elapsed : 0;
    /* An idle lane's silence counts from the first check after it gets work. */
    initiator->lane.heard = !awaits;
    if (initiator->silent_time && net_is_upgrade(initiator->lane.net, initiator->lane.transport))
        initiator->lane.net->upgrade->probe(initiator->lane.stream);
    return initiator->silent_time;
}

/* A path that drops only large packets goes on acknowledging pings, so the kernel sees nothing
 * wrong at this end. What tells it from a frozen peer is that the peer answers elsewhere. */
bool initiator_path_is_down(struct initiator *initiator, int64_t elsewhere)
{
    struct lane *lane = &initiator->lane;
    bool looks_down = initiator->silent_time && lane->transport->is_down(lane->stream);
    initiator->down_checks = looks_down ? initiator->down_checks + 1 : 0;
    initiator->silent_alone = initiator->silent_time ? initiator->silent_alone + elsewhere : 0;
    /* Once may be a probe of the kernel's that is about to be answered. */
    return initiator->down_checks > 1 ||
           initiator->silent_alone >=
               MIN(MOST_SILENT_ALONE, lane->context->options.stall_timeout / 3);
}

void initiator_give_back(struct initiator *initiator, tl_transfer *transfer,
                         struct byte_range range)
{
    if (transfer->payload->is_at_most_once)
        transfer_fail(transfer, TL_ERR_OUTCOME_UNKNOWN,
                      "a path was lost; outcome unknown: it has taken effect once or not at all");
    else if (transfer_take_back(transfer, range))
        transfer_fail(transfer, TL_ERR_NO_MEMORY, "%s", tl_last_error());
    else if (!transfer->queue)
        session_enqueue(initiator->session, transfer, transfer->payload);
}

void initiator_give_back_requests(struct initiator *initiator)
{
    struct lane *lane = &initiator->lane;
    access_abandon(&lane->in->access);
    access_abandon(&lane->out->access);
    for (uint64_t i = initiator->answered; i < initiator->issued; i++) {
        struct request *request = request_at(initiator, i);
        tl_transfer *transfer = request->transfer;
        request->transfer = NULL;
        if (transfer && !request->job)
            initiator_give_back(initiator, transfer, request->range);
    }
    for (struct lane_extension *at = lane->extensions; at; at = at->next) {
        if (at->ops->give_back)
            at->ops->give_back(at);
    }
}

bool initiator_give_back_notifications(struct initiator *initiator,
                                       struct unacknowledged *unacknowledged)
{
    struct notification *kept = NULL;
    /* Another thread may be in the middle of sending the last one, which therefore stays. */
    if (initiator->notifications_sent < initiator->notifications_issued) {
        kept = initiator->notifications->prev;
        struct notification *copy = malloc(notification_weight(kept));
        if (!copy)
            return false;
        memcpy(copy, kept, notification_weight(kept));
        if (copy->transfer)
            copy->transfer->notification = copy;
        DL_DELETE(initiator->notifications, kept);
        DL_APPEND(initiator->notifications, copy);
        kept->transfer = NULL;
        kept->unattended = false;
    }
    *unacknowledged = (struct unacknowledged){initiator->notifications, initiator->session->attempt,
                                              initiator->notifications_confirmed};
    initiator->notifications = NULL;
    if (kept)
        DL_APPEND(initiator->notifications, kept);
    return true;
}
