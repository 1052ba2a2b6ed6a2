/* What every layer shares of one agent: its lock and loops, options, log and lifetime.
 *
 * Closing stops all work, and freeing comes later. Each peer and completion queue holds a reference
 * to the context, so any handle can reach the lock and learn that the agent is closed.
 */
#pragma once

#include "loop/progress.h"
#include "platform/containers.h"
#include "platform/require.h"

struct context {
    struct progress progress;
    /* While lingering, no call is accepted, but work without a handle goes on. */
    enum { CONTEXT_OPEN, CONTEXT_LINGERING, CONTEXT_STOPPING, CONTEXT_CLOSED } state;
    unsigned fork_generation;
    atomic_uint references;
    void (*destroy)(struct context *context);
    struct options options;
    struct log log;
    char name[TL_MAX_NAME + 1];
};

/* False in a forked child, which must not touch the lock or the threads. */
bool context_is_ours(const struct context *context);

/* Sets the error for a closed or inherited agent, and returns TL_ERR_CLOSED. */
tl_status context_closed_error(const struct context *context);

/* Takes the lock if the agent is open. */
tl_status context_enter(struct context *context);

/* Takes the lock even if the agent is closed, for handles that can still say how they ended. */
tl_status context_enter_any(struct context *context);

static inline void context_lock(struct context *context)
{
    progress_lock(&context->progress);
}

static inline void context_unlock(struct context *context)
{
    progress_unlock(&context->progress);
}

void context_hold(struct context *context);
void context_drop(struct context *context);
