#include "gpu/gate.h"

#include "gpu/worker.h"
#include "transfer/transfer.h"

/* Under CUDA and HIP alike, this one handle names a different stream on each thread. */
#define PER_THREAD_STREAM 2

struct gate {
    struct gate *prev, *next;
    struct gate *next_shut; /* within one poll: the first of each stream that is still shut */
    int gpu;
    uintptr_t stream;
    struct device_event *event;
    tl_transfer *transfer; /* NULL once that has failed */
};

/* Called without the lock. */
static void gate_close(struct gate *gate)
{
    if (gate->event)
        device_event_close(gate->event);
    free(gate);
}

tl_status gate_post(struct gpus *gpus, tl_transfer *transfer, int gpu, void *stream)
{
    int64_t now = clock_now();
    if (!context_is_ours(gpus->context))
        return context_closed_error(gpus->context);
    struct gate *gate = malloc(sizeof *gate);
    if (!gate)
        return FAIL_NO_MEMORY("waiting for a stream");
    *gate = (struct gate){.gpu = gpu, .stream = (uintptr_t)stream};
    tl_status status = device_prepare(gpu) ?: device_event_open(gpu, &gate->event)
                       ?: device_event_record(gate->event, stream) ?: transfer_enter(transfer);
    if (!status) {
        if (!(status = gpus_start(gpus, gpu) ?: transfer_post(transfer, now, &gate->transfer))) {
            DL_APPEND(gpus->gates, gate);
            gpu_worker_wake(gpus->worker);
        }
        context_unlock(gpus->context);
    }
    if (status)
        gate_close(gate);
    return status;
}

/* A stream's gates open in order, so its transfers start as they were posted, and a poll asks the
 * driver once for each stream that is busy. */
static bool is_behind(const struct gate *gate, const struct gate *shut)
{
    if (gate->stream == PER_THREAD_STREAM)
        return false;
    while (shut && (shut->gpu != gate->gpu || shut->stream != gate->stream))
        shut = shut->next_shut;
    return shut;
}

/* Only this thread takes gates out of the list, so it keeps its place while the lock is dropped. */
bool gates_poll(struct gpus *gpus)
{
    bool worked = false;
    for (struct gate *gate = gpus->gates, *next, *shut = NULL; gate; gate = next) {
        next = gate->next;
        if (gate->transfer && is_behind(gate, shut))
            continue;
        tl_status status = TL_OK;
        if (gate->transfer) {
            context_unlock(gpus->context);
            status = device_event_query(gate->event);
            context_lock(gpus->context);
        }
        next = gate->next;
        tl_transfer *transfer = gate->transfer;
        if (transfer && status == TL_PENDING) {
            LL_PREPEND2(shut, gate, next_shut);
            continue;
        }
        DL_DELETE(gpus->gates, gate);

        if (transfer && status)
            transfer_fail(transfer, status, "the work before it failed: %s", tl_last_error());
        else if (transfer)
            transfer_let_go(transfer);
        context_unlock(gpus->context);
        gate_close(gate);
        context_lock(gpus->context);
        worked = true;
    }
    return worked;
}
