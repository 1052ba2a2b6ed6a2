/* The initiator's side of requests whose local memory is on a GPU. A payload only prepares a job;
 * the lane's extension sends its frame once the job is ready. */
#include "exec/gpu/gpu.h"
#include "gpu/worker.h"
#include "transfer/counters.h"

#include <stdio.h>

/* Less goes sooner inside a message. */
#define LEAST_SLOT_BYTES (16 * KIB)
#define SLOTS_RETRY (20 * MILLISECOND)
#define MAPPING_RETRY (60 * SECOND)

static const struct lane_extension_ops extension_ops;

static struct lane_jobs *jobs_of(const struct initiator *initiator)
{
    return lane_extension(&initiator->lane, &extension_ops);
}

/* ---- Ending ---- */

/* Hosts in different NVLink domains are no fault, so this gives no warning. */
static void leave_nvlink(struct lane_jobs *jobs)
{
    struct session *session = initiator_of(jobs->extension.lane)->session;
    char text[MAX_REASON + 64];
    snprintf(text, sizeof text, "GPU memory does not go over NVLink: %s", jobs->staging_reason);
    session_explain(session, text);
    if (!jobs->mapping_retry_at)
        log_write(&session->context->log, LOG_INFO, "for '%s', %s", session->contact.name, text);
    jobs->mapping_retry_at = clock_now() + MAPPING_RETRY;
    jobs->has_reported_staging = true;
}

bool mapping_has_failed(const struct session *session)
{
    const struct lane_jobs *jobs = session->initiators[0] ? jobs_of(session->initiators[0]) : NULL;
    return jobs && jobs->mapping_retry_at && clock_now() < jobs->mapping_retry_at;
}

static void conclude(struct lane_jobs *jobs, tl_transfer *transfer, bool is_mapped, uint64_t bytes,
                     enum refusal refusal, uint64_t key, const char *reason)
{
    if (is_mapped && refusal == REFUSAL_UNMAPPED) {
        snprintf(jobs->staging_reason, sizeof jobs->staging_reason, "%s", reason);
        if (!jobs->extension.lane->transport->pass)
            leave_nvlink(jobs);
    }
    /* Other regions may cover a source that was named by address. If none does, staging says so. */
    const tl_layout *source = transfer->kind == TRANSFER_WRITE ? transfer->local : transfer->remote;
    bool may_be_covered = refusal == REFUSAL_RECALLED && source->table.last_region;
    if (is_mapped &&
        (refusal == REFUSAL_UNMAPPED || refusal == REFUSAL_SWAPPED || may_be_covered)) {
        transfer_fall_back(transfer);
        return;
    }
    transfer->info.bytes_mapped += is_mapped && !refusal ? bytes : 0;
    transfer_answered(transfer, bytes, refusal, key, reason);
}

static void job_done(struct lane_jobs *jobs, struct gpu_job *job)
{
    if (job->kind == JOB_PACK && !job_refusal(job))
        return;
    tl_transfer *transfer = job_transfer(job);
    /* A spare job keeps its contents for as long as the lock is held. */
    lane_jobs_release(jobs, job);
    if (transfer)
        conclude(jobs, transfer, job->kind == JOB_MAPPED, job->bytes, job->refusal,
                 job->refused_key, job->reason);
}

void report_staging(struct session *session)
{
    struct lane_jobs *jobs = session->initiators[0] ? jobs_of(session->initiators[0]) : NULL;
    count_fallback(session->net->dispatcher, session->contact.name, FALLBACK_STAGING);
    if (!jobs || !*jobs->staging_reason || jobs->has_reported_staging)
        return;
    jobs->has_reported_staging = true;
    char text[MAX_REASON + 64];
    snprintf(text, sizeof text, "GPU memory is staged through the host: %s", jobs->staging_reason);
    session_explain(session, text);
    log_write(&session->context->log, LOG_WARN,
              "GPU memory is staged through the host for '%s', which is slow: %s",
              session->contact.name, jobs->staging_reason);
}

/* ---- Preparing ---- */

static bool has_room(const struct initiator *initiator, const tl_transfer *transfer)
{
    return lane_jobs_have_room(jobs_of(initiator));
}

/* NULL if there was no spare job. Making one drops the lock, so the turn then ends. */
static struct lane_jobs *reserve(struct initiator *initiator)
{
    struct lane_jobs *jobs = jobs_of(initiator);
    if (jobs && jobs->gpus->spare_jobs)
        return jobs;
    struct lane *lane = &initiator->lane;
    tl_status status = lane_jobs_reserve(lane, false, &extension_ops, job_done);
    if (status && !lane->task.ended)
        session_fail(initiator->session, status, "%s", tl_last_error());
    lane->budget = 0;
    return NULL;
}

