/* Sending notifications. */
#include "net/session.h"

/* What may wait here for one peer that is pushing back. */
#define BACKLOG_BYTES (64 * MIB)
#define OWN_NOTIFICATIONS_PER_TURN 64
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

tl_status session_make_notification(struct session *session, const void *message, size_t size,
                                    tl_transfer *transfer, struct notification **result)
{
    if (session->notifications_weight >= BACKLOG_BYTES)
        return FAIL(TL_ERR_LIMIT,
                    "%zu MiB of notifications already wait for '%s', which is not collecting them",
                    BACKLOG_BYTES / MIB, session->contact.name);
    struct notification *notification = malloc(sizeof *notification + size);
    if (!notification)
        return FAIL_NO_MEMORY("a notification");
    *notification =
        (struct notification){.transfer = transfer, .unattended = !transfer, .size = size};
    memcpy(notification->message, message, size);
    session->agent->unattended += notification->unattended;
    *result = notification;
    return TL_OK;
}

void session_unqueue_notification(struct session *session, struct notification *notification)
{
    DL_DELETE(session->notifications, notification);
    session->notifications_weight -= notification_weight(notification);
}

void notification_free(tl_agent *agent, struct notification *notification)
{
    agent->unattended -= notification->unattended;
    if (notification->unattended && !agent->unattended)
        progress_wake_waiters(&agent->progress);
    free(notification);
}

void notification_confirm(struct session *session, struct notification *notification,
                          const char *transport)
{
    tl_transfer *transfer = notification->transfer;
    session->refused_at = 0;
    notification_free(session->agent, notification);
    if (transfer) {
        transfer->notification = NULL;
        transfer->info.transport = transfer->info.transport ?: transport;
        transfer_succeed(transfer);
    }
}

void notification_refuse(struct session *session, struct notification *notification)
{
    tl_agent *agent = session->agent;
    tl_transfer *transfer = notification->transfer;
    if (notification->unattended) {
        agent->unconfirmed++;
        if (!session->refused_at)
            log_write(&agent->log, LOG_WARN, "'%s' refuses notifications: " REFUSAL_CAUSE,
                      session->contact.name);
        session->refused_at = clock_now();
    }
    notification_free(agent, notification);
    if (transfer) {
        transfer->notification = NULL;
        transfer_fail(transfer, TL_ERR_LIMIT, "the notification was refused: " REFUSAL_CAUSE);
    }
}

/* ---- To the agent itself: no link is needed, so none can fail or delay them ---- */

static bool may_deliver_own(const struct session *session)
{
    return session->notifications && !session->orphaned_writes &&
           !inbox_pushes_back(session->agent);
}

static void deliver_own(struct session *session, struct notification *notification)
{
    tl_agent *agent = session->agent;
    void *message;
    struct inbox_entry *entry =
        inbox_entry_new(session->contact.name, notification->size, &message);
    session_unqueue_notification(session, notification);
    notification->state = NOTIFICATION_HELD;
    if (!entry && notification->transfer) {
        transfer_fail(notification->transfer, TL_ERR_NO_MEMORY,
                      "out of memory for its notification");
    } else if (!entry) {
        agent->unconfirmed++;
        notification_free(agent, notification);
    } else {
        memcpy(message, notification->message, notification->size);
        if (inbox_offer(agent, &(struct inbox_source){0}, entry))
            notification_confirm(session, notification, "self");
        else
            notification_refuse(session, notification);
    }
}

static bool run_own(struct task *task, bool brief)
{
    (void)brief;
    struct session *session = CONTAINER_OF(task, struct session, own_delivery);
    unsigned count = 0;
    for (; count < OWN_NOTIFICATIONS_PER_TURN && may_deliver_own(session); count++)
        deliver_own(session, session->notifications);
    return count;
}

static bool arm_own(struct task *task)
{
    return !may_deliver_own(CONTAINER_OF(task, struct session, own_delivery));
}

static void forget_own(struct task *task)
{
    (void)task; /* it is part of its session */
}

const struct task_ops own_delivery_ops = {run_own, arm_own, forget_own};

void own_notifications_resume(tl_agent *agent)
{
    struct session *session = agent->self ? agent->self->session : NULL;
    if (session && may_deliver_own(session))
        task_wake(&session->own_delivery);
}

/* ---- Calls ---- */

static tl_status notify_with_handle(tl_peer *peer, const void *message, size_t size,
                                    tl_transfer **result)
{
    tl_transfer *transfer = NULL;
    tl_status status = transfer_create_empty(peer, &transfer);
    if (!status)
        status = tl_transfer_set_notification(transfer, message, size);
    if (!status)
        status = tl_transfer_post(transfer);
    if (status)
        tl_transfer_release(transfer);
    else
        *result = transfer;
    return status;
}

/* A socket takes a system call for each write. So notifications that come back to back to one peer
 * are left for a later call to send together, or for the thread, which looks in soon. */
static void send_unattended(struct session *session, struct notification *notification)
{
    tl_agent *agent = session->agent;
    int64_t now = clock_now();
    bool follows = agent->last_notified == (uintptr_t)session && session->initiators[0] &&
                   !(session->transport->flags & TL_TRANSPORT_IN_MEMORY) &&
                   now - agent->notified_at < STREAK_GAP;
    agent->last_notified = (uintptr_t)session;
    agent->notification_streak = follows ? agent->notification_streak + 1 : 0;
    progress_enter(&agent->progress, now);
    session_queue_notification(session, notification);
    if (agent->notification_streak < BATCH_FROM)
        session_nudge(session);
    else
        progress_batch(&agent->progress, now, agent->notification_streak % BATCH_SIZE == 0);
    progress_leave(&agent->progress, agent->notified_at = clock_now());
}

tl_status tl_notify(tl_peer *peer, const void *message, size_t size, tl_transfer **transfer)
{
    REQUIRE(peer);
    REQUIRE(message || !size);
    message = message ? message : "";
    if (transfer)
        return notify_with_handle(peer, message, size, transfer);
    tl_status status = notification_check_size(size);
    if (!status)
        status = peer_enter(peer);
    if (status)
        return status;
    tl_agent *agent = peer->agent;
    struct session *session = peer->session;
    struct notification *notification;
    if (session->refused_at && clock_now() - session->refused_at < REFUSAL_MEMORY)
        status = FAIL(TL_ERR_LIMIT, "'%s' refuses notifications: " REFUSAL_CAUSE, peer->name);
    else
        status = session_make_notification(session, message, size, NULL, &notification);
    if (!status) {
        send_unattended(session, notification);
    }
    agent_unlock(agent);
    return status;
}
