#include "core/outlet.h"

#include "core/gpu/request.h"
#include "platform/text.h"

#include <stdio.h>

#define WINDOW 256 /* requests */
/* Little may queue ahead of a notification on a lane that is kept for them. */
#define CONTROL_WINDOW_BYTES (256 * KIB)
/* A request on the one-copy path carries no data, so it can stand for more. */
#define LENT_REQUEST_BYTES (2 * MIB)
#define LENT_WINDOW_BYTES (4 * LENT_REQUEST_BYTES)
/* After this many small frames in a row, a large transfer gets one in. */
#define SMALL_STREAK 64

struct request {
    tl_transfer *transfer; /* NULL once orphaned */
    struct cursor near;    /* where a READ's data goes */
    struct gpu_job *job;   /* a WRITE's is released once its frame has been sent */
    uint32_t bytes;
    uint32_t weight; /* in the window */
    bool is_write, has_data, was_lent, is_mapped;
    bool streams; /* bulk data, in the stream itself */
};

struct outlet {
    struct lane lane;
    struct session *session;
    unsigned number;

    /* A request is issued when its frame starts. Only one whose frame has ended can be answered. */
    struct request window[WINDOW];
    uint64_t issued, sent, answered;
    uint64_t bytes_unanswered;
    unsigned small_streak;
    bool sent_job_last;
    uint8_t addend[sizeof(uint64_t)];

    struct note *notes; /* sent or being sent, and not confirmed */
    uint64_t notes_issued, notes_sent, notes_confirmed;
    size_t note_bytes;
    enum { PING_NONE, PING_DUE, PING_SENT } ping;

    int64_t silent_time;
};

static struct outlet *outlet_of(const struct lane *lane)
{
    return CONTAINER_OF(lane, struct outlet, lane);
}

/* ---- Sending ---- */

static bool may_send_note(const struct outlet *outlet)
{
    return !outlet->number && outlet->session->notes && outlet->note_bytes < NOTE_WINDOW_BYTES &&
           outlet->notes_issued - outlet->notes_confirmed < NOTE_WINDOW;
}

