#include "exec/gpu/serve.h"

#include "gpu/segments.h"
#include "gpu/worker.h"
#include "region/lease.h"
#include "transfer/counters.h"

static const char malformed[] = "it sent a malformed request for GPU memory";

static const char *list_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    bool is_write = frame->type == FRAME_WRITE;
    struct gpu_job *job = lane_take_job(lane, is_write ? JOB_MAPPED : JOB_LOCATE);
    job->bytes = 0;
    job->segment_count = frame->value / sizeof *job->segments;
    if (!lane->transport->pass || frame->value % sizeof *job->segments ||
        job->segment_count > JOB_SEGMENTS || !regions_decode(body, &job->access->pieces) ||
        (is_write && !regions_decode(body, &job->remote)))
        return malformed;
    if (is_write)
        gpu_worker_expect(lane->gpu.importer);
    access_private(&lane->in->access, job->segments, frame->value);
    return NULL;
}

/* Turns the lease's side of the list into addresses, and opens their regions. That takes as long as
 * the copy, so it drops the lock, and the lease may be gone afterwards. */
static enum refusal open_leased(tl_agent *agent, struct gpu_job *job)
{
    struct access *access = job->access;
    bool is_write = job->kind == JOB_MAPPED;
    uint64_t key = job->refused_key = access->pieces.at->key;
    tl_lease *lease;
    enum refusal refusal =
        lease_find(agent, key, is_write ? TL_LEASE_WRITE : TL_LEASE_READ, &lease);
    if (refusal)
        return refusal;
    tl_layout *blocks = layout_hold(lease->blocks);
    agent_unlock(agent);
    refusal = segments_translate(job, blocks, is_write);
    tl_layout_release(blocks);
    agent_lock(agent);
    if (refusal || (refusal = lease_find(agent, key, 0, &lease)))
        return refusal;
    if (job_open_regions(agent, job, ACCESS_TRUSTED | (is_write ? ACCESS_WRITE : 0), NULL))
        access->lease = lease;
    access->refused.key = 0;
    return REFUSAL_NONE;
}

/* A holder learns the keys of regions only if it may map them. */
static enum refusal check_shareable(const tl_agent *agent, const struct pieces *regions)
{
    for (size_t i = 0; i < regions->count; i++) {
        const char *reason = region_by_key(&agent->regions, regions->at[i].key)->unshareable;
        if (reason)
            return FAIL(REFUSAL_UNMAPPED, "%s", reason);
    }
    return REFUSAL_NONE;
}

static void open_list(struct lane *lane, struct gpu_job *job)
{
    tl_agent *agent = lane->agent;
    for (size_t i = 0; i < job->segment_count; i++)
        job->bytes += job->segments[i].size;
    if (job->kind == JOB_MAPPED && region_by_key(&agent->regions, job->access->pieces.at->key))
        job_open_regions(agent, job, ACCESS_WRITE | lane_trust(lane), NULL);
    else
        job_refuse(job, open_leased(agent, job));
    if (job->kind == JOB_LOCATE && !job_refusal(job))
        job_refuse(job, check_shareable(agent, &job->access->pieces));
}

static const char *staged_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    bool is_write = frame->type == FRAME_WRITE, adds = is_write && (frame->flags & FRAME_ADD);
    struct gpu_job *job = lane_take_job(lane, adds ? JOB_ADD : is_write ? JOB_UNPACK : JOB_PACK);
    const struct pieces *pieces = &job->access->pieces;
    job->bytes = frame->value;
    if (job->bytes > JOB_BYTES || !pieces_decode(body, job->bytes, &job->access->pieces))
        return malformed;
    access_open(lane->agent, job->access,
                ACCESS_GPU | (is_write ? ACCESS_WRITE : 0) | lane_trust(lane), NULL);
    /* Only now, because a word of a lease may stand for any pieces. */
    if (adds && (pieces->count != 1 || job->bytes != sizeof(uint64_t) ||
                 pieces->at->address % sizeof(uint64_t)))
        return malformed;
    if (is_write)
        access_private(&lane->in->access, job->data, job->bytes);
    else
        lane_submit_job(lane, job);
    lane->in->access.vector.bulk = is_write && (frame->flags & FRAME_BULK);
    return NULL;
}

const char *serve_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    if (!frame->value)
        return malformed;
    if (jobs_reserve(lane->agent))
        return tl_last_error();
    if (lane->task.ended)
        return NULL;
    return frame->flags & FRAME_MAPPED ? list_arrived(lane, frame, body)
                                       : staged_arrived(lane, frame, body);
}

void serve_received(struct lane *lane, const struct frame *frame)
{
    bool has_list = frame->flags & FRAME_MAPPED;
    if (frame->type == FRAME_READ && !has_list)
        return;
    struct gpu_job *job = lane->gpu.jobs->lane_prev;
    if (has_list)
        open_list(lane, job);
    if (!lane->task.ended)
        lane_submit_job(lane, job);
}

void serve_job_done(struct lane *lane, struct gpu_job *job)
{
    access_close(lane->agent, job->access);
}

static void send_data(struct lane *lane, struct gpu_job *job)
{
    bool is_list = job->kind == JOB_LOCATE;
    uint64_t size = is_list ? job->segment_count * sizeof *job->segments : job->bytes;
    uint8_t *body = lane_body(lane);
    if (is_list)
        pieces_encode(&body, &job->access->pieces);
    job->is_sent = true;
    access_private(&lane->out->access, is_list ? (void *)job->segments : job->data, size);
    lane_send(lane, (struct frame){FRAME_DATA, .value = size}, body);
}

void serve_answer(struct lane *lane, const char *peer)
{
    struct gpu_job *job = lane->gpu.jobs;
    enum refusal refusal = job_refusal(job);
    bool is_read = job->kind == JOB_PACK || job->kind == JOB_LOCATE;
    if (is_read && !refusal && !job->is_sent) {
        send_data(lane, job);
        return;
    }
    count_served(lane->agent, peer, lane->transport->name, !is_read, job->bytes, refusal);
    uint8_t *body = lane_body(lane);
    if (refusal == REFUSAL_UNMAPPED || refusal == REFUSAL_GPU_FAILED)
        write_bytes(&body, job->reason, strlen(job->reason));
    struct frame frame = {FRAME_DONE, .refusal = (uint8_t)refusal,
                          .value =
                              job->access->refusal ? job->access->refused.key : job->refused_key};
    access_private(&lane->out->access, NULL, 0);
    lane_send(lane, frame, body);
    lane_release_job(lane, job);
}
