/* The direct path's task: it keeps each link's window full, and notices trouble. */
#include "exec/rdma/link.h"
#include "loop/watchdog.h"

/* These two are for each rail, as nic_window() is. */
#define WINDOW_OPERATIONS 2048
#define WINDOW_BATCHES 256
#define BATCHES_PER_TURN 32

#define TICK (20 * MILLISECOND)
/* How long the batches of a failed transfer get to drain, before the rails are closed on them. */
#define DRAIN_TIME (100 * MILLISECOND)
#define MOST_ERRORS_IN_A_ROW 2
#define RETRY_AFTER (60 * SECOND)

void links_fail_users(struct rdma *rdma, const struct mr *mr, const struct region *region)
{
    char text[REGION_TEXT_SIZE];
    for (const struct rdma_link *link = rdma->busy_links; link; link = link->next) {
        for (const struct rdma_batch *batch = link->batches; batch; batch = batch->next) {
            for (size_t i = 0; i < batch->use_count; i++) {
                if (batch->uses[i].mr == mr)
                    transfer_fail(batch->transfer, TL_ERR_STALE,
                                  "its own memory, %s, was deregistered",
                                  region_format(region, text));
            }
        }
    }
}

void batch_ended(struct posting *posting)
{
    struct rdma_batch *batch = CONTAINER_OF(posting, struct rdma_batch, posting);
    struct rdma_link *link = batch->link;
    tl_transfer *transfer = batch->transfer;
    tl_status status = posting->batch.status;
    DL_DELETE(link->batches, batch);
    link->batch_count--;
    link->operation_count -= posting->batch.count;
    link->bytes_in_flight -= batch->bytes;
    if (batch->rail)
        batch->rail->bytes_in_flight -= batch->bytes;
    for (size_t i = 0; i < batch->use_count; i++) {
        mr_put(batch->uses[i].mr);
        rkey_put(batch->uses[i].rkey);
    }
    link->silent_time = 0;
    link->must_reconnect |= status != TL_OK;
    if (status == TL_OK)
        link->errors_in_a_row = 0;
    else if (status != TL_ERR_CANCELLED && !link->error)
        link->error = posting->batch.reason;
    if (link->small || link->large || link->must_reconnect || !link->session)
        link_wake(link);
    if (!transfer_unhold(transfer)) {
        link->abandoned_time = 0;
    } else if (status) {
        if (transfer->executor == &link->rdma->executor->executor)
            rdma_state_of(transfer)->link_errors += link->error && !transfer->retry;
        transfer_retry(transfer);
    } else {
        transfer->info.bytes_direct += batch->bytes;
        transfer_advance(transfer, batch->bytes);
    }
    free(batch);
}

static void check_clocks(struct rdma_link *link, int64_t now)
{
    /* Time for which this process was frozen is nobody's stall. */
    int64_t elapsed = link->checked_at ? MIN(now - link->checked_at, WATCHDOG_INTERVAL) : 0;
    link->checked_at = now;
    const struct rdma_batch *abandoned = link->batches;
    while (abandoned && transfer_is_active(abandoned->transfer))
        abandoned = abandoned->next;
    link->abandoned_time = abandoned ? link->abandoned_time + elapsed : 0;
    link->silent_time += link->batches ? elapsed : 0;
    if (link->silent_time >= rdma_patience(link->rdma->context))
        link->error = "it made no progress";
    link->must_reconnect |= link->error || link->abandoned_time >= DRAIN_TIME;
}

static void tick(struct timer *timer)
{
    struct rdma *rdma = CONTAINER_OF(timer, struct rdma, timer);
    int64_t now = clock_now();
    for (struct rdma_link *link = rdma->busy_links; link; link = link->next)
        check_clocks(link, now);
    task_wake(&rdma->task);
}

/* A software provider may yet deliver an aborted write from its buffers. So later writes wait, on
 * either path, for the answer to the next request for addresses, which comes after a drain. */
