/* Serves the metrics page with libevent, at a bounded cost to the process whatever scrapers do.
 *
 * A connection carries one request. At MAX_CONNECTIONS, the oldest is closed. The listeners accept
 * one connection at a time, and pause for nine times as long as a page took to render.
 *
 * A forked child must not keep a connection. So forks are delayed from the moment that a listen
 * socket is readable until the socket that libevent accepts has been recorded, and the socket is
 * closed here and not by libevent.
 */
#include "metrics/server.h"
#include "platform/error.h"
#include "platform/util.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <event2/event.h>
#include <event2/http.h>
#include <event2/listener.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>

#define MAX_CONNECTIONS 16
#define MAX_REQUEST (16 * KIB)
#define SILENCE_SECONDS 30
#define MIN_PAUSE MILLISECOND
#define PAUSE_AFTER_FAILURE (100 * MILLISECOND)

struct server {
    struct server_setup setup;
    struct event_base *base;
    struct evhttp *http;
    struct event *stop, *resume;
    struct evconnlistener *listeners[TL_MAX_ROUTES];
    struct event *before_accept[TL_MAX_ROUTES]; /* one for each listener */
    size_t listener_count;
    bool is_paused, delays_forks;
    /* Oldest first. Each is referenced, because evhttp does not say when it frees a connection. */
    struct bufferevent *connections[MAX_CONNECTIONS];
    size_t connection_count;
    int64_t paused_until;
};

/* A listener's error callback is given evhttp's argument, and none of ours. */
static _Thread_local struct server *running;

static void pause_accepting(struct server *server, int64_t duration)
{
    for (size_t i = 0; i < server->listener_count; i++) {
        evconnlistener_disable(server->listeners[i]);
        event_del(server->before_accept[i]);
    }
    server->is_paused = true;
    int64_t now = clock_now();
    server->paused_until = MAX(server->paused_until, now) + duration;
    struct timespec left = clock_timespec(server->paused_until - now);
    evtimer_add(server->resume, (&(struct timeval){left.tv_sec, left.tv_nsec / MICROSECOND}));
}

static void close_connection(struct server *server, struct bufferevent *connection)
{
    int socket = bufferevent_getfd(connection);
    bufferevent_setfd(connection, -1);
    server->setup.close(&socket);
    bufferevent_decref(connection);
}

static void reap_connections(struct server *server)
{
    size_t kept = 0;
    for (size_t i = 0; i < server->connection_count; i++) {
        bufferevent_event_cb owner;
        bufferevent_getcb(server->connections[i], NULL, NULL, &owner, NULL);
        if (owner)
            server->connections[kept++] = server->connections[i];
        else
            close_connection(server, server->connections[i]);
    }
    server->connection_count = kept;
}

static void resume_accepting(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    struct server *server = argument;
    if (server->connection_count == MAX_CONNECTIONS)
        bufferevent_trigger_event(server->connections[0], BEV_EVENT_READING | BEV_EVENT_TIMEOUT, 0);
    reap_connections(server);
    if (server->connection_count == MAX_CONNECTIONS) {
        pause_accepting(server, PAUSE_AFTER_FAILURE);
        return;
    }
    for (size_t i = 0; i < server->listener_count; i++)
        evconnlistener_enable(server->listeners[i]);
    server->is_paused = false;
}

static void delay_forks(evutil_socket_t fd, short events, void *argument)
{
    (void)fd, (void)events;
    struct server *server = argument;
    if (!server->delays_forks)
        server->setup.delay_forks();
    server->delays_forks = true;
}

static void record_sockets(struct server *server)
{
    for (size_t i = 0; i < server->connection_count; i++) {
        int socket = bufferevent_getfd(server->connections[i]);
        if (socket >= 0)
            server->setup.adopt(socket);
    }
    server->setup.allow_forks();
    server->delays_forks = false;
}

static struct bufferevent *on_accept(struct event_base *base, void *argument)
{
    struct server *server = argument;
    pause_accepting(server, MIN_PAUSE);
    struct bufferevent *connection = bufferevent_socket_new(base, -1, BEV_OPT_CLOSE_ON_FREE);
    if (connection) {
        /* evhttp goes on reading while it answers. */
        bufferevent_setwatermark(connection, EV_READ, 0, 2 * MAX_REQUEST);
        bufferevent_incref(connection);
        server->connections[server->connection_count++] = connection;
    }
    return connection;
}

static void on_accept_error(struct evconnlistener *listener, void *http)
{
    (void)listener, (void)http;
    pause_accepting(running, PAUSE_AFTER_FAILURE);
}

static void serve_page(struct evhttp_request *request, void *argument)
{
    struct server *server = argument;
    int64_t start = clock_now();
    char *page = server->setup.render(server->setup.argument);
    bool has_body = evhttp_request_get_command(request) == EVHTTP_REQ_GET;
    if (!page ||
        (has_body && evbuffer_add(evhttp_request_get_output_buffer(request), page, strlen(page)))) {
        evhttp_send_error(request, HTTP_SERVUNAVAIL, NULL);
    } else {
        struct evkeyvalq *headers = evhttp_request_get_output_headers(request);
        evhttp_add_header(headers, "Content-Type", "text/plain; version=0.0.4; charset=utf-8");
        evhttp_add_header(headers, "Connection", "close");
        evhttp_send_reply(request, HTTP_OK, "OK", NULL);
    }
    free(page);
    pause_accepting(server, 9 * (clock_now() - start));
}