static bool may_issue(const struct outlet *outlet, const tl_transfer *transfer)
{
    return outlet->issued - outlet->answered < WINDOW &&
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

static bool may_send_small(const struct outlet *outlet)
{
    const tl_transport *transport = outlet->lane.transport;
    bool is_control = !outlet->number && !(transport->flags & TL_TRANSPORT_IN_MEMORY);
    return may_request(outlet, outlet->session->small) &&
           !(is_control && outlet->bytes_unanswered >= CONTROL_WINDOW_BYTES);
}

static bool may_send_large(const struct outlet *outlet)
{
    const struct session *session = outlet->session;
    const tl_transfer *transfer = session->large;
    return may_request(outlet, transfer) &&
           session_lane_carries(session, outlet->number, transfer) &&
           outlet->bytes_unanswered < (session_can_lend(session, transfer)
                                           ? LENT_WINDOW_BYTES
                                           : session->transport->window_bytes);
}

static bool has_frame(const struct lane *lane)
{
    const struct outlet *outlet = outlet_of(lane);
    return outlet->ping == PING_DUE || may_send_note(outlet) || may_send_small(outlet) ||
           may_send_large(outlet) || sendable_job(outlet);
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
    access_private(&outlet->lane.out.access, note->message, note->size);
    struct frame frame = {FRAME_NOTE, is_urgent ? FRAME_URGENT : 0, .value = note->size};
    lane_send(&outlet->lane, frame, NULL);
}

static void issue(struct outlet *outlet, struct request request)
{
    outlet->window[outlet->issued++ % WINDOW] = request;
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
    issue(outlet, (struct request){transfer, .job = job, .bytes = (uint32_t)job->bytes,
                                   .weight = request_send(&outlet->lane, job),
                                   .is_write = transfer->kind == TRANSFER_WRITE,
                                   .is_mapped = job->kind == JOB_MAPPED});
}

/* May fail the transfer instead, or only prepare a job, which may drop the lock. */
static void send_request(struct outlet *outlet, tl_transfer *transfer)
{
    struct lane *lane = &outlet->lane;
    struct access *access = &lane->out.access;
    bool has_bytes = transfer->bytes_uncut;
    if (has_bytes && !transfer->is_add && layout_gpu(transfer->near, transfer->near_cursor) >= 0) {
        request_prepare(lane, outlet->session, transfer);
        return;
    }
    bool is_far_on_gpu = has_bytes && layout_gpu(transfer->far, transfer->far_cursor) >= 0;
    bool may_lend = session_can_lend(outlet->session, transfer),
         is_bulk = transfer_is_bulk(transfer);
    struct request request = {transfer, transfer->near_cursor,
                              .is_write = transfer->kind == TRANSFER_WRITE};
    uint64_t bytes =
        transfer_cut(transfer, may_lend ? LENT_REQUEST_BYTES : lane->transport->chunk_bytes);
    transfer->info.transport = lane->transport->name;

    uint8_t *body = lane_body(lane);
    layout_walk(transfer->far, &transfer->far_cursor, bytes, &access->pieces);
    pieces_encode(&body, &access->pieces);
    if (transfer->is_add) {
        write_u64(&(uint8_t *){outlet->addend}, transfer->addend);
        access_private(access, outlet->addend, sizeof outlet->addend);
    } else if (request.is_write) {
        layout_walk(transfer->near, &transfer->near_cursor, bytes, &access->pieces);
        if (!access_open(lane->agent, access, is_bulk ? ACCESS_BULK : 0, transfer)) {
            access_private(access, NULL, 0);
            return;
        }
        request.was_lent = may_lend = may_lend && lane_lend_payload(lane, &body);
    } else {
        layout_skip(transfer->near, &transfer->near_cursor, bytes);
    }
    request.bytes = request.weight = (uint32_t)bytes;
    request.streams = is_bulk && !may_lend;
    issue(outlet, request);
    struct frame frame = {request.is_write ? FRAME_WRITE : FRAME_READ, .value = bytes};
    frame.flags = (is_bulk ? FRAME_BULK : 0) | (may_lend ? FRAME_LENT : 0) |
                  (is_far_on_gpu ? FRAME_GPU : 0) | (transfer->is_add ? FRAME_ADD : 0) |
                  (request.streams && transfer->bytes_uncut ? FRAME_MORE : 0);
    lane_send(lane, frame, body);
}

static bool next_frame(struct lane *lane)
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
        lane_send(lane, (struct frame){.type = FRAME_PING}, NULL);
    } else if (job_is_due) {
        send_job(outlet, job);
    } else if (!large_is_due && may_send_note(outlet)) {
        outlet->small_streak++;
        send_note(outlet);
    } else if (!large_is_due && may_send_small(outlet)) {
        outlet->small_streak++;
        send_request(outlet, session->small);
    } else if (may_send_large(outlet)) {
        uintptr_t first = (uintptr_t)session->large;
        outlet->small_streak = 0;
        send_request(outlet, session->large);
        if (!lane->task.ended && session->large && (uintptr_t)session->large != first)
            session_wake_lanes(session);
    } else if (job) {
        send_job(outlet, job);
    } else {
        return false;
    }
    return true;
}

static void frame_sent(struct lane *lane)
{
    struct outlet *outlet = outlet_of(lane);
    struct request *latest = &outlet->window[outlet->sent % WINDOW];
    if (outlet->sent < outlet->issued && latest->is_write && latest->job) {
        lane_release_job(lane, latest->job);
        latest->job = NULL;
    }
    outlet->sent = outlet->issued;
    outlet->notes_sent = outlet->notes_issued;
}

/* ---- Receiving ---- */

static void refused(tl_transfer *transfer, enum refusal refusal, uint64_t key, const char *reason)
{
    char region[REGION_TEXT_SIZE];
    region_format(region_by_key(transfer->peer->regions, key), region);
    switch (refusal) {
    case REFUSAL_GONE:
        transfer_fail(transfer, TL_ERR_STALE,
                      "%s is no longer registered there; load its current metadata", region);
        break;
    case REFUSAL_BOUNDS:
        transfer_fail(transfer, TL_ERR_RANGE, "a block is outside %s", region);
        break;
    case REFUSAL_READ_ONLY:
        transfer_fail(transfer, TL_ERR_DENIED, "%s is read-only", region);
        break;
    case REFUSAL_RECALLED:
        transfer_fail(transfer, TL_ERR_STALE, "its source was deregistered, or its owner closed");
        break;
    case REFUSAL_GPU_FAILED:
        transfer_fail(transfer, TL_ERR_SYSTEM, "a GPU failed: %s", reason);
        break;
    default:
        transfer_fail(transfer, TL_ERR_SYSTEM,
                      "its shareable source could not be mapped; post it again to go without");
    }
}

