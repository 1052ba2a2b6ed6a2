/* An agent's life, and its engine's. */
#include "agent.h"

#include "settings.h"

struct old_engine {
    struct old_engine *next;
    tl_agent *engine;
    tl_directory *directory;
};

static unsigned forks;

static void count_fork(void)
{
    forks++;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, count_fork);
}

nx_status agent_check(const nx_agent *agent)
{
    if (!agent->engine || agent->forks == forks)
        return NX_SUCCESS;
    failure_set(TL_ERR_CLOSED, "agent '%s' belongs to the parent process", agent->name);
    return NX_ERR_BACKEND;
}

static nx_status open_engine(nx_agent *agent, const struct options *options, tl_agent **engine)
{
    TRY(settings_create_agent(agent->name, options, engine));
    if (agent->config.listens) {
        char address[16];
        uint16_t port;
        snprintf(address, sizeof address, ":%d", agent->port);
        TRY(outcome_as(NX_ERR_BACKEND, tl_agent_listen(*engine, address, &port)));
        agent->port = port;
    }
    return settings_serve_metrics(*engine, agent->name);
}

static nx_status retire_engine(nx_agent *agent)
{
    tl_agent_info info;
    TRY(outcome(tl_agent_describe(agent->engine, &info, sizeof info)));
    if (agent->backend_count || info.peers)
        return REFUSE(NX_ERR_INVALID_PARAM, "choose devices with the agent's first backend");
    struct old_engine *old = malloc(sizeof *old);
    if (!old)
        return OUT_OF_MEMORY();
    old->engine = atomic_exchange(&agent->engine, NULL);
    LL_PREPEND(agent->old_engines, old);
    tl_agent_close(old->engine);
    old->directory = agent->directory;
    agent->directory = NULL;
    return NX_SUCCESS;
}

static nx_status start_locked(nx_agent *agent, const tl_option *parameters, size_t count)
{
    if (agent->engine && !devices_chosen(parameters, count))
        return NX_SUCCESS;
    if (agent->engine)
        TRY(retire_engine(agent));
    if (agent->forks != forks)
        agent->forks = forks;
    struct options options = {0};
    tl_agent *engine = NULL;
    nx_status status = settings_for_agent(parameters, count, RDMA_FOLDER, &options)
                           ?: open_engine(agent, &options, &engine);
    options_drop(&options);
    if (status)
        tl_agent_release(engine);
    else
        agent->engine = engine;
    return status;
}

nx_status agent_start(nx_agent *agent, const tl_option *parameters, size_t count)
{
    TRY(agent_check(agent));
    pthread_mutex_lock(&agent->lock);
    nx_status status = start_locked(agent, parameters, count);
    pthread_mutex_unlock(&agent->lock);
    return status;
}

nx_status nx_agent_engine(nx_agent *agent, tl_agent **engine)
{
    while (!(*engine = agent->engine))
        TRY(agent_start(agent, NULL, 0));
    return agent_check(agent);
}

bool nx_agent_has_engine(const nx_agent *agent)
{
    return agent->engine;
}

nx_status nx_agent_create(const char *name, const nx_config *config, nx_agent **result)
{
    if (!*name || strlen(name) > TL_MAX_NAME)
        return REFUSE(NX_ERR_INVALID_PARAM, "an agent needs a name, of at most %d bytes",
                      TL_MAX_NAME);
    nx_agent *agent = calloc(1, sizeof *agent);
    if (!agent)
        return OUT_OF_MEMORY();
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, watch_forks);
    agent->forks = forks;
    agent->references = 1;
    snprintf(agent->name, sizeof agent->name, "%s", name);
    agent->config = *config;
    agent->port = config->listens ? config->port : -1;
    pthread_mutex_init(&agent->lock, NULL);
    pthread_mutex_init(&agent->regions_lock, NULL);
    pthread_mutex_init(&agent->inbox_lock, NULL);
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(&agent->errand_ended, &attributes);
    nx_status status = settings_has_telemetry(config->captures_telemetry, &agent->has_telemetry);
    if (!status && config->listens)
        status = agent_start(agent, NULL, 0);
    if (status)
        agent_drop(agent);
    else
        *result = agent;
    return status;
}

/* It takes no lock, and destroys none, because a forked child may have inherited one held. */
void agent_drop(nx_agent *agent)
{
    if (--agent->references)
        return;
    tl_peer_release(agent->last_peer);
    errands_free(agent);
    regions_free(agent);
    for (size_t i = 0; i < agent->backend_count; i++)
        backend_free(agent->backends[i]);
    while (agent->inbox_first < agent->inbox_count)
        tl_notification_release(agent->inbox[agent->inbox_first++]);
    for (struct old_engine *old; (old = agent->old_engines); free(old)) {
        agent->old_engines = old->next;
        tl_directory_release(old->directory);
        tl_agent_release(old->engine);
    }
    tl_directory_release(agent->directory);
    tl_agent_release(agent->engine);
    free(agent);
}

void nx_agent_release(nx_agent *agent)
{
    if (!agent)
        return;
    nx_metadata_flush(agent);
    agent->is_released = true;
    views_free(agent);
    if (agent->engine)
        tl_agent_close(agent->engine);
    agent_drop(agent);
}

int nx_agent_port(const nx_agent *agent)
{
    return agent->port;
}

nx_status peer_use(nx_agent *agent, const char *name,
                   nx_status (*use)(tl_peer *peer, void *argument), void *argument)
{
    tl_agent *engine;
    TRY(nx_agent_engine(agent, &engine));
    if (!strcmp(name, agent->name))
        return use(tl_agent_self(engine), argument);
    tl_peer *peer = atomic_exchange(&agent->last_peer, NULL);
    nx_status status = NX_SUCCESS;
    /* A peer that has been removed or replaced since refuses every use. */
    if (!peer || strcmp(tl_peer_name(peer), name) != 0 || use(peer, argument)) {
        tl_peer_release(peer);
        TRY(outcome(tl_peer_find(engine, name, &peer)));
        status = use(peer, argument);
    }
    tl_peer_release(atomic_exchange(&agent->last_peer, peer));
    return status;
}
