/* A timer that ticks while there is work, for whatever has to notice a stall. */
#pragma once

#include "loop/context.h"

#define WATCHDOG_INTERVAL (100 * MILLISECOND)

struct watchdog {
    struct timer timer;
    int64_t started_at;
};

static inline int64_t watchdog_interval(const struct context *context)
{
    return MIN(WATCHDOG_INTERVAL, context->options.stall_timeout / 8);
}

/* Schedules the next tick, unless one is scheduled. */
static inline void watchdog_start(struct context *context, struct watchdog *watchdog)
{
    if (watchdog->timer.running)
        return;
    watchdog->started_at = clock_now();
    timer_start(&context->progress.timers, &watchdog->timer,
                watchdog->started_at + watchdog_interval(context));
}

/* How long this tick counts for. Time for which this process itself was frozen is nobody's stall.
 */
static inline int64_t watchdog_elapsed(const struct context *context,
                                       const struct watchdog *watchdog)
{
    return MIN(clock_now() - watchdog->started_at, 2 * watchdog_interval(context));
}
