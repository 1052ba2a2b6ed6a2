/* A dial has a candidate connection on each route that it is trying.
 *
 * The first candidate to connect sends its hello, and the others follow only if that goes
 * unanswered for long, as at a proxy that accepts everything. A target closes a lane when a later
 * hello for that lane arrives. So each further hello has a higher attempt number, and only the
 * latest may win: a welcome to an earlier one shows which route to dial again, alone.
 */
#include "net/dial.h"

#include "net/initiator.h"
#include "platform/address.h"
#include "platform/fd.h"
#include "platform/stagger.h"
#include "platform/text.h"
#include "transfer/counters.h"

#include <errno.h>
#include <sys/epoll.h>

#define FEW_CANDIDATES 4 /* the most, once the process is past its budget of connections */
#define STEPS_PER_TURN 64

struct candidate {
    struct candidate *prev, *next;
    struct dial *dial;
    size_t route;
    struct connection *connection;
    struct watch watch;
    bool has_event;
    enum { CONNECTING, CONNECTED, SENDING_HELLO, AWAITING_WELCOME } stage;
    int64_t started_at, connect_time;
    uint64_t attempt; /* from SENDING_HELLO on */
    uint8_t upgrade;  /* what the hello asks for */
};

/* A dial can be cancelled whenever it has dropped the lock, and its session freed. So each function
 * that drops it looks at `task.ended` before it uses the session again. */
struct dial {
    struct task task;
    struct timer timer;
    struct net *net;
    struct context *context;
    struct session *session;
    struct contact contact; /* a copy, to read without the lock */
    unsigned lane;
    int64_t give_up_at;
    tl_status status; /* the most telling failure so far */
    bool has_failure;

    size_t next_transport; /* in the order of preference */
    tl_route *routes;
    size_t route_count, next_route, end_route;
    bool was_refused; /* on one of these routes, so the peer has probably gone */
    bool resumes;
    unsigned paths[MAX_PATHS]; /* then, of each route */
    const tl_transport *first_tried;

    struct candidate *candidates; /* in the order of their routes */
    size_t candidate_count, hello_count;
    int64_t start_at, hello_at; /* the earliest for another candidate, and for another hello */

    uint8_t address_bytes[]; /* the contact's */
};

static void hang_up(struct candidate *candidate)
{
    DL_DELETE(candidate->dial->candidates, candidate);
    candidate->dial->candidate_count--;
    watch_stop(&candidate->watch);
    connection_close(candidate->connection);
    free(candidate);
}

static void hang_up_all(struct dial *dial)
{
    struct candidate *candidate, *next;
    DL_FOREACH_SAFE (dial->candidates, candidate, next)
        hang_up(candidate);
    dial->hello_at = 0;
}

void dial_cancel(struct dial *dial)
{
    timer_stop(&dial->context->progress.timers, &dial->timer);
    struct candidate *candidate;
    DL_FOREACH (dial->candidates, candidate)
        watch_stop(&candidate->watch);
    dial->session->dials[dial->lane] = NULL;
    task_end(&dial->task);
}

/* ---- Failures ---- */

static void explain(struct session *session, const tl_transport *transport, const char *reason)
{
    text_append(session->explanation, sizeof session->explanation, "%s%s: %s",
                *session->explanation ? "; " : "", transport->name, reason);
}

/* The reason is the thread's last error. */
static void record_failure(struct dial *dial, size_t index, tl_status status)
{
    const tl_route *route = &dial->routes[index];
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
        path_failed(&dial->session->paths.at[dial->paths[index]]);
    if (dial->status == TL_ERR_UNREACHABLE)
        dial->status = status;
    dial->has_failure = true;
}

/* A route without an interface, beside one that has one, may lead to this host's own bridge. */
static void note_refusal(struct dial *dial, size_t route)
{
    dial->was_refused |= *dial->routes[route].interface || !*dial->routes->interface;
}

static void record_silence(const struct candidate *candidate)
{
    if (candidate->stage == CONNECTING)
        record_failure(candidate->dial, candidate->route,
                       FAIL(TL_ERR_UNREACHABLE, "nothing answers there"));
    else
        record_failure(candidate->dial, candidate->route,
                       FAIL(TL_ERR_STALLED,
                            "it took the connection but did not answer in %.3g s; it may be "
                            "frozen, or out of descriptors",
                            clock_seconds(clock_now() - candidate->started_at)));
}

