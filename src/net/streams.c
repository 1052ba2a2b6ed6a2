/* A session's streams: the lanes after the first. They only add speed, so no transfer fails for
 * want of one. */
#include "net/dial.h"
#include "net/initiator.h"

#define STREAM_RETRY SECOND

/* For each path. A stream keeps a core busy at each end, and loops need most of theirs. On the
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

unsigned session_first_stream(const struct session *session)
{
    return session->transport->flags & TL_TRANSPORT_IN_MEMORY ? 0 : 1;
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
        if (session->initiators[lane] && !initiator_is_probing(session->initiators[lane]))
            return true;
    }
    return false;
}

bool session_lane_carries(const struct session *session, unsigned lane, const tl_transfer *transfer)
{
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

void session_dial_streams(struct session *session)
{
    if (session->large && session->state == TL_PEER_CONNECTED)
        session_dial_streams_for(session, session->large);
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
    if (had_work && session->agent->state > AGENT_LINGERING)
        return false;
    /* If the peer has died, lane 0 says so in a moment, after any last confirmations. If it has
     * not, only a new attempt makes sure that nothing from the lost stream lands late. */
    if (had_work) {
        initiator_give_back_requests(initiator);
        session->orphaned_writes++;
        session->stream_lost_at = session->stream_lost_at ?: clock_now();
        watchdog_wind(session->agent, &session->watchdog);
    }
    session_close_lane(session, lane);
    if (session->large)
        session_dial_failed(session, lane, TL_ERR_DISCONNECTED);
    return true;
}

void session_check_streams(struct session *session, int64_t elapsed)
{
    int64_t interval = watchdog_interval(session->agent);
    if (session->stream_lost_at && clock_now() - session->stream_lost_at >= interval) {
        session->streams_retry_at = clock_now() + STREAM_RETRY;
        if (!session_restart(session, "a stream was lost"))
            session_fail(session, TL_ERR_DISCONNECTED, "a %s stream was lost",
                         session->transport->name);
        return;
    }
    /* A target that is out of descriptors leaves a dial waiting, with no error. */
    bool is_streamless = session->large && !has_stream_for(session, session->large);
    session->streamless_time = is_streamless ? session->streamless_time + elapsed : 0;
    if (session->streamless_time > interval + interval / 2)
        do_without(session);
    session_dial_streams(session);
}
