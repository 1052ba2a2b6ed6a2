/* The uring plugin: keeps a queue of file operations full, for one thread. */
#include "platform/error.h"
#include "platform/util.h"

#include <errno.h>
#include <liburing.h>
#include <stdlib.h>
#include <towline/store.h>

struct ring {
    struct io_uring queue;
    unsigned depth;
    bool is_broken; /* the kernel has refused a submission; entries that it left are never sent */
};

static tl_status ring_open(unsigned depth, void **result)
{
    struct ring *ring = calloc(1, sizeof *ring);
    if (!ring)
        return FAIL_NO_MEMORY("an io_uring");
    int error = io_uring_queue_init(depth, &ring->queue, 0);
    if (error) {
        free(ring);
        errno = -error;
        return FAIL(TL_ERR_UNSUPPORTED, "io_uring_setup: %m");
    }
    if (!(ring->queue.features & IORING_FEAT_RW_CUR_POS)) {
        io_uring_queue_exit(&ring->queue);
        free(ring);
        return FAIL(TL_ERR_UNSUPPORTED, "this kernel's io_uring is too old; it needs Linux 5.6");
    }
    io_uring_ring_dontfork(&ring->queue);
    ring->depth = depth;
    *result = ring;
    return TL_OK;
}

static void ring_close(void *ring)
{
    io_uring_queue_exit(&((struct ring *)ring)->queue);
    free(ring);
}

static int ring_descriptor(void *ring)
{
    return ((struct ring *)ring)->queue.ring_fd;
}

static void prepare(struct ring *ring, bool writes, tl_file_operation *operation)
{
    struct io_uring_sqe *entry = io_uring_get_sqe(&ring->queue);
    const struct iovec *parts = operation->parts;
    if (operation->part_count == 1)
        io_uring_prep_rw(writes ? IORING_OP_WRITE : IORING_OP_READ, entry, operation->fd,
                         parts->iov_base, (unsigned)parts->iov_len, operation->offset);
    else
        io_uring_prep_rw(writes ? IORING_OP_WRITEV : IORING_OP_READV, entry, operation->fd, parts,
                         operation->part_count, operation->offset);
    io_uring_sqe_set_data(entry, operation);
}

static unsigned reap(struct ring *ring)
{
    unsigned head, count = 0;
    struct io_uring_cqe *completion;
    io_uring_for_each_cqe(&ring->queue, head, completion)
    {
        ((tl_file_operation *)io_uring_cqe_get_data(completion))->result = completion->res;
        count++;
    }
    io_uring_cq_advance(&ring->queue, count);
    return count;
}

/* An operation that the kernel never took keeps -EAGAIN, and the caller makes a plain system call
 * for it. */
static void ring_run(void *argument, bool writes, tl_file_operation *operations, size_t count)
{
    struct ring *ring = argument;
    for (size_t i = 0; i < count; i++)
        operations[i].result = -EAGAIN;
    size_t prepared = 0, submitted = 0, completed = 0;
    while (completed < submitted || (submitted < count && !ring->is_broken)) {
        if (!ring->is_broken && submitted < count) {
            while (prepared < count && prepared - completed < ring->depth)
                prepare(ring, writes, &operations[prepared++]);
            int taken = prepared > submitted ? io_uring_submit(&ring->queue) : 0;
            submitted += (size_t)MAX(taken, 0);
            ring->is_broken = taken <= 0 && prepared > submitted && taken != -EINTR;
        }
        /* Refilling a quarter of the queue at a time saves wake-ups, and the disk its doorbells. */
        size_t awaited = MIN(submitted - completed, submitted < count ? ring->depth / 4 : count);
        struct io_uring_cqe *first;
        if (awaited)
            io_uring_wait_cqe_nr(&ring->queue, &first, (unsigned)awaited);
        completed += reap(ring);
    }
}

TL_PLUGIN_EXPORT const tl_uring tl_uring_plugin = {
    .plugin = {sizeof(tl_uring), tl_last_error},
    .open = ring_open,
    .close = ring_close,
    .run = ring_run,
    .descriptor = ring_descriptor,
};
