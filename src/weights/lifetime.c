#include "weights/lifetime.h"

void lifetime_hold(struct lifetime *lifetime)
{
    atomic_fetch_add(&lifetime->references, 1);
}

void lifetime_drop(struct lifetime *lifetime)
{
    if (atomic_fetch_sub(&lifetime->references, 1) > 1)
        return;
    struct context *context = lifetime->context;
    pthread_mutex_destroy(&lifetime->stopping);
    pthread_mutex_destroy(&lifetime->closing);
    lifetime->ops->destroy(lifetime);
    context_drop(context);
}

static void stop(struct lifetime *lifetime)
{
    pthread_mutex_lock(&lifetime->stopping);
    context_lock(lifetime->context);
    bool was_stopped = lifetime->is_stopped;
    lifetime->is_stopped = true;
    context_unlock(lifetime->context);
    if (!was_stopped)
        lifetime->ops->stop(lifetime);
    pthread_mutex_unlock(&lifetime->stopping);
}

static void stop_for_agent(struct service *service)
{
    struct lifetime *lifetime = CONTAINER_OF(service, struct lifetime, service);
    stop(lifetime);
    lifetime_drop(lifetime);
}

void lifetime_init(struct lifetime *lifetime, const struct lifetime_ops *ops, tl_agent *agent)
{
    *lifetime = (struct lifetime){{stop_for_agent}, ops, agent, agent_context(agent), 1};
    pthread_mutex_init(&lifetime->stopping, NULL);
    pthread_mutex_init(&lifetime->closing, NULL);
    context_hold(lifetime->context);
}

tl_status lifetime_start(struct lifetime *lifetime)
{
    lifetime_hold(lifetime);
    tl_status status = agent_add_service(lifetime->agent, &lifetime->service);
    if (status)
        atomic_fetch_sub(&lifetime->references, 1);
    return status;
}

tl_status lifetime_enter(struct lifetime *lifetime, const char *what)
{
    tl_status status = context_enter(lifetime->context);
    if (status || !lifetime->is_stopped)
        return status;
    context_unlock(lifetime->context);
    return FAIL(TL_ERR_CLOSED, "this %s is closed", what);
}

/* Deregistering may wait for the agent to finish closing, so `stopping` is not held meanwhile. */
tl_status lifetime_close(struct lifetime *lifetime)
{
    if (!context_is_ours(lifetime->context))
        return TL_OK;
    stop(lifetime);
    if (agent_remove_service(lifetime->agent, &lifetime->service))
        atomic_fetch_sub(&lifetime->references, 1);
    pthread_mutex_lock(&lifetime->closing);
    if (!lifetime->is_closed)
        lifetime->closed_as = lifetime->ops->deregister(lifetime);
    lifetime->is_closed = true;
    pthread_mutex_unlock(&lifetime->closing);
    return lifetime->closed_as ? FAIL(lifetime->closed_as,
                                      "a frozen peer has some of the tensors mapped on their GPU, "
                                      "so their memory must stay allocated")
                               : TL_OK;
}

void lifetime_release(struct lifetime *lifetime)
{
    if (!context_is_ours(lifetime->context))
        return;
    lifetime_close(lifetime);
    lifetime_drop(lifetime);
}
