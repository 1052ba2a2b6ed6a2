#include "core/dial.h"

#include "core/doorstep.h"
#include "core/metrics.h"
#include "platform/address.h"
#include "platform/fd.h"
#include "platform/text.h"

#include <errno.h>

/* For a route that has others behind it. Long enough for two lost SYNs. */
#define CONNECT_TIME (3500 * MILLISECOND)

struct dial {
    struct session *session;
    unsigned lane;
    int64_t give_up_at;
    tl_status status; /* the most telling failure so far */

    size_t next_transport; /* in the order of preference */
    tl_route routes[TL_MAX_ROUTES];
    size_t route_count, next_route;
    bool resumes;
    unsigned paths[MAX_PATHS]; /* then, of each route */
    const tl_transport *first_tried;

    struct doorstep doorstep;
    struct timer timer;
    bool greeted;
};

static void try_next_route(struct dial *dial);

static void hang_up(struct dial *dial)
{
    timer_stop(&dial->session->agent->progress.timers, &dial->timer);
    doorstep_close(&dial->doorstep, dial->session->agent);
}

void dial_cancel(struct dial *dial)
{
    hang_up(dial);
    dial->session->dials[dial->lane] = NULL;
    free(dial);
}

static void explain(struct session *session, const tl_transport *transport, const char *reason)
{
    text_append(session->explanation, sizeof session->explanation, "%s%s: %s",
                *session->explanation ? "; " : "", transport->name, reason);
}

/* The reason is the thread's last error. */
static void record_failure(struct dial *dial, tl_status status)
{
    const tl_route *route = &dial->routes[dial->next_route - 1];
    char address[ADDRESS_TEXT_SIZE];
    error_set("%s: %s", address_format(&route->address, route->address_size, address),
              tl_last_error());
    const struct paths *paths = &dial->session->paths;
    /* A further path is tried again and again, and costs only speed. */
    if (dial->lane && path_of_lane(paths, dial->lane) != paths->home)
        log_write(&dial->session->agent->log, LOG_INFO, "'%s' is not reached over %s: %s",
                  dial->session->contact.name, route->interface, tl_last_error());
    else
        explain(dial->session, dial->session->transport, tl_last_error());
    if (dial->resumes)
        path_failed(&dial->session->paths.at[dial->paths[dial->next_route - 1]]);
    if (dial->status == TL_ERR_UNREACHABLE)
        dial->status = status;
    hang_up(dial);
}

/* False when there are no more. */
static bool find_routes(struct dial *dial)
{
    struct session *session = dial->session;
    const tl_agent *agent = session->agent;
    while (dial->next_transport < agent->options.transport_count) {
        size_t index = agent->options.transports[dial->next_transport++];
        tl_remote remote = {.incarnation = session->contact.identity.incarnation,
                            .distance =
                                place_distance(agent->contact.place, session->contact.place),
                            .address = session->contact.addresses[index].bytes,
                            .address_size = session->contact.addresses[index].size};
        session->transport = known_transports[index];
        dial->next_route = 0;
        bool leaves_host = !(session->transport->flags & TL_TRANSPORT_IN_MEMORY);
        if (!remote.address_size)
            error_set("the peer does not offer it");
        else if (leaves_host && session->contact.encrypts != agent->options.encrypt)
            dial->status = FAIL(
                TL_ERR_DENIED, "`encrypt` (TOWLINE_ENCRYPT) is on %s; it must be the same at both",
                agent->options.encrypt ? "here, and off at the peer" : "at the peer, and off here");
        else if (!session->transport->find_routes(&agent->site, &remote, dial->routes,
                                                  &dial->route_count))
            return true;
        dial->route_count = 0;
        explain(session, session->transport, tl_last_error());
    }
    return false;
}

