#include "net/session.h"

#include "net/dial.h"
#include "net/initiator.h"
#include "platform/text.h"
#include "transfer/counters.h"

#include <stdarg.h>
#include <stdio.h>

#define SMALL_BYTES (16 * KIB)
/* While the streams are full of bulk, transfers up to this size go around them too. */
#define MODEST_BYTES (256 * KIB)
#define KEEP_UNUSED (10 * SECOND)

static void destroy(struct session *session)
{
    session_fail(session, TL_ERR_CLOSED, "the agent was closed");
    timer_stop(&session->agent->progress.timers, &session->watchdog.timer);
    if (session->is_own)
        task_end(&session->own_delivery);
    HASH_DEL(session->agent->sessions, session);
    free(session);
}

static bool is_busy(const struct session *session)
{
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (session->initiators[lane] && initiator_awaits_answer(session->initiators[lane]))
            return true;
    }
    return session->live || session->notifications || session->unacknowledged.notifications ||
           session->stream_lost_at;
}

static void check(struct timer *watchdog)
{
    struct session *session = CONTAINER_OF(watchdog, struct session, watchdog.timer);
    int64_t stall_timeout = session->agent->options.stall_timeout, longest_silence = 0;
    int64_t elapsed = watchdog_elapsed(session->agent, &session->watchdog);
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        struct initiator *initiator = session->initiators[lane];
        int64_t silence = initiator ? initiator_check(initiator, elapsed) : 0;
        longest_silence = MAX(longest_silence, silence);
        if (silence >= stall_timeout && !initiator_is_probing(initiator))
            session_fail(session, TL_ERR_STALLED, "it made no progress over %s for %g s",
                         session->transport->name, clock_seconds(stall_timeout));
    }
    if (session->paths.count > 1 && session->state == TL_PEER_CONNECTED)
        session_check_paths(session, elapsed, longest_silence);
    if (session->state == TL_PEER_CONNECTED)
        session_check_streams(session, elapsed);
    bool busy = is_busy(session);
    session->unused_time = busy || session->peers ? 0 : session->unused_time + elapsed;
    if (!busy && !session->peers &&
        (session->unused_time >= KEEP_UNUSED || session->state != TL_PEER_CONNECTED))
        destroy(session);
    else if (busy || !session->peers)
        watchdog_wind(session->agent, &session->watchdog);
}

void session_renew(struct session *session)
{
    if (session->state != TL_PEER_LOST)
        return;
    session->state = TL_PEER_IDLE;
    session->explanation[0] = '\0';
}

struct session *session_hold(tl_agent *agent, const struct contact *contact)
{
    struct session *session;
    HASH_FIND(hh, agent->sessions, &contact->identity, sizeof contact->identity, session);
    if (!session) {
        session = calloc(1, sizeof *session);
        if (!session)
            return NULL;
        session->agent = agent;
        session->contact = *contact;
        session->is_own =
            !memcmp(&contact->identity, &agent->contact.identity, sizeof contact->identity);
        session->own_delivery =
            (struct task){.ops = &own_delivery_ops, .loop = agent->progress.loops};
        session->watchdog.timer.fire = check;
        HASH_ADD(hh, agent->sessions, contact.identity, sizeof contact->identity, session);
        if (!HASH_ADDED(session, hh)) {
            free(session);
            return NULL;
        }
    }
    session->peers++;
    session_renew(session);
    session->unused_time = 0;
    return session;
}

void session_drop(struct session *session)
{
    if (--session->peers)
        return;
    if (session->state == TL_PEER_CONNECTED || is_busy(session))
        watchdog_wind(session->agent, &session->watchdog);
    else
        destroy(session);
}

void session_adopt(struct session *session, tl_transfer *transfer)
{
    transfer->session = session;
    session->bulk_count += transfer_is_bulk(transfer);
    DL_APPEND2(session->live, transfer, prev_live, next_live);
    watchdog_wind(session->agent, &session->watchdog);
}

void session_forget(tl_transfer *transfer)
{
    struct session *session = transfer->session;
    DL_DELETE2(session->live, transfer, prev_live, next_live);
    transfer->session = NULL;
    session->bulk_count -= transfer_is_bulk(transfer);
    for (unsigned lane = 0; lane < session->lane_count && transfer->unanswered; lane++) {
        if (session->initiators[lane])
            initiator_orphan(session->initiators[lane], transfer);
    }
    if (transfer->outcome)
        session_wake_lanes(session);
    else if (session->rdma)
        rdma_link_learn(session->rdma, transfer);
    struct notification *notification = transfer->notification;
    if (!notification)
        return;
    notification->transfer = NULL;
    transfer->notification = NULL;
    if (notification->state == NOTIFICATION_QUEUED)
        session_unqueue_notification(session, notification);
    if (notification->state != NOTIFICATION_SENT)
        notification_free(session->agent, notification);
}

