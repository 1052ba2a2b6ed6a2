#include "core/paths.h"

#include "core/dial.h"
#include "core/metrics.h"
#include "core/outlet.h"
#include "platform/address.h"
#include "platform/text.h"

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

bool session_resume(struct session *session, unsigned lost, bool is_silent, const char *reason)
{
    tl_agent *agent = session->agent;
    struct path *path = &session->paths.at[lost];
    unsigned candidates[MAX_PATHS];
    size_t count = list_candidates(&session->paths, lost, is_silent, candidates);
    if (!count || agent->state > AGENT_LINGERING ||
        !outlet_give_back_notes(session->outlets[0], &session->doubts))
        return false;
    path_failed(path);
    session->explanation[0] = '\0';
    text_append(session->explanation, sizeof session->explanation, "the path over %s was lost: %s",
                *path->route.interface ? path->route.interface : "its first address", reason);
    for (unsigned lane = 0; lane < session->lane_count; lane++) {
        if (session->outlets[lane])
            outlet_give_back_requests(session->outlets[lane]);
    }
    session_close_lanes(session);
    session->state = TL_PEER_CONNECTING;
    session->attempt = ++agent->last_attempt;
    dial_resume(session, candidates, count);
    return true;
}

bool session_settle_doubts(struct session *session, uint64_t queued)
{
    tl_agent *agent = session->agent;
    struct doubts *doubts = &session->doubts;
    struct note *note;
    uint64_t count;
    DL_COUNT(doubts->notes, note, count);
    if (count && (queued < doubts->confirmed || queued - doubts->confirmed > count))
        return false;
    struct note *again = NULL;
    for (uint64_t number = doubts->confirmed; (note = doubts->notes); number++) {
        DL_DELETE(doubts->notes, note);
        if (number >= queued && (note->transfer || note->unattended)) {
            note->state = NOTE_QUEUED;
            session->notes_weight += note_weight(note);
            DL_APPEND(again, note);
            continue;
        }
        if (note->transfer)
            transfer_succeed(note->transfer);
        note_free(agent, note);
    }
    DL_CONCAT(again, session->notes);
    session->notes = again;
    metrics_note_fallback(agent, session->contact.name, FALLBACK_PATH);
    log_write(&agent->log, LOG_WARN, "going on with '%s' over the other paths; %s",
              session->contact.name, session->explanation);
    return true;
}
