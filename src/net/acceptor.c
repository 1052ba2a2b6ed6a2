#include "net/acceptor.h"

#include "net/name_wait.h"
#include "net/target.h"
#include "platform/fd.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/epoll.h>

/* Past this many pending connections the oldest makes way, but not before it has had time to send
 * its hello, since many peers may start at once. The others wait in the kernel's queue. */
#define MAX_PENDING 256
#define LEAST_HANDSHAKE_TIME SECOND
#define CROWDED_RETRY (5 * MILLISECOND)
#define MAX_RECEIPTS 1024
#define HANDSHAKE_TIME (10 * SECOND)
#define FENCE_RETRY MILLISECOND
#define ACCEPTS_PER_TURN 64

struct listen_socket {
    struct watch watch;
    struct timer retry;
    struct net *net;
    const tl_transport *transport;
};

struct pending_connection {
    struct pending_connection *prev, *next;
    struct net *net;
    struct task task;
    struct watch watch;
    struct timer timer;
    struct connection *connection; /* NULL once a lane has it */
    int64_t accepted_at;
};

/* How many notifications a link had queued when it closed, for its dialler's next attempt. */
struct receipt {
    uint8_t dialler[TL_INCARNATION_SIZE];
    uint64_t attempt, queued;
};

/* Where the agent listens for one transport. */
struct listening {
    bool is_up;
    char detail[TL_MAX_MESSAGE + 1];
    size_t socket_count;
    struct listen_socket *sockets; /* followed by the bytes of the contact's address */
};

struct acceptor {
    struct listening transports[MAX_TRANSPORTS];
    struct pending_connection *pending;
    size_t pending_count;
    struct receipt receipts[MAX_RECEIPTS];
    size_t receipt_count; /* so far; the latest are kept */
};

static void end_handshake(struct pending_connection *pending)
{
    struct net *net = pending->net;
    timer_stop(&net->context->progress.timers, &pending->timer);
    watch_stop(&pending->watch);
    DL_DELETE(net->acceptor->pending, pending);
    net->acceptor->pending_count--;
    task_end(&pending->task);
}

void acceptor_keep_receipt(struct net *net, const struct hello *hello, uint64_t queued)
{
    struct acceptor *acceptor = net->acceptor;
    if (!acceptor)
        return;
    struct receipt *receipt = &acceptor->receipts[acceptor->receipt_count++ % MAX_RECEIPTS];
    *receipt = (struct receipt){.attempt = hello->attempt, .queued = queued};
    memcpy(receipt->dialler, hello->dialler, sizeof receipt->dialler);
}

static uint64_t lost_queued(const struct acceptor *acceptor, const struct hello *hello)
{
    for (size_t i = 0; hello->lost_attempt && i < MIN(acceptor->receipt_count, MAX_RECEIPTS); i++) {
        const struct receipt *receipt = &acceptor->receipts[i];
        if (receipt->attempt == hello->lost_attempt &&
            !memcmp(receipt->dialler, hello->dialler, sizeof receipt->dialler))
            return receipt->queued;
    }
    return COUNT_UNKNOWN;
}

/* TL_PENDING if the connection has to wait for the fence, or has been closed meanwhile. Drops the
 * lock. */
static tl_status admit(struct pending_connection *pending, const struct hello *hello)
{
    struct net *net = pending->net;
    struct connection *connection = pending->connection;
    /* A dialler can do without a further stream. */
    if (hello->lane && connections_count() > connections_budget())
        return TL_ERR_LIMIT;
    if (net->upgrade && hello->upgrade == net->upgrade->code &&
        connection->transport == net->upgrade->base)
        connection->transport = &net->upgrade->transport;
    tl_status status = connection->stream ? TL_OK : target_prepare(connection, hello->lane);
    if (pending->task.ended || status)
        return pending->task.ended ? TL_PENDING : status;
    enum fence fence = targets_fence(net, hello);
    if (fence == FENCE_WAIT) {
        timer_start(&net->context->progress.timers, &pending->timer, clock_now() + FENCE_RETRY);
        return TL_PENDING;
    }
    return fence == FENCE_LATE ? TL_ERR_STALE
                               : target_open(connection, hello, lost_queued(net->acceptor, hello));
}

/* Drops the lock. */
static void refuse(struct pending_connection *pending, enum answer answer)
{
    uint8_t bytes[WELCOME_SIZE];
    welcome_encode(bytes, &(struct welcome){(uint8_t)answer});
    context_unlock(pending->net->context);
    connection_send(pending->connection, bytes, sizeof bytes);
    context_lock(pending->net->context);
}