/* The request's bytes are in place, or it was refused. */
static void conclude(struct session *session, const struct request *request, enum refusal refusal,
                     uint64_t key, const char *reason)
{
    tl_transfer *transfer = request->transfer;
    if (request->is_mapped && refusal == REFUSAL_UNMAPPED) {
        session_report_staging(session, reason);
        transfer_start_over_staged(transfer);
    } else if (refusal) {
        refused(transfer, refusal, key, reason);
    } else {
        transfer->info.bytes_mapped += request->was_lent || request->is_mapped ? request->bytes : 0;
        transfer_advance(transfer, request->bytes);
    }
}

static void job_done(struct lane *lane, struct gpu_job *job)
{
    if (job->kind == JOB_PACK && !job_refusal(job))
        return;
    struct request request = {job_transfer(job), .bytes = (uint32_t)job->bytes,
                              .is_mapped = job->kind == JOB_MAPPED};
    /* A spare job keeps its contents for as long as the lock is held. */
    lane_release_job(lane, job);
    if (request.transfer)
        conclude(outlet_of(lane)->session, &request, job->refusal, job->refused_key, job->reason);
}

static struct request *oldest_request(struct outlet *outlet)
{
    return outlet->answered < outlet->sent ? &outlet->window[outlet->answered % WINDOW] : NULL;
}

static const char *data_arrived(struct outlet *outlet, const struct frame *frame,
                                struct reader *body)
{
    struct lane *lane = &outlet->lane;
    struct access *access = &lane->in.access;
    struct request *request = oldest_request(outlet);
    if (!request || request->is_write || request->has_data || request->is_mapped ||
        frame->value != request->bytes || (request->job && (frame->flags & FRAME_LENT)))
        return "it sent data that was not asked for";
    request->has_data = true;
    request->was_lent = frame->flags & FRAME_LENT;
    tl_transfer *transfer = request->transfer;
    if (request->job) {
        access_private(access, request->job->data, request->bytes);
        access->vector.bulk = transfer && transfer_is_bulk(transfer);
    } else if (transfer) {
        layout_walk(transfer->near, &request->near, request->bytes, &access->pieces);
        access_open(lane->agent, access,
                    ACCESS_WRITE | (transfer_is_bulk(transfer) ? ACCESS_BULK : 0), transfer);
    } else {
        access_nothing(access, request->bytes);
    }
    if (!request->was_lent)
        return NULL;
    if (!lane_copy_lent(lane, body))
        return "it sent a malformed list of blocks";
    if (access->refusal && request->transfer)
        refused(request->transfer, access->refusal, 0, "");
    return NULL;
}

static const char *done_arrived(struct outlet *outlet, const struct frame *frame,
                                const struct reader *body)
{
    struct request *oldest = oldest_request(outlet);
    if (!oldest || !(frame->refusal || oldest->is_write || oldest->has_data || oldest->is_mapped))
        return "it answered a request that was not made, or left out its data";
    struct request request = *oldest;
    outlet->answered++;
    outlet->bytes_unanswered -= request.weight;
    if (request.job && request.transfer && !frame->refusal) {
        lane_submit_job(&outlet->lane, request.job);
        return NULL;
    }
    if (request.job)
        lane_release_job(&outlet->lane, request.job);
    char reason[MAX_REASON + 1];
    reason[0] = '\0';
    if (frame->refusal && text_is_name((const char *)body->next, body->left))
        snprintf(reason, sizeof reason, "%.*s", (int)body->left, (const char *)body->next);
    if (request.transfer)
        conclude(outlet->session, &request, frame->refusal, frame->value, reason);
    else if (request.is_write && !--outlet->session->orphaned_writes)
        session_wake_lanes(outlet->session);
    return NULL;
}

