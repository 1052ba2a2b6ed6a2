#include "core/session.h"

#include "core/dial.h"
#include "core/metrics.h"
#include "core/outlet.h"
#include "platform/text.h"

#include <stdarg.h>
#include <stdio.h>

#define SMALL_BYTES (16 * KIB)
#define KEEP_UNUSED (10 * SECOND)

static void destroy(struct session *session)
{
    session_fail(session, TL_ERR_CLOSED, "the agent was closed");
    timer_stop(&session->agent->progress.timers, &session->watchdog.timer);
    HASH_DEL(session->agent->sessions, session);
    free(session);
}

static bool is_busy(const struct session *session)
{
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (session->outlets[lane] && outlet_awaits_answer(session->outlets[lane]))
            return true;
    }
    return session->live || session->notes || session->doubts.notes;
}

static void look_for_cuts(struct session *session)
{
    int lost = -1;
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (!session->outlets[lane] || !outlet_is_cut(session->outlets[lane]))
            continue;
        unsigned path = path_of_lane(&session->paths, lane);
        if (lost < 0)
            lost = (int)path;
        else if (path != (unsigned)lost)
            path_failed(&session->paths.at[path]);
    }
    if (lost >= 0)
        session_resume(session, (unsigned)lost, true, "nothing is acknowledged there");
}

static void check(struct timer *watchdog)
{
    struct session *session = CONTAINER_OF(watchdog, struct session, watchdog.timer);
    int64_t stall_timeout = session->agent->options.stall_timeout;
    int64_t elapsed = watchdog_elapsed(session->agent, &session->watchdog);
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (session->outlets[lane] &&
            outlet_check(session->outlets[lane], elapsed) >= stall_timeout)
            session_fail(session, TL_ERR_STALLED, "it made no progress over %s for %g s",
                         session->transport->name, clock_seconds(stall_timeout));
    }
    if (session->paths.count > 1)
        look_for_cuts(session);
    if (session->paths.count > 1 || session->rdma)
        session_dial_streams(session);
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
    DL_APPEND2(session->live, transfer, prev_live, next_live);
    watchdog_wind(session->agent, &session->watchdog);
}

void session_forget(tl_transfer *transfer)
{
    struct session *session = transfer->session;
    DL_DELETE2(session->live, transfer, prev_live, next_live);
    transfer->session = NULL;
    for (unsigned lane = 0; lane < session->lane_count && transfer->unanswered; lane++) {
        if (session->outlets[lane])
            outlet_orphan(session->outlets[lane], transfer);
    }
    if (transfer->verdict)
        session_wake_lanes(session);
    else if (session->rdma)
        rdma_link_learn(session->rdma, transfer);
    struct note *note = transfer->note;
    if (!note)
        return;
    note->transfer = NULL;
    transfer->note = NULL;
    if (note->state == NOTE_QUEUED)
        session_unqueue_note(session, note);
    if (note->state != NOTE_SENT)
        note_free(session->agent, note);
}

bool session_can_lend(const struct session *session, const tl_transfer *transfer)
{
    const tl_layout *source = transfer->kind == TRANSFER_READ ? transfer->far : transfer->near;
    return session->transport->lend && !source->table.has_unshareable &&
           transfer->info.bytes > SMALL_BYTES && !transfer->near->table.has_gpu &&
           !transfer->far->table.has_gpu;
}

bool session_can_map(const struct session *session, const tl_transfer *transfer)
{
    return session->transport->pass && !transfer->near->table.has_host &&
           !transfer->far->table.has_host && !transfer->is_staged;
}

void session_report_staging(struct session *session)
{
    const char *reason = session->staging_reason;
    metrics_note_fallback(session->agent, session->contact.name, FALLBACK_STAGING);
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

/* For each path. A stream keeps a core busy at each end, and engines need most of theirs. On the
 * one-copy path only one end works, so two cores are enough for two. Rings are what limits shared
 * memory. */
static unsigned stream_count(const struct session *session, const tl_transfer *transfer)
{
    const tl_agent *agent = session->agent;
    if (!transfer_is_bulk(transfer) || session_can_map(session, transfer))
        return 1;
    if (agent->options.streams)
        return agent->options.streams;
    unsigned cores = agent->progress.core_count;
    unsigned most = session->transport->flags & TL_TRANSPORT_IN_MEMORY ? 2 : 4;
    return MIN(session_can_lend(session, transfer) ? cores : MAX(cores / 4, 1), most);
}

static unsigned first_stream(const struct session *session)
{
    return session->transport->flags & TL_TRANSPORT_IN_MEMORY ? 0 : 1;
}

bool session_lane_carries(const struct session *session, unsigned lane, const tl_transfer *transfer)
{
    return lane - first_stream(session) < stream_count(session, transfer) * session->paths.count;
}

void session_wake_lanes(struct session *session)
{
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (session->outlets[lane])
            outlet_wake_if_useful(session->outlets[lane]);
    }
}

static void dial_streams_for(struct session *session, const tl_transfer *transfer)
{
    const struct paths *paths = &session->paths;
    unsigned end = first_stream(session) + stream_count(session, transfer) * paths->count;
    for (unsigned lane = 1; lane < MIN(end, MAX_LANES) && session->state == TL_PEER_CONNECTED;
         lane++) {
        if (!session->outlets[lane] && !session->dials[lane] &&
            path_is_usable(&paths->at[path_of_lane(paths, lane)]))
            dial_start(session, lane);
    }
}

