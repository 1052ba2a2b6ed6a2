#include "core/acceptor.h"

#include "core/inlet.h"
#include "platform/fd.h"

#include <errno.h>
#include <stdio.h>
#include <sys/epoll.h>

#define MAX_STRANGERS 256 /* past it, the oldest makes way */
#define GREETING_TIME (10 * SECOND)
#define FENCE_RETRY MILLISECOND
#define ACCEPTS_PER_TURN 64
#define ACCEPT_RETRY (50 * MILLISECOND)

struct door {
    struct watch watch;
    struct timer retry;
    tl_agent *agent;
    const tl_transport *transport;
};

struct stranger {
    struct stranger *prev, *next;
    const struct door *door;
    struct watch watch;
    struct timer timer;
    uint8_t greeting[HELLO_SIZE];
    size_t greeting_size;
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
};

static void dismiss(struct stranger *stranger)
{
    tl_agent *agent = stranger->door->agent;
    timer_stop(&agent->progress.timers, &stranger->timer);
    watch_stop(&stranger->watch);
    fd_close(&stranger->watch.fd);
    DL_DELETE(agent->acceptor->strangers, stranger);
    agent->acceptor->stranger_count--;
    free(stranger);
}

static void answer(int socket, enum answer answer, const struct identity *identity)
{
    struct welcome welcome = {.answer = (uint8_t)answer};
    if (answer == ANSWER_WELCOME)
        memcpy(welcome.countersign, identity->countersign, sizeof welcome.countersign);
    uint8_t bytes[WELCOME_SIZE];
    welcome_encode(bytes, &welcome);
    send(socket, bytes, sizeof bytes, MSG_DONTWAIT | MSG_NOSIGNAL);
}

static void judge(struct stranger *stranger)
{
    tl_agent *agent = stranger->door->agent;
    const struct identity *identity = &agent->contact.identity;
    int socket = stranger->watch.fd;
    struct hello hello;
    watch_stop(&stranger->watch);
    if (!hello_decode(stranger->greeting, &hello)) {
        log_write(&agent->log, LOG_DEBUG, "closed a connection that does not speak Towline");
    } else if (memcmp(hello.target, identity->incarnation, sizeof hello.target) != 0) {
        answer(socket, ANSWER_OTHER_AGENT, identity);
    } else if (!token_equal(hello.password, identity->password)) {
        log_write(&agent->log, LOG_INFO, "refused '%s': wrong token", hello.name);
        answer(socket, ANSWER_WRONG_TOKEN, identity);
    } else {
        enum fence fence = inlets_fence(agent, &hello);
        if (fence == FENCE_WAIT) {
            timer_start(&agent->progress.timers, &stranger->timer, clock_now() + FENCE_RETRY);
            return;
        }
        bool admitted =
            fence == FENCE_CLEAR && !inlet_open(agent, stranger->door->transport, socket, &hello);
        answer(socket, admitted ? ANSWER_WELCOME : ANSWER_FULL, identity);
        if (admitted)
            stranger->watch.fd = -1;
    }
    dismiss(stranger);
}

static void stranger_ready(struct watch *watch, uint32_t events)
{
    (void)events;
    struct stranger *stranger = CONTAINER_OF(watch, struct stranger, watch);
    while (stranger->greeting_size < HELLO_SIZE) {
        ssize_t got = recv(watch->fd, stranger->greeting + stranger->greeting_size,
                           HELLO_SIZE - stranger->greeting_size, MSG_DONTWAIT);
        if (got <= 0) {
            if (got == 0 || errno != EAGAIN)
                dismiss(stranger);
            return;
        }
        stranger->greeting_size += (size_t)got;
    }
    judge(stranger);
}

static void stranger_timer_fired(struct timer *timer)
{
    struct stranger *stranger = CONTAINER_OF(timer, struct stranger, timer);
    if (stranger->greeting_size == HELLO_SIZE)
        judge(stranger);
    else
        dismiss(stranger);
}

static void meet(const struct door *door, int socket)
{
    tl_agent *agent = door->agent;
    struct acceptor *acceptor = agent->acceptor;
    struct stranger *stranger = malloc(sizeof *stranger);
    if (!stranger) {
        fd_close(&socket);
        return;
    }
    if (acceptor->stranger_count == MAX_STRANGERS)
        dismiss(acceptor->strangers);
    *stranger = (struct stranger){.door = door,
                                  .watch = {.fd = socket, .ready = stranger_ready},
                                  .timer.fire = stranger_timer_fired};
    DL_APPEND(acceptor->strangers, stranger);
    acceptor->stranger_count++;
    timer_start(&agent->progress.timers, &stranger->timer, clock_now() + GREETING_TIME);
    if (watch_start(agent->progress.engines, &stranger->watch, EPOLLIN))
        dismiss(stranger);
}

/* No new event comes for connections that are left waiting, so a timer comes back for them. */
static void accept_some(struct door *door)
{
    int64_t pause = 0;
    for (int turn = 0; turn < ACCEPTS_PER_TURN && !pause; turn++) {
        int socket = FD_OPEN(accept4(door->watch.fd, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
        if (socket >= 0)
            meet(door, socket);
        else if (errno == EAGAIN)
            return;
        else if (errno != ECONNABORTED)
            pause = ACCEPT_RETRY;
    }
    timer_start(&door->agent->progress.timers, &door->retry, clock_now() + pause);
}

static void door_ready(struct watch *watch, uint32_t events)
{
    (void)events;
    accept_some(CONTAINER_OF(watch, struct door, watch));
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
    for (size_t i = 0; i < MAX_TRANSPORTS; i++) {
        if (acceptor->transports[i].listening && known_transports[i]->unlisten)
            known_transports[i]->unlisten(&agent->site);
    }
    for (struct door *door = acceptor->doors; door < acceptor->doors + acceptor->door_count;
         door++) {
        timer_stop(&agent->progress.timers, &door->retry);
        watch_stop(&door->watch);
        fd_close(&door->watch.fd);
    }
    free(acceptor);
    agent->acceptor = NULL;
}

tl_status tl_agent_transport(tl_agent *agent, size_t index, tl_transport_info *result,
                             size_t result_size)
{
    REQUIRE(agent && result);
    if (index >= MAX_TRANSPORTS)
        return FAIL(TL_ERR_NOT_FOUND, "there are %d transports", MAX_TRANSPORTS);
    tl_status status = agent_enter(agent);
    if (status)
        return status;
    tl_transport_info info = {.name = known_transports[index]->name,
                              .listening = agent->acceptor->transports[index].listening};
    snprintf(info.detail, sizeof info.detail, "%s",
             options_allow(&agent->options, index)
                 ? agent->acceptor->transports[index].detail
                 : "left out of `transports` (TOWLINE_TRANSPORTS)");
    agent_unlock(agent);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}
