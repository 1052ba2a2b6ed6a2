/* What an initiator sends next. */
#include "net/initiator.h"

/* Little may queue ahead of a notification or a small transfer. */
#define CONTROL_WINDOW_BYTES (256 * KIB)
#define ONE_COPY_WINDOW_BYTES (8 * MIB)
/* After this many small frames in a row, a large transfer gets one in. */
#define SMALL_STREAK 64

static bool may_send_notification(const struct initiator *initiator)
{
    const struct outbox *outbox = &initiator->session->outbox;
    return !initiator->number && outbox->queued && !outbox->orphaned_writes &&
           initiator->notification_bytes < NOTIFY_WINDOW_BYTES &&
           initiator->notifications_issued - initiator->notifications_confirmed < NOTIFY_WINDOW;
}

bool initiator_may_issue(const struct initiator *initiator, const tl_transfer *transfer)
{
    uint64_t unanswered = initiator->issued - initiator->answered;
    return unanswered < WINDOW && !initiator->is_probing &&
           !(unanswered && request_at(initiator, initiator->issued - 1)->goes_alone) &&
           !(transfer->kind == TRANSFER_WRITE && session_has_orphaned_writes(initiator->session));
}

static bool may_request(const struct initiator *initiator, const tl_transfer *transfer)
{
    if (!transfer || !initiator_may_issue(initiator, transfer))
        return false;
    const struct payload *payload = transfer->payload;
    return !(initiator->number && payload->needs_lane_zero) &&
           (!payload->may_send || payload->may_send(initiator, transfer));
}

/* Widens a window that suits a cluster's own network to what a long link holds. */
static uint64_t widened(const struct initiator *initiator, uint64_t window)
{
    return MAX(window, rate_long_window(&initiator->rate));
}

static bool may_send_small(const struct initiator *initiator)
{
    return may_request(initiator, initiator->session->small) &&
           !(initiator->lane.transport->needs_control_stream &&
             initiator->bytes_unanswered >= widened(initiator, CONTROL_WINDOW_BYTES));
}

/* With several paths, a lane takes a request only if that will not make it the last to finish; the
 * one that would finish it first always may. */
static bool is_fair_share(const struct initiator *initiator, const tl_transfer *transfer)
{
    const struct session *session = initiator->session;
    if (!rate_is_known(&initiator->rate))
        return initiator->bytes_unanswered < RATE_TRIAL_BYTES;
    uint64_t next = MIN(rate_request_bytes(&initiator->rate), transfer->bytes_unsent);
    double finish = (double)(initiator->bytes_unanswered + next) / rate_of(&initiator->rate);
    double work = (double)transfer->bytes_unsent, rate = 0;
    bool is_first = true;
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        const struct initiator *other = session->initiators[lane];
        if (!other || !rate_is_known(&other->rate) ||
            !session_lane_carries(session, lane, transfer))
            continue;
        work += (double)other->bytes_unanswered;
        rate += rate_of(&other->rate);
        is_first &= other == initiator ||
                    finish <= (double)(other->bytes_unanswered + next) / rate_of(&other->rate);
    }
    return is_first || finish <= work / rate;
}

/* Whatever is in the window is ahead of the next transfer, so it holds what keeps the link busy and
 * little more. A ring needs only a part of its own, unless an end waits for a core or a GPU. */
static unsigned ring_divisor(const struct initiator *initiator, const tl_transfer *transfer)
{
    bool has_gpu = transfer->local->table.has_gpu || transfer->remote->table.has_gpu;
    return has_gpu || progress_is_contended(&initiator->lane.context->progress) ? 1 : 4;
}

static uint64_t window_for(const struct initiator *initiator, const tl_transfer *transfer)
{
    const tl_transport *transport = initiator->lane.transport;
    if (transfer->payload->is_one_copy)
        return ONE_COPY_WINDOW_BYTES;
    if (transport->is_polled)
        return transport->window_bytes / ring_divisor(initiator, transfer);
    return widened(initiator, initiator->session->paths.count > 1
                                  ? transport->window_bytes
                                  : MIN(transport->window_bytes, rate_window(&initiator->rate)));
}

