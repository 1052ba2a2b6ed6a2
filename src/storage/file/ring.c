/* A worker's io_uring. It only adds speed, so a worker does without one that it cannot have, as
 * under a low limit on locked memory, and leaves the last descriptors to work that needs them. */
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/loader.h"
#include "platform/util.h"
#include "storage/file/file.h"

#define RING_DEPTH 64
#define RING_RETRY SECOND

tl_status ring_open(const tl_uring *uring, unsigned depth, void **ring)
{
    fd_delay_forks();
    tl_status status = plugin_result(&uring->plugin, uring->open(depth, ring));
    if (!status && !fd_adopt(uring->descriptor(*ring))) {
        uring->close(*ring);
        status = FAIL_NO_MEMORY("an io_uring");
    }
    fd_allow_forks();
    return status;
}

void ring_close(const tl_uring *uring, void *ring)
{
    fd_delay_forks();
    fd_disown(uring->descriptor(ring));
    uring->close(ring);
    fd_allow_forks();
}

bool worker_has_ring(struct file_worker *worker)
{
    if (!worker->ring && clock_now() >= worker->ring_retry_at &&
        (fd_is_scarce() || ring_open(worker->uring, RING_DEPTH, &worker->ring))) {
        worker->ring = NULL;
        worker->ring_retry_at = clock_now() + RING_RETRY;
    }
    return worker->ring;
}

void worker_drop_ring(struct file_worker *worker)
{
    if (worker->ring)
        ring_close(worker->uring, worker->ring);
    worker->ring = NULL;
}