static void close_rails(struct rdma_link *link)
{
    bool aborts_write = false;
    for (struct rdma_batch *batch = link->batches; batch; batch = batch->next) {
        aborts_write |= batch->rail && batch->posting.batch.is_write;
        batch->rail = NULL;
    }
    for (struct rail *rail; (rail = link->rails); free(rail)) {
        link->rails = rail->next;
        port_close(rail->endpoint);
    }
    link->rail_count = 0;
    if (aborts_write && !link->fences_writes && link->session &&
        link->session->state == TL_PEER_CONNECTED) {
        link->fences_writes = true;
        link->session->endpoint.outbox->orphaned_writes++;
    }
}

/* Nothing is left of the old rails. */
static void start_afresh(struct rdma_link *link)
{
    struct session *session = link->session;
    const char *error = link->error;
    rkeys_retire_answered(link);
    link->error = NULL;
    link->must_reconnect = false;
    link->silent_time = 0;
    if (link->state == LINK_READY)
        link->state = LINK_IDLE;
    if (error && link->state == LINK_IDLE && ++link->errors_in_a_row >= MOST_ERRORS_IN_A_ROW) {
        log_write(&session->context->log, LOG_INFO,
                  "data for '%s' is packed for now, since a direct transfer failed twice: %s",
                  session->contact.name, error);
        link_give_up(link, clock_now() + RETRY_AFTER);
    }
    rkey_client_wake(link);
}

/* Small transfers pass large ones, but not without end. Returns how many batches it took. */
static unsigned fill_window(struct rdma_link *link, bool brief)
{
    size_t rails = MAX(link->rail_count, 1);
    uint64_t window = rails * nic_window(workers_of(link->rdma)->backend.nics.at);
    unsigned small = 0, large = 0;
    while (link->small && small < BATCHES_PER_TURN && link->batch_count < rails * WINDOW_BATCHES &&
           link_post_next(link, link->small))
        small++;
    while (link->large && !brief && large < BATCHES_PER_TURN &&
           link->batch_count <= rails * WINDOW_BATCHES && link->bytes_in_flight < window &&
           link->operation_count < rails * WINDOW_OPERATIONS && link_post_next(link, link->large))
        large++;
    link->rdma->task.woken |= MAX(small, large) == BATCHES_PER_TURN || (brief && link->large);
    return small + large;
}

static void free_link(struct rdma_link *link)
{
    while (link->rkeys)
        rkey_retire(link, link->rkeys);
    free(link->addresses.bytes);
    free(link);
}

static bool run(struct task *task, bool brief)
{
    struct rdma *rdma = CONTAINER_OF(task, struct rdma, task);
    bool has_worked = false;
    for (struct rdma_link *link = rdma->busy_links, *next; link; link = next) {
        if (link->must_reconnect || (!link->session && !link->batches))
            close_rails(link);
        if (link->must_reconnect && link->session && !link->batches)
            start_afresh(link);
        if (link->state == LINK_READY && !link->must_reconnect)
            has_worked |= fill_window(link, brief);
        next = link->next;
        if (link->batches || link->small || link->large)
            continue;
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it is in this list */
        DL_DELETE(rdma->busy_links, link);
        link->is_listed = false;
        if (!link->session)
            free_link(link);
    }
    if (rdma->busy_links && !rdma->timer.running)
        timer_start(&rdma->context->progress.timers, &rdma->timer, clock_now() + TICK);
    if (rdma->context->state >= CONTEXT_STOPPING)
        progress_wake_waiters(&rdma->context->progress);
    /* A worker's own task posts for it, on whichever loop that is. Only a post cannot wait. */
    for (unsigned nic = 0; brief && has_worked && nic < workers_count(workers_of(rdma)); nic++)
        worker_flush(&workers_of(rdma)->at[nic]);
    return has_worked;
}

/* The task is part of `struct rdma`, whose owner waits for this. */
static void destroy(struct task *task)
{
    task->ops = NULL;
}

void links_start(struct rdma *rdma)
{
    static const struct task_ops ops = {run, NULL, destroy};
    rdma->task =
        (struct task){.ops = &ops, .loop = rdma->context->progress.loops, .is_event_driven = true};
    rdma->timer.fire = tick;
}
