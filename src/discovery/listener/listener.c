/* Serves metadata by address, from a thread of its own that sleeps in poll().
 *
 * The thread alone touches the listener, and takes the agent's lock only as any caller of the API
 * does, so handshakes never delay a transfer. It waits for no single visit, and their number and
 * their time are bounded.
 */
#include "discovery/listener/door.h"
#include "discovery/listener/visit.h"
#include "platform/fd.h"
#include "transport/tcp/ports.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>

#define MAX_VISITS 256 /* past it, the oldest stranger makes way */
#define ACCEPTS_PER_TURN 16
#define ACCEPT_RETRY (50 * MILLISECOND)

struct listener {
    struct service service;
    struct host host;
    int door; /* -1 if there is a secret */
    int stop_flag;
    int spare; /* given up to accept a caller when the process has no other descriptor; or -1 */
    pthread_t thread;
    uint8_t greeting[GREETING_SIZE];
    struct visit *visits; /* oldest first */
    size_t visit_count;
    int64_t accept_after; /* a pause, when descriptors or visits have run out */
};

static void dismiss(struct listener *listener, struct visit *visit)
{
    DL_DELETE(listener->visits, visit);
    listener->visit_count--;
    visit_end(visit);
}

static struct visit *oldest_stranger(const struct listener *listener)
{
    struct visit *visit;
    DL_SEARCH_SCALAR(listener->visits, visit, stage, VISIT_STRANGER);
    return visit;
}

static void admit(struct listener *listener, int socket, bool is_trusted)
{
    if (listener->visit_count == MAX_VISITS)
        dismiss(listener, oldest_stranger(listener));
    struct visit *visit = visit_begin(&listener->host, socket, is_trusted);
    if (visit) {
        DL_APPEND(listener->visits, visit);
        listener->visit_count++;
    }
}

static void meet_at_port(struct listener *listener, int socket)
{
    ssize_t sent = send(socket, listener->greeting, GREETING_SIZE, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent == GREETING_SIZE && agent_context(listener->host.agent)->options.secret.key)
        admit(listener, socket, false);
    else
        fd_close(&socket);
}

/* Another user's Towline makes the same check, and so knows why it is turned away. */
static void meet_at_door(struct listener *listener, int socket)
{
    if (door_check_user(socket) == TL_OK) {
        admit(listener, socket, true);
        return;
    }
    log_write(&agent_context(listener->host.agent)->log, LOG_INFO, "refused a caller: %s",
              tl_last_error());
    fd_close(&socket);
}

static int accept_one(struct listener *listener, int from)
{
    for (;;) {
        int socket = FD_OPEN(accept4(from, NULL, NULL, SOCK_NONBLOCK | SOCK_CLOEXEC));
        if (socket >= 0 || !fd_is_shortage(errno) || listener->spare < 0)
            return socket;
        fd_close(&listener->spare);
    }
}

static void accept_some(struct listener *listener, int from)
{
    for (int turn = 0; turn < ACCEPTS_PER_TURN; turn++) {
        bool is_full = listener->visit_count == MAX_VISITS && !oldest_stranger(listener);
        int socket = is_full ? -1 : accept_one(listener, from);
        if (socket < 0) {
            if (is_full || (errno != EAGAIN && errno != ECONNABORTED))
                listener->accept_after = clock_now() + ACCEPT_RETRY;
            return;
        }
        (from == listener->door ? meet_at_door : meet_at_port)(listener, socket);
    }
}