/* Lets the next route start at once. */
static void drop(struct candidate *candidate)
{
    struct dial *dial = candidate->dial;
    if (candidate->attempt == dial->session->attempt)
        dial->hello_at = 0;
    dial->start_at = 0;
    hang_up(candidate);
}

static bool is_shortage(tl_status status)
{
    return status == TL_ERR_SYSTEM && (fd_is_shortage(errno) || errno == ETOOMANYREFS);
}

/* Lane 0 has no way around a shortage of descriptors, so it waits one out. */
static bool waits_for_descriptor(struct dial *dial, tl_status status)
{
    if (!is_shortage(status) || dial->lane || clock_now() >= dial->give_up_at)
        return false;
    lanes_shed(dial->net, true);
    dial->start_at = clock_now() + DESCRIPTOR_RETRY;
    return true;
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

/* ---- Starting candidates ---- */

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
        transport->find_routes(&dial->net->site, &remote, &dial->routes, &dial->route_count);
    context_lock(context);
    return status;
}

/* Drops the lock. */
static void take_next_transport(struct dial *dial)
{
    size_t index = dial->context->options.transports[dial->next_transport];
    free(dial->routes);
    dial->routes = NULL;
    dial->was_refused = false;
    tl_status status = find_routes(dial, index);
    dial->next_route = 0;
    dial->end_route = status ? 0 : dial->route_count;
    if (dial->task.ended || waits_for_descriptor(dial, status))
        return;
    dial->next_transport++;
    dial->session->transport = known_transports[index];
    if (status)
        explain(dial->session, known_transports[index], tl_last_error());
}

static void socket_ready(struct watch *watch, uint32_t events)
{
    struct candidate *candidate = CONTAINER_OF(watch, struct candidate, watch);
    candidate->has_event = true;
    task_wake(&candidate->dial->task);
}

/* Returns the transport that runs the handshake. */
static const tl_transport *choose_upgrade(struct candidate *candidate)
{
    struct dial *dial = candidate->dial;
    struct session *session = dial->session;
    struct upgrade *upgrade = dial->net->upgrade;
    bool is_upgraded = net_is_upgrade(dial->net, session->transport);
    const tl_transport *transport = is_upgraded ? upgrade->base : session->transport;
    bool asks = dial->lane
                    ? is_upgraded
                    : upgrade && transport == upgrade->base && upgrade->suits(upgrade, session);
    candidate->upgrade = asks ? upgrade->code : 0;
    if (!dial->lane)
        session->transport = transport;
    dial->first_tried = dial->first_tried ?: session->transport;
    return transport;
}

