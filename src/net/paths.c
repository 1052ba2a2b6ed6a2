#include "net/paths.h"

#include "net/dial.h"
#include "net/initiator.h"
#include "platform/address.h"
#include "platform/text.h"
#include "transfer/counters.h"

#include <stdio.h>

#define FIRST_PAUSE SECOND
#define LONGEST_PAUSE (64 * SECOND)

static bool has_interface(const struct paths *paths, const char *interface)
{
    for (unsigned i = 0; i < paths->count; i++) {
        if (!strcmp(paths->at[i].route.interface, interface))
            return true;
    }
    return false;
}

void paths_choose(struct paths *paths, const tl_route *routes, size_t count, size_t taken)
{
    *paths = (struct paths){1, 0, {{routes[taken], PATH_UP}}};
    /* The family that has just worked goes first. */
    for (size_t turn = 0; turn < 2 * count && paths->count < MAX_PATHS; turn++) {
        const tl_route *route = &routes[turn % count];
        bool is_akin = route->address.ss_family == routes[taken].address.ss_family;
        if (is_akin != (turn < count) || !*route->interface ||
            has_interface(paths, route->interface))
            continue;
        struct path *path = &paths->at[paths->count++];
        path->route = *route;
        if (turn % count < taken)
            path_failed(path);
    }
}

bool path_is_usable(const struct path *path)
{
    return path->state != PATH_DOWN || clock_now() >= path->retry_at;
}

void path_failed(struct path *path)
{
    if (!path_is_usable(path))
        return;
    path->pause = path->state == PATH_DOWN ? MIN(2 * path->pause, LONGEST_PAUSE) : FIRST_PAUSE;
    path->retry_at = clock_now() + path->pause;
    path->state = PATH_DOWN;
}

void paths_format(const struct paths *paths, char *text, size_t capacity)
{
    char address[ADDRESS_TEXT_SIZE];
    *text = '\0';
    for (const struct path *path = paths->at; path < paths->at + paths->count; path++) {
        if (path->state == PATH_UP)
            text_append(text, capacity, "%s%s", *text ? ", " : "",
                        address_format(&path->route.address, path->route.address_size, address));
    }
}

/* A peer that has died must be found out at once, so after a hang-up only paths that are known to
 * answer are tried. After silence, even the lost one may come back. */
static size_t list_candidates(const struct paths *paths, unsigned lost, bool is_silent,
                              unsigned *candidates)
{
    size_t count = 0;
    for (unsigned turn = 0; turn < (is_silent ? 2 : 1) * paths->count; turn++) {
        unsigned i = turn % paths->count;
        if (i != lost && paths->at[i].state == (turn < paths->count ? PATH_UP : PATH_UNTRIED))
            candidates[count++] = i;
    }
    if (count && is_silent)
        candidates[count++] = lost;
    return count;
}

/* Closes every lane, and dials lane 0 again. */
static bool start_again(struct session *session, const unsigned *candidates, size_t count,
                        const char *explanation)
{
    struct context *context = session->context;
    if (!count || context->state > CONTEXT_LINGERING ||
        !initiator_give_back_notifications(session->initiators[0], &session->unacknowledged))
        return false;
    snprintf(session->explanation, sizeof session->explanation, "%s", explanation);
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (session->initiators[lane])
            initiator_give_back_requests(session->initiators[lane]);
    }
    session_close_lanes(session);
    session->state = TL_PEER_CONNECTING;
    session->resumes_quietly = false;
    session->attempt = ++session->net->last_attempt;
    dial_resume(session, candidates, count);
    return true;
}

bool session_resume(struct session *session, unsigned lost, bool is_silent, const char *reason)
{
    struct path *path = &session->paths.at[lost];
    unsigned candidates[MAX_PATHS];
    size_t count = list_candidates(&session->paths, lost, is_silent, candidates);
    char explanation[sizeof session->explanation];
    snprintf(explanation, sizeof explanation, "the path over %s was lost: %s",
             *path->route.interface ? path->route.interface : "its first address", reason);
    if (!start_again(session, candidates, count, explanation))
        return false;
    path_failed(path);
    return true;
}

bool session_restart(struct session *session, const char *reason)
{
    return start_again(session, &session->paths.home, 1, reason);
}

void session_check_paths(struct session *session, int64_t elapsed, int64_t longest_silence)
{
    struct paths *paths = &session->paths;
    unsigned answering = 0; /* a bit for each path */
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        struct initiator *initiator = session->initiators[lane];
        if (!initiator || !initiator->was_answered)
            continue;
        initiator->was_answered = false;
        answering |= 1u << path_of_lane(paths, lane);
        /* Lanes outlive the loss of every path, so no new lane would tell that one is back. */
        paths->at[path_of_lane(paths, lane)].state = PATH_UP;
    }
    int lost = -1;
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        struct initiator *initiator = session->initiators[lane];
        unsigned path = path_of_lane(paths, lane);
        if (!initiator)
            continue;
        /* Only bytes that go unacknowledged, or an answer elsewhere, can show that a path is down.
         */
        if (longest_silence)
            initiator_ping(initiator);
        if (!initiator_path_is_down(initiator, answering & ~(1u << path) ? elapsed : 0))
            continue;
        if (initiator->is_probing) {
            session_close_lane(session, lane);
            session_dial_failed(session, lane, TL_ERR_UNREACHABLE);
        } else if (lost < 0) {
            lost = (int)path;
        } else if (path != (unsigned)lost) {
            path_failed(&paths->at[path]);
        }
    }
    if (lost >= 0 && session_resume(session, (unsigned)lost, true, "nothing gets through there"))
        return;
    if (longest_silence > elapsed)
        session_dial_every_path(session);
}

bool session_resolve_unacknowledged(struct session *session, uint64_t queued)
{
    struct context *context = session->context;
    struct unacknowledged *unacknowledged = &session->unacknowledged;
    struct notification *notification;
    uint64_t count;
    DL_COUNT(unacknowledged->notifications, notification, count);
    if (count && (queued < unacknowledged->confirmed || queued - unacknowledged->confirmed > count))
        return false;
    struct notification *again = NULL;
    for (uint64_t number = unacknowledged->confirmed;
         (notification = unacknowledged->notifications); number++) {
        DL_DELETE(unacknowledged->notifications, notification);
        if (number >= queued && (notification->transfer || notification->unattended)) {
            notification->state = NOTIFICATION_QUEUED;
            session->outbox.weight += notification_weight(notification);
            DL_APPEND(again, notification);
            continue;
        }
        notification_confirm(&session->outbox, notification, session->transport->name);
    }
    DL_CONCAT(again, session->outbox.queued);
    session->outbox.queued = again;
    if (session->resumes_quietly)
        return true;
    count_fallback(session->net->dispatcher, session->contact.name, FALLBACK_PATH);
    log_write(&context->log, LOG_WARN, "going on with '%s' over %s; %s", session->contact.name,
              session->paths.count > 1 ? "the other paths" : "a new link", session->explanation);
    return true;
}
