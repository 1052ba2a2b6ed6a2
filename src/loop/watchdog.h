/* A timer that ticks while there is work, for whatever has to notice a stall. */
#pragma once

#include "agent/agent.h"

#define WATCHDOG_INTERVAL (100 * MILLISECOND)

struct watchdog {
    struct timer timer;
    int64_t wound_at;
};

static inline int64_t watchdog_interval(const tl_agent *agent)
{
    return MIN(WATCHDOG_INTERVAL, agent->options.stall_timeout / 8);
}

/* Makes it tick once more, unless it is going to. */
static inline void watchdog_wind(tl_agent *agent, struct watchdog *watchdog)
{
    if (watchdog->timer.running)
        return;
    watchdog->wound_at = clock_now();
    timer_start(&agent->progress.timers, &watchdog->timer,
                watchdog->wound_at + watchdog_interval(agent));
}

/* How long this tick counts for. Time for which this process itself was frozen is nobody's stall.
 */
static inline int64_t watchdog_elapsed(const tl_agent *agent, const struct watchdog *watchdog)
{
    return MIN(clock_now() - watchdog->wound_at, 2 * watchdog_interval(agent));
}
