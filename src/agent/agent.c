#include "agent/agent.h"

#include "exec/copy/copy.h"
#include "exec/store/store.h"
#include "metrics/endpoint.h"
#include "net/acceptor.h"
#include "net/session.h"
#include "net/target.h"
#include "platform/copy.h"
#include "platform/fd.h"
#include "platform/text.h"
#include "platform/util.h"
#include "region/lease.h"
#include "transfer/counters.h"
#include "transfer/peer.h"

#define LINGER_TIME SECOND /* without any unattended work ending */

const char *tl_version(void)
{
    return TL_VERSION;
}

bool agent_is_ours(const tl_agent *agent)
{
    return agent->fork_generation == fd_fork_generation();
}

tl_status agent_closed_error(const tl_agent *agent)
{
    if (agent_is_ours(agent))
        return FAIL(TL_ERR_CLOSED, "agent '%s' is closed", agent->contact.name);
    return FAIL(TL_ERR_CLOSED,
                "agent '%s' belongs to the parent process; create one after the fork",
                agent->contact.name);
}

tl_status agent_enter(tl_agent *agent)
{
    if (agent_is_ours(agent)) {
        agent_lock(agent);
        if (agent->state == AGENT_OPEN)
            return TL_OK;
        agent_unlock(agent);
    }
    return agent_closed_error(agent);
}

void agent_hold(tl_agent *agent)
{
    atomic_fetch_add_explicit(&agent->references, 1, memory_order_relaxed);
}

void agent_drop(tl_agent *agent)
{
    if (atomic_fetch_sub_explicit(&agent->references, 1, memory_order_acq_rel) > 1 ||
        !agent_is_ours(agent))
        return;
    metrics_destroy(agent->metrics);
    inbox_destroy(&agent->inbox);
    progress_destroy(&agent->progress);
    options_free(&agent->options);
    free(agent);
}

static tl_status start(tl_agent *agent, const tl_option *options, size_t option_count)
{
    /* Progress starts either way, because closing needs it. */
    tl_status options_status = options_load(&agent->options, options, option_count);
    tl_status status = progress_start(&agent->progress, &agent->options) ?: options_status;
    if (!status)
        status = metrics_create(&agent->metrics);
    if (!status)
        status = system_random(&agent->contact.identity, sizeof agent->contact.identity);
    if (!status)
        status = system_random(&agent->regions.seed, sizeof agent->regions.seed) ?: system_random(agent->alias, sizeof agent->alias) ?: system_random(&agent->last_use, sizeof agent->last_use);
    if (status)
        return status;
    const struct options *loaded = &agent->options;
    agent->log = (struct log){loaded->log_level, agent->contact.name, agent->progress.loops->kick};
    agent->site = (tl_site){.incarnation = agent->contact.identity.incarnation,
                            .interfaces = loaded->interfaces ? loaded->interfaces : "",
                            .advertise = loaded->advertise ? loaded->advertise : "",
                            .socket_dir = loaded->socket_dir ? loaded->socket_dir : "",
                            .tcp_port = loaded->tcp_port};
    agent->contact.place = system_place();
    agent->contact.started_at = clock_read(CLOCK_REALTIME);
    if ((status = rdma_start(agent)))
        return status;
    agent_lock(agent);
    status = acceptor_start(agent);
    if (!status)
        status = peer_create_self(agent);
    agent_unlock(agent);
    return status ? status : endpoint_start_as_configured(agent);
}

tl_status tl_agent_create(const char *name, const tl_option *options, size_t option_count,
                          tl_agent **result)
{
    REQUIRE(name && result);
    REQUIRE(options || !option_count);
    if (!text_is_name(name, strlen(name)))
        return FAIL(TL_ERR_INVALID, "an agent's name is 1 to %d bytes, with no control characters",
                    TL_MAX_NAME);
    tl_agent *agent = calloc(1, sizeof *agent);
    if (!agent)
        return FAIL_NO_MEMORY("an agent");
    agent->references = 1;
    agent->fork_generation = fd_fork_generation();
    agent->inbox.fd = -1;
    memcpy(agent->contact.name, name, strlen(name) + 1);
    tl_status status = start(agent, options, option_count);
    if (status)
        tl_agent_release(agent);
    else
        (*result = agent)->has_started = true;
    return status;
}

static bool nothing_is_unattended(void *agent)
{
    return !((tl_agent *)agent)->unattended;
}

static bool has_no_lanes(void *agent)
{
    return !((tl_agent *)agent)->lanes;
}

static bool is_closed(void *agent)
{
    return ((tl_agent *)agent)->state == AGENT_CLOSED;
}

struct service *agent_find_service(const tl_agent *agent, void (*stop)(struct service *))
{
    struct service *found;
    LL_SEARCH_SCALAR(agent->services, found, stop, stop);
    return found;
}

static void stop_services(tl_agent *agent)
{
    for (struct service *service; (service = agent->services);) {
        agent->services = service->next;
        agent_unlock(agent);
        service->stop(service);
        agent_lock(agent);
    }
}

static void shut_down(tl_agent *agent)
{
    agent->state = AGENT_LINGERING;
    stop_services(agent);
    sessions_hurry(agent);
    for (uint64_t before = UINT64_MAX; agent->unattended < before;) {
        before = agent->unattended;
        progress_wait(&agent->progress, nothing_is_unattended, agent, LINGER_TIME);
    }

    agent->state = AGENT_STOPPING;
    acceptor_stop(agent);
    stores_close_all(agent);
    peers_remove_all(agent);
    sessions_close_all(agent);
    copier_close(agent);
    targets_close_all(agent);
    inbox_close(agent);
    progress_sleep(&agent->progress, has_no_lanes, agent, NEVER);
    leases_close_all(agent);
    rdma_stop(agent);
    gpus_close(agent);

    agent_unlock(agent);
    log_forget_doorbell(&agent->log);
    progress_stop(&agent->progress);
    agent_lock(agent);
    agent_deregister_all(agent);
    agent->state = AGENT_CLOSED;
    progress_wake_waiters(&agent->progress);
}

void tl_agent_close(tl_agent *agent)
{
    if (!agent || !agent_is_ours(agent))
        return;
    agent_lock(agent);
    bool was_open = agent->state == AGENT_OPEN;
    if (was_open)
        shut_down(agent);
    else
        progress_sleep(&agent->progress, is_closed, agent, NEVER);
    agent_unlock(agent);
    /* A start that failed must return at once, because its caller may hold a lock that the log's
     * callback needs. */
    if (was_open)
        tl_log_flush(agent->has_started ? LOG_LINGER : 0);
}

void tl_agent_release(tl_agent *agent)
{
    if (!agent || !agent_is_ours(agent))
        return;
    tl_agent_close(agent);
    tl_peer_release(agent->self);
    agent_drop(agent);
}

tl_peer *tl_agent_self(tl_agent *agent)
{
    return agent ? agent->self : NULL;
}

tl_status tl_agent_describe(tl_agent *agent, tl_agent_info *result, size_t result_size)
{
    REQUIRE(agent && result);
    tl_status status = agent_enter(agent);
    if (status)
        return status;
    tl_agent_info info = {.regions = region_table_count(&agent->regions),
                          .peers = HASH_COUNT(agent->peers),
                          .live_transfers = agent->live_transfers,
                          .notifications_waiting = agent->inbox.waiting,
                          .notifications_dropped = agent->inbox.refused,
                          .notifications_unconfirmed = agent->unconfirmed,
                          .copy_kernel = copy_kernel_in_use()->name};
    agent_unlock(agent);
    copy_out(result, result_size, &info, sizeof info);
    return TL_OK;
}
