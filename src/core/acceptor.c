#include "core/acceptor.h"

#include "core/doorstep.h"
#include "core/inlet.h"
#include "platform/fd.h"

#include <errno.h>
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
    struct doorstep doorstep;
    struct timer timer;
    int64_t met_at;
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
    tl_agent *agent = stranger->door->agent;
    timer_stop(&agent->progress.timers, &stranger->timer);
    doorstep_close(&stranger->doorstep, agent);
    DL_DELETE(agent->acceptor->strangers, stranger);
    agent->acceptor->stranger_count--;
    free(stranger);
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

/* False if it has to wait for the fence. */
static bool admit(struct stranger *stranger, const struct hello *hello, struct welcome *welcome)
{
    tl_agent *agent = stranger->door->agent;
    enum fence fence = inlets_fence(agent, hello);
    if (fence != FENCE_CLEAR ||
        inlet_open(agent, doorstep_link(&stranger->doorstep, hello->lane), hello)) {
        welcome->answer = ANSWER_FULL;
        return fence != FENCE_WAIT;
    }
    welcome->answer = ANSWER_WELCOME;
    memcpy(welcome->countersign, agent->contact.identity.countersign, sizeof welcome->countersign);
    welcome->lost_notes_queued = lost_notes_queued(agent->acceptor, hello);
    return true;
}

static void judge(struct stranger *stranger)
{
    tl_agent *agent = stranger->door->agent;
    const struct identity *identity = &agent->contact.identity;
    struct hello hello;
    struct welcome welcome = {0};
    watch_stop(&stranger->doorstep.watch);
    if (!hello_decode(stranger->doorstep.bytes, &hello)) {
        log_write(&agent->log, LOG_DEBUG, "closed a connection that does not speak Towline");
        dismiss(stranger);
        return;
    }
    if (memcmp(hello.target, identity->incarnation, sizeof hello.target) != 0) {
        welcome.answer = ANSWER_OTHER_AGENT;
    } else if (!token_equal(hello.password, identity->password)) {
        log_write(&agent->log, LOG_INFO, "refused '%s': wrong token", hello.name);
        welcome.answer = ANSWER_WRONG_TOKEN;
    } else if (!admit(stranger, &hello, &welcome)) {
        timer_start(&agent->progress.timers, &stranger->timer, clock_now() + FENCE_RETRY);
        return;
    }
    /* The new lane runs only once the lock is dropped. */
    uint8_t bytes[WELCOME_SIZE];
    welcome_encode(bytes, &welcome);
    doorstep_send(&stranger->doorstep, agent, bytes, sizeof bytes);
    if (welcome.answer == ANSWER_WELCOME)
        doorstep_disown(&stranger->doorstep);
    dismiss(stranger);
}

static void stranger_ready(struct watch *watch, uint32_t events)
{
    (void)events;
    struct stranger *stranger = CONTAINER_OF(watch, struct stranger, doorstep.watch);
    tl_agent *agent = stranger->door->agent;
    tl_status status = doorstep_receive(&stranger->doorstep, agent, HELLO_SIZE);
    if (status == TL_ERR_DENIED)
        log_write(&agent->log, LOG_INFO, "refused a connection: %s", tl_last_error());
    if (status < 0)
        dismiss(stranger);
    else if (!status)
        judge(stranger);
}

static void stranger_timer_fired(struct timer *timer)
{
    struct stranger *stranger = CONTAINER_OF(timer, struct stranger, timer);
    if (stranger->doorstep.received == HELLO_SIZE)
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
    *stranger =
        (struct stranger){.door = door,
                          .doorstep = {{.fd = socket, .ready = stranger_ready}, door->transport},
                          .timer.fire = stranger_timer_fired,
                          .met_at = clock_now()};
    DL_APPEND(acceptor->strangers, stranger);
    acceptor->stranger_count++;
    timer_start(&agent->progress.timers, &stranger->timer, stranger->met_at + GREETING_TIME);
    if (doorstep_open(&stranger->doorstep, agent, false))
        dismiss(stranger);
}

static bool is_crowded(const struct acceptor *acceptor)
{
    return acceptor->stranger_count == MAX_STRANGERS &&
           clock_now() - acceptor->strangers->met_at < LEAST_GREETING_TIME;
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