/* False once the listener is to stop. */
static bool take_turn(struct listener *listener)
{
    if (listener->spare < 0)
        listener->spare = flag_open();
    /* The two flags, then the visits, then what accepts. */
    struct pollfd watched[2 + MAX_VISITS + TL_MAX_ROUTES + 1], *end = watched;
    *end++ = (struct pollfd){listener->stop_flag, POLLIN};
    *end++ = (struct pollfd){listener->host.loaded_flag, POLLIN};
    int64_t now = clock_now(), until = NEVER;
    struct visit *visit, *next;
    DL_FOREACH (listener->visits, visit) {
        *end++ = (struct pollfd){visit->stage == VISIT_LOADING ? -1 : visit->channel.fd,
                                 visit->channel.awaited};
        until = MIN(until, visit->deadline);
    }
    if (now < listener->accept_after) {
        until = MIN(until, listener->accept_after);
    } else {
        *end++ = (struct pollfd){listener->door, POLLIN};
        for (size_t i = 0; i < listener->host.ports.socket_count; i++)
            *end++ = (struct pollfd){listener->host.ports.sockets[i], POLLIN};
    }
    struct timespec left = clock_timespec(MAX(until - now, 0));
    if (ppoll(watched, (nfds_t)(end - watched), until == NEVER ? NULL : &left, NULL) < 0) {
        /* It fails while the limit on descriptors is below the number that it watches. */
        nanosleep(&(struct timespec){.tv_nsec = ACCEPT_RETRY}, NULL);
        return eventfd_read(listener->stop_flag, &(eventfd_t){0}) != 0;
    }
    if (watched[0].revents)
        return false;
    if (watched[1].revents)
        flag_set(listener->host.loaded_flag, false);

    now = clock_now();
    const struct pollfd *entry = watched + 2;
    DL_FOREACH_SAFE (listener->visits, visit, next) {
        bool is_ready = entry++->revents || (visit->stage == VISIT_LOADING && visit->is_loaded);
        bool is_over = is_ready && !visit_advance(visit);
        if (is_over || visit->deadline <= now)
            dismiss(listener, visit);
    }
    for (; entry < end; entry++) {
        if (entry->revents)
            accept_some(listener, entry->fd);
    }
    return true;
}

static void *run(void *argument)
{
    struct listener *listener = argument;
    while (take_turn(listener))
        continue;
    struct visit *visit, *next;
    DL_FOREACH_SAFE (listener->visits, visit, next)
        visit_end(visit);
    return NULL;
}

static void destroy(struct listener *listener)
{
    ports_close(&listener->host.ports);
    fd_close(&listener->door);
    fd_close(&listener->stop_flag);
    fd_close(&listener->spare);
    fd_close(&listener->host.loaded_flag);
    free(listener);
}

static void stop(struct service *service)
{
    struct listener *listener = CONTAINER_OF(service, struct listener, service);
    flag_set(listener->stop_flag, true);
    pthread_join(listener->thread, NULL);
    destroy(listener);
}

static tl_status open_door(struct listener *listener, uint8_t id[DOOR_ID_SIZE])
{
    tl_status status = system_random(id, DOOR_ID_SIZE);
    if (status)
        return status;
    struct sockaddr_un address;
    socklen_t size = door_address(id, &address);
    listener->door = address_listen(&address, size, SOCK_STREAM);
    return listener->door < 0 ? FAIL(TL_ERR_SYSTEM, "cannot listen on a Unix socket: %m") : TL_OK;
}

static tl_status open_sockets(struct listener *listener, const char *address)
{
    const struct options *options = &agent_context(listener->host.agent)->options;
    struct greeting greeting = {.has_secret = options->secret.key != NULL};
    tl_status status = ports_open(address, options->interfaces ?: "", &listener->host.ports,
                                  &listener->service.port);
    if (!status && !greeting.has_secret)
        status = open_door(listener, greeting.door);
    if (!status &&
        ((listener->stop_flag = flag_open()) < 0 || (listener->host.loaded_flag = flag_open()) < 0))
        status = FAIL(TL_ERR_SYSTEM, "cannot make an eventfd: %m");
    listener->spare = flag_open();
    greeting_encode(listener->greeting, &greeting);
    return status;
}

tl_status tl_agent_listen(tl_agent *agent, const char *address, uint16_t *port)
{
    REQUIRE(agent);
    const struct service kind = {stop, "listens"};
    tl_status status = agent_check_service(agent, &kind);
    if (status)
        return status;
    struct listener *listener = malloc(sizeof *listener);
    if (!listener)
        return FAIL_NO_MEMORY("a listener");
    *listener = (struct listener){kind, .host = {agent, .loaded_flag = -1}, .door = -1,
                                  .stop_flag = -1, .spare = -1};
    status = open_sockets(listener, address ? address : "");
    uint16_t bound = listener->service.port;
    if (!status)
        status = system_start_thread(&listener->thread, &agent_context(agent)->progress.cores, run,
                                     listener);
    if (status) {
        destroy(listener);
    } else if ((status = agent_add_service(agent, &listener->service))) {
        stop(&listener->service);
    }
    if (!status && port)
        *port = bound;
    return status;
}
