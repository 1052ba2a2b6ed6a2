#include "core/acceptor.h"

#include "core/inlet.h"
#include "platform/fd.h"

#include <errno.h>
#include <fcntl.h>
#include <poll.h>
#include <stdio.h>
#include <sys/epoll.h>

/* Past it, the oldest makes way, but not before it has had time to greet: a crowd may be peers that
 * all start at once. The others wait in the kernel's queue. */
#define MAX_STRANGERS 256
#define LEAST_GREETING_TIME SECOND
#define CROWDED_RETRY (5 * MILLISECOND)
#define MAX_RECEIPTS 1024
#define GREETING_TIME (10 * SECOND)
#define FENCE_RETRY MILLISECOND
#define ACCEPTS_PER_TURN 64

struct door {
    struct watch watch;
    struct timer retry;
    tl_agent *agent;
    const tl_transport *transport;
};

struct stranger {
    struct stranger *prev, *next;
    tl_agent *agent;
    struct task task;
    struct watch watch;
    struct timer timer;
    struct connection *connection; /* NULL once a lane has it */
    int64_t met_at;
    bool is_due;
};

/* How many notifications a link had queued when it closed, for its dialler's next attempt. */
struct receipt {
    uint8_t dialler[TL_INCARNATION_SIZE];
    uint64_t attempt, notes_queued;
};

struct acceptor {
    struct {
        bool listening;
        char detail[TL_MAX_MESSAGE + 1];
    } transports[MAX_TRANSPORTS];
    struct door doors[MAX_TRANSPORTS * TL_MAX_ROUTES];
    size_t door_count;
    struct stranger *strangers;
    size_t stranger_count;
    struct receipt receipts[MAX_RECEIPTS];
    size_t receipt_count; /* so far; the latest are kept */
};

static void dismiss(struct stranger *stranger)
{
    tl_agent *agent = stranger->agent;
    timer_stop(&agent->progress.timers, &stranger->timer);
    watch_stop(&stranger->watch);
    DL_DELETE(agent->acceptor->strangers, stranger);
    agent->acceptor->stranger_count--;
    task_end(&stranger->task);
}

void acceptor_keep_receipt(tl_agent *agent, const struct hello *hello, uint64_t notes_queued)
{
    struct acceptor *acceptor = agent->acceptor;
    if (!acceptor)
        return;
    struct receipt *receipt = &acceptor->receipts[acceptor->receipt_count++ % MAX_RECEIPTS];
    *receipt = (struct receipt){.attempt = hello->attempt, .notes_queued = notes_queued};
    memcpy(receipt->dialler, hello->dialler, sizeof receipt->dialler);
}

static uint64_t lost_notes_queued(const struct acceptor *acceptor, const struct hello *hello)
{
    for (size_t i = 0; hello->lost_attempt && i < MIN(acceptor->receipt_count, MAX_RECEIPTS); i++) {
        const struct receipt *receipt = &acceptor->receipts[i];
        if (receipt->attempt == hello->lost_attempt &&
            !memcmp(receipt->dialler, hello->dialler, sizeof receipt->dialler))
            return receipt->notes_queued;
    }
    return NOTES_UNKNOWN;
}

/* TL_PENDING if it has to wait for the fence, or has been dismissed meanwhile. Drops the lock. */
static tl_status admit(struct stranger *stranger, const struct hello *hello)
{
    tl_agent *agent = stranger->agent;
    struct connection *connection = stranger->connection;
    /* A dialler can do without a further stream. */
    if (hello->lane && connections_count() > connections_budget())
        return TL_ERR_LIMIT;
    tl_status status = connection->stream ? TL_OK : inlet_prepare(connection, hello->lane);
    if (stranger->task.ended || status)
        return stranger->task.ended ? TL_PENDING : status;
    enum fence fence = inlets_fence(agent, hello);
    if (fence == FENCE_WAIT) {
        timer_start(&agent->progress.timers, &stranger->timer, clock_now() + FENCE_RETRY);
        return TL_PENDING;
    }
    return fence == FENCE_LATE
               ? TL_ERR_STALE
               : inlet_open(connection, hello, lost_notes_queued(agent->acceptor, hello));
}

/* Drops the lock. */
static void turn_away(struct stranger *stranger, enum answer answer)
{
    uint8_t bytes[WELCOME_SIZE];
    welcome_encode(bytes, &(struct welcome){(uint8_t)answer});
    agent_unlock(stranger->agent);
    connection_send(stranger->connection, bytes, sizeof bytes);
    agent_lock(stranger->agent);
}

