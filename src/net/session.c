#include "net/session.h"

#include "net/dial.h"
#include "net/initiator.h"
#include "platform/text.h"

#include <stdarg.h>
#include <stdio.h>

/* While the streams are full of bulk, transfers up to this size go around them too. */
#define MODEST_BYTES (256 * KIB)
#define KEEP_UNUSED (10 * SECOND)

static void destroy(struct session *session)
{
    session_fail(session, TL_ERR_CLOSED, "the agent was closed");
    timer_stop(&session->context->progress.timers, &session->watchdog.timer);
    HASH_DEL(session->net->sessions, session);
    free(session);
}

static bool is_busy(const struct session *session)
{
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (session->initiators[lane] && initiator_awaits_answer(session->initiators[lane]))
            return true;
    }
    return session->endpoint.active || session->outbox.queued ||
           session->unacknowledged.notifications || session->stream_lost_at;
}

static void check(struct timer *watchdog)
{
    struct session *session = CONTAINER_OF(watchdog, struct session, watchdog.timer);
    int64_t stall_timeout = session->context->options.stall_timeout, longest_silence = 0;
    int64_t elapsed = watchdog_elapsed(session->context, &session->watchdog);
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        struct initiator *initiator = session->initiators[lane];
        if (!initiator)
            continue;
        int64_t silence = initiator_check(initiator, elapsed);
        longest_silence = MAX(longest_silence, silence);
        if (silence >= stall_timeout && !initiator->is_probing)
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
        watchdog_start(session->context, &session->watchdog);
}

void session_wake_lanes(struct session *session)
{
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (session->initiators[lane])
            initiator_wake_if_useful(session->initiators[lane]);
    }
    if (session->is_own)
        session->endpoint.outbox->wake(session->endpoint.outbox);
}

void session_explain(struct session *session, const char *reason)
{
    if (!strstr(session->explanation, reason))
        text_append(session->explanation, sizeof session->explanation, "%s%s",
                    *session->explanation ? "; " : "", reason);
}

/* ---- Work for the session ---- */

/* May fail the session, without memory. */
static void connect_if_needed(struct session *session)
{
    if (session->state == TL_PEER_CONNECTED || session->state == TL_PEER_CONNECTING)
        return;
    session->state = TL_PEER_CONNECTING;
    session->attempt = ++session->net->last_attempt;
    session->explanation[0] = '\0';
    session->streams_retry_at = 0;
    dial_start(session, 0);
}

struct task *session_enqueue(struct session *session, tl_transfer *transfer,
                             const struct payload *payload)
{
    bool is_up = session->state == TL_PEER_CONNECTED;
    bool has_bulk = session->bulk_count && is_up && session_first_stream(session);
    uint64_t bytes = payload->is_control ? 0 : transfer->info.bytes;
    bool is_small = bytes <= (has_bulk ? MODEST_BYTES : SMALL_BYTES);
    transfer->payload = payload;
    transfer_enqueue(transfer, is_small ? &session->small : &session->large, bytes);
    if (!is_up) {
        connect_if_needed(session);
        return NULL;
    }
    struct initiator *first = session->initiators[is_small ? 0 : session_first_stream(session)];
    if (is_small) {
        initiator_wake_if_useful(first);
    } else {
        session_dial_streams_for(session, transfer);
        session_wake_lanes(session);
    }
    return first ? &first->lane.task : NULL;
}

static struct task *wake_outbox(struct outbox *outbox)
{
    struct session *session = CONTAINER_OF(outbox, struct session, outbox);
    struct initiator *first = session->initiators[0];
    watchdog_start(session->context, &session->watchdog);
    if (first)
        initiator_wake_if_useful(first);
    else
        connect_if_needed(session);
    return first ? &first->lane.task : NULL;
}

static void transfer_started(struct endpoint *endpoint, const tl_transfer *transfer)
{
    struct session *session = CONTAINER_OF(endpoint, struct session, endpoint);
    session->bulk_count += transfer_is_bulk(transfer);
    watchdog_start(session->context, &session->watchdog);
}

