/* Serves metadata by address, from a thread of its own that sleeps in poll().
 *
 * The thread alone touches the listener, and takes the agent's lock only as any caller of the API
 * does, so handshakes never delay a transfer. It blocks on no client, and bounds their number and
 * duration.
 */
#include "discovery/listener/client.h"
#include "discovery/listener/peercred.h"
#include "net/name_wait.h"
#include "platform/fd.h"
#include "transport/tcp/ports.h"

#include <errno.h>
#include <poll.h>
#include <sys/eventfd.h>

#define MAX_CLIENTS 256 /* past it, the oldest pending handshake is closed */
#define ACCEPTS_PER_TURN 16
#define ACCEPT_RETRY (50 * MILLISECOND)

struct listener {
    struct service service;
    struct listener_shared shared;
    int unix_socket; /* -1 if there is a secret */
    int stop_flag;
    int spare; /* given up to accept a caller when the process has no other descriptor; or -1 */
    pthread_t thread;
    uint8_t greeting[GREETING_SIZE];
    struct listener_client *clients; /* oldest first */
    size_t client_count;
    int64_t accept_after; /* a pause, when descriptors or clients have run out */
};

static void close_client(struct listener *listener, struct listener_client *client)
{
    DL_DELETE(listener->clients, client);
    listener->client_count--;
    listener_client_close(client);
}

static struct listener_client *oldest_pending(const struct listener *listener)
{
    struct listener_client *client;
    DL_SEARCH_SCALAR(listener->clients, client, stage, CLIENT_HANDSHAKE);
    return client;
}

static void add_client(struct listener *listener, int socket, bool is_trusted)
{
    if (listener->client_count == MAX_CLIENTS)
        close_client(listener, oldest_pending(listener));
    struct listener_client *client = listener_client_open(&listener->shared, socket, is_trusted);
    if (client) {
        DL_APPEND(listener->clients, client);
        listener->client_count++;
    }
}

static void accept_tcp(struct listener *listener, int socket)
{
    ssize_t sent = send(socket, listener->greeting, GREETING_SIZE, MSG_DONTWAIT | MSG_NOSIGNAL);
    if (sent == GREETING_SIZE && agent_context(listener->shared.agent)->options.secret.key)
        add_client(listener, socket, false);
    else
        fd_close(&socket);
}

/* A client of another user makes the same check, and so knows why it is refused. */
static void accept_unix(struct listener *listener, int socket)
{
    if (peercred_check_user(socket) == TL_OK) {
        add_client(listener, socket, true);
        return;
    }
    log_write(&agent_context(listener->shared.agent)->log, LOG_INFO, "refused a caller: %s",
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
        bool is_full = listener->client_count == MAX_CLIENTS && !oldest_pending(listener);
        int socket = is_full ? -1 : accept_one(listener, from);
        if (socket < 0) {
            if (is_full || (errno != EAGAIN && errno != ECONNABORTED))
                listener->accept_after = clock_now() + ACCEPT_RETRY;
            return;
        }
        (from == listener->unix_socket ? accept_unix : accept_tcp)(listener, socket);
    }
}

/* False once the listener is to stop. */
static bool poll_once(struct listener *listener)
{
    if (listener->spare < 0)
        listener->spare = flag_open();
    /* The two eventfds, then the clients, then the listen sockets. */
    struct pollfd watched[2 + MAX_CLIENTS + TL_MAX_ROUTES + 1], *end = watched;
    *end++ = (struct pollfd){listener->stop_flag, POLLIN};
    *end++ = (struct pollfd){listener->shared.loaded_flag, POLLIN};
    int64_t now = clock_now(), until = NEVER;
    struct listener_client *client, *next;
    DL_FOREACH (listener->clients, client) {
        *end++ = (struct pollfd){client->stage == CLIENT_LOADING ? -1 : client->channel.fd,
                                 client->channel.awaited};
        until = MIN(until, client->deadline);
    }
    if (now < listener->accept_after) {
        until = MIN(until, listener->accept_after);
    } else {
        *end++ = (struct pollfd){listener->unix_socket, POLLIN};
        for (size_t i = 0; i < listener->shared.ports.socket_count; i++)
            *end++ = (struct pollfd){listener->shared.ports.sockets[i], POLLIN};
    }
    struct timespec left = clock_timespec(MAX(until - now, 0));
    if (ppoll(watched, (nfds_t)(end - watched), until == NEVER ? NULL : &left, NULL) < 0) {
        /* ppoll() fails while RLIMIT_NOFILE is below the number of descriptors that it watches. */
        nanosleep(&(struct timespec){.tv_nsec = ACCEPT_RETRY}, NULL);
        return eventfd_read(listener->stop_flag, &(eventfd_t){0}) != 0;
    }
    if (watched[0].revents)
        return false;
    if (watched[1].revents)
        flag_set(listener->shared.loaded_flag, false);

    now = clock_now();
    const struct pollfd *entry = watched + 2;
    DL_FOREACH_SAFE (listener->clients, client, next) {
        bool is_ready = entry++->revents || (client->stage == CLIENT_LOADING && client->is_loaded);
        bool is_over = is_ready && !listener_client_advance(client);
        if (is_over || client->deadline <= now)
            close_client(listener, client);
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
    while (poll_once(listener))
        continue;
    struct listener_client *client, *next;
    DL_FOREACH_SAFE (listener->clients, client, next)
        listener_client_close(client);
    return NULL;
}

static void destroy(struct listener *listener)
{
    ports_close(&listener->shared.ports);
    fd_close(&listener->unix_socket);
    fd_close(&listener->stop_flag);
    fd_close(&listener->spare);
    fd_close(&listener->shared.loaded_flag);
    free(listener);
}

static void stop(struct service *service)
{
    struct listener *listener = CONTAINER_OF(service, struct listener, service);
    flag_set(listener->stop_flag, true);
    pthread_join(listener->thread, NULL);
    destroy(listener);
}

static tl_status listen_on_unix_socket(struct listener *listener, uint8_t id[SOCKET_ID_SIZE])
{
    tl_status status = system_random(id, SOCKET_ID_SIZE);
    if (status)
        return status;
    struct sockaddr_un address;
    socklen_t size = unix_socket_address(id, &address);
    listener->unix_socket = address_listen(&address, size, SOCK_STREAM);
    return listener->unix_socket < 0 ? FAIL(TL_ERR_SYSTEM, "cannot listen on a Unix socket: %m")
                                     : TL_OK;
}

static tl_status open_sockets(struct listener *listener, const char *address)
{
    const struct options *options = &agent_context(listener->shared.agent)->options;
    struct greeting greeting = {.has_secret = options->secret.key != NULL};
    tl_status status;
    struct name_wait wait = {agent_context(listener->shared.agent)};
    do {
        status = ports_open(address, options->interfaces ?: "", &listener->shared.ports,
                            &listener->service.port);
    } while (name_wait_goes_on(&wait, &status));
    if (!status && !greeting.has_secret)
        status = listen_on_unix_socket(listener, greeting.unix_socket);
    if (!status && ((listener->stop_flag = flag_open()) < 0 ||
                    (listener->shared.loaded_flag = flag_open()) < 0))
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
    *listener = (struct listener){kind, .shared = {agent, .loaded_flag = -1}, .unix_socket = -1,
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
