#include "metrics/endpoint.h"

#include "agent/service.h"
#include "metrics/server.h"
#include "platform/fd.h"
#include "platform/loader.h"
#include "platform/text.h"
#include "transport/tcp/ports.h"

#include <stdio.h>
#include <strings.h>
#include <sys/stat.h>

#define OPEN_TRIES 16

struct metrics_endpoint {
    struct service service;
    tl_agent *agent;
    uint32_t flags;
    tl_listener ports;
    int stop_flag;
    const struct server_table *table;
    struct server *server;
    int pipe[2]; /* libevent's, for signals; -1 if they are not known */
    pthread_t thread;
};

static void destroy(struct metrics_endpoint *endpoint)
{
    if (endpoint->server) {
        fd_delay_forks();
        fd_disown(endpoint->pipe[0]);
        fd_disown(endpoint->pipe[1]);
        endpoint->table->close(endpoint->server);
        fd_allow_forks();
    }
    ports_close(&endpoint->ports);
    fd_close(&endpoint->stop_flag);
    free(endpoint);
}

static void stop(struct service *service)
{
    struct metrics_endpoint *endpoint = CONTAINER_OF(service, struct metrics_endpoint, service);
    flag_set(endpoint->stop_flag, true);
    pthread_join(endpoint->thread, NULL);
    destroy(endpoint);
}

static char *render(void *argument)
{
    const struct metrics_endpoint *endpoint = argument;
    char *text;
    return tl_metrics_text(endpoint->agent, endpoint->flags, &text) ? NULL : text;
}

static void *run(void *argument)
{
    struct metrics_endpoint *endpoint = argument;
    endpoint->table->run(endpoint->server);
    return NULL;
}

/* Takes the text apart in place. It may be the URL that one would scrape. */
static tl_status parse_address(char *text, const char **host, uint64_t *first, uint64_t *last)
{
    if (!strncasecmp(text, "http://", strlen("http://")))
        text += strlen("http://");
    char *path = strchrnul(text, '/');
    if (*path && strcmp(path, "/") != 0 && strcmp(path, "/metrics") != 0)
        return FAIL(TL_ERR_INVALID, "only http and the path /metrics are served");
    *path = '\0';
    char *colon = strrchr(text, ':'), *ports = colon ? colon + 1 : text, *dash = strchr(ports, '-');
    *host = colon > text ? text : "127.0.0.1";
    if (colon)
        *colon = '\0';
    if (**host != '[' && strchr(*host, ':'))
        return FAIL(TL_ERR_INVALID, "an IPv6 address goes in brackets");
    if (dash)
        *dash = '\0';
    tl_status status = text_to_integer(ports, dash != NULL, UINT16_MAX, first);
    *last = *first;
    return status || !dash ? status : text_to_integer(dash + 1, *first, UINT16_MAX, last);
}

static tl_status open_ports(struct metrics_endpoint *endpoint, const char *address)
{
    char *text = text_trimmed(address);
    if (!text)
        return FAIL_NO_MEMORY("an address");
    const char *host = NULL;
    uint64_t port = 1, last = 0;
    tl_status status = parse_address(text, &host, &port, &last);
    if (status)
        error_set("%s; write a port, host:port or host:first-last", tl_last_error());
    else
        status = TL_ERR_SYSTEM;
    for (; status == TL_ERR_SYSTEM && port <= last; port++) {
        char one[TL_MAX_MESSAGE + 1];
        snprintf(one, sizeof one, "%s:%u", host, (unsigned)port);
        status = ports_open(one, "", &endpoint->ports, &endpoint->service.port);
    }
    free(text);
    if (status)
        error_set("cannot serve metrics at '%s': %s%s", address, tl_last_error(),
                  status == TL_ERR_SYSTEM ? "; agents on one host can share a range, first-last"
                                          : "");
    return status;
}

