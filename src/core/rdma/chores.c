/* The thread that makes the library's slow calls: opening, pinning, connecting and closing. */
#include "core/rdma/link.h"

#define LONGEST_LULL (100 * MILLISECOND)

static void await_lull(struct rdma *rdma)
{
    const struct backend *backend = &rdma->backend;
    rdma->wants_lull = false;
    for (int64_t until = clock_now() + LONGEST_LULL; clock_now() < until;) {
        if (!driver_poll(rdma) && backend->table->rest(backend->engine) != TL_RDMA_BUSY)
            break;
    }
    rdma->lulls++;
    desks_wake(rdma);
}

static void do_chores(struct rdma *rdma)
{
    rdma->has_chores = false;
    if (rdma->wants_lull)
        await_lull(rdma);
    for (struct pin *pin; (pin = pins_next_chore(rdma));)
        pin_tend(rdma, pin);
    links_tend(rdma);
}

static void close_down(struct rdma *rdma)
{
    tl_agent *agent = rdma->agent;
    watch_stop(&rdma->watch);
    timer_stop(&agent->progress.timers, &rdma->timer);
    while (rdma->busy_links) {
        bool has_moved = driver_poll(rdma);
        if (!links_tend(rdma) && !has_moved && rdma->busy_links)
            condition_wait(&rdma->handed_over, &agent->progress.mutex, clock_now() + MILLISECOND);
    }
    agent_unlock(agent);
    rdma->backend.table->stop(rdma->backend.engine);
    agent_lock(agent);
    pins_release_all(rdma);
}

static void serve(struct rdma *rdma)
{
    for (;;) {
        while (!rdma->is_on_thread)
            condition_wait(&rdma->handed_over, &rdma->agent->progress.mutex, NEVER);
        if (rdma->is_stopping)
            return;
        do_chores(rdma);
        rdma->is_on_thread = false;
        rdma->last_active = clock_now();
        driver_wake(rdma);
    }
}

void *chores_run(void *argument)
{
    struct rdma *rdma = argument;
    tl_agent *agent = rdma->agent;
    tl_status status = choice_open_backend(rdma);
    agent_lock(agent);
    rdma->opening = status;
    progress_announce(&agent->progress);
    if (!status) {
        serve(rdma);
        close_down(rdma);
    }
    agent_unlock(agent);
    if (!status)
        backend_close(&rdma->backend);
    return NULL;
}