static void prepare_staged(struct initiator *initiator, tl_transfer *transfer)
{
    struct byte_range start = transfer_seek(transfer);
    if (layout_gpu(transfer->local, start.local) < 0) {
        initiator->lane.net->host_payload->send(initiator, transfer);
        return;
    }
    struct lane_jobs *jobs = reserve(initiator);
    if (!jobs)
        return;
    bool is_write = transfer->kind == TRANSFER_WRITE;
    struct gpu_job *job = lane_jobs_take(jobs, is_write ? JOB_PACK : JOB_UNPACK);
    job->local_start = start.local;
    job->remote_start = start.remote;
    job->bytes =
        transfer_split(transfer, MIN(JOB_BYTES, initiator_request_limit(initiator, transfer)));
    transfer->info.transport = initiator->lane.transport->name;
    layout_skip(transfer->remote, &transfer->remote_cursor, job->bytes);
    layout_walk(transfer->local, &transfer->local_cursor, job->bytes, &job->access->pieces);
    if (!transfer_open(transfer, job->access, ACCESS_GPU | (is_write ? 0 : ACCESS_WRITE))) {
        lane_jobs_release(jobs, job);
        return;
    }
    if (job->bytes >= LEAST_SLOT_BYTES && layout_gpu(transfer->remote, start.remote) >= 0 &&
        !(is_write && jobs->slots_retry_at && clock_now() < jobs->slots_retry_at))
        job->slot = slot_take(&initiator->lane, job->access->gpu);
    if (is_write && job->slot)
        job->data = slot_bytes(job->slot);
    if (is_write)
        lane_jobs_submit(jobs, job);
}

static void prepare_mapped(struct initiator *initiator, tl_transfer *transfer)
{
    struct lane_jobs *jobs = reserve(initiator);
    if (!jobs)
        return;
    uint64_t ahead = 0;
    struct gpu_job *job;
    DL_FOREACH2 (jobs->list, job, lane_next)
        ahead += job->bytes;
    job = lane_jobs_take(jobs, JOB_MAPPED);
    bool is_write = transfer->kind == TRANSFER_WRITE;
    if (!is_write)
        gpu_worker_expect(jobs->importer);
    transfer->info.transport = initiator->lane.transport->name;
    if (!list_request(job, transfer, ahead) ||
        !transfer_open(transfer, job->access, ACCESS_GPU | (is_write ? 0 : ACCESS_WRITE)))
        lane_jobs_release(jobs, job);
}

/* ---- Sending ---- */

/* The oldest job that is ready for its frame, or is to be dropped since its transfer has failed. */
static struct gpu_job *next_to_send(const struct lane_extension *extension)
{
    struct gpu_job *job = ((const struct lane_jobs *)extension)->list;
    while (job && (job->is_sent || (job->state != JOB_HELD && job->state != JOB_DONE)))
        job = job->lane_next;
    const tl_transfer *transfer = job ? job_transfer(job) : NULL;
    return !transfer || initiator_may_issue(initiator_of(extension->lane), transfer) ? job : NULL;
}

static bool has_frame(const struct lane_extension *extension)
{
    return next_to_send(extension);
}

static struct frame mapped_frame(struct gpu_job *job, const struct request *request, uint8_t **body)
{
    pieces_encode(body, &job->remote);
    if (request->is_write)
        pieces_encode(body, &job->access->pieces);
    else if (!request->awaits_data)
        return (struct frame){FRAME_GPU_MAP, .value = job->remote.bytes};
    return (struct frame){request->is_write ? FRAME_GPU_WRITE : FRAME_GPU_READ, FRAME_MAPPED,
                          .value = job->segment_count * sizeof *job->segments};
}

static struct frame staged_frame(struct gpu_job *job, const struct request *request, uint8_t **body)
{
    const tl_transfer *transfer = request->transfer;
    struct cursor start = job->remote_start;
    struct frame frame = {request->is_write ? FRAME_WRITE : FRAME_READ,
                          transfer_is_bulk(transfer) ? FRAME_BULK : 0, .value = job->bytes};
    if (layout_gpu(transfer->remote, start) >= 0)
        frame.type = request->is_write ? FRAME_GPU_WRITE : FRAME_GPU_READ;
    transfer_encode_remote(transfer, &start, job->bytes, &job->remote, body);
    if (job->slot) {
        slot_offer(job->slot, body);
        job->slot_state = SLOT_OFFERED;
        frame.flags |= FRAME_SLOT;
    }
    return frame;
}

