#include "transfer/outbox.h"

#include "transfer/transfer.h"

/* What may wait here for one receiver that is pushing back. */
#define BACKLOG_BYTES (64 * MIB)
#define LOCAL_DELIVERIES_PER_TURN 64
#define STREAK_GAP (5 * MICROSECOND)
#define BATCH_FROM 8
#define BATCH_SIZE 64
/* A notification without a handle has no other way to report a refusal than to fail the next. */
#define REFUSAL_MEMORY SECOND
#define REFUSAL_CAUSE "that agent has never collected any, and holds as many as it may"

tl_status notification_check_size(size_t size)
{
    if (size <= TL_MAX_NOTIFICATION)
        return TL_OK;
    return FAIL(TL_ERR_LIMIT, "a notification holds at most %d bytes, and this one has %zu",
                TL_MAX_NOTIFICATION, size);
}

tl_status notification_new(struct outbox *outbox, const void *message, size_t size,
                           tl_transfer *transfer, struct notification **result)
{
    if (outbox->weight >= BACKLOG_BYTES)
        return FAIL(TL_ERR_LIMIT,
                    "%zu MiB of notifications already wait for '%s', which is not collecting them",
                    BACKLOG_BYTES / MIB, outbox->receiver);
    struct notification *notification = malloc(sizeof *notification + size);
    if (!notification)
        return FAIL_NO_MEMORY("a notification");
    *notification =
        (struct notification){.transfer = transfer, .unattended = !transfer, .size = size};
    memcpy(notification->message, message, size);
    outbox->dispatcher->unattended += notification->unattended;
    *result = notification;
    return TL_OK;
}

void notification_free(struct dispatcher *dispatcher, struct notification *notification)
{
    dispatcher->unattended -= notification->unattended;
    if (notification->unattended && !dispatcher->unattended)
        progress_wake_waiters(&dispatcher->context->progress);
    free(notification);
}

void notification_detach(struct outbox *outbox, struct notification *notification)
{
    notification->transfer->notification = NULL;
    notification->transfer = NULL;
    if (notification->state == NOTIFICATION_QUEUED)
        outbox_remove(outbox, notification);
    if (notification->state != NOTIFICATION_SENT)
        notification_free(outbox->dispatcher, notification);
}

void notification_confirm(struct outbox *outbox, struct notification *notification,
                          const char *transport)
{
    tl_transfer *transfer = notification->transfer;
    outbox->refused_at = 0;
    notification_free(outbox->dispatcher, notification);
    if (transfer) {
        transfer->notification = NULL;
        transfer->info.transport = transfer->info.transport ?: transport;
        transfer_succeed(transfer);
    }
}

void notification_refuse(struct outbox *outbox, struct notification *notification)
{
    tl_transfer *transfer = notification->transfer;
    if (notification->unattended) {
        outbox->dispatcher->unconfirmed++;
        if (!outbox->refused_at)
            log_write(&outbox->dispatcher->context->log, LOG_WARN,
                      "'%s' refuses notifications: " REFUSAL_CAUSE, outbox->receiver);
        outbox->refused_at = clock_now();
    }
    notification_free(outbox->dispatcher, notification);
    if (transfer) {
        transfer->notification = NULL;
        transfer_fail(transfer, TL_ERR_LIMIT, "the notification was refused: " REFUSAL_CAUSE);
    }
}

struct task *outbox_add(struct outbox *outbox, struct notification *notification)
{
    assert(notification->state == NOTIFICATION_HELD);
    notification->state = NOTIFICATION_QUEUED;
    DL_APPEND(outbox->queued, notification);
    outbox->weight += notification_weight(notification);
    return outbox->wake(outbox);
}

void outbox_remove(struct outbox *outbox, struct notification *notification)
{
    assert(notification->state == NOTIFICATION_QUEUED && outbox->queued);
    notification->state = NOTIFICATION_HELD;
    DL_DELETE(outbox->queued, notification);
    outbox->weight -= notification_weight(notification);
}

/* Where each write is a system call, notifications that come back to back to one receiver are left
 * for a later call to send together, or for the loop's thread, which looks in soon. */
