/* What an outlet sends next. */
#include "core/outlet_state.h"

/* Little may queue ahead of a notification or a small transfer. */
#define CONTROL_WINDOW_BYTES (256 * KIB)
/* A request on the one-copy path carries no data, so it can stand for more. */
#define LENT_REQUEST_BYTES (2 * MIB)
#define LENT_WINDOW_BYTES (4 * LENT_REQUEST_BYTES)
/* After this many small frames in a row, a large transfer gets one in. */
#define SMALL_STREAK 64

/* A notification may tell the owner to reuse its blocks, so none overtakes a failed WRITE. */
static bool may_send_note(const struct outlet *outlet)
{
    const struct session *session = outlet->session;
    return !outlet->number && session->notes && !session->is_own && !session->orphaned_writes &&
           outlet->note_bytes < NOTE_WINDOW_BYTES &&
           outlet->notes_issued - outlet->notes_confirmed < NOTE_WINDOW;
}

static bool has_ask(const struct outlet *outlet)
{
    return outlet_rdma(outlet) && rdma_link_has_ask(outlet_rdma(outlet));
}

static bool may_issue(const struct outlet *outlet, const tl_transfer *transfer)
{
    return outlet->issued - outlet->answered < WINDOW && !outlet->is_probing &&
           !(transfer->kind == TRANSFER_WRITE && outlet->session->orphaned_writes);
}

static bool may_request(const struct outlet *outlet, const tl_transfer *transfer)
{
    if (!transfer || !may_issue(outlet, transfer))
        return false;
    return !transfer->near->table.has_gpu ||
           (outlet->lane.gpu.job_count < LANE_JOBS &&
            !(outlet->number && session_can_map(outlet->session, transfer)));
}

/* A job to send, or to drop because its transfer has failed. */
static struct gpu_job *sendable_job(const struct outlet *outlet)
{
    struct gpu_job *job = outlet->lane.gpu.jobs ? request_ready(&outlet->lane) : NULL;
    return job && (!job_transfer(job) || may_issue(outlet, job_transfer(job))) ? job : NULL;
}

/* An owner may close once its lease is used, and only lane 0 is heard out after that. */
static bool may_send_small(const struct outlet *outlet)
{
    const tl_transport *transport = outlet->lane.transport;
    const tl_transfer *transfer = outlet->session->small;
    bool is_on_socket = !(transport->flags & TL_TRANSPORT_IN_MEMORY);
    return may_request(outlet, transfer) &&
           !(outlet->number && transfer->question == QUESTION_USE) &&
           !(is_on_socket && outlet->bytes_unanswered >= CONTROL_WINDOW_BYTES);
}

/* With several paths, a lane takes a request only if that will not make it the last to finish; the
 * one that would finish it first always may. */
static bool is_fair_share(const struct outlet *outlet, const tl_transfer *transfer)
{
    const struct session *session = outlet->session;
    if (!pace_is_known(&outlet->pace))
        return outlet->bytes_unanswered < PACE_TRIAL_BYTES;
    uint64_t next = MIN(pace_request_bytes(&outlet->pace), transfer->bytes_uncut);
    double finish = (double)(outlet->bytes_unanswered + next) / pace_rate(&outlet->pace);
    double work = (double)transfer->bytes_uncut, rate = 0;
    bool is_first = true;
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        const struct outlet *other = session->outlets[lane];
        if (!other || !pace_is_known(&other->pace) ||
            !session_lane_carries(session, lane, transfer))
            continue;
        work += (double)other->bytes_unanswered;
        rate += pace_rate(&other->pace);
        is_first &= other == outlet ||
                    finish <= (double)(other->bytes_unanswered + next) / pace_rate(&other->pace);
    }
    return is_first || finish <= work / rate;
}

/* Whatever is in the window is ahead of the next transfer, so it holds what keeps the link busy and
 * little more. A ring needs only a part of its own, unless an end waits for a core or a GPU. */
static unsigned ring_divisor(const struct outlet *outlet, const tl_transfer *transfer)
{
    bool has_gpu = transfer->near->table.has_gpu || transfer->far->table.has_gpu;
    return has_gpu || progress_is_contended(&outlet->lane.agent->progress) ? 1 : 4;
}

static uint64_t window_for(const struct outlet *outlet, const tl_transfer *transfer)
{
    const tl_transport *transport = outlet->lane.transport;
    if (session_can_lend(outlet->session, transfer))
        return LENT_WINDOW_BYTES;
    if (transport->flags & TL_TRANSPORT_IN_MEMORY)
        return transport->window_bytes / ring_divisor(outlet, transfer);
    return outlet->session->paths.count > 1
               ? transport->window_bytes
               : MIN(transport->window_bytes, pace_window(&outlet->pace));
}