static void send_frame(struct lane_extension *extension)
{
    struct lane *lane = extension->lane;
    struct gpu_job *job = next_to_send(extension);
    tl_transfer *transfer = job_transfer(job);
    if (!transfer) {
        lane_jobs_release((struct lane_jobs *)extension, job);
        return;
    }
    bool is_write = transfer->kind == TRANSFER_WRITE, is_mapped = job->kind == JOB_MAPPED;
    struct request request = {transfer,
                              is_mapped ? &mapped_payload : &staged_payload,
                              {job->local_start, job->remote_start, job->bytes},
                              job,
                              .is_write = is_write,
                              .awaits_data =
                                  !is_write && (!is_mapped || layout_is_leased(transfer->remote))};
    /* The target's job needs relayed loans, which a request that it has no room for would block. */
    request.goes_alone = is_mapped && is_write && !lane->transport->pass;
    uint8_t *body = lane_body(lane);
    struct frame frame = (is_mapped ? mapped_frame : staged_frame)(job, &request, &body);
    size_t size = (is_write && !job->slot) || (frame.flags & FRAME_MAPPED) ? frame.value : 0;
    request.weight = (uint32_t)frame.value;
    job->is_sent = true;
    initiator_issue(initiator_of(lane), request);
    lane_send_private(lane, frame, body, is_mapped ? (void *)job->segments : job->data, size);
    /* The end of a turn flushes the frame, so that the copy starts before the next list is made.
     * The turn has to last for the whole frame, or its tail would wait for that list. */
    if (is_mapped)
        lane->budget = MIN(lane->budget, (int64_t)(lane->out->head.bytes + size));
}

static void release_if_written(struct initiator *initiator, struct request *request)
{
    if (!request->is_write || ((struct gpu_job *)request->job)->slot)
        return;
    lane_jobs_release(jobs_of(initiator), request->job);
    request->job = NULL;
}

static void give_back(struct lane_extension *extension)
{
    struct gpu_job *job;
    DL_FOREACH2 (((struct lane_jobs *)extension)->list, job, lane_next) {
        tl_transfer *transfer = job_transfer(job);
        access_abandon(job->access);
        if (transfer)
            initiator_give_back(
                initiator_of(extension->lane), transfer,
                (struct byte_range){job->local_start, job->remote_start, job->bytes});
    }
}

static const struct lane_extension_ops extension_ops = {has_frame, send_frame, lane_jobs_are_busy,
                                                        give_back, lane_jobs_close};

/* ---- Answers ---- */

static const char *receive_staged(struct initiator *initiator, struct request *request,
                                  const struct frame *frame, struct reader *body)
{
    struct access *access = &initiator->lane.in->access;
    struct gpu_job *job = request->job;
    bool is_in_slot = frame->flags & FRAME_SLOT;
    if (frame->value != request->range.bytes || (frame->flags & FRAME_LENT) ||
        (is_in_slot && !job->slot))
        return "it sent data that was not asked for";
    if (is_in_slot)
        job->data = slot_bytes(job->slot);
    access_private(access, job->data, is_in_slot ? 0 : frame->value);
    access->vector.bulk = request->transfer && transfer_is_bulk(request->transfer);
    return NULL;
}

/* The list comes back behind the job's own, with its sources filled in. */
static const char *receive_sources(struct initiator *initiator, struct request *request,
                                   const struct frame *frame, struct reader *body)
{
    struct gpu_job *job = request->job;
    if (frame->value != job->segment_count * sizeof *job->segments ||
        !regions_decode(body, &job->remote))
        return "it sent a malformed list of leased blocks";
    access_private(&initiator->lane.in->access, job->segments + JOB_SEGMENTS, frame->value);
    return NULL;
}

/* Only the sources are taken from that list: the peer has no say in where the bytes go. */
static void take_sources(struct gpu_job *job)
{
    for (struct segment *at = job->segments; at < job->segments + job->segment_count; at++) {
        at->from = at[JOB_SEGMENTS].from;
        at->from_region = at[JOB_SEGMENTS].from_region;
    }
}

static void finish(struct initiator *initiator, const struct request *request,
                   const struct frame *frame, const char *reason)
{
    struct lane_jobs *jobs = jobs_of(initiator);
    tl_transfer *transfer = request->transfer;
    bool is_mapped = request->payload == &mapped_payload;
    struct gpu_job *job = request->job;
    bool lacked_slot = job && job->slot && frame->refusal == REFUSAL_UNMAPPED;
    if (job && !(frame->flags & FRAME_SLOT))
        job->slot_state = SLOT_IDLE;
    if (job && transfer && !frame->refusal && !request->is_write) {
        if (is_mapped && layout_is_leased(transfer->remote))
            take_sources(job);
        lane_jobs_submit(jobs, job);
        return;
    }
    if (job)
        lane_jobs_release(jobs, job);
    if (lacked_slot)
        jobs->slots_retry_at = clock_now() + SLOTS_RETRY;
    if (transfer && lacked_slot)
        initiator_give_back(initiator, transfer, request->range);
    else if (transfer)
        conclude(jobs, transfer, is_mapped, request->range.bytes, frame->refusal, frame->value,
                 reason);
}

const struct payload mapped_payload = {.needs_lane_zero = true,
                                       .may_send = has_room,
                                       .send = prepare_mapped,
                                       .sent = release_if_written,
                                       .receive = receive_sources,
                                       .finish = finish};

const struct payload staged_payload = {.may_send = has_room,
                                       .send = prepare_staged,
                                       .sent = release_if_written,
                                       .receive = receive_staged,
                                       .finish = finish};