bool session_can_lend(const struct session *session, const tl_transfer *transfer)
{
    const tl_layout *source = transfer->kind == TRANSFER_READ ? transfer->remote : transfer->local;
    return session->transport->lend && !source->table.has_unshareable &&
           transfer->info.bytes > SMALL_BYTES && !transfer->avoids_lending &&
           !layout_is_tiled(transfer->local) && !layout_is_tiled(transfer->remote) &&
           !transfer->local->table.has_gpu && !transfer->remote->table.has_gpu;
}

bool session_can_map(const struct session *session, const tl_transfer *transfer)
{
    return session->transport->pass && !transfer->local->table.has_host &&
           !transfer->remote->table.has_host && !transfer->is_staged && !transfer->rebinds_pieces;
}

void session_report_staging(struct session *session)
{
    const char *reason = session->staging_reason;
    count_fallback(session->agent, session->contact.name, FALLBACK_STAGING);
    if (session->has_reported_staging)
        return;
    session->has_reported_staging = true;
    text_append(session->explanation, sizeof session->explanation,
                "%sGPU memory is staged through the host: %s", *session->explanation ? "; " : "",
                reason);
    log_write(&session->agent->log, LOG_WARN,
              "GPU memory is staged through the host for '%s', which is slow: %s",
              session->contact.name, reason);
}

void session_wake_lanes(struct session *session)
{
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (session->initiators[lane])
            initiator_wake_if_useful(session->initiators[lane]);
    }
    if (session->is_own)
        own_notifications_resume(session->agent);
}

static void connect_if_needed(struct session *session)
{
    if (session->state == TL_PEER_CONNECTED || session->state == TL_PEER_CONNECTING)
        return;
    session->state = TL_PEER_CONNECTING;
    session->has_reported_staging = false;
    session->attempt = ++session->agent->last_attempt;
    session->explanation[0] = '\0';
    session->streams_retry_at = 0;
    dial_start(session, 0);
}

void session_nudge(struct session *session)
{
    if (session->is_own)
        task_nudge(&session->own_delivery);
    else if (session->initiators[0])
        task_nudge(&initiator_lane(session->initiators[0])->task);
}

static bool is_small_now(const tl_transfer *transfer)
{
    const struct session *session = transfer->session;
    bool has_bulk =
        session->bulk_count && session->state == TL_PEER_CONNECTED && session_first_stream(session);
    return transfer->info.bytes <= (has_bulk ? MODEST_BYTES : SMALL_BYTES) || transfer->question;
}

void session_resubmit(struct session *session, tl_transfer *transfer)
{
    if (session->rdma && rdma_link_take(session->rdma, transfer))
        return;
    transfer_enqueue(transfer, is_small_now(transfer) ? &session->small : &session->large);
    session_wake_lanes(session);
}

void session_submit(struct session *session, tl_transfer *transfer)
{
    if (session->rdma && rdma_link_take(session->rdma, transfer))
        return;
    bool is_small = is_small_now(transfer);
    transfer_enqueue(transfer, is_small ? &session->small : &session->large);
    if (session->state != TL_PEER_CONNECTED) {
        connect_if_needed(session);
        return;
    }
    if (!is_small)
        session_dial_streams_for(session, transfer);
    struct initiator *initiator = session->initiators[is_small ? 0 : session_first_stream(session)];
    if (is_small)
        initiator_wake_if_useful(initiator);
    else
        session_wake_lanes(session);
    if (initiator)
        task_nudge(&initiator_lane(initiator)->task);
}

void session_queue_notification(struct session *session, struct notification *notification)
{
    notification->state = NOTIFICATION_QUEUED;
    DL_APPEND(session->notifications, notification);
    session->notifications_weight += notification_weight(notification);
    watchdog_wind(session->agent, &session->watchdog);
    if (session->is_own)
        own_notifications_resume(session->agent);
    else if (session->initiators[0])
        initiator_wake_if_useful(session->initiators[0]);
    else
        connect_if_needed(session);
}

tl_status session_add_lane(struct session *session, struct connection *connection)
{
    /* A target has yet to receive an in-memory stream, for which it needs a free descriptor. */
    unsigned lane = connection->lane;
    bool probes = lane && (session->paths.count > 1 || !session_first_stream(session));
    tl_status status = initiator_open(session, connection, probes, &session->initiators[lane]);
    if (!status && !probes)
        session_lane_ready(session, lane);
    return status;
}

