/* What an initiator sends next. */
#include "net/initiator_state.h"

/* Little may queue ahead of a notification or a small transfer. */
#define CONTROL_WINDOW_BYTES (256 * KIB)
/* A request on the one-copy path carries no data, so it can stand for more. */
#define LENT_REQUEST_BYTES (2 * MIB)
#define LENT_WINDOW_BYTES (4 * LENT_REQUEST_BYTES)
/* After this many small frames in a row, a large transfer gets one in. */
#define SMALL_STREAK 64

/* A notification may tell the owner to reuse its blocks, so none overtakes a failed WRITE. */
static bool may_send_notification(const struct initiator *initiator)
{
    const struct session *session = initiator->session;
    return !initiator->number && session->notifications && !session->is_own &&
           !session->orphaned_writes && initiator->notification_bytes < NOTIFY_WINDOW_BYTES &&
           initiator->notifications_issued - initiator->notifications_confirmed < NOTIFY_WINDOW;
}

static bool has_ask(const struct initiator *initiator)
{
    return initiator_rdma(initiator) && rdma_link_has_ask(initiator_rdma(initiator));
}

static bool may_issue(const struct initiator *initiator, const tl_transfer *transfer)
{
    return initiator->issued - initiator->answered < WINDOW && !initiator->is_probing &&
           !(transfer->kind == TRANSFER_WRITE && initiator->session->orphaned_writes);
}

static bool may_request(const struct initiator *initiator, const tl_transfer *transfer)
{
    if (!transfer || !may_issue(initiator, transfer))
        return false;
    return !transfer->local->table.has_gpu ||
           (initiator->lane.gpu.job_count < LANE_JOBS &&
            !(initiator->number && session_can_map(initiator->session, transfer)));
}

/* A job to send, or to drop because its transfer has failed. */
static struct gpu_job *sendable_job(const struct initiator *initiator)
{
    struct gpu_job *job = initiator->lane.gpu.jobs ? request_ready(&initiator->lane) : NULL;
    return job && (!job_transfer(job) || may_issue(initiator, job_transfer(job))) ? job : NULL;
}

/* An owner may close once its lease is used, and only lane 0 is heard out after that. */
static bool may_send_small(const struct initiator *initiator)
{
    const tl_transport *transport = initiator->lane.transport;
    const tl_transfer *transfer = initiator->session->small;
    bool is_on_socket = !(transport->flags & TL_TRANSPORT_IN_MEMORY);
    return may_request(initiator, transfer) &&
           !(initiator->number && transfer->question == QUESTION_USE) &&
           !(is_on_socket && initiator->bytes_unanswered >= CONTROL_WINDOW_BYTES);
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
    return has_gpu || progress_is_contended(&initiator->lane.agent->progress) ? 1 : 4;
}

static uint64_t window_for(const struct initiator *initiator, const tl_transfer *transfer)
{
    const tl_transport *transport = initiator->lane.transport;
    if (session_can_lend(initiator->session, transfer))
        return LENT_WINDOW_BYTES;
    if (transport->flags & TL_TRANSPORT_IN_MEMORY)
        return transport->window_bytes / ring_divisor(initiator, transfer);
    return initiator->session->paths.count > 1
               ? transport->window_bytes
               : MIN(transport->window_bytes, rate_window(&initiator->rate));
}

static uint64_t request_size_for(const struct initiator *initiator, const tl_transfer *transfer)
{
    const tl_transport *transport = initiator->lane.transport;
    /* Tiles are copied the faster, the more of their rows come at once. */
    if (transport->flags & TL_TRANSPORT_IN_MEMORY)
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
           may_send_small(initiator) || may_send_large(initiator) || sendable_job(initiator) ||
           has_ask(initiator) || initiator->owes_tally;
}

static void send_notification(struct initiator *initiator)
{
    struct notification *notification = initiator->session->notifications;
    session_unqueue_notification(initiator->session, notification);
    notification->state = NOTIFICATION_SENT;
    DL_APPEND(initiator->notifications, notification);
    initiator->notifications_issued++;
    initiator->notification_bytes += notification->size;
    if (notification->transfer && !notification->transfer->info.transport)
        notification->transfer->info.transport = initiator->lane.transport->name;
    bool is_urgent = notification->transfer || initiator->lane.agent->state != AGENT_OPEN;
    access_private(&initiator->lane.out->access, notification->message, notification->size);
    struct frame frame = {FRAME_NOTIFY, is_urgent ? FRAME_URGENT : 0, .value = notification->size};
    lane_send(&initiator->lane, frame, NULL);
}

void initiator_issue(struct initiator *initiator, struct request request)
{
    if (initiator_measures_rate(initiator) && initiator->issued == initiator->answered)
        rate_start(&initiator->rate);
    *request_at(initiator, initiator->issued++) = request;
    initiator->bytes_unanswered += request.weight;
}

static void send_job(struct initiator *initiator, struct gpu_job *job)
{
    tl_transfer *transfer = job_transfer(job);
    initiator->sent_job_last = true;
    if (!transfer) {
        lane_release_job(&initiator->lane, job);
        return;
    }
    initiator_issue(initiator, (struct request){transfer,
                                                {job->local_start, job->remote_start, job->bytes},
                                                job,
                                                .weight = request_send(&initiator->lane, job),
                                                .is_write = transfer->kind == TRANSFER_WRITE,
                                                .is_mapped = job->kind == JOB_MAPPED,
                                                .locates = request_locates(job)});
}