/* False if the connection has to wait. Drops the lock. */
static bool check_hello(struct pending_connection *pending)
{
    struct net *net = pending->net;
    const struct identity *identity = &net->contact.identity;
    struct hello hello;
    watch_stop(&pending->watch);
    if (!hello_decode(pending->connection->handshake, &hello)) {
        log_write(&net->context->log, LOG_DEBUG, "closed a connection that does not speak Towline");
    } else if (memcmp(hello.target, identity->incarnation, sizeof hello.target) != 0) {
        refuse(pending, ANSWER_OTHER_AGENT);
    } else if (!token_equal(hello.client_token, identity->client_token)) {
        log_write(&net->context->log, LOG_INFO, "refused '%s': wrong token", hello.name);
        refuse(pending, ANSWER_WRONG_TOKEN);
    } else {
        tl_status status = admit(pending, &hello);
        if (status < 0)
            refuse(pending, ANSWER_FULL);
        else if (!status)
            pending->connection = NULL;
        return status != TL_PENDING;
    }
    return true;
}

static bool run_handshake(struct task *task, bool brief)
{
    struct pending_connection *pending = CONTAINER_OF(task, struct pending_connection, task);

    context_unlock(pending->net->context);
    tl_status status = connection_receive(pending->connection, HELLO_SIZE);
    context_lock(pending->net->context);
    if (task->ended)
        return true;
    if (status == TL_ERR_DENIED)
        log_write(&pending->net->context->log, LOG_INFO, "refused a connection: %s",
                  tl_last_error());
    bool is_over = status ? status < 0 || clock_now() >= pending->accepted_at + HANDSHAKE_TIME
                          : check_hello(pending);
    if (is_over && !task->ended)
        end_handshake(pending);
    return true;
}

static void destroy_pending(struct task *task)
{
    struct pending_connection *pending = CONTAINER_OF(task, struct pending_connection, task);
    connection_close(pending->connection);
    free(pending);
}

static void pending_ready(struct watch *watch, uint32_t events)
{
    struct pending_connection *pending = CONTAINER_OF(watch, struct pending_connection, watch);
    task_wake(&pending->task);
}

static void pending_timer_fired(struct timer *timer)
{
    pending_ready(&CONTAINER_OF(timer, struct pending_connection, timer)->watch, 0);
}

static void start_handshake(const struct listen_socket *listener, int socket)
{
    static const struct task_ops ops = {run_handshake, NULL, destroy_pending};
    struct net *net = listener->net;
    struct acceptor *acceptor = net->acceptor;
    struct connection *connection = connection_new(net, listener->transport, socket, false);
    struct pending_connection *pending = connection ? malloc(sizeof *pending) : NULL;
    if (!pending) {
        connection_close(connection);
        return;
    }
    if (acceptor->pending_count == MAX_PENDING)
        end_handshake(acceptor->pending);
    *pending = (struct pending_connection){
        .net = net,
        .task = {.ops = &ops, .is_event_driven = true, .loop = net->context->progress.loops},
        .watch = {.fd = socket, .ready = pending_ready},
        .timer.fire = pending_timer_fired,
        .connection = connection,
        .accepted_at = clock_now()};
    DL_APPEND(acceptor->pending, pending);
    acceptor->pending_count++;
    timer_start(&net->context->progress.timers, &pending->timer,
                pending->accepted_at + HANDSHAKE_TIME);
    if (watch_start(net->context->progress.loops, &pending->watch, EPOLLIN | EPOLLOUT))
        end_handshake(pending);
}

static bool is_crowded(const struct acceptor *acceptor)
{
    return acceptor->pending_count == MAX_PENDING &&
           clock_now() - acceptor->pending->accepted_at < LEAST_HANDSHAKE_TIME;
}

/* Some streams arrive as one more descriptor. If sockets took all descriptors, no such stream could
 * ever start. */
