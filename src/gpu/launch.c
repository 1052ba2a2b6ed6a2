/* Checking a job's memory, and putting its work in a queue. */
#include "gpu/segments.h"

#include <inttypes.h>

void job_find_windows(const struct access *access, struct window *windows)
{
    for (size_t i = 0; i < access->pieces.count; i++) {
        const struct region *region =
            region_by_key(&access->registry->regions, access->pieces.at[i].key);
        windows[i] = (struct window){region->address, region->size, 0};
    }
}

/* A kernel that touches a sleeping engine's memory would end the process's use of its GPU. An
 * allocator unmaps whole regions, so one piece of each is asked about. */
static tl_status check_piece(const struct piece *piece)
{
    if (device_claiming(piece->address) >= 0)
        return TL_OK;
    return FAIL(TL_ERR_INVALID,
                "the registered memory at %#" PRIx64 " has no pages now; its allocator "
                "has unmapped them, as an engine's sleep mode does",
                piece->address);
}

static tl_status check_pages(const struct access *access)
{
    const struct piece *pieces = access->pieces.at;
    tl_status status = TL_OK;
    for (size_t i = 0; access->is_swappable && i < access->pieces.count && !status; i++) {
        if (!i || pieces[i].key != pieces[i - 1].key)
            status = check_piece(&pieces[i]);
    }
    return status;
}

static tl_status check_source_pages(const struct gpu_job *job, const struct window *sources)
{
    if (job->source)
        return check_pages(job->source);
    tl_status status = TL_OK;
    for (size_t i = 0; job->kind == JOB_MAPPED && i < job->remote.count && !status; i++) {
        if (sources[i].may_lose_pages)
            status = check_piece(&job->remote.at[i]);
    }
    return status;
}

/* Asked at each launch, because registered memory may be unpinned at any time. */
static tl_status find_pinned(const struct access *access, int gpu, struct window *windows)
{
    tl_status status = TL_OK;
    for (size_t i = 0; access->gpu < 0 && i < access->pieces.count && !status; i++) {
        status = device_find_pinned(gpu, windows[i].address, windows[i].size, &windows[i].shift);
        windows[i].shift -= windows[i].address;
    }
    return status;
}

static enum refusal make_list(struct gpu_job *job, struct borrower *borrower,
                              struct window *destinations, struct window *sources)
{
    int gpu = job_gpu(job);
    if (check_pages(job->access) || check_source_pages(job, sources))
        return REFUSAL_GPU_FAILED;
    if (job->kind == JOB_PACK || job->kind == JOB_UNPACK)
        segments_stage(job);
    if (job->source &&
        (find_pinned(job->access, gpu, destinations) || find_pinned(job->source, gpu, sources)))
        return REFUSAL_UNMAPPED;
    if (job->kind >= JOB_MAPPED && !segments_admit(job, destinations, sources))
        return REFUSAL_BOUNDS;
    if (job->kind == JOB_MAPPED && !validation_list(&job->validation, borrower, &job->remote, gpu,
                                                    job->segments, job->segment_count))
        return FAIL(REFUSAL_UNMAPPED, "out of memory for a list of chunks");
    return REFUSAL_NONE;
}

static tl_status move_event(struct gpu_job *job, int gpu)
{
    if (job->event && job->event_gpu == gpu)
        return TL_OK;
    device_event_close(job->event);
    job->event = NULL;
    return device_event_open(job->event_gpu = gpu, &job->event);
}

static tl_status queue_work(struct gpu_job *job, struct device_queue *queue)
{
    bool is_divided = job->access->is_divided || (job->source && job->source->is_divided);
    if (job->kind != JOB_ADD)
        return (is_divided ? device_queue_copy_divided : device_queue_copy)(queue, job->segments,
                                                                            job->segment_count);
    struct reader operand = {.next = (uint8_t *)job->data, .left = sizeof(uint64_t)};
    return device_queue_add(queue, job->access->pieces.at->address, read_u64(&operand));
}

bool job_launch(struct gpu_job *job, struct device_queue *queue, struct borrower *borrower,
                struct window *destinations, struct window *sources)
{
    job_refuse(job, make_list(job, borrower, destinations, sources));
    if (job->refusal)
        return false;
    if (move_event(job, job_gpu(job)) || queue_work(job, queue) ||
        device_event_record(job->event, device_queue_stream(queue))) {
        job_refuse(job, REFUSAL_GPU_FAILED);
        device_queue_drain(queue);
    }
    return !job->refusal;
}
