/* The ways to one peer: a route for each of this host's interfaces that leads there.
 *
 * Lane 0 runs on the home path, and the streams are dealt out over all paths. When a path is lost
 * with work on it, the session closes every lane and starts a new attempt on another path. The
 * target closes the old lanes before it admits the new ones, so nothing from those can land late.
 * What was unanswered is then sent again, and the target says which notifications it had queued.
 */
#pragma once

#include <towline/plugin.h>

#define MAX_PATHS 8

struct session;

struct path {
    tl_route route;
    enum { PATH_UNTRIED, PATH_UP, PATH_DOWN } state;
    int64_t retry_at, pause;
};

struct paths {
    unsigned count, home;
    struct path at[MAX_PATHS];
};

/* Notifications that were sent on a lost attempt, and not acknowledged. */
struct unacknowledged {
    struct notification *notifications;
    uint64_t attempt, confirmed;
};

/* Makes the paths, once lane 0 has connected over routes[taken] and those before that have failed.
 */
void paths_choose(struct paths *paths, const tl_route *routes, size_t count, size_t taken);

static inline unsigned path_of_lane(const struct paths *paths, unsigned lane)
{
    return lane ? (lane - 1) % paths->count : paths->home;
}

/* Whether the path is worth a dial now. */
bool path_is_usable(const struct path *path);
void path_failed(struct path *path);

/* Lists the addresses that are in use. */
void paths_format(const struct paths *paths, char *text, size_t capacity);

/* Starts a new attempt over the other paths. False, with no effect, if there is none to try.
 * `is_silent` means that the path may have died, and the peer not. */
bool session_resume(struct session *session, unsigned lost_path, bool is_silent,
                    const char *reason);

/* Like session_resume(), but on the path that lane 0 has now. */
bool session_restart(struct session *session, const char *reason);

/* For the watchdog, which says how long a lane has waited for an answer: gives up a path that has
 * died. */
void session_check_paths(struct session *session, int64_t elapsed, int64_t longest_silence);

/* Once the new attempt's lane 0 is up: confirms the unacknowledged notifications that the peer had
 * `queued`, and sends the others again. False if the peer cannot tell how many it had. */
bool session_resolve_unacknowledged(struct session *session, uint64_t queued);
