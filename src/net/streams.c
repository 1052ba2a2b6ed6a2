/* A session's streams: the lanes after the first. They only add speed, so no transfer fails for
 * want of one. */
#include "net/dial.h"
#include "net/initiator.h"

#define STREAM_RETRY SECOND

/* Returns how many streams each path gets. A stream keeps a core busy at each end, and the
 * inference engine needs most cores. With one copy only one end works, so two cores are enough for
 * two streams. */
static unsigned stream_count(const struct session *session, const tl_transfer *transfer)
{
    const struct context *context = session->context;
    if (transfer->payload->needs_lane_zero)
        return 0;
    if (!transfer_is_bulk(transfer))
        return 1;
    if (context->options.streams)
        return context->options.streams;
    unsigned cores = context->progress.core_count;
    return MIN(transfer->payload->is_one_copy ? cores : MAX(cores / 4, 1),
               session->transport->default_streams);
}

/* The lanes from session_first_stream() up to this one are for the transfer. */
static unsigned end_of_streams(const struct session *session, const tl_transfer *transfer)
{
    return MIN(session_first_stream(session) +
                   stream_count(session, transfer) * session->paths.count,
               MAX_LANES);
}

static bool has_stream_for(const struct session *session, const tl_transfer *transfer)
{
    unsigned end = end_of_streams(session, transfer);
    for (unsigned lane = session_first_stream(session); lane < end; lane++) {
        if (session->initiators[lane] && !session->initiators[lane]->is_probing)
            return true;
    }
    return false;
}

bool session_lane_carries(const struct session *session, unsigned lane, const tl_transfer *transfer)
{
    if (transfer->payload->needs_lane_zero)
        return !lane;
    if (lane >= session_first_stream(session))
        return lane < end_of_streams(session, transfer);
    return session->lacks_streams && !has_stream_for(session, transfer);
}

static void do_without(struct session *session)
{
    session->lacks_streams = true;
    session_wake_lanes(session);
}

static void dial_stream(struct session *session, unsigned lane)
{
    if (session->initiators[lane] || session->dials[lane] || session->state != TL_PEER_CONNECTED ||
        !path_is_usable(&session->paths.at[path_of_lane(&session->paths, lane)]) ||
        clock_now() < session->streams_retry_at)
        return;
    if (connections_count() < connections_budget())
        dial_start(session, lane);
    else
        session_dial_failed(session, lane, TL_ERR_LIMIT);
}

void session_dial_streams_for(struct session *session, const tl_transfer *transfer)
{
    for (unsigned lane = 1, end = end_of_streams(session, transfer); lane < end; lane++)
        dial_stream(session, lane);
}

void session_dial_every_path(struct session *session)
{
    for (unsigned path = 0; path < session->paths.count; path++) {
        if (path != session->paths.home)
            dial_stream(session, 1 + path);
    }
}

void session_lane_ready(struct session *session, unsigned lane)
{
    session->paths.at[path_of_lane(&session->paths, lane)].state = PATH_UP;
    session->lacks_streams = false;
    session->streamless_time = 0;
}

void session_dial_failed(struct session *session, unsigned lane, tl_status status)
{
    unsigned path = path_of_lane(&session->paths, lane);
    /* A peer that is frozen, or short of room, says nothing about a path; nor does our own
     * shortage. */
    bool path_works = path == session->paths.home || status == TL_ERR_STALLED ||
                      status == TL_ERR_LIMIT || status == TL_ERR_SYSTEM;
    if (path_works)
        session->streams_retry_at = clock_now() + STREAM_RETRY;
    else
        path_failed(&session->paths.at[path]);
    do_without(session);
}

bool session_stream_lost(struct session *session, unsigned lane, const char *reason)
{
    struct initiator *initiator = session->initiators[lane];
    bool had_work = initiator_awaits_answer(initiator);
    if (had_work && session_resume(session, path_of_lane(&session->paths, lane), false, reason))
        return true;
    if (had_work && session->context->state > CONTEXT_LINGERING)
        return false;
    /* If the peer has died, lane 0 says so in a moment, after any last ACKs. If it has
     * not, only a new attempt makes sure that nothing from the lost stream lands late. */
    if (had_work) {
        initiator_give_back_requests(initiator);
        session->endpoint.outbox->orphaned_writes++;
        session->stream_lost_at = session->stream_lost_at ?: clock_now();
        watchdog_start(session->context, &session->watchdog);
    }
    session_close_lane(session, lane);
    if (session->large)
        session_dial_failed(session, lane, TL_ERR_DISCONNECTED);
    return true;
}

void session_check_streams(struct session *session, int64_t elapsed)
{
    int64_t interval = watchdog_interval(session->context);
    if (session->stream_lost_at && clock_now() - session->stream_lost_at >= interval) {
        session->streams_retry_at = clock_now() + STREAM_RETRY;
        if (!session_restart(session, "a stream was lost"))
            session_fail(session, TL_ERR_DISCONNECTED, "a %s stream was lost",
                         session->transport->name);
        return;
    }
    /* A target that is out of descriptors leaves a dial waiting, with no error. */
    bool is_streamless = session->large && !session->large->payload->needs_lane_zero &&
                         !has_stream_for(session, session->large);
    session->streamless_time = is_streamless ? session->streamless_time + elapsed : 0;
    if (session->streamless_time > interval + interval / 2)
        do_without(session);
    if (session->large)
        session_dial_streams_for(session, session->large);
}
