/* The task that posts batches and collects their ends. */
#include "exec/rdma/link.h"

#include <sys/epoll.h>

#define TICK (20 * MILLISECOND) /* how often batches in flight are looked at */
#define LONGEST_NAP (2 * MILLISECOND)
/* While the task polls the library, events would only cost the kernel work for each packet. */
#define ONE_EVENT (EPOLLIN | EPOLLONESHOT)

void driver_wake(struct rdma *rdma)
{
    task_wake(&rdma->task);
}

bool driver_poll(struct rdma *rdma)
{
    context_unlock(rdma->context);
    bool has_moved = rdma->backend.table->poll(rdma->backend.worker);
    context_lock(rdma->context);
    return has_moved;
}

bool driver_may_be_slow(struct rdma *rdma)
{
    rdma->has_slow_work |= !rdma->is_on_thread;
    return rdma->is_on_thread;
}

static bool run(struct task *task, bool brief)
{
    struct rdma *rdma = CONTAINER_OF(task, struct rdma, task);
    if (rdma->is_on_thread || brief)
        return false;
    /* A new transfer goes out before a poll that could find nothing for it. */
    bool has_worked = rdma->busy_links && !rdma->busy_links->batches && links_progress(rdma);
    has_worked |= driver_poll(rdma);
    has_worked |= links_progress(rdma);
    if (rdma->has_slow_work || rdma->wants_drain || rdma->is_stopping || mrs_next_pending(rdma)) {
        rdma->is_on_thread = true;
        pthread_cond_signal(&rdma->handed_over);
    }
    if (has_worked)
        rdma->last_active = clock_now();
    /* A batch may end within the very call that posts it. */
    task->woken |= has_worked;
    return has_worked;
}

static bool arm(struct task *task)
{
    struct rdma *rdma = CONTAINER_OF(task, struct rdma, task);
    if (rdma->is_on_thread)
        return true;
    tl_rdma_arm_result armed = rdma->backend.table->arm(rdma->backend.worker);
    if (armed == TL_RDMA_BUSY)
        return false;
    watch_renew(&rdma->watch, ONE_EVENT);
    int64_t now = clock_now(), when = rdma->busy_links ? now + TICK : NEVER;
    /* Until something is pinned, no peer has a reason to come. */
    if (armed == TL_RDMA_POLLED && rdma->mrs)
        when = now + MIN((now - rdma->last_active) / 4, LONGEST_NAP);
    if (when != NEVER && (!rdma->timer.running || when < rdma->timer.when))
        timer_start(&rdma->context->progress.timers, &rdma->timer, when);
    return true;
}

static void destroy(struct task *task)
{
    struct rdma *rdma = CONTAINER_OF(task, struct rdma, task);
    pthread_cond_destroy(&rdma->handed_over);
    free(rdma);
}

static void library_is_ready(struct watch *watch, uint32_t events)
{
    driver_wake(CONTAINER_OF(watch, struct rdma, watch));
}

static void timer_rang(struct timer *timer)
{
    driver_wake(CONTAINER_OF(timer, struct rdma, timer));
}

struct rdma *driver_new(struct rdma_executor *executor, const struct nics *nics)
{
    static const struct task_ops ops = {run, arm, destroy};
    struct rdma *rdma = calloc(1, sizeof *rdma);
    if (!rdma)
        return NULL;
    rdma->executor = executor;
    rdma->context = executor->net->context;
    rdma->nics = *nics;
    rdma->opening = TL_PENDING;
    rdma->task = (struct task){.ops = &ops, .loop = rdma->context->progress.loops};
    rdma->timer.fire = timer_rang;
    condition_init(&rdma->handed_over);
    return rdma;
}

tl_status driver_start(struct rdma *rdma)
{
    rdma->watch = (struct watch){.fd = rdma->backend.traits.fd, .ready = library_is_ready};
    driver_wake(rdma);
    return watch_start(rdma->task.loop, &rdma->watch, ONE_EVENT);
}
