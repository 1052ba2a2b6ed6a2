/* Sending notifications. */
#include "core/session.h"

/* What may wait here for one peer that is pushing back. */
#define BACKLOG_BYTES (64 * MIB)
#define OWN_NOTES_PER_TURN 64
#define STREAK_GAP (5 * MICROSECOND)
#define BATCH_FROM 8
#define BATCH_SIZE 64
/* A notification without a handle has no other way to report a refusal than to fail the next. */
#define REFUSAL_MEMORY SECOND
#define REFUSAL_CAUSE "that agent has never collected any, and holds as many as it may"

tl_status note_check_size(size_t size)
{
    if (size <= TL_MAX_NOTIFICATION)
        return TL_OK;
    return FAIL(TL_ERR_LIMIT, "a notification holds at most %d bytes, and this one has %zu",
                TL_MAX_NOTIFICATION, size);
}

tl_status session_make_note(struct session *session, const void *message, size_t size,
                            tl_transfer *transfer, struct note **result)
{
    if (session->notes_weight >= BACKLOG_BYTES)
        return FAIL(TL_ERR_LIMIT,
                    "%zu MiB of notifications already wait for '%s', which is not collecting them",
                    BACKLOG_BYTES / MIB, session->contact.name);
    struct note *note = malloc(sizeof *note + size);
    if (!note)
        return FAIL_NO_MEMORY("a notification");
    *note = (struct note){.transfer = transfer, .unattended = !transfer, .size = size};
    memcpy(note->message, message, size);
    session->agent->unattended += note->unattended;
    *result = note;
    return TL_OK;
}

void session_unqueue_note(struct session *session, struct note *note)
{
    DL_DELETE(session->notes, note);
    session->notes_weight -= note_weight(note);
}

void note_free(tl_agent *agent, struct note *note)
{
    agent->unattended -= note->unattended;
    if (note->unattended && !agent->unattended)
        progress_announce(&agent->progress);
    free(note);
}

void note_confirm(struct session *session, struct note *note, const char *transport)
{
    tl_transfer *transfer = note->transfer;
    session->refused_at = 0;
    note_free(session->agent, note);
    if (transfer) {
        transfer->note = NULL;
        transfer->info.transport = transfer->info.transport ?: transport;
        transfer_succeed(transfer);
    }
}

void note_refuse(struct session *session, struct note *note)
{
    tl_agent *agent = session->agent;
    tl_transfer *transfer = note->transfer;
    if (note->unattended) {
        agent->unconfirmed++;
        if (!session->refused_at)
            log_write(&agent->log, LOG_WARN, "'%s' refuses notifications: " REFUSAL_CAUSE,
                      session->contact.name);
        session->refused_at = clock_now();
    }
    note_free(agent, note);
    if (transfer) {
        transfer->note = NULL;
        transfer_fail(transfer, TL_ERR_LIMIT, "the notification was refused: " REFUSAL_CAUSE);
    }
}

/* ---- To the agent itself: no link is needed, so none can fail or delay them ---- */

static bool may_deliver_own(const struct session *session)
{
    return session->notes && !session->orphaned_writes && !inbox_pushes_back(session->agent);
}

static void deliver_own(struct session *session, struct note *note)
{
    tl_agent *agent = session->agent;
    void *message;
    struct letter *letter = letter_new(session->contact.name, note->size, &message);
    session_unqueue_note(session, note);
    note->state = NOTE_HELD;
    if (!letter && note->transfer) {
        transfer_fail(note->transfer, TL_ERR_NO_MEMORY, "out of memory for its notification");
    } else if (!letter) {
        agent->unconfirmed++;
        note_free(agent, note);
    } else {
        memcpy(message, note->message, note->size);
        if (inbox_offer(agent, &(struct inbox_source){0}, letter))
            note_confirm(session, note, "self");
        else
            note_refuse(session, note);
    }
}

static bool run_own(struct task *task, bool brief)
{
    (void)brief;
    struct session *session = CONTAINER_OF(task, struct session, own_delivery);
    unsigned count = 0;
    for (; count < OWN_NOTES_PER_TURN && may_deliver_own(session); count++)
        deliver_own(session, session->notes);
    return count;
}

static bool rest_own(struct task *task)
{
    return !may_deliver_own(CONTAINER_OF(task, struct session, own_delivery));
}

static void forget_own(struct task *task)
{
    (void)task; /* it is part of its session */
}

const struct task_ops own_delivery_ops = {run_own, rest_own, forget_own};

void own_notes_resume(tl_agent *agent)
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
static void send_unattended(struct session *session, struct note *note)
{
    tl_agent *agent = session->agent;
    int64_t now = clock_now();
    bool follows = agent->last_notified == (uintptr_t)session && session->outlets[0] &&
                   !(session->transport->flags & TL_TRANSPORT_IN_MEMORY) &&
                   now - agent->notified_at < STREAK_GAP;
    agent->last_notified = (uintptr_t)session;
    agent->note_streak = follows ? agent->note_streak + 1 : 0;
    progress_enter(&agent->progress, now);
    session_queue_note(session, note);
    if (agent->note_streak < BATCH_FROM)
        session_nudge(session);
    else
        progress_batch(&agent->progress, now, agent->note_streak % BATCH_SIZE == 0);
    progress_leave(&agent->progress, agent->notified_at = clock_now());
}

tl_status tl_notify(tl_peer *peer, const void *message, size_t size, tl_transfer **transfer)
{
    REQUIRE(peer);
    REQUIRE(message || !size);
    message = message ? message : "";
    if (transfer)
        return notify_with_handle(peer, message, size, transfer);
    tl_status status = note_check_size(size);
    if (!status)
        status = peer_enter(peer);
    if (status)
        return status;
    tl_agent *agent = peer->agent;
    struct session *session = peer->session;
    struct note *note;
    if (session->refused_at && clock_now() - session->refused_at < REFUSAL_MEMORY)
        status = FAIL(TL_ERR_LIMIT, "'%s' refuses notifications: " REFUSAL_CAUSE, peer->name);
    else
        status = session_make_note(session, message, size, NULL, &note);
    if (!status) {
        send_unattended(session, note);
    }
    agent_unlock(agent);
    return status;
}