static void transfer_stopped(struct endpoint *endpoint, const tl_transfer *transfer)
{
    struct session *session = CONTAINER_OF(endpoint, struct session, endpoint);
    session->bulk_count -= transfer_is_bulk(transfer);
    for (unsigned lane = 0; lane < session->lane_count && transfer->unanswered; lane++) {
        if (session->initiators[lane])
            initiator_orphan(session->initiators[lane], transfer);
    }
    if (transfer->outcome) {
        session_wake_lanes(session);
        return;
    }
    for (struct protocol *at = session->net->protocols; at; at = at->next) {
        if (at->ops->succeeded)
            at->ops->succeeded(at, session, transfer);
    }
}

static struct task *confirm_lease(struct endpoint *endpoint, tl_transfer *transfer)
{
    return session_enqueue(CONTAINER_OF(endpoint, struct session, endpoint), transfer,
                           &lease_use_payload);
}

const struct endpoint_ops session_endpoint_ops = {transfer_started, transfer_stopped,
                                                  confirm_lease};

static bool awaits_link(struct executor *executor, const tl_transfer *transfer)
{
    const struct session *session = session_of(transfer->endpoint);
    return session && session->state != TL_PEER_CONNECTED && transfer_needs_requests(transfer);
}

static struct task *await_link(struct executor *executor, tl_transfer *transfer)
{
    struct session *session = CONTAINER_OF(transfer->endpoint, struct session, endpoint);
    transfer_enqueue(transfer, &session->connecting, transfer->info.bytes);
    connect_if_needed(session);
    return NULL;
}

const struct executor_ops connector_ops = {awaits_link, await_link};

/* ---- Peers ---- */

void session_renew(struct session *session)
{
    if (session->state != TL_PEER_LOST)
        return;
    session->state = TL_PEER_IDLE;
    session->explanation[0] = '\0';
}

