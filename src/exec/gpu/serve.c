/* The target's side of requests for GPU memory. Their jobs are answered in order. */
#include "exec/gpu/gpu.h"
#include "gpu/segments.h"
#include "gpu/worker.h"
#include "net/target.h"
#include "region/lease.h"

static const char malformed[] = "it sent a malformed request for GPU memory";

static const char *list_arrived(struct lane_jobs *jobs, const struct frame *frame,
                                struct reader *body)
{
    struct lane *lane = jobs->extension.lane;
    bool is_write = frame->type == FRAME_GPU_WRITE;
    struct gpu_job *job = lane_jobs_take(jobs, is_write ? JOB_MAPPED : JOB_LOCATE);
    job->bytes = 0;
    job->segment_count = frame->value / sizeof *job->segments;
    if (frame->type == FRAME_GPU_ADD || frame->value % sizeof *job->segments ||
        job->segment_count > JOB_SEGMENTS || !regions_decode(body, &job->access->pieces) ||
        (is_write && !regions_decode(body, &job->remote)))
        return malformed;
    if (is_write)
        gpu_worker_expect(jobs->importer);
    access_private(&lane->in->access, job->segments, frame->value);
    return NULL;
}

/* Turns the lease's side of the list into addresses, and opens their regions. That takes as long as
 * the copy, so it drops the lock, and the lease may be gone afterwards. */
static enum refusal open_leased(struct gpus *gpus, struct gpu_job *job)
{
    struct access *access = job->access;
    bool is_write = job->kind == JOB_MAPPED;
    uint64_t key = job->refused_key = access->pieces.at->key;
    tl_lease *lease;
    enum refusal refusal =
        lease_find(gpus->registry, key, is_write ? TL_LEASE_WRITE : TL_LEASE_READ, &lease);
    if (refusal)
        return refusal;
    tl_layout *blocks = layout_hold(lease->blocks);
    context_unlock(gpus->context);
    refusal = segments_translate(job, blocks, is_write);
    tl_layout_release(blocks);
    context_lock(gpus->context);
    if (refusal || (refusal = lease_find(gpus->registry, key, 0, &lease)))
        return refusal;
    if (access_open(gpus->registry, access,
                    ACCESS_GPU | ACCESS_TRUSTED | (is_write ? ACCESS_WRITE : 0), NULL))
        access->lease = lease;
    access->refused.key = 0;
    return REFUSAL_NONE;
}

/* A holder learns the keys of regions only if it may map them. */
static enum refusal check_shareable(const struct lane *lane, const struct pieces *regions)
{
    for (size_t i = 0; i < regions->count; i++) {
        const char *reason =
            region_unlendable(region_by_key(&lane->net->registry->regions, regions->at[i].key),
                              !lane->transport->pass);
        if (reason)
            return FAIL(REFUSAL_UNMAPPED, "%s", reason);
    }
    return REFUSAL_NONE;
}

static void open_list(struct lane_jobs *jobs, struct gpu_job *job)
{
    struct lane *lane = jobs->extension.lane;
    struct gpus *gpus = jobs->gpus;
    for (size_t i = 0; i < job->segment_count; i++)
        job->bytes += job->segments[i].size;
    if (job->kind == JOB_MAPPED &&
        region_by_key(&gpus->registry->regions, job->access->pieces.at->key))
        access_open(gpus->registry, job->access, ACCESS_GPU | ACCESS_WRITE | lane_trust(lane),
                    NULL);
    else
        job_refuse(job, open_leased(gpus, job));
    if (job->kind == JOB_LOCATE && !job_refusal(job))
        job_refuse(job, check_shareable(lane, &job->access->pieces));
}

/* The job stays without a slot if none is spare. False if the offer is malformed. */
static bool take_slot(struct lane *lane, struct gpu_job *job, struct reader *body)
{
    if (job_refusal(job) || job->access->gpu < 0 ||
        !(job->slot = slot_take(lane, job->access->gpu)))
        return true;
    job->data = slot_bytes(job->slot);
    return slot_take_offer(job->slot, body);
}

static void slot_landed(void *argument)
{
    struct gpu_job *job = argument;
    job->slot_state = SLOT_IDLE;
    if (job->kind == JOB_UNPACK)
        lane_jobs_submit(job->owner, job);
}

static void move_slot(struct gpu_job *job)
{
    job->slot_state = SLOT_MOVING;
    slot_move(job->slot, job->bytes, job->kind == JOB_UNPACK, slot_landed, job);
}

static const char *staged_arrived(struct lane_jobs *jobs, const struct frame *frame,
                                  struct reader *body)
{
    struct lane *lane = jobs->extension.lane;
    bool is_write = frame->type != FRAME_GPU_READ, adds = frame->type == FRAME_GPU_ADD;
    struct gpu_job *job = lane_jobs_take(jobs, adds ? JOB_ADD : is_write ? JOB_UNPACK : JOB_PACK);
    const struct pieces *pieces = &job->access->pieces;
    job->bytes = frame->value;
    if (job->bytes > JOB_BYTES || !pieces_decode(body, job->bytes, &job->access->pieces))
        return malformed;
    access_open(lane->net->registry, job->access,
                ACCESS_GPU | (is_write ? ACCESS_WRITE : 0) | lane_trust(lane), NULL);
    /* Only now, because a word of a lease may stand for any pieces. */
    if (adds && (pieces->count != 1 || job->bytes != sizeof(uint64_t) ||
                 pieces->at->address % sizeof(uint64_t)))
        return malformed;
    bool has_offer = frame->flags & FRAME_SLOT;
    if (has_offer && (adds || !take_slot(lane, job, body)))
        return malformed;
    /* A READ's data can go in the stream instead, but a WRITE has to be sent again. */
    if (has_offer && is_write && !job->slot && !job_refusal(job))
        job->refusal = REFUSAL_UNMAPPED;
    if (!is_write)
        lane_jobs_submit(jobs, job);
    else if (!has_offer)
        access_private(&lane->in->access, job->data, job->bytes);
    lane->in->access.vector.bulk = is_write && (frame->flags & FRAME_BULK);
    return NULL;
}