void session_connected(struct session *session)
{
    session->state = TL_PEER_CONNECTED;
    rdma_session_connected(session);
    log_write(&session->agent->log, LOG_INFO, "connected to '%s' over %s%s%s",
              session->contact.name, session->transport->name, *session->explanation ? "; " : "",
              session->explanation);
    const tl_transfer *transfer;
    DL_FOREACH (session->large, transfer)
        session_dial_streams_for(session, transfer);
}

void session_lane_lost(struct session *session, unsigned lane, tl_status status, const char *reason)
{
    bool is_idle_stream = lane && !initiator_awaits_answer(session->initiators[lane]);
    if (status == TL_ERR_PROTOCOL && (!is_idle_stream || session->large))
        session_fail(session, status, "it broke the protocol: %s", reason);
    else if (lane ? !session_stream_lost(session, lane, reason)
                  : !is_busy(session) ||
                        !session_resume(session, session->paths.home, false, reason))
        session_fail(session, status, "the %s link was lost: %s", session->transport->name, reason);
}

void session_close_lane(struct session *session, unsigned lane)
{
    if (session->dials[lane])
        dial_cancel(session->dials[lane]);
    if (session->initiators[lane])
        initiator_close(session->initiators[lane]);
    session->initiators[lane] = NULL;
}

void session_close_lanes(struct session *session)
{
    for (unsigned lane = 0; lane < session->lane_count; lane++)
        session_close_lane(session, lane);
    session->lane_count = session->orphaned_writes = 0;
    session->stream_lost_at = 0;
    if (session->is_own)
        own_notifications_resume(session->agent);
}

bool session_close_idle_lane(struct session *session, unsigned lane)
{
    if (lane) {
        session_close_lane(session, lane);
        session_dial_failed(session, lane, TL_ERR_LIMIT);
        return true;
    }
    for (unsigned stream = 1; stream < session->lane_count; stream++) {
        if (session->initiators[stream])
            return false;
    }
    if (is_busy(session) || session->is_watched || session->rdma)
        return false;
    session_close_lanes(session);
    session->state = TL_PEER_IDLE;
    return true;
}

/* A closing agent fails the rest too. */
static void fail_transfers(struct session *session, tl_status status, const char *cause)
{
    if (!session->is_own || status == TL_ERR_CLOSED) {
        while (session->live)
            transfer_fail(session->live, status, "%s", cause);
        return;
    }
    tl_transfer *transfer, *next;
    DL_FOREACH_SAFE2 (session->live, transfer, next, next_live) {
        bool has_landed =
            transfer->notification && transfer->notification->state != NOTIFICATION_HELD;
        if (transfer->kind != TRANSFER_COPY && !transfer->peer->is_store && !has_landed)
            transfer_fail(transfer, status, "%s", cause);
    }
}

void session_fail(struct session *session, tl_status status, const char *format, ...)
{
    tl_agent *agent = session->agent;
    char cause[sizeof session->explanation];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    memcpy(session->explanation, cause, sizeof cause);
    bool was_up = session->state == TL_PEER_CONNECTED;
    session->state = TL_PEER_LOST;

    fail_transfers(session, status, cause);
    size_t in_doubt =
        session->initiators[0] ? initiator_unattended_notifications(session->initiators[0]) : 0;
    bool keeps_notifications = session->is_own && status != TL_ERR_CLOSED;
    for (struct notification *notification;
         !keeps_notifications && (notification = session->notifications); in_doubt++) {
        session_unqueue_notification(session, notification);
        notification_free(agent, notification);
    }
    for (struct notification *notification; (notification = session->unacknowledged.notifications);
         notification_free(agent, notification)) {
        DL_DELETE(session->unacknowledged.notifications, notification);
        in_doubt += notification->unattended;
    }
    session_close_lanes(session);
    if (session->rdma)
        rdma_link_close(session->rdma);
    agent->unconfirmed += in_doubt;
    if (in_doubt)
        log_write(&agent->log, LOG_WARN, "%zu notification(s) to '%s' may not have arrived: %s",
                  in_doubt, session->contact.name, cause);
    else if (was_up && status != TL_ERR_CLOSED)
        log_write(&agent->log, LOG_INFO, "lost '%s': %s", session->contact.name, cause);
}

void sessions_hurry(tl_agent *agent)
{
    struct session *session, *next;
    HASH_ITER (hh, agent->sessions, session, next) {
        if (session->initiators[0])
            initiator_ask_confirmation(session->initiators[0]);
    }
}

void sessions_close_all(tl_agent *agent)
{
    struct session *session, *next;
    HASH_ITER (hh, agent->sessions, session, next)
        destroy(session);
}
