#include "net/dial.h"

#include "net/initiator.h"
#include "platform/address.h"
#include "platform/fd.h"
#include "platform/text.h"
#include "transfer/counters.h"

#include <errno.h>
#include <sys/epoll.h>

/* The time for a route that has others behind it: enough for two lost SYNs. */
#define CONNECT_TIME (3500 * MILLISECOND)

/* A dial can be cancelled whenever it has dropped the lock, and its session freed. So each function
 * that drops it looks at `task.ended` before it uses the session again. */
struct dial {
    struct task task;
    struct net *net;
    struct context *context;
    struct session *session;
    struct contact contact; /* a copy, to read without the lock */
    unsigned lane;
    int64_t give_up_at;
    tl_status status; /* the most telling failure so far */

    size_t next_transport; /* in the order of preference */
    tl_route routes[TL_MAX_ROUTES];
    size_t route_count, next_route;
    bool resumes;
    unsigned paths[MAX_PATHS]; /* then, of each route */
    const tl_transport *first_tried;

    struct connection *connection; /* NULL between routes */
    struct watch watch;
    struct timer timer;
    bool has_sent_hello;
    uint8_t upgrade; /* what the hello asks for */
};

static void hang_up(struct dial *dial)
{
    watch_stop(&dial->watch);
    connection_close(dial->connection);
    dial->connection = NULL;
}

void dial_cancel(struct dial *dial)
{
    timer_stop(&dial->context->progress.timers, &dial->timer);
    watch_stop(&dial->watch);
    dial->session->dials[dial->lane] = NULL;
    task_end(&dial->task);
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
    /* A further lane is tried again and again, and costs only speed. */
    if (dial->lane)
        log_write(&dial->context->log, LOG_INFO, "going without a stream to '%s' at %s",
                  dial->contact.name, tl_last_error());
    else
        explain(dial->session, dial->session->transport, tl_last_error());
    if (dial->resumes)
        path_failed(&dial->session->paths.at[dial->paths[dial->next_route - 1]]);
    if (dial->status == TL_ERR_UNREACHABLE)
        dial->status = status;
}

/* Lists the routes of a transport, or says why it has none. Drops the lock. */
static tl_status find_routes(struct dial *dial, size_t index)
{
    struct context *context = dial->context;
    const struct contact *contact = &dial->contact;
    const tl_transport *transport = known_transports[index];
    tl_remote remote = {.incarnation = contact->identity.incarnation,
                        .distance = place_distance(dial->net->contact.place, contact->place),
                        .address = contact->addresses[index].bytes,
                        .address_size = contact->addresses[index].size};
    if (!remote.address_size)
        return FAIL(TL_ERR_UNREACHABLE, "the peer does not offer it");
    bool leaves_host = transport->encrypt;
    if (leaves_host && contact->encrypts != context->options.encrypt) {
        dial->status = TL_ERR_DENIED;
        return FAIL(
            TL_ERR_DENIED, "`encrypt` (TOWLINE_ENCRYPT) is on %s; it must be the same at both",
            context->options.encrypt ? "here, and off at the peer" : "at the peer, and off here");
    }
    context_unlock(context);
    tl_status status =
        transport->find_routes(&dial->net->site, &remote, dial->routes, &dial->route_count);
    context_lock(context);
    return status;
}

static void wake_at(struct dial *dial, int64_t when)
{
    timer_start(&dial->context->progress.timers, &dial->timer, when);
}

/* Lane 0 has no way around a shortage of descriptors, so it waits one out. */
static bool waits_for_descriptor(struct dial *dial, tl_status status)
{
    bool is_shortage = status == TL_ERR_SYSTEM && (fd_is_shortage(errno) || errno == ETOOMANYREFS);
    if (!is_shortage || dial->lane || clock_now() >= dial->give_up_at)
        return false;
    lanes_shed(dial->net, true);
    wake_at(dial, clock_now() + DESCRIPTOR_RETRY);
    return true;
}

/* False if the dial is to wait, or was cancelled. Drops the lock. */
static bool take_next_transport(struct dial *dial)
{
    size_t index = dial->context->options.transports[dial->next_transport];
    dial->next_route = 0;
    tl_status status = find_routes(dial, index);
    if (status)
        dial->route_count = 0;
    if (dial->task.ended || waits_for_descriptor(dial, status))
        return false;
    dial->next_transport++;
    dial->session->transport = known_transports[index];
    if (status)
        explain(dial->session, known_transports[index], tl_last_error());
    return true;
}