void session_dial_streams(struct session *session)
{
    if (session->large)
        dial_streams_for(session, session->large);
}

static void connect_if_needed(struct session *session)
{
    if (session->state == TL_PEER_CONNECTED || session->state == TL_PEER_CONNECTING)
        return;
    session->state = TL_PEER_CONNECTING;
    session->has_reported_staging = false;
    session->attempt = ++session->agent->last_attempt;
    session->explanation[0] = '\0';
    dial_start(session, 0);
}

void session_nudge(struct session *session)
{
    if (session->outlets[0])
        task_nudge(&outlet_lane(session->outlets[0])->task);
}

static bool is_small_now(const tl_transfer *transfer)
{
    return transfer->info.bytes <= SMALL_BYTES || transfer->question;
}

void session_resubmit(struct session *session, tl_transfer *transfer)
{
    if (session->rdma && rdma_link_take(session->rdma, transfer))
        return;
    transfer_join_line(transfer, is_small_now(transfer) ? &session->small : &session->large);
    session_wake_lanes(session);
}

void session_submit(struct session *session, tl_transfer *transfer)
{
    if (session->rdma && rdma_link_take(session->rdma, transfer))
        return;
    bool is_small = is_small_now(transfer);
    transfer_join_line(transfer, is_small ? &session->small : &session->large);
    if (session->state != TL_PEER_CONNECTED) {
        connect_if_needed(session);
        return;
    }
    if (!is_small)
        dial_streams_for(session, transfer);
    if (session->state != TL_PEER_CONNECTED)
        return;
    struct outlet *outlet = session->outlets[is_small ? 0 : first_stream(session)];
    if (is_small)
        outlet_wake_if_useful(outlet);
    else
        session_wake_lanes(session);
    if (outlet)
        task_nudge(&outlet_lane(outlet)->task);
}

void session_queue_note(struct session *session, struct note *note)
{
    note->state = NOTE_QUEUED;
    DL_APPEND(session->notes, note);
    session->notes_weight += note_weight(note);
    watchdog_wind(session->agent, &session->watchdog);
    if (session->outlets[0])
        outlet_wake_if_useful(session->outlets[0]);
    else
        connect_if_needed(session);
}

tl_status session_add_lane(struct session *session, struct lane_link link)
{
    tl_status status = outlet_open(session, link, &session->outlets[link.number]);
    if (!status)
        session->paths.at[path_of_lane(&session->paths, link.number)].state = PATH_UP;
    return status;
}

void session_connected(struct session *session)
{
    session->state = TL_PEER_CONNECTED;
    rdma_session_connected(session);
    log_write(&session->agent->log, LOG_INFO, "connected to '%s' over %s%s%s",
              session->contact.name, session->transport->name, *session->explanation ? "; " : "",
              session->explanation);
    const tl_transfer *transfer, *widest = session->large;
    DL_FOREACH (session->large, transfer) {
        if (stream_count(session, transfer) > stream_count(session, widest))
            widest = transfer;
    }
    if (widest)
        dial_streams_for(session, widest);
}

void session_dial_failed(struct session *session, unsigned lane, tl_status status)
{
    unsigned path = path_of_lane(&session->paths, lane);
    /* Lane 0 may still hold the last confirmations of a peer that has finished and gone. */
    if (path != session->paths.home)
        path_failed(&session->paths.at[path]);
    else if (session->large && !session_resume(session, path, false, "it takes no connection"))
        session_fail(session, status, "cannot connect (%s)", session->explanation);
}

void session_lane_lost(struct session *session, unsigned lane, tl_status status, const char *reason)
{
    /* Lane 0 may still hold the last confirmations of a peer that has finished and gone. */
    if (lane && !outlet_awaits_answer(session->outlets[lane]) && !session->large) {
        outlet_close(session->outlets[lane]);
        session->outlets[lane] = NULL;
    } else if (status == TL_ERR_PROTOCOL) {
        session_fail(session, status, "it broke the protocol: %s", reason);
    } else if (!is_busy(session) ||
               !session_resume(session, path_of_lane(&session->paths, lane), false, reason)) {
        session_fail(session, status, "the %s link was lost: %s", session->transport->name, reason);
    }
}

void session_close_lanes(struct session *session)
{
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (session->dials[lane])
            dial_cancel(session->dials[lane]);
        if (session->outlets[lane])
            outlet_close(session->outlets[lane]);
        session->outlets[lane] = NULL;
    }
    session->lane_count = session->orphaned_writes = 0;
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

    while (session->live)
        transfer_fail(session->live, status, "%s", cause);
    size_t in_doubt = session->outlets[0] ? outlet_unattended_notes(session->outlets[0]) : 0;
    for (struct note *note; (note = session->notes); in_doubt++) {
        session_unqueue_note(session, note);
        note_free(agent, note);
    }
    for (struct note *note; (note = session->doubts.notes); note_free(agent, note)) {
        DL_DELETE(session->doubts.notes, note);
        in_doubt += note->unattended;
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
        if (session->outlets[0])
            outlet_ask_confirmation(session->outlets[0]);
    }
}

void sessions_close_all(tl_agent *agent)
{
    struct session *session, *next;
    HASH_ITER (hh, agent->sessions, session, next)
        destroy(session);
}