static void serve_not_found(struct evhttp_request *request, void *argument)
{
    (void)argument;
    evhttp_send_error(request, HTTP_NOTFOUND, "Not Found; try /metrics");
}

static void stop(evutil_socket_t fd, short events, void *base)
{
    (void)fd, (void)events;
    event_base_loopbreak(base);
}

static void run(struct server *server)
{
    running = server;
    for (bool is_stopped = false; !is_stopped;) {
        for (size_t i = 0; i < server->listener_count && !server->is_paused; i++)
            event_add(server->before_accept[i], NULL);
        bool has_failed = event_base_loop(server->base, EVLOOP_ONCE) != 0;
        if (server->delays_forks)
            record_sockets(server);
        reap_connections(server);
        /* poll() fails while the limit on descriptors is below the number that it watches. */
        if (has_failed)
            nanosleep(&(struct timespec){.tv_nsec = PAUSE_AFTER_FAILURE}, NULL);
        is_stopped = has_failed ? !eventfd_read(server->setup.stop_flag, &(eventfd_t){0})
                                : event_base_got_break(server->base);
    }
}

static void close_server(struct server *server)
{
    for (size_t i = 0; i < server->listener_count; i++)
        event_free(server->before_accept[i]);
    if (server->http)
        evhttp_free(server->http);
    reap_connections(server);
    if (server->stop)
        event_free(server->stop);
    if (server->resume)
        event_free(server->resume);
    if (server->base)
        event_base_free(server->base);
    free(server);
}

static struct event_base *make_base(void)
{
    struct event_config *config = event_config_new();
    if (!config)
        return NULL;
    event_config_avoid_method(config, "epoll"); /* a forked child would share the set */
    event_config_set_flag(config, EVENT_BASE_FLAG_NOLOCK | EVENT_BASE_FLAG_IGNORE_ENV);
    struct event_base *base = event_base_new_with_config(config);
    event_config_free(config);
    return base;
}

static bool add_listener(struct server *server, int socket)
{
    struct evconnlistener *listener =
        evconnlistener_new(server->base, NULL, NULL, LEV_OPT_CLOSE_ON_EXEC, 0, socket);
    if (!listener)
        return false;
    if (!evhttp_bind_listener(server->http, listener)) {
        evconnlistener_free(listener);
        return false;
    }
    evconnlistener_set_error_cb(listener, on_accept_error);
    struct event *before_accept = event_new(server->base, socket, EV_READ, delay_forks, server);
    if (!before_accept)
        return false;
    event_priority_set(before_accept, 0);
    server->before_accept[server->listener_count] = before_accept;
    server->listeners[server->listener_count++] = listener;
    return true;
}

static bool set_up(struct server *server)
{
    struct event_base *base = server->base = make_base();
    if (!base || event_base_priority_init(base, 2) || !(server->http = evhttp_new(base)) ||
        !(server->resume = evtimer_new(base, resume_accepting, server)) ||
        !(server->stop = event_new(base, server->setup.stop_flag, EV_READ, stop, base)) ||
        event_add(server->stop, NULL) ||
        evhttp_set_cb(server->http, "/metrics", serve_page, server))
        return false;
    evhttp_set_gencb(server->http, serve_not_found, NULL);
    evhttp_set_bevcb(server->http, on_accept, server);
    evhttp_set_allowed_methods(server->http, EVHTTP_REQ_GET | EVHTTP_REQ_HEAD);
    evhttp_set_max_headers_size(server->http, MAX_REQUEST);
    evhttp_set_max_body_size(server->http, 0);
    evhttp_set_timeout(server->http, SILENCE_SECONDS);
    for (size_t i = 0; i < server->setup.socket_count; i++) {
        if (!add_listener(server, server->setup.sockets[i]))
            return false;
    }
    return true;
}

static tl_status open_server(const struct server_setup *setup, struct server **result)
{
    /* reap_connections() relies on how this version frees a connection. */
    if (event_get_version_number() < 0x02010c00)
        return FAIL(TL_ERR_UNSUPPORTED, "serving metrics needs libevent 2.1.12, and this is %s",
                    event_get_version());
    struct server *server = calloc(1, sizeof *server);
    if (!server)
        return FAIL_NO_MEMORY("a server");
    server->setup = *setup;
    if (!set_up(server)) {
        close_server(server);
        return FAIL(TL_ERR_SYSTEM, "libevent is out of memory or descriptors");
    }
    *result = server;
    return TL_OK;
}

TL_PLUGIN_EXPORT const struct server_table tl_http_plugin = {
    {sizeof(struct server_table), tl_last_error}, open_server, run, close_server};