/* False if the stranger has to wait. Drops the lock. */
static bool judge(struct stranger *stranger)
{
    tl_agent *agent = stranger->agent;
    const struct identity *identity = &agent->contact.identity;
    struct hello hello;
    watch_stop(&stranger->watch);
    if (!hello_decode(stranger->connection->greeting, &hello)) {
        log_write(&agent->log, LOG_DEBUG, "closed a connection that does not speak Towline");
    } else if (memcmp(hello.target, identity->incarnation, sizeof hello.target) != 0) {
        turn_away(stranger, ANSWER_OTHER_AGENT);
    } else if (!token_equal(hello.password, identity->password)) {
        log_write(&agent->log, LOG_INFO, "refused '%s': wrong token", hello.name);
        turn_away(stranger, ANSWER_WRONG_TOKEN);
    } else {
        tl_status status = admit(stranger, &hello);
        if (status < 0)
            turn_away(stranger, ANSWER_FULL);
        else if (!status)
            stranger->connection = NULL;
        return status != TL_PENDING;
    }
    return true;
}

static bool run_handshake(struct task *task, bool brief)
{
    (void)brief;
    struct stranger *stranger = CONTAINER_OF(task, struct stranger, task);
    if (!stranger->is_due)
        return false;
    stranger->is_due = false;
    agent_unlock(stranger->agent);
    tl_status status = connection_receive(stranger->connection, HELLO_SIZE);
    agent_lock(stranger->agent);
    if (task->ended)
        return true;
    if (status == TL_ERR_DENIED)
        log_write(&stranger->agent->log, LOG_INFO, "refused a connection: %s", tl_last_error());
    bool is_over =
        status ? status < 0 || clock_now() >= stranger->met_at + GREETING_TIME : judge(stranger);
    if (is_over && !task->ended)
        dismiss(stranger);
    return true;
}

static bool rest_handshake(struct task *task)
{
    return !CONTAINER_OF(task, struct stranger, task)->is_due;
}

static void destroy_stranger(struct task *task)
{
    struct stranger *stranger = CONTAINER_OF(task, struct stranger, task);
    connection_close(stranger->connection);
    free(stranger);
}

static void stranger_ready(struct watch *watch, uint32_t events)
{
    (void)events;
    struct stranger *stranger = CONTAINER_OF(watch, struct stranger, watch);
    stranger->is_due = true;
    task_wake(&stranger->task);
}

static void stranger_timer_fired(struct timer *timer)
{
    stranger_ready(&CONTAINER_OF(timer, struct stranger, timer)->watch, 0);
}

static void meet(const struct door *door, int socket)
{
    static const struct task_ops ops = {run_handshake, rest_handshake, destroy_stranger};
    tl_agent *agent = door->agent;
    struct acceptor *acceptor = agent->acceptor;
    struct connection *connection = connection_new(agent, door->transport, socket, false);
    struct stranger *stranger = connection ? malloc(sizeof *stranger) : NULL;
    if (!stranger) {
        connection_close(connection);
        return;
    }
    if (acceptor->stranger_count == MAX_STRANGERS)
        dismiss(acceptor->strangers);
    *stranger = (struct stranger){.agent = agent,
                                  .task = {.ops = &ops, .engine = agent->progress.engines},
                                  .watch = {.fd = socket, .ready = stranger_ready},
                                  .timer.fire = stranger_timer_fired,
                                  .connection = connection,
                                  .met_at = clock_now()};
    DL_APPEND(acceptor->strangers, stranger);
    acceptor->stranger_count++;
    timer_start(&agent->progress.timers, &stranger->timer, stranger->met_at + GREETING_TIME);
    if (watch_start(agent->progress.engines, &stranger->watch, EPOLLIN | EPOLLOUT))
        dismiss(stranger);
}

static bool is_crowded(const struct acceptor *acceptor)
{
    return acceptor->stranger_count == MAX_STRANGERS &&
           clock_now() - acceptor->strangers->met_at < LEAST_GREETING_TIME;
}

/* An in-memory stream arrives as one more descriptor. If sockets took them all, none could ever
 * start. */
