#include "core/gpu/serve.h"

#include "core/metrics.h"

static const char malformed[] = "it sent a malformed request for GPU memory";

static const char *list_arrived(struct lane *lane, uint64_t size, struct reader *body)
{
    struct gpu_job *job = lane_take_job(lane, JOB_MAPPED);
    job->bytes = 0;
    job->segment_count = size / sizeof *job->segments;
    if (!lane->transport->pass || size % sizeof *job->segments ||
        job->segment_count > JOB_SEGMENTS || !regions_decode(body, &job->access->pieces) ||
        !regions_decode(body, &job->far))
        return malformed;
    job_open_regions(lane->agent, job, ACCESS_WRITE, NULL);
    access_private(&lane->in->access, job->segments, size);
    return NULL;
}

static const char *staged_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    bool is_write = frame->type == FRAME_WRITE, adds = is_write && (frame->flags & FRAME_ADD);
    struct gpu_job *job = lane_take_job(lane, adds ? JOB_ADD : is_write ? JOB_UNPACK : JOB_PACK);
    const struct pieces *pieces = &job->access->pieces;
    job->bytes = frame->value;
    if (job->bytes > JOB_BYTES || !pieces_decode(body, job->bytes, &job->access->pieces) ||
        (adds && (pieces->count != 1 || job->bytes != sizeof(uint64_t) ||
                  pieces->at->address % sizeof(uint64_t))))
        return malformed;
    access_open(lane->agent, job->access, ACCESS_GPU | (is_write ? ACCESS_WRITE : 0), NULL);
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
    if (jobs_stock(lane->agent))
        return tl_last_error();
    if (lane->task.ended)
        return NULL;
    return frame->type == FRAME_WRITE && (frame->flags & FRAME_MAPPED)
               ? list_arrived(lane, frame->value, body)
               : staged_arrived(lane, frame, body);
}

void serve_received(struct lane *lane)
{
    struct gpu_job *job = lane->gpu.jobs->lane_prev;
    for (size_t i = 0; job->kind == JOB_MAPPED && i < job->segment_count; i++)
        job->bytes += job->segments[i].size;
    lane_submit_job(lane, job);
}

void serve_job_done(struct lane *lane, struct gpu_job *job)
{
    access_close(lane->agent, job->access);
}

void serve_answer(struct lane *lane, const char *peer)
{
    struct gpu_job *job = lane->gpu.jobs;
    enum refusal refusal = job_refusal(job);
    if (job->kind == JOB_PACK && !refusal && !job->is_sent) {
        job->is_sent = true;
        access_private(&lane->out->access, job->data, job->bytes);
        lane_send(lane, (struct frame){FRAME_DATA, .value = job->bytes}, NULL);
        return;
    }
    metrics_note_served(lane->agent, peer, lane->transport->name, job->kind != JOB_PACK, job->bytes,
                        refusal);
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