static const char *confirmation_arrived(struct outlet *outlet, uint64_t count)
{
    if (count < outlet->notes_confirmed || count > outlet->notes_sent)
        return "it confirmed a notification that was not sent";
    if (outlet->ping == PING_SENT)
        outlet->ping = PING_NONE;
    for (; outlet->notes_confirmed < count; outlet->notes_confirmed++) {
        struct note *note = outlet->notes;
        DL_DELETE(outlet->notes, note);
        outlet->note_bytes -= note->size;
        if (note->transfer)
            transfer_succeed(note->transfer);
        note_free(outlet->lane.agent, note);
    }
    return NULL;
}

static const char *frame_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    switch (frame->type) {
    case FRAME_DATA:
        return data_arrived(outlet_of(lane), frame, body);
    case FRAME_DONE:
        return done_arrived(outlet_of(lane), frame, body);
    case FRAME_NOTED:
        return confirmation_arrived(outlet_of(lane), frame->value);
    default:
        return "it sent an unknown frame";
    }
}

/* ---- Life ---- */

static bool may_receive(const struct lane *lane)
{
    (void)lane;
    return true;
}

static bool is_streaming(const struct lane *lane)
{
    const struct outlet *outlet = outlet_of(lane);
    return outlet->answered < outlet->issued && outlet->window[outlet->answered % WINDOW].streams;
}

static void lost(struct lane *lane, tl_status status, const char *reason)
{
    session_lane_lost(outlet_of(lane)->session, outlet_of(lane)->number, status, reason);
}

static void destroy(struct lane *lane)
{
    struct outlet *outlet = outlet_of(lane);
    struct note *note, *next;
    DL_FOREACH_SAFE (outlet->notes, note, next)
        note_free(lane->agent, note);
    free(outlet);
}

tl_status outlet_open(struct session *session, unsigned number, int socket, struct outlet **result)
{
    static const struct lane_role role = {.next_frame = next_frame,
                                          .has_frame = has_frame,
                                          .frame_sent = frame_sent,
                                          .may_receive = may_receive,
                                          .frame_arrived = frame_arrived,
                                          .job_done = job_done,
                                          .is_streaming = is_streaming,
                                          .lost = lost,
                                          .destroy = destroy};
    struct outlet *outlet = calloc(1, sizeof *outlet);
    if (!outlet)
        return FAIL_NO_MEMORY("a connection");
    outlet->session = session;
    outlet->number = number;
    tl_status status =
        lane_open(&outlet->lane, session->agent, &role, session->transport, socket, true, number);
    if (status)
        free(outlet);
    else
        *result = outlet;
    return status;
}

void outlet_close(struct outlet *outlet)
{
    lane_close(&outlet->lane);
}

struct lane *outlet_lane(struct outlet *outlet)
{
    return &outlet->lane;
}

void outlet_wake_if_useful(struct outlet *outlet)
{
    if (has_frame(&outlet->lane))
        task_wake(&outlet->lane.task);
}

void outlet_orphan(struct outlet *outlet, const tl_transfer *transfer)
{
    for (uint64_t i = outlet->answered; i < outlet->issued; i++) {
        struct request *request = &outlet->window[i % WINDOW];
        if (request->transfer == transfer) {
            request->transfer = NULL;
            outlet->session->orphaned_writes += request->is_write;
        }
    }
}

bool outlet_awaits_answer(const struct outlet *outlet)
{
    return outlet->answered < outlet->issued || outlet->notes || outlet->lane.gpu.jobs;
}

size_t outlet_unattended_notes(const struct outlet *outlet)
{
    size_t count = 0;
    const struct note *note;
    DL_FOREACH (outlet->notes, note)
        count += note->unattended;
    return count;
}

void outlet_ask_confirmation(struct outlet *outlet)
{
    if (!outlet->notes)
        return;
    outlet->ping = PING_DUE;
    task_wake(&outlet->lane.task);
}

int64_t outlet_check(struct outlet *outlet, int64_t elapsed)
{
    /* A peer that holds notifications back still answers pings, so back-pressure is no stall. */
    if (outlet->ping == PING_NONE)
        outlet_ask_confirmation(outlet);
    bool is_silent = !outlet->lane.heard && outlet_awaits_answer(outlet);
    outlet->silent_time = is_silent ? outlet->silent_time + elapsed : 0;
    /* An idle lane's silence counts from the first check after it gets work. */
    outlet->lane.heard = !outlet_awaits_answer(outlet);
    return outlet->silent_time;
}
