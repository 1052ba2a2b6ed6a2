/* Starting an agent from the bottom layer up, and closing it from the top down. */
#include "agent/agent.h"

#include "agent/options.h"
#include "agent/variables.h"
#include "platform/fd.h"
#include "platform/text.h"
#include "region/lease.h"
#include "transfer/trace.h"

#include <unistd.h>

#define LINGER_TIME SECOND /* without any unattended work ending */

static void destroy(struct context *context)
{
    tl_agent *agent = CONTAINER_OF(context, tl_agent, context);
    dispatcher_destroy(&agent->dispatcher);
    progress_destroy(&context->progress);
    options_free(&context->options);
    free(agent);
}

/* A transfer goes to the first executor that accepts it, and falls back on the later ones. */
static void add_executors(tl_agent *agent)
{
    gpu_executor_init(&agent->gpu, &agent->net, &agent->gpus);
    struct executor *const executors[] = {
        stores_init(&agent->stores, &agent->dispatcher, &agent->gpus),
        copier_init(&agent->copier, &agent->context),
        &agent->gpu.local.executor,
        &agent->net.connector,
        &agent->gpu.mapped,
        rdma_executor_init(&agent->rdma, &agent->net),
        &agent->gpu.staged,
        stream_executor_init(&agent->stream, &agent->net),
    };
    for (size_t i = 0; i < COUNT_OF(executors); i++)
        LL_CONCAT(agent->dispatcher.executors, executors[i]);
}

/* The agent's own log is not up yet, and a start that fails may have failed for this reason. */
static void warn_of_unknown_variables(const struct context *context)
{
    struct log log = {context->options.log_level, context->name, .doorbell = -1};
    struct unknown_variable unknown;
    for (char **entry = environ; entry && *entry; entry++) {
        if (variable_is_unknown(*entry, &unknown))
            log_write(&log, LOG_WARN, "%s", unknown.warning);
    }
}

static tl_status start(tl_agent *agent, const tl_option *options, size_t option_count)
{
    struct context *context = &agent->context;
    agent->registry.context = context;
    agent->gpus = (struct gpus){context, &agent->registry};
    /* Each of these steps is taken whether or not the others fail, because closing needs them. */
    tl_status status = options_load(&context->options, options, option_count);
    status = progress_start(&context->progress, &context->options) ?: status;
    status = dispatcher_init(&agent->dispatcher, &agent->registry) ?: status;
    net_init(&agent->net, &agent->dispatcher);
    add_executors(agent);
    callees_init(&agent->callees, &agent->net);
    warn_of_unknown_variables(context);
    if (status || (status = trace_start(context, &agent->dispatcher.trace)))
        return status;
    context->log =
        (struct log){context->options.log_level, context->name, context->progress.loops->kick};
    uint64_t *seed = &agent->registry.regions.seed;
    if ((status = system_random(seed, sizeof *seed) ?: rdma_start(&agent->rdma)))
        return status;
    context_lock(context);
    status = net_start(&agent->net);
    context_unlock(context);
    return status;
}

tl_status agent_create_with(const char *name, const tl_option *options, size_t option_count,
                            tl_status (*start_services)(tl_agent *agent), tl_agent **result)
{
    if (!text_is_name(name, strlen(name)))
        return FAIL(TL_ERR_INVALID, "an agent's name is 1 to %d bytes, with no control characters",
                    TL_MAX_NAME);
    tl_agent *agent = calloc(1, sizeof *agent);
    if (!agent)
        return FAIL_NO_MEMORY("an agent");
    agent->context.references = 1;
    agent->context.destroy = destroy;
    agent->context.fork_generation = fd_fork_generation();
    memcpy(agent->context.name, name, strlen(name) + 1);
    tl_status status = start(agent, options, option_count) ?: start_services(agent);
    if (status)
        tl_agent_release(agent);
    else
        (*result = agent)->has_started = true;
    return status;
}

static bool nothing_is_unattended(void *dispatcher)
{
    return !((struct dispatcher *)dispatcher)->unattended;
}

static bool is_closed(void *context)
{
    return ((struct context *)context)->state == CONTEXT_CLOSED;
}

/* Lets work without a handle finish, for as long as some of it keeps ending. */
static void linger(tl_agent *agent)
{
    struct dispatcher *dispatcher = &agent->dispatcher;
    for (struct service *service; (service = agent->services);) {
        agent->services = service->next;
        context_unlock(&agent->context);
        service->stop(service);
        context_lock(&agent->context);
    }
    sessions_request_acks(&agent->net);
    for (uint64_t before = UINT64_MAX; dispatcher->unattended < before;) {
        before = dispatcher->unattended;
        progress_wait(&agent->context.progress, nothing_is_unattended, dispatcher, LINGER_TIME);
    }
}

static void shut_down(tl_agent *agent)
{
    struct context *context = &agent->context;
    context->state = CONTEXT_LINGERING;
    linger(agent);

    context->state = CONTEXT_STOPPING;
    net_close(&agent->net);
    leases_close_all(&agent->registry);
    dispatcher_close(&agent->dispatcher);
    gpus_close(&agent->gpus);

    struct trace *trace = agent->dispatcher.trace;
    agent->dispatcher.trace = NULL;
    context_unlock(context);
    log_forget_doorbell(&context->log);
    progress_stop(&context->progress);
    trace_stop(trace, agent->has_started ? LOG_LINGER : 0);
    context_lock(context);
    agent_deregister_all(agent);
    context->state = CONTEXT_CLOSED;
    progress_wake_waiters(&context->progress);
}

void tl_agent_close(tl_agent *agent)
{
    if (!agent || !context_is_ours(&agent->context))
        return;
    context_lock(&agent->context);
    bool was_open = agent->context.state == CONTEXT_OPEN;
    if (was_open)
        shut_down(agent);
    else
        progress_sleep(&agent->context.progress, is_closed, &agent->context, NEVER);
    context_unlock(&agent->context);
    /* A start that failed must return at once, because its caller may hold a lock that the log's
     * callback needs. */
    if (was_open)
        tl_log_flush(agent->has_started ? LOG_LINGER : 0);
}

void tl_agent_release(tl_agent *agent)
{
    if (!agent || !context_is_ours(&agent->context))
        return;
    tl_agent_close(agent);
    tl_peer_release(agent->dispatcher.self);
    context_drop(&agent->context);
}
