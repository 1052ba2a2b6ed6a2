#include "loop/context.h"

#include "platform/fd.h"

bool context_is_ours(const struct context *context)
{
    return context->fork_generation == fd_fork_generation();
}

tl_status context_closed_error(const struct context *context)
{
    if (context_is_ours(context))
        return FAIL(TL_ERR_CLOSED, "agent '%s' is closed", context->name);
    return FAIL(TL_ERR_CLOSED,
                "agent '%s' belongs to the parent process; create one after the fork",
                context->name);
}

tl_status context_enter_any(struct context *context)
{
    if (!context_is_ours(context))
        return context_closed_error(context);
    context_lock(context);
    return TL_OK;
}

tl_status context_enter(struct context *context)
{
    tl_status status = context_enter_any(context);
    if (status || context->state == CONTEXT_OPEN)
        return status;
    context_unlock(context);
    return context_closed_error(context);
}

void context_hold(struct context *context)
{
    atomic_fetch_add_explicit(&context->references, 1, memory_order_relaxed);
}

void context_drop(struct context *context)
{
    if (atomic_fetch_sub_explicit(&context->references, 1, memory_order_acq_rel) == 1 &&
        context_is_ours(context))
        context->destroy(context);
}