static int accept_one(const struct listen_socket *listener)
{
    bool needs_spare = listener->transport->pass;
    int spare = needs_spare ? FD_OPEN(fcntl(listener->watch.fd, F_DUPFD_CLOEXEC, 0)) : -1;
    int socket = FD_OPEN(accept4(listener->watch.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    fd_close(&spare);
    return socket;
}

/* Without a free descriptor, accept() fails before it looks. */
static bool has_backlog(const struct listen_socket *listener)
{
    return poll(&(struct pollfd){.fd = listener->watch.fd, .events = POLLIN}, 1, 0) != 0;
}

/* No new event comes for connections that are left waiting, so a timer comes back for them. */
static void accept_some(struct listen_socket *listener)
{
    int64_t pause = 0;
    for (int turn = 0; turn < ACCEPTS_PER_TURN && !pause; turn++) {
        if (is_crowded(listener->net->acceptor)) {
            pause = CROWDED_RETRY;
            break;
        }
        int socket = accept_one(listener);
        if (socket >= 0) {
            start_handshake(listener, socket);
            /* Far past the budget, connections are accepted no faster than idle links can be shed.
             */
            pause = 2 * connections_count() > 3 * connections_budget() ? DESCRIPTOR_RETRY : 0;
        } else if (errno == EAGAIN) {
            return;
        } else if (errno != ECONNABORTED) {
            pause = DESCRIPTOR_RETRY;
            if (!has_backlog(listener))
                return;
            lanes_shed(listener->net, true);
        }
    }
    timer_start(&listener->net->context->progress.timers, &listener->retry, clock_now() + pause);
}

static void listener_ready(struct watch *watch, uint32_t events)
{
    struct listen_socket *listener = CONTAINER_OF(watch, struct listen_socket, watch);
    if (!listener->retry.running)
        accept_some(listener);
}

static void listener_retry(struct timer *timer)
{
    accept_some(CONTAINER_OF(timer, struct listen_socket, retry));
}

/* Drops the lock. */
static tl_status bind_sockets(struct net *net, const tl_transport *transport, tl_listener *bound)
{
    context_unlock(net->context);
    tl_status status;
    struct name_wait wait = {net->context};
    do {
        status = transport->listen(&net->site, bound);
    } while (name_wait_goes_on(&wait, &status));
    context_lock(net->context);
    if (!status && bound->left_out)
        log_write(
            &net->context->log, LOG_WARN,
            "%s: peers are offered %d addresses, and not the other %zu; choose among them with "
            "`interfaces` (TOWLINE_INTERFACES)",
            transport->name, TL_MAX_ROUTES, bound->left_out);
    return status;
}

/* Takes the sockets out of `bound`; after a failure, some remain there. */
static tl_status watch_sockets(struct net *net, size_t index, tl_listener *bound)
{
    struct listening *listening = &net->acceptor->transports[index];
    listening->sockets =
        malloc(bound->socket_count * sizeof *listening->sockets + bound->address_size);
    if (!listening->sockets)
        return FAIL_NO_MEMORY("an agent");
    net->contact.addresses[index].size = bound->address_size;
    net->contact.addresses[index].bytes =
        memcpy(listening->sockets + bound->socket_count, bound->address, bound->address_size);
    tl_status status = TL_OK;
    while (bound->socket_count && !status) {
        struct listen_socket *listener = &listening->sockets[listening->socket_count++];
        *listener = (struct listen_socket){
            .watch = {.fd = bound->sockets[--bound->socket_count], .ready = listener_ready},
            .retry.fire = listener_retry,
            .net = net,
            .transport = known_transports[index]};
        status = watch_start(net->context->progress.loops, &listener->watch, EPOLLIN);
    }
    return status;
}

/* Drops the lock. */
static tl_status listen_on(struct net *net, size_t index)
{
    struct listening *listening = &net->acceptor->transports[index];
    tl_listener *bound = calloc(1, sizeof *bound);
    if (!bound)
        return FAIL_NO_MEMORY("an agent");
    tl_status status = bind_sockets(net, known_transports[index], bound);
    listening->is_up = !status;
    status = status ?: watch_sockets(net, index, bound);
    snprintf(listening->detail, sizeof listening->detail, "%s",
             status ? tl_last_error() : bound->description);
    while (bound->socket_count)
        fd_close(&bound->sockets[--bound->socket_count]);
    free(bound);
    return status ? FAIL(status, "%s: %s", known_transports[index]->name, tl_last_error()) : TL_OK;
}

tl_status acceptor_start(struct net *net)
{
    net->acceptor = calloc(1, sizeof *net->acceptor);
    if (!net->acceptor)
        return FAIL_NO_MEMORY("an agent");
    const struct options *options = &net->context->options;
    bool listening = false;
    for (size_t i = 0; i < options->transport_count; i++) {
        tl_status status = listen_on(net, options->transports[i]);
        if (status && (status != TL_ERR_UNSUPPORTED || options->transports_chosen))
            return status;
        if (status)
            log_write(&net->context->log, LOG_WARN, "going without %s", tl_last_error());
        listening |= !status;
    }
    return listening ? TL_OK : TL_ERR_UNSUPPORTED;
}

void acceptor_stop(struct net *net)
{
    struct acceptor *acceptor = net->acceptor;
    if (!acceptor)
        return;
    struct pending_connection *pending, *next;
    DL_FOREACH_SAFE (acceptor->pending, pending, next)
        end_handshake(pending);
    for (size_t i = 0; i < MAX_TRANSPORTS; i++) {
        struct listening *listening = &acceptor->transports[i];
        for (size_t j = 0; j < listening->socket_count; j++) {
            timer_stop(&net->context->progress.timers, &listening->sockets[j].retry);
            watch_stop(&listening->sockets[j].watch);
        }
        net->contact.addresses[i].size = 0;
    }
    net->acceptor = NULL;
    context_unlock(net->context);
    for (size_t i = 0; i < MAX_TRANSPORTS; i++) {
        struct listening *listening = &acceptor->transports[i];
        if (listening->is_up && known_transports[i]->unlisten)
            known_transports[i]->unlisten(&net->site);
        while (listening->socket_count)
            fd_close(&listening->sockets[--listening->socket_count].watch.fd);
        free(listening->sockets);
    }
    free(acceptor);
    context_lock(net->context);
}

void acceptor_describe(const struct net *net, size_t index, tl_transport_info *info)
{
    info->name = known_transports[index]->name;
    info->listening = net->acceptor->transports[index].is_up;
    snprintf(info->detail, sizeof info->detail, "%s",
             options_allow(&net->context->options, index)
                 ? net->acceptor->transports[index].detail
                 : "left out of `transports` (TOWLINE_TRANSPORTS)");
}