static uint64_t request_size_for(const struct outlet *outlet, const tl_transfer *transfer)
{
    const tl_transport *transport = outlet->lane.transport;
    /* Tiles are copied the faster, the more of their rows come at once. */
    if (transport->flags & TL_TRANSPORT_IN_MEMORY)
        return transport->chunk_bytes /
               (layout_is_tiled(transfer->near) || layout_is_tiled(transfer->far)
                    ? 1
                    : ring_divisor(outlet, transfer));
    bool is_paced = outlet->session->paths.count > 1 || pace_is_known(&outlet->pace);
    return is_paced ? MIN(transport->chunk_bytes, pace_request_bytes(&outlet->pace))
                    : transport->chunk_bytes;
}

static bool may_send_large(const struct outlet *outlet)
{
    const struct session *session = outlet->session;
    const tl_transfer *transfer = session->large;
    return may_request(outlet, transfer) &&
           session_lane_carries(session, outlet->number, transfer) &&
           outlet->bytes_unanswered < window_for(outlet, transfer) &&
           (session->paths.count < 2 || is_fair_share(outlet, transfer));
}

bool outlet_has_frame(const struct lane *lane)
{
    const struct outlet *outlet = outlet_of(lane);
    return outlet->ping == PING_DUE || may_send_note(outlet) || may_send_small(outlet) ||
           may_send_large(outlet) || sendable_job(outlet) || has_ask(outlet) || outlet->owes_tally;
}

static void send_note(struct outlet *outlet)
{
    struct note *note = outlet->session->notes;
    session_unqueue_note(outlet->session, note);
    note->state = NOTE_SENT;
    DL_APPEND(outlet->notes, note);
    outlet->notes_issued++;
    outlet->note_bytes += note->size;
    if (note->transfer && !note->transfer->info.transport)
        note->transfer->info.transport = outlet->lane.transport->name;
    bool is_urgent = note->transfer || outlet->lane.agent->state != AGENT_OPEN;
    access_private(&outlet->lane.out->access, note->message, note->size);
    struct frame frame = {FRAME_NOTE, is_urgent ? FRAME_URGENT : 0, .value = note->size};
    lane_send(&outlet->lane, frame, NULL);
}

void outlet_issue(struct outlet *outlet, struct request request)
{
    if (outlet_keeps_pace(outlet) && outlet->issued == outlet->answered)
        pace_start(&outlet->pace);
    *request_at(outlet, outlet->issued++) = request;
    outlet->bytes_unanswered += request.weight;
}

static void send_job(struct outlet *outlet, struct gpu_job *job)
{
    tl_transfer *transfer = job_transfer(job);
    outlet->sent_job_last = true;
    if (!transfer) {
        lane_release_job(&outlet->lane, job);
        return;
    }
    outlet_issue(outlet, (struct request){transfer,
                                          {job->near_start, job->far_start, job->bytes},
                                          job,
                                          .weight = request_send(&outlet->lane, job),
                                          .is_write = transfer->kind == TRANSFER_WRITE,
                                          .is_mapped = job->kind == JOB_MAPPED,
                                          .locates = request_locates(job)});
}

