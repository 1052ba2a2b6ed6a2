#include "transfer/transfer.h"

#include "transfer/counters.h"
#include "transfer/executor.h"
#include "transfer/trace.h"

#include <stdarg.h>
#include <stdio.h>

static void set_phase(tl_transfer *transfer, enum transfer_phase phase)
{
#define FROM(phase) (1u << PHASE_##phase)
    static const unsigned predecessors[] = {
        [PHASE_GATED] = FROM(NEW) | FROM(DONE),
        [PHASE_MOVING] = FROM(GATED) | FROM(MOVING) | FROM(CONFIRMING),
        [PHASE_CONFIRMING] = FROM(MOVING),
        [PHASE_NOTIFYING] = FROM(MOVING) | FROM(CONFIRMING),
        [PHASE_DRAINING] = FROM(GATED) | FROM(MOVING) | FROM(CONFIRMING) | FROM(NOTIFYING),
        [PHASE_DONE] = FROM(DRAINING)};
    (void)predecessors;
    ASSERT_LOCKED(&transfer->peer->context->progress);
    assert(predecessors[phase] & 1u << transfer->phase);
    atomic_store_explicit(&transfer->phase, phase, memory_order_release);
}

static bool has_children(const tl_transfer *transfer)
{
    return transfer->is_bound && transfer->executor->ops->start_children;
}

__attribute__((noinline)) int64_t transfer_age(const tl_transfer *transfer)
{
    return clock_now() - transfer->info.posted_at;
}

bool transfer_is_idle(void *transfer)
{
    return transfer_status(transfer) != TL_PENDING;
}

void transfer_destroy(tl_transfer *transfer)
{
    if (has_children(transfer))
        transfer->executor->ops->destroy_children(transfer);
    tl_layout_release(transfer->local);
    tl_layout_release(transfer->remote);
    free(transfer->message);
    free(transfer->failure);
    free(transfer);
}

/* ---- Ending ---- */

__attribute__((cold)) static void add_to_trace(struct trace *trace, const tl_transfer *transfer)
{
    static const char *const operations[] = {"read from", "write to", "copy within"};
    const tl_transfer_info *info = &transfer->info;
    struct span span = {operations[transfer->kind], info->transport, info->posted_at,
                        transfer->queued_time,      info->duration,  info->bytes,
                        transfer->outcome};
    if (transfer->message && !info->bytes)
        span.operation = "notify";
    if (has_children(transfer)) { /* its parts have spans of their own */
        span.operation = "group";
        span.queued_time = 0;
    } else if (span.queued_time == STILL_QUEUED) {
        span.queued_time = span.duration;
    }
    trace_add(trace, &span, has_children(transfer) ? "" : transfer->peer->name,
              transfer->failure ?: "");
}

/* The one place where a transfer ends. */
static void publish(tl_transfer *transfer)
{
    struct dispatcher *dispatcher = transfer->peer->dispatcher;
    tl_transfer *parent = transfer->parent;
    bool is_detached = transfer->is_detached;
    assert(!transfer->queue && !transfer->endpoint && !transfer->notification);
    transfer->info.duration = MAX(clock_now() - transfer->info.posted_at, 1);
    if (!has_children(transfer))
        count_transfer(transfer);
    if (dispatcher->trace)
        add_to_trace(dispatcher->trace, transfer);
    dispatcher->ended_candidates += transfer->is_candidate;
    completions_deliver(&transfer->watchers);
    /* After this store, whoever has the transfer's handle may free it without the lock. */
    set_phase(transfer, PHASE_DONE);
    if (parent) {
        parent->executor->ops->child_ended(parent, transfer);
        return;
    }
    if (is_detached) {
        if (transfer->failure)
            log_write(&dispatcher->context->log, LOG_WARN, "%s", transfer->failure);
        dispatcher->unattended--;
        transfer_destroy(transfer);
    }
    dispatcher->live_transfers--;
    atomic_store_explicit(&dispatcher->ended_transfers, dispatcher->ended_transfers + 1,
                          memory_order_release);
    progress_wake_waiters(&dispatcher->context->progress);
}

bool transfer_unhold(tl_transfer *transfer)
{
    assert(transfer->memory.holds);
    bool is_active = transfer_is_active(transfer);
    if (!--transfer->memory.holds && !is_active)
        publish(transfer);
    return is_active;
}

static void leave_executor(tl_transfer *transfer)
{
    struct executor *executor = transfer->executor;
    transfer_dequeue(transfer);
    if (executor && executor->ops->cancel)
        executor->ops->cancel(executor, transfer);
    if (transfer->is_bound)
        return;
    transfer->executor = NULL;
    memset(transfer->state, 0, sizeof transfer->state);
}

