#include "core/dial.h"

#include "platform/address.h"
#include "platform/fd.h"
#include "platform/text.h"

#include <errno.h>
#include <sys/epoll.h>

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

    struct watch watch;
    struct timer timer;
    bool greeted;
    uint8_t answer[WELCOME_SIZE];
    size_t answer_size;
};

static void try_next_route(struct dial *dial);

static void hang_up(struct dial *dial)
{
    timer_stop(&dial->session->agent->progress.timers, &dial->timer);
    watch_stop(&dial->watch);
    fd_close(&dial->watch.fd);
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
    const tl_route *route = &dial->session->route;
    char address[ADDRESS_TEXT_SIZE];
    error_set("%s: %s", address_format(&route->address, route->address_size, address),
              tl_last_error());
    explain(dial->session, dial->session->transport, tl_last_error());
    if (dial->status == TL_ERR_UNREACHABLE)
        dial->status = status;
    hang_up(dial);
}

/* False when there are no more. */
static bool find_routes(struct dial *dial)
{
    struct session *session = dial->session;
    const tl_agent *agent = session->agent;
    while (!dial->lane && dial->next_transport < agent->options.transport_count) {
        size_t index = agent->options.transports[dial->next_transport++];
        tl_remote remote = {.incarnation = session->contact.identity.incarnation,
                            .distance =
                                place_distance(agent->contact.place, session->contact.place),
                            .address = session->contact.addresses[index].bytes,
                            .address_size = session->contact.addresses[index].size};
        session->transport = known_transports[index];
        dial->next_route = 0;
        if (!remote.address_size)
            error_set("the peer does not offer it");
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
    struct hello hello = {.attempt = session->attempt, .lane = (uint8_t)dial->lane};
    memcpy(hello.target, session->contact.identity.incarnation, sizeof hello.target);
    memcpy(hello.password, session->contact.identity.password, sizeof hello.password);
    memcpy(hello.dialler, ours->identity.incarnation, sizeof hello.dialler);
    memcpy(hello.name, ours->name, sizeof hello.name);
    uint8_t bytes[HELLO_SIZE];
    hello_encode(bytes, &hello);
    /* This also reports how the connect went. A new socket always has room for it all. */
    ssize_t sent = send(dial->watch.fd, bytes, sizeof bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent != sizeof bytes)
        return sent < 0 && errno == EAGAIN ? TL_PENDING : FAIL(TL_ERR_UNREACHABLE, "%m");
    dial->greeted = true;
    /* Someone is there. A frozen peer would be just as silent on any other route. */
    timer_start(&session->agent->progress.timers, &dial->timer, dial->give_up_at);
    return TL_OK;
}

static tl_status read_answer(struct dial *dial)
{
    while (dial->answer_size < sizeof dial->answer) {
        ssize_t got = recv(dial->watch.fd, dial->answer + dial->answer_size,
                           sizeof dial->answer - dial->answer_size, MSG_DONTWAIT);
        if (got < 0)
            return errno == EAGAIN ? TL_PENDING : FAIL(TL_ERR_UNREACHABLE, "%m");
        if (got == 0)
            return FAIL(TL_ERR_UNREACHABLE, "it hung up without an answer");
        dial->answer_size += (size_t)got;
    }
    struct welcome welcome;
    if (!welcome_decode(dial->answer, &welcome))
        return FAIL(TL_ERR_UNREACHABLE, "what answers there is not this version of Towline");
    if (welcome.answer == ANSWER_OTHER_AGENT)
        return FAIL(TL_ERR_STALE, "another agent answers there; load the peer's current metadata");
    if (welcome.answer == ANSWER_FULL)
        return FAIL(TL_ERR_LIMIT, "the peer has no room for another connection");
    if (welcome.answer == ANSWER_WRONG_TOKEN ||
        !token_equal(welcome.countersign, dial->session->contact.identity.countersign))
        return FAIL(TL_ERR_DENIED, "wrong token: the metadata does not match the agent there");
    return TL_OK;
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    (void)events;
    struct dial *dial = CONTAINER_OF(watch, struct dial, watch);
    struct session *session = dial->session;
    tl_status status = dial->greeted ? TL_OK : greet(dial);
    if (!status)
        status = read_answer(dial);
    if (status == TL_PENDING)
        return;
    if (!status) {
        watch_stop(&dial->watch);
        session->dials[dial->lane] = NULL;
        status = session_add_lane(session, dial->lane, dial->watch.fd);
    }
    if (status) {
        session->dials[dial->lane] = dial;
        record_failure(dial, status);
        try_next_route(dial);
        return;
    }
    timer_stop(&session->agent->progress.timers, &dial->timer);
    free(dial);
}

static void timed_out(struct timer *timer)
{
    struct dial *dial = CONTAINER_OF(timer, struct dial, timer);
    error_set(dial->greeted ? "it took the connection but did not answer in %g s"
                            : "nothing answers there",
              clock_seconds(dial->session->agent->options.stall_timeout));
    record_failure(dial, dial->greeted ? TL_ERR_STALLED : TL_ERR_UNREACHABLE);
    try_next_route(dial);
}

static tl_status connect_route(struct dial *dial)
{
    struct session *session = dial->session;
    tl_agent *agent = session->agent;
    const tl_route *route = &session->route;
    dial->greeted = false;
    dial->answer_size = 0;
    dial->watch.fd = FD_OPEN(
        socket(route->address.ss_family, route->socket_type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (dial->watch.fd < 0)
        return FAIL(errno == EAFNOSUPPORT ? TL_ERR_UNREACHABLE : TL_ERR_SYSTEM, "%m");
    if (connect(dial->watch.fd, (const struct sockaddr *)&route->address, route->address_size) &&
        errno != EINPROGRESS)
        return FAIL(TL_ERR_UNREACHABLE, "%m");
    bool is_last = dial->next_route == dial->route_count &&
                   (dial->lane || dial->next_transport == agent->options.transport_count);
    timer_start(&agent->progress.timers, &dial->timer,
                is_last ? dial->give_up_at : MIN(dial->give_up_at, clock_now() + CONNECT_TIME));
    return watch_start(agent->progress.engines, &dial->watch, EPOLLIN | EPOLLOUT);
}

static void try_next_route(struct dial *dial)
{
    struct session *session = dial->session;
    while (clock_now() < dial->give_up_at &&
           (dial->next_route < dial->route_count || find_routes(dial))) {
        session->route = dial->routes[dial->next_route++];
        tl_status status = connect_route(dial);
        if (!status)
            return;
        record_failure(dial, status);
    }
    /* Lane 0 may still hold the last confirmations of a peer that has finished and gone. */
    if (dial->lane && !session->large)
        dial_cancel(dial);
    else
        session_fail(session, dial->status, "cannot connect (%s)", session->explanation);
}

void dial_start(struct session *session, unsigned lane)
{
    const struct options *options = &session->agent->options;
    struct dial *dial = malloc(sizeof *dial);
    if (!dial) {
        session_fail(session, TL_ERR_NO_MEMORY, "out of memory for a connection");
        return;
    }
    *dial = (struct dial){.session = session,
                          .lane = lane,
                          .give_up_at = clock_after(clock_now(), options->stall_timeout),
                          .status = TL_ERR_UNREACHABLE,
                          .routes = {session->route},
                          .route_count = lane > 0,
                          .watch = {.fd = -1, .ready = socket_ready},
                          .timer.fire = timed_out};
    session->dials[lane] = dial;
    for (size_t i = 0; !lane && i < options->transports[0]; i++)
        explain(session, known_transports[i],
                options_allow(options, i) ? "`transports` prefers another"
                                          : "left out of `transports` (TOWLINE_TRANSPORTS)");
    try_next_route(dial);
}
