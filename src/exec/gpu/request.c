#include "exec/gpu/request.h"

#include "gpu/segments.h"
#include "gpu/worker.h"

#define FIRST_MAPPED_BYTES (32 * MIB)

static void prepare_staged(struct lane *lane, tl_transfer *transfer, uint64_t most_bytes)
{
    bool is_write = transfer->kind == TRANSFER_WRITE;
    struct gpu_job *job = lane_take_job(lane, is_write ? JOB_PACK : JOB_UNPACK);
    job->local_start = transfer->local_cursor;
    job->remote_start = transfer->remote_cursor;
    job->is_remote_on_gpu = layout_gpu(transfer->remote, transfer->remote_cursor) >= 0;
    job->bytes = transfer_split(transfer, MIN(JOB_BYTES, most_bytes));
    layout_skip(transfer->remote, &transfer->remote_cursor, job->bytes);
    layout_walk(transfer->local, &transfer->local_cursor, job->bytes, &job->access->pieces);
    if (!access_open(lane->agent, job->access, ACCESS_GPU | (is_write ? 0 : ACCESS_WRITE),
                     transfer))
        lane_release_job(lane, job);
    else if (is_write)
        lane_submit_job(lane, job);
}

/* The GPU idles until the first list has been made, sent and checked. So that one is short, and
 * each later one is about as long as the work that it has to hide behind. */
static uint64_t bytes_to_list(const struct lane *lane, const tl_transfer *transfer)
{
    uint64_t ahead = 0, split = transfer->info.bytes - transfer->bytes_unsent;
    const struct gpu_job *job;
    DL_FOREACH2 (lane->gpu.jobs, job, lane_next)
        ahead += job->bytes;
    return MIN(transfer->bytes_unsent, MAX(MAX(ahead, split), FIRST_MAPPED_BYTES));
}

/* Listing takes as long as the copy, so it is done without the lock. Only this lane cuts the
 * transfer, which can meanwhile neither end nor start over. */
static void prepare_mapped(struct lane *lane, tl_transfer *transfer)
{
    uint64_t unsent = transfer->bytes_unsent, bytes = bytes_to_list(lane, transfer);
    struct gpu_job *job = lane_take_job(lane, JOB_MAPPED);
    bool is_write = transfer->kind == TRANSFER_WRITE;
    struct segment_side local = {transfer->local, &transfer->local_cursor, &job->access->pieces};
    struct segment_side remote = {transfer->remote, &transfer->remote_cursor, &job->remote};
    if (!is_write)
        gpu_worker_expect(lane->gpu.importer);
    transfer->accesses_in_use++;
    transfer->unanswered++;
    agent_unlock(lane->agent);
    segments_list(job, is_write ? remote : local, is_write ? local : remote, bytes);
    agent_lock(lane->agent);
    transfer->accesses_in_use--;
    transfer->unanswered--;
    bool is_open = transfer->outcome == TL_PENDING;
    if (is_open) {
        transfer_issued(transfer, job->bytes, job->bytes == unsent);
        is_open = job_open_regions(lane->agent, job, is_write ? 0 : ACCESS_WRITE, transfer);
    } else {
        transfer_settle(transfer);
    }
    if (!is_open)
        lane_release_job(lane, job);
}

void request_prepare(struct lane *lane, struct session *session, tl_transfer *transfer,
                     uint64_t most_staged)
{
    if (!lane->agent->gpus.spare_jobs) {
        tl_status status = jobs_reserve(lane->agent);
        if (status && !lane->task.ended)
            session_fail(session, status, "%s", tl_last_error());
        lane->budget = 0;
        return;
    }
    transfer->info.transport = lane->transport->name;
    if (session_can_map(session, transfer))
        prepare_mapped(lane, transfer);
    else
        prepare_staged(lane, transfer, most_staged);
}

struct gpu_job *request_ready(const struct lane *lane)
{
    struct gpu_job *job;
    DL_FOREACH2 (lane->gpu.jobs, job, lane_next) {
        if (!job->is_sent && (job->state == JOB_HELD || job->state == JOB_DONE))
            break;
    }
    return job;
}

bool request_locates(const struct gpu_job *job)
{
    const tl_transfer *transfer = job_transfer(job);
    return job->kind == JOB_MAPPED && transfer->kind == TRANSFER_READ &&
           layout_is_leased(transfer->remote);
}

const char *request_places_arrived(struct lane *lane, struct gpu_job *job,
                                   const struct frame *frame, struct reader *body)
{
    if (frame->value != job->segment_count * sizeof *job->segments ||
        !regions_decode(body, &job->remote))
        return "it sent a malformed list of leased blocks";
    access_private(&lane->in->access, job->segments + JOB_SEGMENTS, frame->value);
    return NULL;
}

void request_take_places(struct gpu_job *job)
{
    for (struct segment *at = job->segments; at < job->segments + job->segment_count; at++) {
        at->from = at[JOB_SEGMENTS].from;
        at->from_region = at[JOB_SEGMENTS].from_region;
    }
}

uint32_t request_send(struct lane *lane, struct gpu_job *job)
{
    const tl_transfer *transfer = job_transfer(job);
    bool is_write = transfer->kind == TRANSFER_WRITE, is_mapped = job->kind == JOB_MAPPED;
    bool sends_list = is_mapped && (is_write || request_locates(job));
    struct frame frame = {is_write ? FRAME_WRITE : FRAME_READ};
    uint8_t *body = lane_body(lane);
    if (is_mapped) {
        pieces_encode(&body, &job->remote);
        if (is_write)
            pieces_encode(&body, &job->access->pieces);
        /* Without a list it only asks the owner's leave, which takes no job there. */
        frame.flags = FRAME_MAPPED | (sends_list ? FRAME_GPU : 0);
        frame.value = sends_list ? job->segment_count * sizeof *job->segments : job->remote.bytes;
    } else {
        struct cursor start = job->remote_start;
        transfer_encode_remote(transfer, &start, job->bytes, &job->remote, &body);
        frame.flags =
            (job->is_remote_on_gpu ? FRAME_GPU : 0) | (transfer_is_bulk(transfer) ? FRAME_BULK : 0);
        frame.value = job->bytes;
    }
    size_t payload = is_write || sends_list ? frame.value : 0;
    access_private(&lane->out->access, is_mapped ? (void *)job->segments : job->data, payload);
    job->is_sent = true;
    lane_send(lane, frame, body);
    /* The end of a turn sends it on, so that the copy starts before the next list is made. The turn
     * has to last for the whole frame, or its tail would wait for that list. */
    if (is_mapped)
        lane->budget = MIN(lane->budget, (int64_t)(lane->out->head.bytes + payload));
    return (uint32_t)frame.value;
}