struct session *session_hold(struct net *net, const struct contact *contact)
{
    struct session *session;
    HASH_FIND(hh, net->sessions, &contact->identity, sizeof contact->identity, session);
    if (!session) {
        if (!(session = malloc(sizeof *session + contact_address_bytes(contact))))
            return NULL;
        bool is_own = !memcmp(&contact->identity, &net->contact.identity, sizeof contact->identity);
        *session = (struct session){
            .endpoint = {&session_endpoint_ops,
                         is_own ? &net->dispatcher->local_outbox : &session->outbox},
            .outbox = {net->dispatcher, session->contact.name, wake_outbox},
            .net = net,
            .context = net->context,
            .contact = *contact,
            .is_own = is_own,
            .watchdog.timer.fire = check};
        contact_keep_addresses(&session->contact, session->address_bytes);
        HASH_ADD(hh, net->sessions, contact.identity, sizeof contact->identity, session);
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
        watchdog_start(session->context, &session->watchdog);
    else
        destroy(session);
}

/* ---- Lanes ---- */

tl_status session_add_lane(struct session *session, struct connection *connection)
{
    /* Where a stream comes as a descriptor, a target that has none free cannot serve it yet. */
    unsigned lane = connection->lane;
    bool probes = lane && (session->paths.count > 1 || session->transport->pass);
    tl_status status = initiator_open(session, connection, probes, &session->initiators[lane]);
    if (!status && !probes)
        session_lane_ready(session, lane);
    return status;
}

void session_connected(struct session *session)
{
    session->state = TL_PEER_CONNECTED;
    session->outbox.gains_by_batching = !session->transport->is_polled;
    for (struct protocol *at = session->net->protocols; at; at = at->next) {
        if (at->ops->connected && session->state == TL_PEER_CONNECTED)
            at->ops->connected(at, session);
    }
    log_write(&session->context->log, LOG_INFO, "connected to '%s' over %s%s%s",
              session->contact.name, session->transport->name, *session->explanation ? "; " : "",
              session->explanation);
    const tl_transfer *transfer;
    DL_FOREACH (session->large, transfer)
        session_dial_streams_for(session, transfer);
    while (session->connecting && session->state == TL_PEER_CONNECTED)
        transfer_resubmit(session->connecting);
}

static void leave_upgrade(struct session *session, unsigned lane, const char *reason)
{
    struct upgrade *upgrade = session->net->upgrade;
    char cause[sizeof session->explanation];
    snprintf(cause, sizeof cause, "%s: %s", upgrade->transport.name, reason);
    upgrade->failed(upgrade, session, session->initiators[lane]->lane.stream, cause);
    if (!session_restart(session, cause))
        session_fail(session, TL_ERR_DISCONNECTED, "%s", cause);
    else
        session->resumes_quietly = true;
}

bool session_reconnect(struct session *session, tl_transfer *transfer)
{
    const tl_transfer *other;
    DL_FOREACH2 (session->endpoint.active, other, next_active) {
        if (other->unanswered && other->payload && other->payload->is_at_most_once)
            return false;
    }
    if (!session_restart(session, ""))
        return false;
    session->resumes_quietly = true;
    transfer_enqueue(transfer, &session->connecting, transfer->info.bytes);
    return true;
}

void session_lane_lost(struct session *session, unsigned lane, tl_status status, const char *reason)
{
    bool is_idle_stream = lane && !initiator_awaits_answer(session->initiators[lane]);
    if (status == TL_ERR_UNREACHABLE && net_is_upgrade(session->net, session->transport))
        leave_upgrade(session, lane, reason);
    else if (status == TL_ERR_PROTOCOL && (!is_idle_stream || session->large))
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
        lane_close(&session->initiators[lane]->lane);
    session->initiators[lane] = NULL;
}

void session_close_lanes(struct session *session)
{
    for (unsigned lane = 0; lane < session->lane_count; lane++)
        session_close_lane(session, lane);
    session->lane_count = session->endpoint.outbox->orphaned_writes = 0;
    session->stream_lost_at = 0;
    session_wake_lanes(session);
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
    if (is_busy(session) || session->is_watched)
        return false;
    session_close_lanes(session);
    session->state = TL_PEER_IDLE;
    return true;
}

void session_fail(struct session *session, tl_status status, const char *format, ...)
{
    char cause[sizeof session->explanation];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(cause, sizeof cause, format, arguments);
    va_end(arguments);
    memcpy(session->explanation, cause, sizeof cause);
    bool was_up = session->state == TL_PEER_CONNECTED;
    session->state = TL_PEER_LOST;

    /* What has reached the agent's own outbox needs the link no more. */
    bool spares_notifying = session->is_own && status != TL_ERR_CLOSED;
    tl_transfer *transfer, *next;
    DL_FOREACH_SAFE2 (session->endpoint.active, transfer, next, next_active) {
        if (!spares_notifying || transfer->phase != PHASE_NOTIFYING)
            transfer_fail(transfer, status, "%s", cause);
    }
    size_t in_doubt = outbox_clear(&session->outbox);
    if (session->initiators[0])
        in_doubt += initiator_unattended_notifications(session->initiators[0]);
    for (struct notification *first; (first = session->unacknowledged.notifications);) {
        DL_DELETE(session->unacknowledged.notifications, first);
        in_doubt += first->unattended;
        notification_free(session->net->dispatcher, first);
    }
    session_close_lanes(session);
    for (struct protocol *at = session->net->protocols; at; at = at->next) {
        if (at->ops->disconnected)
            at->ops->disconnected(at, session);
    }
    outbox_report_lost(&session->outbox, in_doubt, cause);
    if (!in_doubt && was_up && status != TL_ERR_CLOSED)
        log_write(&session->context->log, LOG_INFO, "lost '%s': %s", session->contact.name, cause);
}

void sessions_request_acks(struct net *net)
{
    for (struct session *session = net->sessions; session; session = session->hh.next) {
        if (session->initiators[0])
            initiator_request_ack(session->initiators[0]);
    }
}

void sessions_close_all(struct net *net)
{
    struct session *session, *next;
    HASH_ITER (hh, net->sessions, session, next)
        destroy(session);
}