uint64_t initiator_request_limit(const struct initiator *initiator, const tl_transfer *transfer)
{
    const tl_transport *transport = initiator->lane.transport;
    /* Tiles are copied the faster, the more of their rows come at once. */
    if (transport->is_polled)
        return transport->chunk_bytes /
               (layout_is_tiled(transfer->local) || layout_is_tiled(transfer->remote)
                    ? 1
                    : ring_divisor(initiator, transfer));
    bool has_rate = initiator->session->paths.count > 1 || rate_is_known(&initiator->rate);
    return has_rate ? MIN(transport->chunk_bytes, rate_request_bytes(&initiator->rate))
                    : transport->chunk_bytes;
}

static bool may_send_large(const struct initiator *initiator)
{
    const struct session *session = initiator->session;
    const tl_transfer *transfer = session->large;
    return may_request(initiator, transfer) &&
           session_lane_carries(session, initiator->number, transfer) &&
           initiator->bytes_unanswered < window_for(initiator, transfer) &&
           (session->paths.count < 2 || is_fair_share(initiator, transfer));
}

bool initiator_has_frame(const struct lane *lane)
{
    const struct initiator *initiator = initiator_of(lane);
    return initiator->ping == PING_DUE || may_send_notification(initiator) ||
           may_send_small(initiator) || may_send_large(initiator) ||
           (lane->extensions && lane_ready_extension(lane));
}

static void send_notification(struct initiator *initiator)
{
    struct notification *notification = initiator->session->outbox.queued;
    outbox_remove(&initiator->session->outbox, notification);
    notification->state = NOTIFICATION_SENT;
    DL_APPEND(initiator->notifications, notification);
    initiator->notifications_issued++;
    initiator->notification_bytes += notification->size;
    if (notification->transfer && !notification->transfer->info.transport)
        notification->transfer->info.transport = initiator->lane.transport->name;
    bool is_urgent = notification->transfer || initiator->lane.context->state != CONTEXT_OPEN;

    struct frame frame = {FRAME_NOTIFY, is_urgent ? FRAME_URGENT : 0, .value = notification->size};
    lane_send_private(&initiator->lane, frame, NULL, notification->message, notification->size);
}

void initiator_issue(struct initiator *initiator, struct request request)
{
    assert(initiator->issued - initiator->answered < WINDOW);
    if (initiator_measures_rate(initiator) && initiator->issued == initiator->answered)
        rate_start(&initiator->rate);
    *request_at(initiator, initiator->issued++) = request;
    initiator->bytes_unanswered += request.weight;
}

static void send_large(struct initiator *initiator)
{
    struct session *session = initiator->session;
    uintptr_t first = (uintptr_t)session->large;
    session->large->payload->send(initiator, session->large);
    if (!initiator->lane.task.ended && session->large &&
        ((uintptr_t)session->large != first || session->paths.count > 1))
        session_wake_lanes(session);
}

bool initiator_next_frame(struct lane *lane)
{
    struct initiator *initiator = initiator_of(lane);
    struct session *session = initiator->session;
    bool large_is_due = initiator->small_streak >= SMALL_STREAK && may_send_large(initiator);
    /* Extensions alternate with everything else, which may be preparing their next frames. */
    struct lane_extension *extension = lane->extensions ? lane_ready_extension(lane) : NULL;
    initiator->extension_went_last = extension && !initiator->extension_went_last;
    if (initiator->ping == PING_DUE) {
        initiator->ping = PING_SENT;
        bool tests_path = initiator->is_probing && session->paths.count > 1;
        lane_send_private(lane, (struct frame){.type = FRAME_PING},
                          lane_padding(lane, tests_path ? PROBE_SIZE : 0), NULL, 0);
    } else if (extension && initiator->extension_went_last) {
        extension->ops->send_frame(extension);
    } else if (!large_is_due && may_send_notification(initiator)) {
        initiator->small_streak++;
        send_notification(initiator);
    } else if (!large_is_due && may_send_small(initiator)) {
        initiator->small_streak++;
        session->small->payload->send(initiator, session->small);
    } else if (may_send_large(initiator)) {
        initiator->small_streak = 0;
        send_large(initiator);
    } else if (!extension) {
        tl_transfer *large = session->large;
        return lane->is_starved && large && large->payload->work_ahead &&
               large->payload->work_ahead(initiator, large);
    }
    return true;
}

void initiator_frame_sent(struct lane *lane)
{
    struct initiator *initiator = initiator_of(lane);
    struct request *latest = request_at(initiator, initiator->sent);
    if (initiator->sent < initiator->issued && latest->payload->sent)
        latest->payload->sent(initiator, latest);
    initiator->sent = initiator->issued;
    initiator->notifications_sent = initiator->notifications_issued;
}