tl_status outbox_send(struct outbox *outbox, const void *message, size_t size)
{
    struct dispatcher *dispatcher = outbox->dispatcher;
    struct progress *progress = &dispatcher->context->progress;
    int64_t now = clock_now();
    if (outbox->refused_at && now - outbox->refused_at < REFUSAL_MEMORY)
        return FAIL(TL_ERR_LIMIT, "'%s' refuses notifications: " REFUSAL_CAUSE, outbox->receiver);
    struct notification *notification;
    tl_status status = notification_new(outbox, message, size, NULL, &notification);
    if (status)
        return status;
    bool follows = dispatcher->notify_streak.subject == (uintptr_t)outbox &&
                   outbox->gains_by_batching &&
                   now - dispatcher->notify_streak.ended_at < STREAK_GAP;
    progress_enter(progress, now);
    dispatcher->notify_streak.subject = (uintptr_t)outbox;
    struct task *sender = outbox_add(outbox, notification);
    uint64_t streak = follows && sender ? dispatcher->notify_streak.length + 1 : 0;
    dispatcher->notify_streak.length = streak;
    if (streak < BATCH_FROM)
        task_nudge(sender);
    else
        progress_batch(progress, now, streak % BATCH_SIZE == 0);
    progress_leave(progress, dispatcher->notify_streak.ended_at = clock_now());
    return TL_OK;
}

size_t outbox_clear(struct outbox *outbox)
{
    size_t count = 0;
    for (struct notification *first; (first = outbox->queued); count++) {
        outbox_remove(outbox, first);
        notification_free(outbox->dispatcher, first);
    }
    return count;
}

void outbox_report_lost(struct outbox *outbox, size_t count, const char *cause)
{
    outbox->dispatcher->unconfirmed += count;
    if (count)
        log_write(&outbox->dispatcher->context->log, LOG_WARN,
                  "%zu notification(s) to '%s' may not have arrived: %s", count, outbox->receiver,
                  cause);
}

/* ---- To the agent itself ---- */

static bool may_deliver(const struct dispatcher *dispatcher)
{
    const struct outbox *outbox = &dispatcher->local_outbox;
    return outbox->queued && !outbox->orphaned_writes && !inbox_pushes_back(&dispatcher->inbox) &&
           !dispatcher->inbox.is_closed;
}

static void deliver(struct outbox *outbox, struct notification *notification)
{
    struct dispatcher *dispatcher = outbox->dispatcher;
    void *message;
    struct inbox_entry *entry = inbox_entry_new(outbox->receiver, notification->size, &message);
    outbox_remove(outbox, notification);
    if (!entry && notification->transfer) {
        transfer_fail(notification->transfer, TL_ERR_NO_MEMORY,
                      "out of memory for its notification");
    } else if (!entry) {
        dispatcher->unconfirmed++;
        notification_free(dispatcher, notification);
    } else {
        memcpy(message, notification->message, notification->size);
        if (inbox_offer(&dispatcher->inbox, &(struct inbox_source){0}, entry))
            notification_confirm(outbox, notification, "self");
        else
            notification_refuse(outbox, notification);
    }
}

static bool run(struct task *task, bool brief)
{
    struct dispatcher *dispatcher = CONTAINER_OF(task, struct dispatcher, local_delivery);
    unsigned count = 0;
    for (; count < LOCAL_DELIVERIES_PER_TURN && may_deliver(dispatcher); count++)
        deliver(&dispatcher->local_outbox, dispatcher->local_outbox.queued);
    return count;
}

static bool arm(struct task *task)
{
    return !may_deliver(CONTAINER_OF(task, struct dispatcher, local_delivery));
}

static struct task *wake_local(struct outbox *outbox)
{
    if (may_deliver(outbox->dispatcher))
        task_wake(&outbox->dispatcher->local_delivery);
    return &outbox->dispatcher->local_delivery;
}

void outbox_init_local(struct dispatcher *dispatcher)
{
    static const struct task_ops ops = {run, arm};
    struct context *context = dispatcher->context;
    dispatcher->local_outbox = (struct outbox){dispatcher, context->name, wake_local};
    dispatcher->local_delivery = (struct task){.ops = &ops, .loop = context->progress.loops};
}