static tl_status greet(struct dial *dial)
{
    const struct session *session = dial->session;
    const struct contact *ours = &session->agent->contact;
    struct hello hello = {.attempt = session->attempt,
                          .lost_attempt = session->doubts.notes ? session->doubts.attempt : 0,
                          .lane = (uint8_t)dial->lane};
    memcpy(hello.target, session->contact.identity.incarnation, sizeof hello.target);
    memcpy(hello.password, session->contact.identity.password, sizeof hello.password);
    bool is_own = !memcmp(&session->contact.identity, &ours->identity, sizeof ours->identity);
    memcpy(hello.dialler, is_own ? session->agent->alias : ours->identity.incarnation,
           sizeof hello.dialler);
    memcpy(hello.name, ours->name, sizeof hello.name);
    uint8_t bytes[HELLO_SIZE];
    hello_encode(bytes, &hello);
    tl_status status = doorstep_send(&dial->doorstep, session->agent, bytes, sizeof bytes);
    dial->greeted = !status;
    /* Someone is there. A frozen peer would be just as silent on any other route. */
    if (dial->doorstep.is_connected)
        timer_start(&session->agent->progress.timers, &dial->timer, dial->give_up_at);
    return status;
}

static tl_status read_answer(struct dial *dial, struct welcome *welcome)
{
    tl_status status = doorstep_receive(&dial->doorstep, dial->session->agent, WELCOME_SIZE);
    if (status)
        return status;
    if (!welcome_decode(dial->doorstep.bytes, welcome))
        return FAIL(TL_ERR_UNREACHABLE, "what answers there is not this version of Towline");
    if (welcome->answer == ANSWER_OTHER_AGENT)
        return FAIL(TL_ERR_STALE, "another agent answers there; load the peer's current metadata");
    if (welcome->answer == ANSWER_FULL)
        return FAIL(TL_ERR_LIMIT, "the peer has no room for another connection");
    if (welcome->answer == ANSWER_WRONG_TOKEN ||
        !token_equal(welcome->countersign, dial->session->contact.identity.countersign))
        return FAIL(TL_ERR_DENIED, "wrong token: the metadata does not match the agent there");
    return TL_OK;
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    (void)events;
    struct dial *dial = CONTAINER_OF(watch, struct dial, doorstep.watch);
    struct session *session = dial->session;
    struct welcome welcome;
    tl_status status = dial->greeted ? TL_OK : greet(dial);
    if (!status)
        status = read_answer(dial, &welcome);
    if (status == TL_PENDING)
        return;
    if (!status && dial->resumes)
        session->paths.home = dial->paths[dial->next_route - 1];
    else if (!status && !dial->lane)
        paths_choose(&session->paths, dial->routes, dial->route_count, dial->next_route - 1);
    if (status ||
        (status = session_add_lane(session, doorstep_link(&dial->doorstep, dial->lane)))) {
        record_failure(dial, status);
        try_next_route(dial);
        return;
    }
    bool is_first_lane = !dial->lane, resumes = dial->resumes;
    if (dial->first_tried != session->transport)
        metrics_note_fallback(session->agent, session->contact.name, FALLBACK_TRANSPORT);
    doorstep_disown(&dial->doorstep);
    dial_cancel(dial);
    if (resumes && !session_settle_doubts(session, welcome.lost_notes_queued))
        session_fail(session, TL_ERR_DISCONNECTED, "%s", session->explanation);
    else if (is_first_lane)
        session_connected(session);
}

static void timed_out(struct timer *timer)
{
    struct dial *dial = CONTAINER_OF(timer, struct dial, timer);
    bool is_connected = dial->doorstep.is_connected;
    error_set(is_connected ? "it took the connection but did not answer in %g s"
                           : "nothing answers there",
              clock_seconds(dial->session->agent->options.stall_timeout));
    record_failure(dial, is_connected ? TL_ERR_STALLED : TL_ERR_UNREACHABLE);
    try_next_route(dial);
}

