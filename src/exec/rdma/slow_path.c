/* The thread that makes the library's slow calls: opening, pinning, connecting and closing. */
#include "exec/rdma/link.h"

#define LONGEST_DRAIN (100 * MILLISECOND)

static void drain(struct rdma *rdma)
{
    const struct backend *backend = &rdma->backend;
    rdma->wants_drain = false;
    for (int64_t until = clock_now() + LONGEST_DRAIN; clock_now() < until;) {
        if (!driver_poll(rdma) && backend->table->arm(backend->worker) != TL_RDMA_BUSY)
            break;
    }
    rdma->drains++;
    rkey_servers_wake(rdma);
}

static void do_slow_work(struct rdma *rdma)
{
    rdma->has_slow_work = false;
    if (rdma->wants_drain)
        drain(rdma);
    for (struct mr *mr; (mr = mrs_next_pending(rdma));)
        mr_progress(rdma, mr);
    links_progress(rdma);
}

static void close_down(struct rdma *rdma)
{
    struct context *context = rdma->context;
    watch_stop(&rdma->watch);
    timer_stop(&context->progress.timers, &rdma->timer);
    while (rdma->busy_links) {
        bool has_moved = driver_poll(rdma);
        if (!links_progress(rdma) && !has_moved && rdma->busy_links)
            condition_wait(&rdma->handed_over, &context->progress.mutex, clock_now() + MILLISECOND);
    }
    context_unlock(context);
    rdma->backend.table->stop(rdma->backend.worker);
    context_lock(context);
    mrs_release_all(rdma);
}

static void serve(struct rdma *rdma)
{
    for (;;) {
        while (!rdma->is_on_thread)
            condition_wait(&rdma->handed_over, &rdma->context->progress.mutex, NEVER);
        if (rdma->is_stopping)
            return;
        do_slow_work(rdma);
        rdma->is_on_thread = false;
        rdma->last_active = clock_now();
        driver_wake(rdma);
    }
}

void *slow_path_run(void *argument)
{
    struct rdma *rdma = argument;
    struct context *context = rdma->context;
    tl_status status = choice_open_backend(rdma);
    context_lock(context);
    rdma->opening = status;
    progress_wake_waiters(&context->progress);
    if (!status) {
        serve(rdma);
        close_down(rdma);
    }
    context_unlock(context);
    if (!status)
        backend_close(&rdma->backend);
    return NULL;
}