/* ---- Answers ---- */

static void job_done(struct lane_jobs *jobs, struct gpu_job *job)
{
    access_close(job->access);
    if (job->slot && job->kind == JOB_PACK && !job_refusal(job))
        move_slot(job);
}

static bool has_answer(const struct lane_extension *extension)
{
    const struct gpu_job *oldest = ((const struct lane_jobs *)extension)->list;
    return oldest && oldest->state == JOB_DONE && oldest->slot_state != SLOT_MOVING;
}

static void send_data(struct lane *lane, struct gpu_job *job)
{
    bool is_list = job->kind == JOB_LOCATE;
    uint64_t size = is_list ? job->segment_count * sizeof *job->segments : job->bytes;
    uint8_t *body = lane_body(lane);
    if (is_list)
        pieces_encode(&body, &job->access->pieces);
    job->is_sent = true;
    lane_send_private(lane, (struct frame){FRAME_DATA, job->slot ? FRAME_SLOT : 0, .value = size},
                      body, is_list ? (void *)job->segments : job->data, job->slot ? 0 : size);
}

static void send_answer(struct lane_extension *extension)
{
    struct lane_jobs *jobs = (struct lane_jobs *)extension;
    struct lane *lane = extension->lane;
    struct gpu_job *job = jobs->list;
    enum refusal refusal = job_refusal(job);
    bool is_read = job->kind == JOB_PACK || job->kind == JOB_LOCATE;
    if (is_read && !refusal && !job->is_sent) {
        send_data(lane, job);
        return;
    }
    target_count(lane, !is_read, 1, job->bytes, refusal);
    uint8_t *body = lane_body(lane);
    if (refusal == REFUSAL_UNMAPPED || refusal == REFUSAL_GPU_FAILED)
        write_bytes(&body, job->reason, strlen(job->reason));
    struct frame frame = {FRAME_DONE, job->slot && slot_is_tainted(job->slot) ? FRAME_SLOT : 0,
                          .refusal = (uint8_t)refusal,
                          .value =
                              job->access->refusal ? job->access->refused.key : job->refused_key};
    lane_send_private(lane, frame, body, NULL, 0);
    lane_jobs_release(jobs, job);
}

static const struct lane_extension_ops extension_ops = {has_answer, send_answer, lane_jobs_are_busy,
                                                        .close = lane_jobs_close};

/* ---- Handlers ---- */

static const char *request_arrived(struct lane *lane, const struct frame *frame,
                                   struct reader *body)
{
    if (!frame->value)
        return malformed;
    if (lane_jobs_reserve(lane, true, &extension_ops, job_done))
        return tl_last_error();
    if (lane->task.ended)
        return NULL;
    struct lane_jobs *jobs = lane_extension(lane, &extension_ops);
    return (frame->flags & FRAME_MAPPED ? list_arrived : staged_arrived)(jobs, frame, body);
}

static void request_received(struct lane *lane, const struct frame *frame)
{
    bool has_list = frame->flags & FRAME_MAPPED;
    if (frame->type == FRAME_GPU_READ && !has_list)
        return;
    struct lane_jobs *jobs = lane_extension(lane, &extension_ops);
    struct gpu_job *job = jobs->list->lane_prev;
    if (has_list)
        open_list(jobs, job);
    if (lane->task.ended)
        return;
    if (job->slot)
        move_slot(job);
    else
        lane_jobs_submit(jobs, job);
}

static bool has_room(const struct lane *lane)
{
    return lane_jobs_have_room(lane_extension(lane, &extension_ops));
}

/* The peer's GPU will do the copying, so the answer only says that the regions are there. */
static const char *map_arrived(struct lane *lane, const struct frame *frame, struct reader *body)
{
    struct access *access = &lane->out->access;
    if (!regions_decode(body, &access->pieces))
        return "it sent a malformed list of regions";
    access_open(lane->net->registry, access, ACCESS_GPU | lane_trust(lane), NULL);
    access_close(access);
    access->pieces.bytes = 0; /* the peer does not say how much it will copy */
    target_owe(lane, target_finish_read);
    return NULL;
}

const struct frame_handler gpu_handlers[] = {
    {FRAME_GPU_READ, .arrived = request_arrived, request_received, has_room},
    {FRAME_GPU_WRITE, .arrived = request_arrived, request_received, has_room},
    {FRAME_GPU_ADD, .arrived = request_arrived, request_received, has_room},
    {FRAME_GPU_MAP, .arrived = map_arrived},
    {FRAME_LOAN, .is_unordered = true, .arrived = relay_arrived},
    {FRAME_LOAN_BACK, .is_from_target = true, .arrived = relay_arrived},
    {0}};