/* Whether the first two predicted descriptors are now one pipe, and the third is still free. */
static bool took_pipe(const int forecast[3])
{
    struct stat ends[2];
    int next;
    return !fstat(forecast[0], ends) && !fstat(forecast[1], ends + 1) && S_ISFIFO(ends->st_mode) &&
           ends[0].st_ino == ends[1].st_ino && fd_forecast(&next, 1) && next == forecast[2];
}

/* libevent does not say which descriptors it opened, so this tries until no other thread has come
 * between the forecast and the call. Forks are delayed. */
static tl_status open_with_known_pipe(struct metrics_endpoint *endpoint,
                                      const struct server_setup *setup)
{
    const struct server_table *table = endpoint->table;
    for (int tries = 1;; tries++) {
        int forecast[4]; /* with two to spare, for other threads */
        if (fd_forecast(forecast, COUNT_OF(forecast)) < COUNT_OF(forecast))
            return FAIL(TL_ERR_SYSTEM, "cannot serve metrics: " FD_SHORTAGE);
        tl_status status = plugin_result(&table->plugin, table->open(setup, &endpoint->server));
        bool is_known = !status && took_pipe(forecast);
        for (size_t i = 0; i < 2; i++)
            endpoint->pipe[i] = is_known && fd_adopt(forecast[i]) ? forecast[i] : -1;
        if (status || is_known || tries == OPEN_TRIES)
            return status;
        table->close(endpoint->server);
        endpoint->server = NULL;
    }
}

static tl_status open_server(struct metrics_endpoint *endpoint)
{
    const tl_plugin *plugin;
    tl_status status = plugin_load("http", sizeof *endpoint->table, &plugin);
    if (status)
        return status;
    if ((endpoint->stop_flag = flag_open()) < 0)
        return FAIL(TL_ERR_SYSTEM, "cannot make an eventfd: %m");
    endpoint->table = (const struct server_table *)plugin;
    struct server_setup setup = {endpoint->ports.sockets,
                                 endpoint->ports.socket_count,
                                 endpoint->stop_flag,
                                 render,
                                 endpoint,
                                 fd_delay_forks,
                                 fd_allow_forks,
                                 fd_adopt,
                                 fd_close};
    fd_delay_forks();
    status = open_with_known_pipe(endpoint, &setup);
    fd_allow_forks();
    return status;
}

tl_status tl_metrics_serve(tl_agent *agent, const char *address, uint32_t flags)
{
    REQUIRE(agent && address);
    REQUIRE(flags <= TL_METRICS_NIXL_NAMES);
    const struct service kind = {stop, "serves metrics"};
    tl_status status = agent_check_service(agent, &kind);
    if (status)
        return status;
    struct metrics_endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return FAIL_NO_MEMORY("an endpoint");
    *endpoint = (struct metrics_endpoint){kind, agent, flags, .stop_flag = -1};
    status = open_ports(endpoint, address) ?: open_server(endpoint);
    if (!status)
        status = system_start_thread(&endpoint->thread, &agent_context(agent)->progress.cores, run,
                                     endpoint);
    unsigned port = endpoint->service.port;
    if (status)
        destroy(endpoint);
    else if ((status = agent_add_service(agent, &endpoint->service)))
        stop(&endpoint->service);
    else
        log_write(&agent_context(agent)->log, LOG_INFO, "serving metrics on port %u", port);
    return status;
}

tl_status tl_metrics_port(tl_agent *agent, uint16_t *port)
{
    REQUIRE(agent && port);
    return agent_service_port(agent, stop, port);
}

tl_status endpoint_start_as_configured(tl_agent *agent)
{
    const char *address = agent_context(agent)->options.metrics;
    bool is_on = address != NULL;
    /* "0" is a port. */
    if (is_on && strcmp(address, "0") != 0 && !text_to_switch(address, &is_on) && is_on)
        return FAIL(TL_ERR_INVALID, "metrics: '%s' does not say where; give a port, as in 9464",
                    address);
    return is_on ? tl_metrics_serve(agent, address, 0) : TL_OK;
}