static void set_outcome(tl_transfer *transfer, tl_status outcome)
{
    struct endpoint *endpoint = transfer->endpoint;
    transfer_hold(transfer);
    atomic_store_explicit(&transfer->outcome, outcome, memory_order_relaxed);
    set_phase(transfer, PHASE_DRAINING);
    timer_stop(&transfer->peer->context->progress.timers, &transfer->deadline);
    if (transfer->gate)
        *transfer->gate = NULL;
    transfer->gate = NULL;
    leave_executor(transfer);
    if (transfer->notification)
        notification_detach(endpoint->outbox, transfer->notification);
    DL_DELETE2(endpoint->active, transfer, prev_active, next_active);
    transfer->endpoint = NULL;
    if (endpoint->ops && endpoint->ops->transfer_stopped)
        endpoint->ops->transfer_stopped(endpoint, transfer);
    if (outcome)
        accesses_revoke_owner(transfer->peer->registry, &transfer->memory);
    transfer_rewind(transfer);
    transfer_unhold(transfer);
}

void transfer_succeed(tl_transfer *transfer)
{
    set_outcome(transfer, TL_OK);
}

void transfer_fail(tl_transfer *transfer, tl_status status, const char *format, ...)
{
    static const char *const subjects[] = {"the read from", "the write to", "the copy within"};
    if (!transfer_is_active(transfer))
        return;
    char cause[TL_MAX_MESSAGE + 1];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    bool only_notifies = transfer->message && !transfer->info.bytes;
    /* A child's cause with that status has said so already. */
    bool in_doubt = has_children(transfer)
                        ? status != TL_ERR_OUTCOME_UNKNOWN &&
                              transfer->executor->ops->may_have_notified(transfer)
                        : transfer_has_sent_notification(transfer);
    if (asprintf(&transfer->failure, "%s '%s' failed: %s%s",
                 has_children(transfer) ? "the group of"
                 : only_notifies        ? "the notification to"
                                        : subjects[transfer->kind],
                 transfer->peer->name, cause,
                 !in_doubt       ? ""
                 : only_notifies ? "; outcome unknown: it arrives once or not at all"
                                 : "; outcome unknown: the data has landed, and the notification "
                                   "arrives once or not at all") < 0)
        transfer->failure = NULL;
    bool link_failed = status != TL_ERR_CANCELLED && status != TL_ERR_DEADLINE;
    set_outcome(transfer, in_doubt && link_failed ? TL_ERR_OUTCOME_UNKNOWN : status);
}

/* ---- Moving ---- */

/* Goes on to the next phase that the transfer needs. Returns the task that will serve it. */
static struct task *finish_phase(tl_transfer *transfer)
{
    struct endpoint *endpoint = transfer->endpoint;
    transfer_note_moving(transfer); /* one without bytes may have made no request */
    if (transfer->phase == PHASE_MOVING && layout_is_leased(transfer->remote)) {
        set_phase(transfer, PHASE_CONFIRMING);
        return endpoint->ops->confirm_lease(endpoint, transfer);
    }
    if (transfer->notification) {
        set_phase(transfer, PHASE_NOTIFYING);
        return outbox_add(endpoint->outbox, transfer->notification);
    }
    transfer_succeed(transfer);
    return NULL;
}

/* Submits the transfer to the first executor, from `executor` on, that accepts it. */
static struct task *submit_from(tl_transfer *transfer, struct executor *executor)
{
    for (; executor; executor = executor->next) {
        if (transfer->is_bound || executor->ops->accepts(executor, transfer)) {
            transfer->executor = executor;
            return executor->ops->submit(executor, transfer);
        }
        if (executor == transfer->executor)
            leave_executor(transfer);
    }
    if (!transfer_needs_requests(transfer))
        return finish_phase(transfer);
    transfer_fail(transfer, TL_ERR_UNSUPPORTED, "nothing is left that could move its bytes");
    return NULL;
}

void transfer_resubmit(tl_transfer *transfer)
{
    submit_from(transfer, transfer->executor);
}

struct task *transfer_pass_on(tl_transfer *transfer)
{
    struct executor *next = transfer->executor->next;
    leave_executor(transfer);
    return submit_from(transfer, next);
}