/* May fail the transfer instead, or only prepare a job, which may drop the lock. */
static void send_request(struct outlet *outlet, tl_transfer *transfer)
{
    struct lane *lane = &outlet->lane;
    struct access *access = &lane->out->access;
    struct request request = {transfer, transfer_seek(transfer),
                              .is_write = transfer->kind == TRANSFER_WRITE};
    bool has_bytes = transfer->bytes_uncut;
    uint64_t most_bytes = request_size_for(outlet, transfer);
    if (has_bytes && !transfer->is_add && layout_gpu(transfer->near, transfer->near_cursor) >= 0) {
        request_prepare(lane, outlet->session, transfer, most_bytes);
        return;
    }
    bool prefers_cma = outlet_prefers_cma(outlet, transfer);
    if (prefers_cma && !transfer_is_bulk(transfer) && outlet_read_by_cma(outlet, transfer))
        return;
    bool is_far_on_gpu = has_bytes && layout_gpu(transfer->far, transfer->far_cursor) >= 0;
    bool may_lend = session_can_lend(outlet->session, transfer),
         is_bulk = transfer_is_bulk(transfer);
    uint64_t bytes = transfer_cut_tiled(transfer, may_lend ? LENT_REQUEST_BYTES : most_bytes);
    transfer->info.transport = lane->transport->name;

    uint8_t *body = lane_body(lane);
    transfer_encode_far(transfer, &transfer->far_cursor, bytes, &access->pieces, &body);
    if (transfer->is_add) {
        write_u64(&(uint8_t *){outlet->addend}, transfer->addend);
        access_private(access, outlet->addend, sizeof outlet->addend);
    } else if (request.is_write) {
        if (!access_open_side(lane->agent, access, 0, transfer, transfer->near,
                              &transfer->near_cursor, bytes)) {
            access_private(access, NULL, 0);
            return;
        }
        request.was_lent = may_lend = may_lend && lane_lend_payload(lane, &body);
    } else {
        layout_skip(transfer->near, &transfer->near_cursor, bytes);
    }
    request.stretch.bytes = request.weight = (uint32_t)bytes;
    request.streams = is_bulk && !may_lend;
    outlet_issue(outlet, request);
    struct frame frame = {request.is_write ? FRAME_WRITE : FRAME_READ, .value = bytes};
    frame.flags = (is_bulk ? FRAME_BULK : 0) | (may_lend ? FRAME_LENT : 0) |
                  (is_far_on_gpu ? FRAME_GPU : 0) | (transfer->is_add ? FRAME_ADD : 0) |
                  (transfer_tiles(transfer, transfer->far) ? FRAME_TILED : 0) |
                  (request.streams && transfer->bytes_uncut ? FRAME_MORE : 0) |
                  (prefers_cma ? FRAME_EXPOSE : 0);
    lane_send(lane, frame, body);
}

bool outlet_next_frame(struct lane *lane)
{
    struct outlet *outlet = outlet_of(lane);
    struct session *session = outlet->session;
    bool large_is_due = outlet->small_streak >= SMALL_STREAK && may_send_large(outlet);
    /* Ready jobs alternate with everything else, which includes preparing more of them. */
    struct gpu_job *job = sendable_job(outlet);
    bool job_is_due = job && !outlet->sent_job_last;
    outlet->sent_job_last = false;
    if (outlet->ping == PING_DUE) {
        outlet->ping = PING_SENT;
        bool tests_path = outlet->is_probing && session->paths.count > 1;
        lane_send(lane, (struct frame){.type = FRAME_PING},
                  lane_padding(lane, tests_path ? PROBE_SIZE : 0));
    } else if (has_ask(outlet)) {
        rdma_link_send_ask(session->rdma, lane);
    } else if (job_is_due) { /* NOLINT(bugprone-branch-clone): the order is the priority */
        send_job(outlet, job);
    } else if (!large_is_due && may_send_note(outlet)) {
        outlet->small_streak++;
        send_note(outlet);
    } else if (!large_is_due && may_send_small(outlet)) {
        outlet->small_streak++;
        (session->small->question ? outlet_ask_of_lease : send_request)(outlet, session->small);
    } else if (may_send_large(outlet)) {
        uintptr_t first = (uintptr_t)session->large;
        outlet->small_streak = 0;
        send_request(outlet, session->large);
        if (!lane->task.ended && session->large &&
            ((uintptr_t)session->large != first || session->paths.count > 1))
            session_wake_lanes(session);
    } else if (job) {
        send_job(outlet, job);
    } else if (outlet->owes_tally) {
        uint8_t *body = lane_body(lane);
        write_u64(&body, outlet->unreported_reads);
        access_private(&lane->out->access, NULL, 0);
        lane_send(lane, (struct frame){FRAME_TALLY, .value = outlet->unreported_bytes}, body);
        outlet->owes_tally = outlet->unreported_reads = outlet->unreported_bytes = 0;
    } else {
        /* While the window is full and the owner is not running, the initiator helps itself. */
        return lane->is_starved && session->large && outlet_prefers_cma(outlet, session->large) &&
               outlet_read_by_cma(outlet, session->large);
    }
    return true;
}

void outlet_frame_sent(struct lane *lane)
{
    struct outlet *outlet = outlet_of(lane);
    struct request *latest = request_at(outlet, outlet->sent);
    if (outlet->sent < outlet->issued && latest->is_write && latest->job) {
        lane_release_job(lane, latest->job);
        latest->job = NULL;
    }
    outlet->sent = outlet->issued;
    outlet->notes_sent = outlet->notes_issued;
}