/* May fail the transfer instead, or only prepare a job, which may drop the lock. */
static void send_request(struct initiator *initiator, tl_transfer *transfer)
{
    struct lane *lane = &initiator->lane;
    struct access *access = &lane->out->access;
    struct request request = {transfer, transfer_seek(transfer),
                              .is_write = transfer->kind == TRANSFER_WRITE};
    bool has_bytes = transfer->bytes_unsent;
    uint64_t most_bytes = request_size_for(initiator, transfer);
    if (has_bytes && !transfer->is_add &&
        layout_gpu(transfer->local, transfer->local_cursor) >= 0) {
        request_prepare(lane, initiator->session, transfer, most_bytes);
        return;
    }
    bool prefers_cma = initiator_prefers_cma(initiator, transfer);
    if (prefers_cma && !transfer_is_bulk(transfer) && initiator_read_by_cma(initiator, transfer))
        return;
    bool is_remote_on_gpu = has_bytes && layout_gpu(transfer->remote, transfer->remote_cursor) >= 0;
    bool may_lend = session_can_lend(initiator->session, transfer),
         is_bulk = transfer_is_bulk(transfer);
    uint64_t bytes = transfer_split_tiled(transfer, may_lend ? LENT_REQUEST_BYTES : most_bytes);
    transfer->info.transport = lane->transport->name;

    uint8_t *body = lane_body(lane);
    transfer_encode_remote(transfer, &transfer->remote_cursor, bytes, &access->pieces, &body);
    if (transfer->is_add) {
        write_u64(&(uint8_t *){initiator->addend}, transfer->addend);
        access_private(access, initiator->addend, sizeof initiator->addend);
    } else if (request.is_write) {
        if (!access_open_side(lane->agent, access, 0, transfer, transfer->local,
                              &transfer->local_cursor, bytes)) {
            access_private(access, NULL, 0);
            return;
        }
        request.was_lent = may_lend = may_lend && lane_lend_payload(lane, &body);
    } else {
        layout_skip(transfer->local, &transfer->local_cursor, bytes);
    }
    request.range.bytes = request.weight = (uint32_t)bytes;
    request.streams = is_bulk && !may_lend;
    initiator_issue(initiator, request);
    struct frame frame = {request.is_write ? FRAME_WRITE : FRAME_READ, .value = bytes};
    frame.flags = (is_bulk ? FRAME_BULK : 0) | (may_lend ? FRAME_LENT : 0) |
                  (is_remote_on_gpu ? FRAME_GPU : 0) | (transfer->is_add ? FRAME_ADD : 0) |
                  (transfer_tiles(transfer, transfer->remote) ? FRAME_TILED : 0) |
                  (request.streams && transfer->bytes_unsent ? FRAME_MORE : 0) |
                  (prefers_cma ? FRAME_EXPOSE : 0);
    lane_send(lane, frame, body);
}

bool initiator_next_frame(struct lane *lane)
{
    struct initiator *initiator = initiator_of(lane);
    struct session *session = initiator->session;
    bool large_is_due = initiator->small_streak >= SMALL_STREAK && may_send_large(initiator);
    /* Ready jobs alternate with everything else, which includes preparing more of them. */
    struct gpu_job *job = sendable_job(initiator);
    bool job_is_due = job && !initiator->sent_job_last;
    initiator->sent_job_last = false;
    if (initiator->ping == PING_DUE) {
        initiator->ping = PING_SENT;
        bool tests_path = initiator->is_probing && session->paths.count > 1;
        lane_send(lane, (struct frame){.type = FRAME_PING},
                  lane_padding(lane, tests_path ? PROBE_SIZE : 0));
    } else if (has_ask(initiator)) {
        rdma_link_send_ask(session->rdma, lane);
    } else if (job_is_due) { /* NOLINT(bugprone-branch-clone): the order is the priority */
        send_job(initiator, job);
    } else if (!large_is_due && may_send_notification(initiator)) {
        initiator->small_streak++;
        send_notification(initiator);
    } else if (!large_is_due && may_send_small(initiator)) {
        initiator->small_streak++;
        (session->small->question ? initiator_ask_of_lease : send_request)(initiator,
                                                                           session->small);
    } else if (may_send_large(initiator)) {
        uintptr_t first = (uintptr_t)session->large;
        initiator->small_streak = 0;
        send_request(initiator, session->large);
        if (!lane->task.ended && session->large &&
            ((uintptr_t)session->large != first || session->paths.count > 1))
            session_wake_lanes(session);
    } else if (job) {
        send_job(initiator, job);
    } else if (initiator->owes_tally) {
        uint8_t *body = lane_body(lane);
        write_u64(&body, initiator->unreported_reads);
        access_private(&lane->out->access, NULL, 0);
        lane_send(lane, (struct frame){FRAME_TALLY, .value = initiator->unreported_bytes}, body);
        initiator->owes_tally = false;
        initiator->unreported_reads = initiator->unreported_bytes = 0;
    } else {
        /* While the window is full and the owner is not running, the initiator helps itself. */
        return lane->is_starved && session->large &&
               initiator_prefers_cma(initiator, session->large) &&
               initiator_read_by_cma(initiator, session->large);
    }
    return true;
}

void initiator_frame_sent(struct lane *lane)
{
    struct initiator *initiator = initiator_of(lane);
    struct request *latest = request_at(initiator, initiator->sent);
    if (initiator->sent < initiator->issued && latest->is_write && latest->job) {
        lane_release_job(lane, latest->job);
        latest->job = NULL;
    }
    initiator->sent = initiator->issued;
    initiator->notifications_sent = initiator->notifications_issued;
}