void transfer_advance(tl_transfer *transfer, uint64_t bytes)
{
    assert(transfer->unanswered && transfer_is_active(transfer));
    transfer->info.bytes_done += bytes;
    if (--transfer->unanswered || transfer->queue)
        return;
    if (!transfer->retry) {
        finish_phase(transfer);
        return;
    }
    struct executor *first = transfer->executor;
    if (transfer->retry == RETRY_NEXT_EXECUTOR) {
        first = first->next;
        leave_executor(transfer);
    }
    transfer->retry = RETRY_NONE;
    transfer->info.bytes_done = transfer->info.bytes_mapped = transfer->info.bytes_direct = 0;
    transfer_rewind(transfer);
    set_phase(transfer, PHASE_MOVING);
    submit_from(transfer, first);
}

void transfer_retry(tl_transfer *transfer)
{
    if (!transfer->retry)
        transfer->retry = RETRY_SAME_EXECUTOR;
    transfer_dequeue(transfer);
    transfer_advance(transfer, 0);
}

void transfer_fall_back(tl_transfer *transfer)
{
    transfer->retry = RETRY_NEXT_EXECUTOR;
    transfer_retry(transfer);
}

/* ---- Posting ---- */

static struct endpoint *endpoint_for(const tl_transfer *transfer)
{
    const tl_peer *peer = transfer->peer;
    return transfer->kind == TRANSFER_COPY ? &peer->dispatcher->local : peer->endpoint;
}

tl_status transfer_prepare(tl_transfer *transfer, int64_t now)
{
    if (has_children(transfer))
        return transfer->executor->ops->start_children(transfer, now);
    if (!transfer->message)
        return TL_OK;
    return notification_new(endpoint_for(transfer)->outbox, transfer->message,
                            transfer->message_size, transfer, &transfer->notification);
}

void transfer_start(tl_transfer *transfer, int64_t now)
{
    set_phase(transfer, PHASE_GATED);
    atomic_store_explicit(&transfer->outcome, TL_PENDING, memory_order_relaxed);
    free(transfer->failure);
    transfer->failure = NULL;
    transfer->info = (tl_transfer_info){.bytes = transfer->info.bytes, .posted_at = now};
    transfer->queued_time = STILL_QUEUED;
    transfer->retry = RETRY_NONE;
    transfer->rebind_retries = 0;
    transfer->peer->dispatcher->live_transfers += !transfer->parent;
    if (transfer->timeout >= 0)
        timer_start(&transfer->peer->context->progress.timers, &transfer->deadline,
                    clock_after(now, transfer->timeout));
    struct endpoint *endpoint = transfer->endpoint = endpoint_for(transfer);
    DL_APPEND2(endpoint->active, transfer, prev_active, next_active);
    if (endpoint->ops && endpoint->ops->transfer_started)
        endpoint->ops->transfer_started(endpoint, transfer);
}

struct task *transfer_dispatch(tl_transfer *transfer)
{
    assert(transfer->phase == PHASE_GATED);
    set_phase(transfer, PHASE_MOVING);
    return submit_from(transfer, transfer->executor ?: transfer->peer->dispatcher->executors);
}

tl_status transfer_post(tl_transfer *transfer, int64_t now, tl_transfer **gate)
{
    tl_status status = transfer_prepare(transfer, now);
    if (status)
        return status;
    struct progress *progress = &transfer->peer->context->progress;
    progress_enter(progress, now);
    transfer_start(transfer, now);
    if ((transfer->gate = gate))
        *gate = transfer;
    else
        task_nudge(transfer_dispatch(transfer));
    int64_t end = clock_now();
    transfer->info.post_duration = MAX(end - now, 1);
    progress_leave(progress, end);
    return TL_OK;
}

void transfer_let_go(tl_transfer *transfer)
{
    struct progress *progress = &transfer->peer->context->progress;
    *transfer->gate = NULL;
    transfer->gate = NULL;
    progress_enter(progress, clock_now());
    task_nudge(transfer_dispatch(transfer));
    progress_leave(progress, clock_now());
}

/* ---- Callbacks ---- */

static void deadline_passed(struct timer *timer)
{
    tl_transfer *transfer = CONTAINER_OF(timer, tl_transfer, deadline);
    transfer_fail(transfer, TL_ERR_DEADLINE, "its deadline of %g s passed",
                  clock_seconds(transfer->timeout));
}

static void memory_failed(struct access_owner *owner, tl_status status, const char *cause)
{
    transfer_fail(CONTAINER_OF(owner, tl_transfer, memory), status, "%s", cause);
}

static void memory_released(struct access_owner *owner)
{
    transfer_unhold(CONTAINER_OF(owner, tl_transfer, memory));
}

void transfer_init(tl_transfer *transfer)
{
    static const struct access_owner_ops memory_ops = {memory_failed, memory_released};
    transfer->deadline.fire = deadline_passed;
    transfer->memory.ops = &memory_ops;
    transfer_rewind(transfer);
}
