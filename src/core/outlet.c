/* An outlet's life, and what its session asks of it. */
#include "core/outlet_state.h"

#define MOST_SILENT_ALONE SECOND

static bool may_receive(const struct lane *lane)
{
    (void)lane;
    return true;
}

static bool is_streaming(const struct lane *lane)
{
    const struct outlet *outlet = outlet_of(lane);
    return outlet->answered < outlet->issued && request_at(outlet, outlet->answered)->streams;
}

static bool is_idle(const struct lane *lane)
{
    return outlet_of(lane)->answered == outlet_of(lane)->issued;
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
    free(outlet->map);
    free(outlet);
}

bool outlet_close_if_idle(struct lane *lane)
{
    struct outlet *outlet = outlet_of(lane);
    return !outlet_awaits_answer(outlet) && !lane->gpu.importer &&
           session_close_idle_lane(outlet->session, outlet->number);
}

static const struct lane_role role = {.space = WINDOW * sizeof(struct request),
                                      .is_idle = is_idle,
                                      .shed = outlet_close_if_idle,
                                      .next_frame = outlet_next_frame,
                                      .has_frame = outlet_has_frame,
                                      .frame_sent = outlet_frame_sent,
                                      .may_receive = may_receive,
                                      .frame_arrived = outlet_frame_arrived,
                                      .job_done = outlet_job_done,
                                      .is_streaming = is_streaming,
                                      .lost = lost,
                                      .destroy = destroy};

tl_status outlet_prepare(struct connection *connection, unsigned lane)
{
    return connection_prepare(connection, lane, lane_pages_size(&role));
}

tl_status outlet_open(struct session *session, struct connection *connection, bool probes,
                      struct outlet **result)
{
    struct outlet *outlet = calloc(1, sizeof *outlet);
    if (!outlet)
        return FAIL_NO_MEMORY("a connection");
    outlet->session = session;
    outlet->number = connection->lane;
    outlet->is_probing = probes;
    outlet->ping = probes ? PING_DUE : PING_NONE;
    tl_status status = lane_open(&outlet->lane, &role, connection);
    if (status)
        free(outlet);
    else
        *result = outlet;
    return status;
}

bool outlet_is_probing(const struct outlet *outlet)
{
    return outlet->is_probing;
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
    if (outlet_has_frame(&outlet->lane))
        task_wake(&outlet->lane.task);
}

void outlet_orphan(struct outlet *outlet, const tl_transfer *transfer)
{
    for (uint64_t i = outlet->answered; i < outlet->issued; i++) {
        struct request *request = request_at(outlet, i);
        if (request->transfer == transfer) {
            request->transfer = NULL;
            outlet->session->orphaned_writes += request->is_write;
        }
    }
}

bool outlet_awaits_answer(const struct outlet *outlet)
{
    return outlet->answered < outlet->issued || outlet->notes || outlet->lane.gpu.jobs ||
           (outlet_rdma(outlet) && rdma_link_awaits_answer(outlet_rdma(outlet)));
}

size_t outlet_unattended_notes(const struct outlet *outlet)
{
    size_t count = 0;
    const struct note *note;
    DL_FOREACH (outlet->notes, note)
        count += note->unattended;
    return count;
}

void outlet_ping(struct outlet *outlet)
{
    if (outlet->is_probing)
        return;
    outlet->ping = PING_DUE;
    task_wake(&outlet->lane.task);
}

void outlet_ask_confirmation(struct outlet *outlet)
{
    if (outlet->notes)
        outlet_ping(outlet);
}

int64_t outlet_check(struct outlet *outlet, int64_t elapsed)
{
    /* A peer that holds notifications back still answers pings, so back-pressure is no stall. */
    if (outlet->ping == PING_NONE)
        outlet_ask_confirmation(outlet);
    if ((outlet->owes_tally = outlet->unreported_reads))
        task_wake(&outlet->lane.task);
    bool awaits = outlet_awaits_answer(outlet) || outlet->is_probing;
    outlet->silent_time = awaits && !outlet->lane.heard ? outlet->silent_time + elapsed : 0;
    /* An idle lane's silence counts from the first check after it gets work. */
    outlet->lane.heard = !awaits;
    return outlet->silent_time;
}

bool outlet_was_answered(struct outlet *outlet)
{
    bool was_answered = outlet->was_answered;
    outlet->was_answered = false;
    return was_answered;
}

/* A path that drops only large packets goes on acknowledging pings, so the kernel sees nothing
 * wrong at this end. What tells it from a frozen peer is that the peer answers elsewhere. */
bool outlet_is_cut(struct outlet *outlet, int64_t elsewhere)
{
    struct lane *lane = &outlet->lane;
    bool looks_cut = outlet->silent_time && lane->transport->is_cut(lane->stream);
    outlet->cut_checks = looks_cut ? outlet->cut_checks + 1 : 0;
    outlet->silent_alone = outlet->silent_time ? outlet->silent_alone + elsewhere : 0;
    /* Once may be a probe of the kernel's that is about to be answered. */
    return outlet->cut_checks > 1 ||
           outlet->silent_alone >= MIN(MOST_SILENT_ALONE, lane->agent->options.stall_timeout / 3);
}

static void give_back(struct session *session, tl_transfer *transfer, struct stretch stretch)
{
    if (transfer->is_add)
        transfer_fail(transfer, TL_ERR_OUTCOME_UNKNOWN,
                      "a path was lost; outcome unknown: it has added once or not at all");
    else if (transfer_take_back(transfer, stretch))
        transfer_fail(transfer, TL_ERR_NO_MEMORY, "%s", tl_last_error());
    else if (!transfer->line)
        session_resubmit(session, transfer);
}

void outlet_give_back_requests(struct outlet *outlet)
{
    struct lane *lane = &outlet->lane;
    access_abandon(&lane->in->access);
    access_abandon(&lane->out->access);
    for (uint64_t i = outlet->answered; i < outlet->issued; i++) {
        struct request *request = request_at(outlet, i);
        tl_transfer *transfer = request->transfer;
        request->transfer = NULL;
        if (transfer && !request->job)
            give_back(outlet->session, transfer, request->stretch);
    }
    struct gpu_job *job;
    DL_FOREACH2 (lane->gpu.jobs, job, lane_next) {
        tl_transfer *transfer = job_transfer(job);
        access_abandon(job->access);
        if (transfer)
            give_back(outlet->session, transfer,
                      (struct stretch){job->near_start, job->far_start, job->bytes});
    }
}

bool outlet_give_back_notes(struct outlet *outlet, struct doubts *doubts)
{
    struct note *kept = NULL;
    /* Another thread may be in the middle of sending the last one, which therefore stays. */
    if (outlet->notes_sent < outlet->notes_issued) {
        kept = outlet->notes->prev;
        struct note *copy = malloc(note_weight(kept));
        if (!copy)
            return false;
        memcpy(copy, kept, note_weight(kept));
        if (copy->transfer)
            copy->transfer->note = copy;
        DL_DELETE(outlet->notes, kept);
        DL_APPEND(outlet->notes, copy);
        kept->transfer = NULL;
        kept->unattended = false;
    }
    *doubts = (struct doubts){outlet->notes, outlet->session->attempt, outlet->notes_confirmed};
    outlet->notes = NULL;
    if (kept)
        DL_APPEND(outlet->notes, kept);
    return true;
}
