#include "metrics/endpoint.h"

#include "agent/service.h"
#include "metrics/merge.h"
#include "metrics/server.h"
#include "platform/fd.h"
#include "platform/loader.h"
#include "platform/text.h"
#include "transport/tcp/ports.h"

#include <stdio.h>
#include <strings.h>
#include <sys/stat.h>

#define OPEN_TRIES 16

/* An agent on an endpoint's page. */
struct member {
    struct service service;
    struct metrics_endpoint *endpoint;
    tl_agent *agent;
    struct member *next;
};

struct metrics_endpoint {
    struct metrics_endpoint *next;
    char *shared_address; /* if other agents may join it there */
    pthread_mutex_t members_lock;
    struct member *members;
    uint32_t flags;
    uint16_t port;
    tl_listener ports;
    int stop_flag;
    const struct server_table *table;
    struct server *server;
    int pipe[2]; /* libevent's, for signals; -1 if they are not known */
    pthread_t thread;
};

/* Held while an endpoint opens or closes, so that its port is either shared or free. */
static pthread_mutex_t endpoints_lock = PTHREAD_MUTEX_INITIALIZER;
static struct metrics_endpoint *endpoints;

/* A forked child has none of the endpoints, nor the thread that may have held their lock. */
static void forget_endpoints(void)
{
    endpoints_lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    endpoints = NULL;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, forget_endpoints);
}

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
    free(endpoint->shared_address);
    free(endpoint);
}

static void stop(struct service *service)
{
    struct member *member = CONTAINER_OF(service, struct member, service);
    struct metrics_endpoint *endpoint = member->endpoint;
    pthread_mutex_lock(&endpoints_lock);
    pthread_mutex_lock(&endpoint->members_lock);
    LL_DELETE(endpoint->members, member);
    pthread_mutex_unlock(&endpoint->members_lock);
    if (!endpoint->members) {
        LL_DELETE(endpoints, endpoint);
        flag_set(endpoint->stop_flag, true);
        pthread_join(endpoint->thread, NULL);
        destroy(endpoint);
    }
    pthread_mutex_unlock(&endpoints_lock);
    free(member);
}

/* An agent that is closing is left out. */
static char *render(void *argument)
{
    struct metrics_endpoint *endpoint = argument;
    char *page = NULL, *text;
    pthread_mutex_lock(&endpoint->members_lock);
    for (const struct member *member = endpoint->members; member; member = member->next) {
        if (!tl_metrics_text(member->agent, endpoint->flags, &text))
            page = page ? metrics_merge(page, text) : text;
    }
    pthread_mutex_unlock(&endpoint->members_lock);
    return page;
}

static void *run(void *argument)
{
    struct metrics_endpoint *endpoint = argument;
    endpoint->table->run(endpoint->server);
    return NULL;
}

/* Takes the text apart in place. It may be the URL that one would scrape. */
static tl_status parse_address(char *text, const char **host, struct port_range *range)
{
    if (!strncasecmp(text, "http://", strlen("http://")))
        text += strlen("http://");
    char *path = strchrnul(text, '/');
    if (*path && strcmp(path, "/") != 0 && strcmp(path, "/metrics") != 0)
        return FAIL(TL_ERR_INVALID, "only http and the path /metrics are served");
    *path = '\0';
    char *colon = strrchr(text, ':'), *ports = colon ? colon + 1 : text;
    *host = colon > text ? text : "127.0.0.1";
    if (colon)
        *colon = '\0';
    if (**host != '[' && strchr(*host, ':'))
        return FAIL(TL_ERR_INVALID, "an IPv6 address goes in brackets");
    return text_to_ports(ports, range);
}

static tl_status open_ports(struct metrics_endpoint *endpoint, const char *address)
{
    char *text = text_trimmed(address);
    if (!text)
        return FAIL_NO_MEMORY("an address");
    const char *host = NULL;
    struct port_range range = {0};
    tl_status status = parse_address(text, &host, &range);
    if (status) {
        error_set("%s; write a port, host:port or host:first-last", tl_last_error());
    } else {
        char plain[TL_MAX_MESSAGE + 1];
        snprintf(plain, sizeof plain, "%s:%u-%u", host, range.first, range.last);
        status = ports_open(plain, "", &endpoint->ports, &endpoint->port);
    }
    free(text);
    /* NIXL gives every agent of a process the same port, and one page. */
    if (!status && range.first && range.first == range.last &&
        endpoint->flags & TL_METRICS_NIXL_NAMES)
        endpoint->shared_address = strdup(address);
    return status ? FAIL(status, "cannot serve metrics at '%s': %s", address, tl_last_error())
                  : TL_OK;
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

/* With `endpoints_lock`. */
static tl_status open_endpoint(tl_agent *agent, const char *address, uint32_t flags,
                               struct metrics_endpoint **result)
{
    struct metrics_endpoint *endpoint = malloc(sizeof *endpoint);
    if (!endpoint)
        return FAIL_NO_MEMORY("an endpoint");
    *endpoint = (struct metrics_endpoint){
        .members_lock = PTHREAD_MUTEX_INITIALIZER, .flags = flags, .stop_flag = -1};
    tl_status status = open_ports(endpoint, address) ?: open_server(endpoint);
    if (!status)
        status = system_start_thread(&endpoint->thread, &agent_context(agent)->progress.cores, run,
                                     endpoint);
    if (status) {
        destroy(endpoint);
        return status;
    }
    LL_PREPEND(endpoints, endpoint);
    *result = endpoint;
    return TL_OK;
}

/* Two agents of one name would give the same series twice, and Prometheus would refuse the page. */
static bool may_join(const struct metrics_endpoint *endpoint, tl_agent *agent, const char *address,
                     uint32_t flags)
{
    const struct member *other = endpoint->members;
    while (other && strcmp(agent_context(other->agent)->name, agent_context(agent)->name) != 0)
        other = other->next;
    return !other && endpoint->flags == flags && endpoint->shared_address &&
           strcmp(endpoint->shared_address, address) == 0;
}

static tl_status join(struct member *member, const char *address, uint32_t flags)
{
    static pthread_once_t forks_are_watched = PTHREAD_ONCE_INIT;
    pthread_once(&forks_are_watched, watch_forks);
    pthread_mutex_lock(&endpoints_lock);
    struct metrics_endpoint *endpoint = endpoints;
    while (endpoint && !may_join(endpoint, member->agent, address, flags))
        endpoint = endpoint->next;
    tl_status status = endpoint ? TL_OK : open_endpoint(member->agent, address, flags, &endpoint);
    if (!status) {
        member->endpoint = endpoint;
        member->service.port = endpoint->port;
        pthread_mutex_lock(&endpoint->members_lock);
        LL_APPEND(endpoint->members, member);
        pthread_mutex_unlock(&endpoint->members_lock);
    }
    pthread_mutex_unlock(&endpoints_lock);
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
    struct member *member = malloc(sizeof *member);
    if (!member)
        return FAIL_NO_MEMORY("an endpoint");
    *member = (struct member){kind, .agent = agent};
    status = join(member, address, flags);
    unsigned port = member->service.port;
    if (status)
        free(member);
    else if ((status = agent_add_service(agent, &member->service)))
        stop(&member->service);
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
