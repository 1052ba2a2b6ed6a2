/* GPU memory in a store's batch. It is packed into a pinned buffer before a write, and unpacked
 * from one after a read; while one worker waits for the GPU, the others do their I/O. */
#include "exec/store/store.h"
#include "gpu/worker.h"
#include "platform/vector.h"

/* For all of a store's buffers together, unless one part of an object is larger. */
#define STAGE_BUDGET (48 * MIB)

static void free_stage(const struct store *store, struct staging_buffer *stage)
{
    device_free_pinned(store->stores->gpus->first_gpu, stage->bytes);
    free(stage);
}

struct staging_request {
    const struct store *store;
    const struct store_batch *batch;
    size_t size;
};

static bool can_go_on(void *argument)
{
    const struct staging_request *need = argument;
    size_t staged = need->store->staged_bytes;
    return need->store->spare_stages || !staged || staged + need->size <= STAGE_BUDGET ||
           !batch_transfer(need->batch);
}

static tl_status make_stage(struct store *store, size_t size, struct staging_buffer **result)
{
    struct staging_buffer *stage = malloc(sizeof *stage);
    if (!stage)
        return FAIL_NO_MEMORY("a batch");
    void *pinned;
    store->staged_bytes += size;
    context_unlock(store->context);
    tl_status status = device_alloc_pinned(store->stores->gpus->first_gpu, size, &pinned);
    context_lock(store->context);
    if (status) {
        store->staged_bytes -= size;
        free(stage);
        return status;
    }
    *stage = (struct staging_buffer){.bytes = pinned, .size = size};
    *result = stage;
    return TL_OK;
}

/* TL_PENDING if the transfer has failed meanwhile. */
static tl_status take_stage(struct store *store, struct store_batch *batch, size_t bytes)
{
    struct staging_request need = {store, batch, roundup(bytes, store->traits.batch_bytes)};
    for (;;) {
        progress_sleep(&store->context->progress, can_go_on, &need, NEVER);
        struct staging_buffer *spare = store->spare_stages;
        if (!batch_transfer(batch))
            return TL_PENDING;
        if (!spare)
            return make_stage(store, need.size, &batch->stage);
        store->spare_stages = spare->next;
        if (spare->size >= bytes) {
            batch->stage = spare;
            return TL_OK;
        }
        store->staged_bytes -= spare->size;
        context_unlock(store->context);
        free_stage(store, spare);
        context_lock(store->context);
    }
}

/* The GPU whose memory the back end accesses directly, or -1. Small pieces cost a call each. */
static int direct_gpu(const struct store *store, const struct store_batch *batch)
{
    int gpu = batch->accesses[0]->gpu;
    size_t pieces = 0;
    for (size_t i = 0; i < batch->access_count; i++) {
        pieces += batch->accesses[i]->pieces.count;
        gpu = batch->accesses[i]->gpu == gpu ? gpu : -1;
    }
    for (size_t i = 0; i < batch->count; i++)
        gpu = batch->items[i]->takes_gpu_memory ? gpu : -1;
    return batch->bytes >= MAX(pieces, batch->count) * store->traits.least_gpu_part ? gpu : -1;
}

tl_status batch_stage(struct store *store, struct store_batch *batch)
{
    size_t bytes = 0;
    for (size_t i = 0; i < batch->access_count; i++)
        bytes += batch->accesses[i]->gpu >= 0 ? batch->accesses[i]->pieces.bytes : 0;
    if (!bytes || (batch->gpu = direct_gpu(store, batch)) >= 0)
        return TL_OK;
    tl_status status = take_stage(store, batch, bytes);
    if (status || !batch_transfer(batch))
        return status ? status : TL_PENDING;
    char *next = batch->stage->bytes;
    for (size_t i = 0; i < batch->access_count; i++) {
        struct access *access = batch->accesses[i];
        if (access->gpu < 0)
            continue;
        access->vector = vector_of(access->parts, next, access->pieces.bytes);
        next += access->pieces.bytes;
    }
    return TL_OK;
}

static void announce_done(struct gpu_job *job)
{
    progress_wake_waiters(job->owner);
}

static bool is_done(void *job)
{
    return ((struct gpu_job *)job)->state == JOB_DONE;
}

static tl_status run_job(struct gpus *gpus, enum job_kind kind, struct access *access, char *data)
{
    tl_status status = jobs_reserve(gpus);
    if (status)
        return status;
    struct gpu_job *job = job_take(gpus, kind);
    job->access = access;
    job->data = data;
    job->owner = &gpus->context->progress;
    job->done = announce_done;
    gpu_worker_submit(gpus->worker, job);
    progress_sleep(&gpus->context->progress, is_done, job, NEVER);
    if (job->refusal)
        status = FAIL(TL_ERR_SYSTEM, "a GPU failed: %s", job->reason);
    job_release(gpus, job);
    return status;
}

tl_status batch_move_staged(struct store *store, struct store_batch *batch)
{
    tl_status status = TL_OK;
    char *next = batch->stage ? batch->stage->bytes : NULL;
    for (size_t i = 0; next && i < batch->access_count && !status; i++) {
        struct access *access = batch->accesses[i];
        if (access->gpu < 0)
            continue;
        status =
            run_job(store->stores->gpus, batch->is_write ? JOB_PACK : JOB_UNPACK, access, next);
        next += access->pieces.bytes;
    }
    return status;
}

void store_free_stages(struct store *store)
{
    for (struct staging_buffer *stage; (stage = store->spare_stages); free_stage(store, stage))
        store->spare_stages = stage->next;
}
