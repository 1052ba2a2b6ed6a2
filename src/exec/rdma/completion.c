/* A link's turn: ending batches, noticing trouble, and keeping the window full. */
#include "exec/rdma/link.h"
#include "loop/watchdog.h"

/* Enough for 400 Gbit/s across a late wake-up, and little enough to drain at once on a cancel. */
#define WINDOW_BYTES (16 * MIB)
#define WINDOW_OPERATIONS 2048
#define WINDOW_BATCHES 256

/* How long the batches of a failed transfer get to drain, before the endpoint is closed on them. */
#define DRAIN_TIME (100 * MILLISECOND)
#define SHORTEST_SILENCE SECOND /* the first batch also waits for the connection */
#define LONGEST_SILENCE (5 * SECOND)
#define MOST_ERRORS_IN_A_ROW 2

static bool batch_uses(const struct rdma_batch *batch, const void *handle)
{
    for (size_t i = 0; i < batch->posted.count; i++) {
        if (batch->operations[i].registration == handle || batch->operations[i].key == handle)
            return true;
    }
    return false;
}

bool link_uses(const struct rdma_link *link, const void *handle)
{
    const struct rdma_batch *batch = link->batches;
    while (batch && !batch_uses(batch, handle))
        batch = batch->next;
    return batch;
}

bool links_use(const struct rdma *rdma, const void *handle)
{
    const struct rdma_link *link = rdma->busy_links;
    while (link && !link_uses(link, handle))
        link = link->next;
    return link;
}

void links_fail_users(struct rdma *rdma, const void *mr, const struct region *region)
{
    char text[REGION_TEXT_SIZE];
    for (const struct rdma_link *link = rdma->busy_links; link; link = link->next) {
        for (const struct rdma_batch *batch = link->batches; batch; batch = batch->next) {
            if (batch_uses(batch, mr))
                transfer_fail(batch->transfer, TL_ERR_STALE, "its own memory, %s, was deregistered",
                              region_format(region, text));
        }
    }
}

static void conclude(struct rdma_link *link, struct rdma_batch *batch)
{
    tl_transfer *transfer = batch->transfer;
    tl_status status = batch->posted.status;
    DL_DELETE(link->batches, batch);
    link->batch_count--;
    link->operation_count -= batch->posted.count;
    link->bytes_in_flight -= batch->bytes;
    link->silent_time = 0;
    link->must_reconnect |= status != TL_OK;
    if (status == TL_OK)
        link->errors_in_a_row = 0;
    else if (status != TL_ERR_CANCELLED && !link->error)
        link->error = batch->posted.reason;
    if (!transfer_unhold(transfer)) {
        link->abandoned_time = 0;
    } else if (status) {
        if (transfer->executor == &link->rdma->executor->executor)
            rdma_state_of(transfer)->link_errors += link->error && !transfer->retry;
        transfer_retry(transfer);
    } else {
        transfer_advance(transfer, batch->bytes);
    }
    free(batch);
}

static bool reap(struct rdma_link *link)
{
    size_t before = link->batch_count;
    struct rdma_batch *batch, *next;
    DL_FOREACH_SAFE (link->batches, batch, next) {
        if (batch->posted.status != TL_PENDING)
            conclude(link, batch);
    }
    return link->batch_count != before;
}

static void check_clocks(struct rdma_link *link)
{
    int64_t now = clock_now();
    /* Time for which this thread was frozen, or pinning, is nobody's stall. */
    int64_t elapsed = link->batches ? MIN(now - link->progressed_at, WATCHDOG_INTERVAL) : 0;
    link->progressed_at = now;
    const struct rdma_batch *abandoned = link->batches;
    while (abandoned && transfer_is_active(abandoned->transfer))
        abandoned = abandoned->next;
    link->abandoned_time = abandoned ? link->abandoned_time + elapsed : 0;
    link->silent_time += elapsed;
    int64_t patience = MIN(link->rdma->context->options.stall_timeout / 2, LONGEST_SILENCE);
    if (link->silent_time >= MAX(patience, SHORTEST_SILENCE))
        link->error = "it made no progress";
    link->must_reconnect |= link->error || link->abandoned_time >= DRAIN_TIME;
}

static void disconnect(struct rdma_link *link)
{
    struct rdma *rdma = link->rdma;
    context_unlock(rdma->context);
    rdma->backend.table->disconnect(link->endpoint);
    context_lock(rdma->context);
    link->endpoint = NULL;
    link->has_posted = false;
    reap(link);
}

/* Nothing is left of the old endpoint. */
static void start_afresh(struct rdma_link *link)
{
    rkeys_retire_answered(link);
    const char *error = link->error;
    link->error = NULL;
    link->must_reconnect = false;
    if (!link->session || link->state != LINK_READY)
        return;
    link->state = LINK_IDLE;
    if (error && ++link->errors_in_a_row == MOST_ERRORS_IN_A_ROW)
        link_give_up(link, true, "a transfer failed twice: %s", error);
    else
        rkey_client_wake(link);
}

static void dial(struct rdma_link *link)
{
    struct backend *backend = &link->rdma->backend;
    void *endpoint = NULL;
    context_unlock(link->rdma->context);
    tl_status status =
        BACKEND(backend, connect, backend->worker, link->address, link->address_size, &endpoint);
    context_lock(link->rdma->context);
    link->endpoint = endpoint;
    if (status && link->session)
        link_give_up(link, true, "cannot reach the peer's NICs: %s", tl_last_error());
}

/* Small transfers pass large ones, but not without end. */
static bool fill_window(struct rdma_link *link)
{
    bool has_posted = false;
    for (unsigned count = 0; link->small && link->batch_count < WINDOW_BATCHES; count++) {
        if (count == WINDOW_BATCHES || !link_post_next(link, link->small))
            break;
        has_posted = true;
    }
    if (link->large && link->batch_count <= WINDOW_BATCHES &&
        link->bytes_in_flight < WINDOW_BYTES && link->operation_count < WINDOW_OPERATIONS)
        has_posted |= link_post_next(link, link->large);
    return has_posted;
}

static bool progress_link(struct rdma_link *link)
{
    link->is_due = false;
    bool has_worked = reap(link);
    check_clocks(link);
    bool must_disconnect =
        link->endpoint && (link->must_reconnect || (!link->session && !link->batches));
    bool must_dial = !link->endpoint && !link->must_reconnect && link->state == LINK_READY &&
                     (link->small || link->large);
    if ((must_disconnect || must_dial) && !driver_may_be_slow(link->rdma)) {
        link->is_due = true;
        return has_worked;
    }
    if (must_disconnect)
        disconnect(link);
    else if (must_dial)
        dial(link);
    if (link->must_reconnect && !link->batches)
        start_afresh(link);
    rkeys_drop_retired(link);
    if (link->state == LINK_READY && link->endpoint)
        has_worked |= fill_window(link);
    has_worked |= must_disconnect;
    link->is_due |= has_worked;
    return has_worked;
}

bool links_progress(struct rdma *rdma)
{
    bool has_worked = false;
    for (struct rdma_link *link = rdma->busy_links, *next; link; link = next) {
        has_worked |= progress_link(link);
        next = link->next;
        bool is_over = !link->session && !link->endpoint && !link->batches;
        if (is_over)
            rkeys_drop_all(link);
        else if (link->is_due || link->batches)
            continue;
        /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): it is in this list */
        DL_DELETE(rdma->busy_links, link);
        link->is_listed = false;
        if (is_over) {
            free(link->address);
            free(link);
        }
    }
    return has_worked;
}