static tl_status connect_route(struct dial *dial, const tl_route *route)
{
    struct session *session = dial->session;
    struct context *context = dial->context;
    struct upgrade *upgrade = dial->net->upgrade;
    bool is_upgraded = net_is_upgrade(dial->net, session->transport);
    const tl_transport *transport = is_upgraded ? upgrade->base : session->transport;
    bool asks = dial->lane
                    ? is_upgraded
                    : upgrade && transport == upgrade->base && upgrade->suits(upgrade, session);
    dial->upgrade = asks ? upgrade->code : 0;
    if (!dial->lane)
        session->transport = transport;
    dial->first_tried = dial->first_tried ?: session->transport;
    int fd = FD_OPEN(
        socket(route->address.ss_family, route->socket_type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return FAIL(errno == EAFNOSUPPORT ? TL_ERR_UNREACHABLE : TL_ERR_SYSTEM, "%m");
    if (!(dial->connection = connection_new(dial->net, transport, fd, true)))
        return FAIL_NO_MEMORY("a connection");
    dial->has_sent_hello = false;
    dial->watch.fd = fd;
    /* Where that is not allowed, the kernel's own choice still leads there. */
    if (route->needs_binding)
        setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, route->interface, sizeof route->interface);
    if (connect(fd, (const struct sockaddr *)&route->address, route->address_size) &&
        errno != EINPROGRESS)
        return FAIL(TL_ERR_UNREACHABLE, "%m");
    bool is_last = dial->next_route == dial->route_count &&
                   dial->next_transport == context->options.transport_count &&
                   !(dial->lane && session->paths.count > 1);
    /* Silent routes must leave time for the one that works. */
    int64_t now = clock_now();
    int64_t share = (dial->give_up_at - now) / (int64_t)(dial->route_count - dial->next_route + 1);
    wake_at(dial, is_last ? dial->give_up_at : now + MIN(share, CONNECT_TIME));
    return watch_start(context->progress.loops, &dial->watch, EPOLLIN | EPOLLOUT);
}

static void encode_hello(const struct dial *dial, uint8_t bytes[HELLO_SIZE])
{
    const struct session *session = dial->session;
    const struct contact *ours = &dial->net->contact;
    struct hello hello = {
        .attempt = session->attempt,
        .lost_attempt = session->unacknowledged.notifications ? session->unacknowledged.attempt : 0,
        .lane = (uint8_t)dial->lane,
        .upgrade = dial->upgrade};
    memcpy(hello.target, dial->contact.identity.incarnation, sizeof hello.target);
    memcpy(hello.client_token, dial->contact.identity.client_token, sizeof hello.client_token);
    memcpy(hello.dialler, session->is_own ? dial->net->alias : ours->identity.incarnation,
           sizeof hello.dialler);
    memcpy(hello.name, ours->name, sizeof hello.name);
    hello_encode(bytes, &hello);
}

static tl_status check_welcome(const struct dial *dial, struct welcome *welcome)
{
    if (!welcome_decode(dial->connection->handshake, welcome))
        return FAIL(TL_ERR_UNREACHABLE, "what answers there is not this version of Towline");
    if (welcome->answer == ANSWER_OTHER_AGENT)
        return FAIL(TL_ERR_STALE, "another agent answers there; load the peer's current metadata");
    if (welcome->answer == ANSWER_FULL)
        return FAIL(TL_ERR_LIMIT, "the peer has no room for another connection");
    if (welcome->answer == ANSWER_WRONG_TOKEN ||
        !token_equal(welcome->server_token, dial->contact.identity.server_token))
        return FAIL(TL_ERR_DENIED, "wrong token: the metadata does not match the agent there");
    if (welcome->is_upgraded ? !dial->upgrade : dial->upgrade && dial->lane)
        return FAIL(TL_ERR_PROTOCOL, "it chose a transport that was not asked for");
    return TL_OK;
}

/* Takes the handshake as far as it will go, up to a prepared connection. Drops the lock. */
static tl_status shake_hands(struct dial *dial, struct welcome *welcome)
{
    struct connection *connection = dial->connection;
    uint8_t hello[HELLO_SIZE];
    encode_hello(dial, hello);
    context_unlock(dial->context);
    tl_status status =
        dial->has_sent_hello ? TL_OK : connection_send(connection, hello, sizeof hello);
    dial->has_sent_hello = !status;
    if (!status)
        status = connection_receive(connection, WELCOME_SIZE) ?: check_welcome(dial, welcome);
    context_lock(dial->context);
    if (dial->task.ended)
        return TL_PENDING;
    if (!status && welcome->is_upgraded)
        connection->transport = &dial->net->upgrade->transport;
    if (status != TL_PENDING)
        return status ?: initiator_prepare(connection, dial->lane);
    /* Someone is there. A frozen peer would be just as silent on any other route. */
    if (connection->is_connected)
        wake_at(dial, dial->give_up_at);
    if (clock_now() < dial->timer.when)
        return TL_PENDING;
    if (!connection->is_connected)
        return FAIL(TL_ERR_UNREACHABLE, "nothing answers there");
    return FAIL(TL_ERR_STALLED,
                "it took the connection but did not answer in %g s; it may be frozen, or out of "
                "descriptors",
                clock_seconds(dial->context->options.stall_timeout));
}

/* On success the dial has ended. */
static tl_status open_lane(struct dial *dial, const struct welcome *welcome)
{
    struct session *session = dial->session;
    if (dial->resumes)
        session->paths.home = dial->paths[dial->next_route - 1];
    else if (!dial->lane)
        paths_choose(&session->paths, dial->routes, dial->route_count, dial->next_route - 1);
    watch_stop(&dial->watch);
    tl_status status = session_add_lane(session, dial->connection);
    if (status)
        return status;
    if (dial->first_tried != session->transport)
        count_fallback(dial->net->dispatcher, session->contact.name, FALLBACK_TRANSPORT);
    session->transport = dial->connection->transport;
    dial->connection = NULL;
    dial_cancel(dial);
    if (dial->resumes && !session_resolve_unacknowledged(session, welcome->lost_queued))
        session_fail(session, TL_ERR_DISCONNECTED, "%s", session->explanation);
    else if (!dial->lane)
        session_connected(session);
    return TL_OK;
}

/* False if the dial is to wait, or has ended. Drops the lock. */
static bool try_route(struct dial *dial)
{
    struct welcome welcome = {0};
    tl_status status =
        dial->connection ? TL_OK : connect_route(dial, &dial->routes[dial->next_route++]);
    if (!status)
        status = shake_hands(dial, &welcome);
    if (!status && !dial->task.ended)
        status = open_lane(dial, &welcome);
    if (dial->task.ended || status == TL_PENDING)
        return false;
    bool waits = waits_for_descriptor(dial, status);
    hang_up(dial);
    if (waits)
        dial->next_route--;
    else
        record_failure(dial, status);
    return !waits;
}

static void give_up(struct dial *dial)
{
    struct session *session = dial->session;
    dial_cancel(dial);
    if (dial->lane)
        session_dial_failed(session, dial->lane, dial->status);
    else
        session_fail(session, dial->status, "cannot connect (%s)", session->explanation);
}

static bool run(struct task *task, bool brief)
{
    struct dial *dial = CONTAINER_OF(task, struct dial, task);

    /* One try is made however late it is, so that there is a cause to report. */
    for (bool goes_on = true, has_failed = false; goes_on && !task->ended;) {
        bool has_time = !has_failed || clock_now() < dial->give_up_at;
        if (dial->connection || (has_time && dial->next_route < dial->route_count))
            goes_on = has_failed = try_route(dial);
        else if (has_time && dial->next_transport < dial->context->options.transport_count)
            goes_on = take_next_transport(dial);
        else
            give_up(dial);
    }
    return true;
}

static void destroy(struct task *task)
{
    struct dial *dial = CONTAINER_OF(task, struct dial, task);
    hang_up(dial);
    free(dial);
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    struct dial *dial = CONTAINER_OF(watch, struct dial, watch);
    task_wake(&dial->task);
}

static void timer_fired(struct timer *timer)
{
    socket_ready(&CONTAINER_OF(timer, struct dial, timer)->watch, 0);
}

/* Makes a dial that has no routes yet. NULL without memory. */
static struct dial *dial_new(struct session *session, unsigned lane)
{
    static const struct task_ops ops = {run, NULL, destroy};
    struct context *context = session->context;
    struct dial *dial = malloc(sizeof *dial);
    if (!dial) {
        if (!lane)
            session_fail(session, TL_ERR_NO_MEMORY, "out of memory for a connection");
        return NULL;
    }
    *dial = (struct dial){
        .task = {.ops = &ops, .is_event_driven = true, .loop = context->progress.loops},
        .net = session->net,
        .context = context,
        .session = session,
        .contact = session->contact,
        .lane = lane,
        .give_up_at = clock_after(clock_now(), context->options.stall_timeout),
        .status = TL_ERR_UNREACHABLE,
        .next_transport = context->options.transport_count,
        .watch.ready = socket_ready,
        .timer.fire = timer_fired};
    session->dials[lane] = dial;
    session->lane_count = MAX(session->lane_count, lane + 1);
    socket_ready(&dial->watch, 0);
    return dial;
}

void dial_start(struct session *session, unsigned lane)
{
    const struct options *options = &session->context->options;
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
}
