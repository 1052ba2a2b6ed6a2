/* The answers to an initiator's requests and notifications. */
#include "net/initiator_state.h"
#include "platform/text.h"

#include <stdio.h>

/* The request's bytes are in place, or it was refused. */
static void conclude(struct session *session, const struct request *request, enum refusal refusal,
                     uint64_t key, const char *reason)
{
    tl_transfer *transfer = request->transfer;
    if (request->is_mapped && refusal == REFUSAL_UNMAPPED) {
        snprintf(session->staging_reason, sizeof session->staging_reason, "%s", reason);
        transfer_start_over_staged(transfer);
    } else if (request->was_lent && (refusal == REFUSAL_UNMAPPED || refusal == REFUSAL_RECALLED)) {
        /* If the source has really gone, the copy through the stream says so. */
        transfer->avoids_lending = true;
        transfer_start_over(transfer);
    } else if (refusal == REFUSAL_GONE && transfer_rebind(transfer, key)) {
        transfer_start_over(transfer);
    } else if (refusal) {
        transfer_refuse(transfer, refusal, key, reason);
    } else {
        /* Only now, because a peer that dies cannot be mapped either. */
        if (transfer->is_staged && !transfer->info.bytes_done)
            session_report_staging(session);
        transfer->info.bytes_mapped +=
            request->was_lent || request->is_mapped ? request->range.bytes : 0;
        transfer_advance(transfer, request->range.bytes);
    }
}

void initiator_job_done(struct lane *lane, struct gpu_job *job)
{
    if (job->kind == JOB_PACK && !job_refusal(job))
        return;
    struct request request = {job_transfer(job), .range.bytes = job->bytes,
                              .is_mapped = job->kind == JOB_MAPPED};
    /* A spare job keeps its contents for as long as the lock is held. */
    lane_release_job(lane, job);
    if (request.transfer)
        conclude(initiator_of(lane)->session, &request, job->refusal, job->refused_key,
                 job->reason);
}

static struct request *oldest_request(struct initiator *initiator)
{
    return initiator->answered < initiator->sent ? request_at(initiator, initiator->answered)
                                                 : NULL;
}

static const char *data_arrived(struct initiator *initiator, const struct frame *frame,
                                struct reader *body)
{
    struct lane *lane = &initiator->lane;
    struct access *access = &lane->in->access;
    struct request *request = oldest_request(initiator);
    if (request && request->question == QUESTION_LOCATE && !request->has_data) {
        request->has_data = true;
        return initiator_map_arrived(initiator, frame);
    }
    if (request && request->locates && !request->has_data) {
        request->has_data = true;
        return request_places_arrived(lane, request->job, frame, body);
    }
    if (!request || request->is_write || request->question || request->has_data ||
        request->is_mapped || frame->value != request->range.bytes ||
        (request->job && (frame->flags & FRAME_LENT)))
        return "it sent data that was not asked for";
    request->has_data = true;
    request->was_lent = frame->flags & FRAME_LENT;
    tl_transfer *transfer = request->transfer;
    if (request->job) {
        access_private(access, request->job->data, request->range.bytes);
        access->vector.bulk = transfer && transfer_is_bulk(transfer);
    } else if (transfer) {
        struct cursor start = request->range.local;
        access_open_side(lane->agent, access, ACCESS_WRITE, transfer, transfer->local, &start,
                         request->range.bytes);
    } else {
        access_nothing(access, request->range.bytes);
    }
    if (!request->was_lent)
        return NULL;
    if (access->awaits_staging && access->is_open)
        return "it lent data that was not asked for so";
    if (!lane_copy_lent(lane, body))
        return "it sent a malformed list of blocks";
    request->lending_refusal = (uint8_t)access->refusal;
    return NULL;
}

static bool lacks_data(const struct request *request)
{
    if (request->question)
        return request->question == QUESTION_LOCATE && !request->has_data;
    return !request->has_data && !request->is_write && (!request->is_mapped || request->locates);
}

static const char *done_arrived(struct initiator *initiator, const struct frame *frame,
                                const struct reader *body)
{
    struct request *oldest = oldest_request(initiator);
    if (!oldest || (!frame->refusal && lacks_data(oldest)))
        return "it answered a request that was not made, or left out its data";
    struct request request = *oldest;
    initiator->answered++;
    initiator->bytes_unanswered -= request.weight;
    if (initiator_measures_rate(initiator))
        rate_record(&initiator->rate, request.weight);
    if (initiator->session->paths.count > 1)
        session_wake_lanes(initiator->session);
    if (request.question) {
        initiator_lease_answered(initiator, &request, frame);
        return NULL;
    }
    if (request.job && request.transfer && !frame->refusal) {
        if (request.locates)
            request_take_places(request.job);
        lane_submit_job(&initiator->lane, request.job);
        return NULL;
    }
    if (request.job)
        lane_release_job(&initiator->lane, request.job);
    char reason[MAX_REASON + 1];
    reason[0] = '\0';
    if (frame->refusal && text_is_name((const char *)body->next, body->left))
        snprintf(reason, sizeof reason, "%.*s", (int)body->left, (const char *)body->next);
    if (request.transfer)
        conclude(initiator->session, &request, frame->refusal ?: request.lending_refusal,
                 frame->value, reason);
    else if (request.is_write && !--initiator->session->orphaned_writes)
        session_wake_lanes(initiator->session);
    return NULL;
}

static const char *confirmation_arrived(struct initiator *initiator, const struct frame *frame)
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
            notification_refuse(initiator->session, notification);
        else
            notification_confirm(initiator->session, notification, initiator->lane.transport->name);
    }
    return NULL;
}

const char *initiator_frame_arrived(struct lane *lane, const struct frame *frame,
                                    struct reader *body)
{
    initiator_of(lane)->was_answered = true;
    switch (frame->type) {
    case FRAME_DATA:
        return data_arrived(initiator_of(lane), frame, body);
    case FRAME_DONE:
        return done_arrived(initiator_of(lane), frame, body);
    case FRAME_ACK:
        return confirmation_arrived(initiator_of(lane), frame);
    case FRAME_GOAWAY:
        initiator_close_if_idle(lane);
        return NULL;
    case FRAME_RKEY:
    case FRAME_RKEY_REVOKED:
        return rdma_link_hear(initiator_rdma(initiator_of(lane)), frame, body);
    default:
        return "it sent an unknown frame";
    }
}