static tl_status connect_route(struct dial *dial, const tl_route *route)
{
    struct session *session = dial->session;
    tl_agent *agent = session->agent;
    int fd = FD_OPEN(
        socket(route->address.ss_family, route->socket_type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    dial->greeted = false;
    dial->doorstep = (struct doorstep){{.fd = fd, .ready = socket_ready}, session->transport};
    dial->first_tried = dial->first_tried ? dial->first_tried : session->transport;
    if (fd < 0)
        return FAIL(errno == EAFNOSUPPORT ? TL_ERR_UNREACHABLE : TL_ERR_SYSTEM, "%m");
    /* Where that is not allowed, the kernel's own choice still leads there. */
    if (route->needs_binding)
        setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, route->interface, sizeof route->interface);
    if (connect(fd, (const struct sockaddr *)&route->address, route->address_size) &&
        errno != EINPROGRESS)
        return FAIL(TL_ERR_UNREACHABLE, "%m");
    bool is_last = dial->next_route == dial->route_count &&
                   dial->next_transport == agent->options.transport_count &&
                   !(dial->lane && session->paths.count > 1);
    /* Silent routes must leave time for the one that works. */
    int64_t now = clock_now();
    int64_t share = (dial->give_up_at - now) / (int64_t)(dial->route_count - dial->next_route + 1);
    timer_start(&agent->progress.timers, &dial->timer,
                is_last ? dial->give_up_at : now + MIN(share, CONNECT_TIME));
    return doorstep_open(&dial->doorstep, agent, true);
}

static void try_next_route(struct dial *dial)
{
    struct session *session = dial->session;
    while (clock_now() < dial->give_up_at &&
           (dial->next_route < dial->route_count || find_routes(dial))) {
        tl_status status = connect_route(dial, &dial->routes[dial->next_route++]);
        if (!status)
            return;
        record_failure(dial, status);
    }
    unsigned lane = dial->lane;
    tl_status status = dial->status;
    dial_cancel(dial);
    if (lane)
        session_dial_failed(session, lane, status);
    else
        session_fail(session, status, "cannot connect (%s)", session->explanation);
}

/* It has no routes yet. NULL if the session has failed instead. */
static struct dial *dial_new(struct session *session, unsigned lane)
{
    const struct options *options = &session->agent->options;
    struct dial *dial = malloc(sizeof *dial);
    if (!dial) {
        session_fail(session, TL_ERR_NO_MEMORY, "out of memory for a connection");
        return NULL;
    }
    *dial = (struct dial){.session = session,
                          .lane = lane,
                          .give_up_at = clock_after(clock_now(), options->stall_timeout),
                          .status = TL_ERR_UNREACHABLE,
                          .next_transport = options->transport_count,
                          .doorstep.watch.fd = -1,
                          .timer.fire = timed_out};
    session->dials[lane] = dial;
    session->lane_count = MAX(session->lane_count, lane + 1);
    return dial;
}

void dial_start(struct session *session, unsigned lane)
{
    const struct options *options = &session->agent->options;
    struct dial *dial = dial_new(session, lane);
    if (!dial)
        return;
    if (lane)
        dial->routes[dial->route_count++] =
            session->paths.at[path_of_lane(&session->paths, lane)].route;
    else
        dial->next_transport = 0;
    for (size_t i = 0; !lane && i < options->transports[0]; i++)
        explain(session, known_transports[i],
                options_allow(options, i) ? "`transports` prefers another"
                                          : "left out of `transports` (TOWLINE_TRANSPORTS)");
    try_next_route(dial);
}

void dial_resume(struct session *session, const unsigned *paths, size_t count)
{
    struct dial *dial = dial_new(session, 0);
    if (!dial)
        return;
    dial->resumes = true;
    dial->status = TL_ERR_DISCONNECTED;
    for (; dial->route_count < count; dial->route_count++) {
        dial->paths[dial->route_count] = paths[dial->route_count];
        dial->routes[dial->route_count] = session->paths.at[paths[dial->route_count]].route;
    }
    try_next_route(dial);
}