static tl_status connect_route(struct candidate *candidate)
{
    struct dial *dial = candidate->dial;
    const tl_route *route = &dial->routes[candidate->route];
    const tl_transport *transport = choose_upgrade(candidate);
    int fd = FD_OPEN(
        socket(route->address.ss_family, route->socket_type | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    if (fd < 0)
        return FAIL(errno == EAFNOSUPPORT ? TL_ERR_UNREACHABLE : TL_ERR_SYSTEM, "%m");
    if (!(candidate->connection = connection_new(dial->net, transport, fd, true)))
        return FAIL_NO_MEMORY("a connection");
    /* Where that is not allowed, the kernel's own choice still leads there. */
    if (route->needs_binding)
        setsockopt(fd, SOL_SOCKET, SO_BINDTODEVICE, route->interface, sizeof route->interface);
    if (!connect(fd, (const struct sockaddr *)&route->address, route->address_size))
        candidate->stage = CONNECTED;
    else if (errno != EINPROGRESS)
        return FAIL(TL_ERR_UNREACHABLE, "%m");
    candidate->watch = (struct watch){.fd = fd, .ready = socket_ready};
    return watch_start(dial->context->progress.loops, &candidate->watch, EPOLLIN | EPOLLOUT);
}

/* Closes a silent candidate so that another can start, or puts that start off. */
static void make_room(struct dial *dial)
{
    size_t spared = stagger_spared(dial->candidate_count), place = 0;
    struct candidate *oldest = dial->candidates;
    while (oldest && (place++ < spared || oldest->stage != CONNECTING))
        oldest = oldest->next;
    int64_t now = clock_now();
    if (!oldest || now < oldest->started_at + stagger_least_wait(dial->candidate_count)) {
        dial->start_at = now + DESCRIPTOR_RETRY;
        return;
    }
    record_silence(oldest);
    hang_up(oldest);
}

static void start_candidate(struct dial *dial)
{
    bool is_crowded = connections_count() >= connections_budget();
    if (dial->candidate_count >= (is_crowded ? FEW_CANDIDATES : MAX_CANDIDATES)) {
        make_room(dial);
        return;
    }
    struct candidate *candidate = malloc(sizeof *candidate);
    if (!candidate) {
        record_failure(dial, dial->next_route++, FAIL_NO_MEMORY("a connection"));
        return;
    }
    *candidate = (struct candidate){
        .dial = dial, .route = dial->next_route, .has_event = true, .started_at = clock_now()};
    DL_APPEND(dial->candidates, candidate);
    dial->candidate_count++;
    tl_status status = connect_route(candidate);
    if (!status) {
        dial->next_route++;
        dial->start_at = candidate->started_at + stagger_connect(dial->candidate_count);
        return;
    }
    bool lacks_room = is_shortage(status) && dial->candidate_count > 1;
    if (!lacks_room && !waits_for_descriptor(dial, status))
        record_failure(dial, dial->next_route++, status);
    hang_up(candidate);
    if (lacks_room)
        make_room(dial);
}

/* ---- The handshake ---- */

static void encode_hello(const struct candidate *candidate, uint8_t bytes[HELLO_SIZE])
{
    const struct dial *dial = candidate->dial;
    const struct session *session = dial->session;
    const struct contact *ours = &dial->net->contact;
    struct hello hello = {
        .attempt = candidate->attempt,
        .lost_attempt = session->unacknowledged.notifications ? session->unacknowledged.attempt : 0,
        .lane = (uint8_t)dial->lane,
        .upgrade = candidate->upgrade};
    memcpy(hello.target, dial->contact.identity.incarnation, sizeof hello.target);
    memcpy(hello.client_token, dial->contact.identity.client_token, sizeof hello.client_token);
    memcpy(hello.dialler, session->is_own ? dial->net->alias : ours->identity.incarnation,
           sizeof hello.dialler);
    memcpy(hello.name, ours->name, sizeof hello.name);
    hello_encode(bytes, &hello);
}

static tl_status check_welcome(const struct candidate *candidate, struct welcome *welcome)
{
    const struct dial *dial = candidate->dial;
    if (!welcome_decode(candidate->connection->handshake, welcome))
        return FAIL(TL_ERR_UNREACHABLE, "what answers there is not this version of Towline");
    if (welcome->answer == ANSWER_OTHER_AGENT)
        return FAIL(TL_ERR_STALE, "another agent answers there; load the peer's current metadata");
    if (welcome->answer == ANSWER_FULL)
        return FAIL(TL_ERR_LIMIT, "the peer has no room for another connection");
    if (welcome->answer == ANSWER_WRONG_TOKEN ||
        !token_equal(welcome->server_token, dial->contact.identity.server_token))
        return FAIL(TL_ERR_DENIED, "wrong token: the metadata does not match the agent there");
    if (welcome->is_upgraded ? !candidate->upgrade : candidate->upgrade && dial->lane)
        return FAIL(TL_ERR_PROTOCOL, "it chose a transport that was not asked for");
    return TL_OK;
}

static void begin_hello(struct candidate *candidate)
{
    struct dial *dial = candidate->dial;
    if (dial->hello_count++ && !dial->lane)
        dial->session->attempt = ++dial->net->last_attempt;
    candidate->attempt = dial->session->attempt;
    candidate->stage = SENDING_HELLO;
    /* Known paths and Unix sockets lead to the peer, which if frozen is as silent on any other. */
    bool reaches_peer = dial->resumes || !candidate->connection->transport->encrypt;
    /* TLS and the hello take a round trip each, and a busy target may take a while. */
    dial->hello_at = reaches_peer ? NEVER
                                  : clock_now() + 2 * stagger_connect(dial->hello_count) +
                                        MIN(4 * candidate->connect_time, SECOND);
}

/* Takes the handshake as far as it will go. Drops the lock. */
static tl_status shake_hands(struct candidate *candidate, struct welcome *welcome)
{
    struct dial *dial = candidate->dial;
    struct connection *connection = candidate->connection;
    if (candidate->stage == CONNECTING) {
        tl_status status = connection_check(connection);
        if (status < 0 && errno == ECONNREFUSED)
            note_refusal(dial, candidate->route);
        if (status)
            return status;
        candidate->stage = CONNECTED;
        candidate->connect_time = clock_now() - candidate->started_at;
    }
    if (candidate->stage == CONNECTED && clock_now() < dial->hello_at)
        return TL_PENDING;
    if (candidate->stage == CONNECTED)
        begin_hello(candidate);
    uint8_t hello[HELLO_SIZE];
    encode_hello(candidate, hello);
    bool has_sent = candidate->stage == AWAITING_WELCOME;
    context_unlock(dial->context);
    tl_status status = has_sent ? TL_OK : connection_send(connection, hello, sizeof hello);
    has_sent = !status;
    if (has_sent)
        status = connection_receive(connection, WELCOME_SIZE) ?: check_welcome(candidate, welcome);
    context_lock(dial->context);
    if (has_sent)
        candidate->stage = AWAITING_WELCOME;
    if (status < 0)
        note_refusal(dial, candidate->route);
    return status;
}

/* On success the dial has ended. Drops the lock. */
static tl_status open_lane(struct candidate *winner, const struct welcome *welcome)
{
    struct dial *dial = winner->dial;
    struct session *session = dial->session;
    if (welcome->is_upgraded)
        winner->connection->transport = &dial->net->upgrade->transport;
    tl_status status = initiator_prepare(winner->connection, dial->lane);
    if (status || dial->task.ended)
        return status;
    if (dial->resumes)
        session->paths.home = dial->paths[winner->route];
    else if (!dial->lane)
        paths_choose(&session->paths, dial->routes, dial->route_count, winner->route);
    watch_stop(&winner->watch);
    if ((status = session_add_lane(session, winner->connection)))
        return status;
    for (struct candidate *loser = dial->candidates; loser != winner; loser = loser->next)
        record_silence(loser);
    if (dial->first_tried != session->transport)
        count_fallback(dial->net->dispatcher, session->contact.name, FALLBACK_TRANSPORT);
    session->transport = winner->connection->transport;
    winner->connection = NULL;
    dial_cancel(dial);
    if (dial->resumes && !session_resolve_unacknowledged(session, welcome->lost_queued))
        session_fail(session, TL_ERR_DISCONNECTED, "%s", session->explanation);
    else if (!dial->lane)
        session_connected(session);
    return TL_OK;
}

/* ---- The task ---- */

/* A silent address is waited for to the end, unless something else is left to do. */
static int64_t deadline_of(const struct candidate *candidate)
{
    const struct dial *dial = candidate->dial;
    const struct options *options = &dial->context->options;
    bool is_last_hope = dial->next_transport == options->transport_count && !dial->was_refused &&
                        !(dial->lane && dial->session->paths.count > 1);
    if (is_last_hope || candidate->stage != CONNECTING)
        return dial->give_up_at;
    return MIN(dial->give_up_at,
               candidate->started_at + MIN(CONNECT_TIME, options->stall_timeout / 2));
}

static int64_t due_time(const struct candidate *candidate)
{
    if (candidate->has_event)
        return 0;
    return MIN(deadline_of(candidate),
               candidate->stage == CONNECTED ? candidate->dial->hello_at : NEVER);
}

/* Drops the lock. */
static void advance(struct candidate *candidate)
{
    struct dial *dial = candidate->dial;
    size_t route = candidate->route;
    struct welcome welcome = {0};
    candidate->has_event = false;
    tl_status status = shake_hands(candidate, &welcome);
    if (dial->task.ended)
        return;
    if (!status && candidate->attempt != dial->session->attempt) {
        hang_up_all(dial);
        dial->start_at = 0;
        dial->next_route = route;
        dial->end_route = route + 1;
        return;
    }
    status = status ?: open_lane(candidate, &welcome);
    if (dial->task.ended || (status == TL_PENDING && clock_now() < deadline_of(candidate)))
        return;
    if (waits_for_descriptor(dial, status)) {
        hang_up_all(dial);
        dial->next_route = route;
        return;
    }
    if (status == TL_PENDING)
        record_silence(candidate);
    else
        record_failure(dial, route, status);
    drop(candidate);
}

/* Does one thing that is due and returns 0, or returns when the next will be. Drops the lock. */
static int64_t step(struct dial *dial)
{
    int64_t now = clock_now(), wake_at = NEVER;
    struct candidate *candidate;
    DL_FOREACH (dial->candidates, candidate) {
        if ((wake_at = MIN(wake_at, due_time(candidate))) <= now) {
            advance(candidate);
            return 0;
        }
    }
    /* One try is made however late it is, so that there is a cause to report. */
    bool has_time = now < dial->give_up_at || !dial->has_failure;
    bool has_route = dial->next_route < dial->end_route;
    if (dial->candidates && !(has_time && has_route))
        return wake_at;
    int64_t start_at = MAX(dial->start_at, dial->hello_at);
    if (has_time && now < start_at)
        return MIN(wake_at, start_at);
    if (has_time && has_route)
        start_candidate(dial);
    else if (has_time && dial->next_transport < dial->context->options.transport_count)
        take_next_transport(dial);
    else
        give_up(dial);
    return 0;
}

static bool run(struct task *task, bool brief)
{
    struct dial *dial = CONTAINER_OF(task, struct dial, task);
    int64_t wake_at = 0;
    for (int steps = 0; steps < STEPS_PER_TURN && !wake_at && !task->ended; steps++)
        wake_at = step(dial);
    if (!task->ended)
        timer_start(&dial->context->progress.timers, &dial->timer, wake_at ?: clock_now());
    return true;
}

static void destroy(struct task *task)
{
    struct dial *dial = CONTAINER_OF(task, struct dial, task);
    hang_up_all(dial);
    free(dial->routes);
    free(dial);
}

static void timer_fired(struct timer *timer)
{
    task_wake(&CONTAINER_OF(timer, struct dial, timer)->task);
}

/* Makes a dial for those of the session's paths, or with none, for its contact. NULL without
 * memory. */
static struct dial *dial_new(struct session *session, unsigned lane, const unsigned *paths,
                             size_t count)
{
    static const struct task_ops ops = {run, NULL, destroy};
    struct context *context = session->context;
    tl_route *routes = count ? malloc(count * sizeof *routes) : NULL;
    struct dial *dial =
        routes || !count ? malloc(sizeof *dial + contact_address_bytes(&session->contact)) : NULL;
    if (!dial) {
        free(routes);
        if (!lane)
            session_fail(session, TL_ERR_NO_MEMORY, "out of memory for a connection");
        return NULL;
    }
    *dial = (struct dial){
        .task = {.ops = &ops, .is_event_driven = true, .loop = context->progress.loops},
        .timer.fire = timer_fired,
        .net = session->net,
        .context = context,
        .session = session,
        .contact = session->contact,
        .lane = lane,
        .give_up_at = clock_after(clock_now(), context->options.stall_timeout),
        .status = TL_ERR_UNREACHABLE,
        .next_transport = count ? context->options.transport_count : 0,
        .routes = routes,
        .route_count = count,
        .end_route = count};
    contact_keep_addresses(&dial->contact, dial->address_bytes);
    for (size_t i = 0; i < count; i++) {
        dial->paths[i] = paths[i];
        routes[i] = session->paths.at[paths[i]].route;
    }
    session->dials[lane] = dial;
    session->lane_count = MAX(session->lane_count, lane + 1);
    task_wake(&dial->task);
    return dial;
}

void dial_start(struct session *session, unsigned lane)
{
    const struct options *options = &session->context->options;
    if (lane) {
        dial_new(session, lane, &(unsigned){path_of_lane(&session->paths, lane)}, 1);
        return;
    }
    if (!dial_new(session, 0, NULL, 0))
        return;
    for (size_t i = 0; i < options->transports[0]; i++)
        explain(session, known_transports[i],
                options_allow(options, i) ? "`transports` prefers another"
                                          : "left out of `transports` (TOWLINE_TRANSPORTS)");
}

void dial_resume(struct session *session, const unsigned *paths, size_t count)
{
    struct dial *dial = dial_new(session, 0, paths, count);
    if (!dial)
        return;
    dial->resumes = true;
    dial->status = TL_ERR_DISCONNECTED;
}