static int accept_one(const struct door *door)
{
    bool needs_spare = door->transport->flags & TL_TRANSPORT_IN_MEMORY;
    int spare = needs_spare ? FD_OPEN(fcntl(door->watch.fd, F_DUPFD_CLOEXEC, 0)) : -1;
    int socket = FD_OPEN(accept4(door->watch.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
    fd_close(&spare);
    return socket;
}

/* Without a free descriptor, accept() fails before it looks. */
static bool has_callers(const struct door *door)
{
    return poll(&(struct pollfd){.fd = door->watch.fd, .events = POLLIN}, 1, 0) != 0;
}

/* No new event comes for connections that are left waiting, so a timer comes back for them. */
static void accept_some(struct door *door)
{
    int64_t pause = 0;
    for (int turn = 0; turn < ACCEPTS_PER_TURN && !pause; turn++) {
        if (is_crowded(door->agent->acceptor)) {
            pause = CROWDED_RETRY;
            break;
        }
        int socket = accept_one(door);
        if (socket >= 0) {
            meet(door, socket);
            /* Far past the budget, a crowd comes in no faster than idle links can be shed. */
            pause = 2 * connections_count() > 3 * connections_budget() ? DESCRIPTOR_RETRY : 0;
        } else if (errno == EAGAIN) {
            return;
        } else if (errno != ECONNABORTED) {
            pause = DESCRIPTOR_RETRY;
            if (!has_callers(door))
                return;
            lanes_shed(door->agent, true);
        }
    }
    timer_start(&door->agent->progress.timers, &door->retry, clock_now() + pause);
}

static void door_ready(struct watch *watch, uint32_t events)
{
    (void)events;
    struct door *door = CONTAINER_OF(watch, struct door, watch);
    if (!door->retry.running)
        accept_some(door);
}

static void door_retry(struct timer *timer)
{
    accept_some(CONTAINER_OF(timer, struct door, retry));
}

static tl_status listen_on(tl_agent *agent, size_t index)
{
    struct acceptor *acceptor = agent->acceptor;
    tl_listener listener = {0};
    tl_status status = known_transports[index]->listen(&agent->site, &listener);
    acceptor->transports[index].listening = !status;
    for (size_t i = 0; i < listener.socket_count; i++) {
        struct door *door = &acceptor->doors[acceptor->door_count++];
        *door = (struct door){.watch = {.fd = listener.sockets[i], .ready = door_ready},
                              .retry.fire = door_retry,
                              .agent = agent,
                              .transport = known_transports[index]};
        if (!status)
            status = watch_start(agent->progress.engines, &door->watch, EPOLLIN);
    }
    snprintf(acceptor->transports[index].detail, sizeof acceptor->transports[index].detail, "%s",
             status ? tl_last_error() : listener.description);
    if (status)
        return FAIL(status, "%s: %s", known_transports[index]->name, tl_last_error());
    agent->contact.addresses[index].size = listener.address_size;
    memcpy(agent->contact.addresses[index].bytes, listener.address, listener.address_size);
    return TL_OK;
}

tl_status acceptor_start(tl_agent *agent)
{
    agent->acceptor = calloc(1, sizeof *agent->acceptor);
    if (!agent->acceptor)
        return FAIL_NO_MEMORY("an agent");
    const struct options *options = &agent->options;
    agent->contact.encrypts = options->encrypt;
    bool listening = false;
    for (size_t i = 0; i < options->transport_count; i++) {
        tl_status status = listen_on(agent, options->transports[i]);
        if (status && (status != TL_ERR_UNSUPPORTED || options->transports_chosen))
            return status;
        if (status)
            log_write(&agent->log, LOG_WARN, "going without %s", tl_last_error());
        listening |= !status;
    }
    return listening ? TL_OK : TL_ERR_UNSUPPORTED;
}

void acceptor_stop(tl_agent *agent)
{
    struct acceptor *acceptor = agent->acceptor;
    if (!acceptor)
        return;
    struct stranger *stranger, *next;
    DL_FOREACH_SAFE (acceptor->strangers, stranger, next)
        dismiss(stranger);
    for (size_t i = 0; i < acceptor->door_count; i++) {
        timer_stop(&agent->progress.timers, &acceptor->doors[i].retry);
        watch_stop(&acceptor->doors[i].watch);
    }
    agent->acceptor = NULL;
    agent_unlock(agent);
    for (size_t i = 0; i < MAX_TRANSPORTS; i++) {
        if (acceptor->transports[i].listening && known_transports[i]->unlisten)
            known_transports[i]->unlisten(&agent->site);
    }
    for (size_t i = 0; i < acceptor->door_count; i++)
        fd_close(&acceptor->doors[i].watch.fd);
    free(acceptor);
    agent_lock(agent);
}

static void describe(const tl_agent *agent, size_t index, tl_transport_info *info)
{
    info->name = known_transports[index]->name;
    info->listening = agent->acceptor->transports[index].listening;
    snprintf(info->detail, sizeof info->detail, "%s",
             options_allow(&agent->options, index)
                 ? agent->acceptor->transports[index].detail
                 : "left out of `transports` (TOWLINE_TRANSPORTS)");
}

tl_status tl_agent_transport(tl_agent *agent, size_t index, tl_transport_info *result,
                             size_t result_size)
{
    REQUIRE(agent && result);
    if (index >= MAX_TRANSPORTS + RDMA_LIBRARIES)
        return FAIL(TL_ERR_NOT_FOUND, "there are %d transports", MAX_TRANSPORTS + RDMA_LIBRARIES);
    tl_status status = agent_enter(agent);
    if (status)
        return status;
    tl_transport_info info = {0};
    if (index < MAX_TRANSPORTS)
        describe(agent, index, &info);
    else
        rdma_describe(agent, index - MAX_TRANSPORTS, &info);
    agent_unlock(agent);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}
