/* Keeping the process within its budget of connections. Idle links are closed, oldest first, and
 * their next post dials again. Only an initiator knows that nothing is on its way, so a target
 * asks. */
#include "net/lane.h"

#define IDLE_ENOUGH (200 * MILLISECOND)

/* A few links are worth more than the descriptors that they would free, which the program may take.
 */
#define NEVER_SHED 16

static long excess_of(const tl_agent *agent)
{
    long count = connections_count();
    long relief = agent->lacks_descriptors ? MIN(count - NEVER_SHED, count / 4) : 0;
    return MAX(count - connections_budget(), relief);
}

static void shed(struct timer *timer)
{
    tl_agent *agent = CONTAINER_OF(timer, tl_agent, shedding);
    int64_t now = clock_now();
    long excess = excess_of(agent);
    agent->lacks_descriptors = false;
    struct lane *lane, *next;
    bool may_shed_later = false;
    DL_FOREACH_SAFE (agent->lanes, lane, next) {
        if (excess <= 0)
            return;
        if (lane->task.state != TASK_ASLEEP || now - lane->task.last_active < IDLE_ENOUGH) {
            may_shed_later = true;
        } else if (!lane->task.ended && lane->role->shed(lane)) {
            may_shed_later = true; /* lane 0 can go once its streams have */
            excess--;
        }
    }
    if (may_shed_later)
        lanes_shed(agent, false);
}

void lanes_shed(tl_agent *agent, bool is_short)
{
    agent->lacks_descriptors |= is_short;
    if (agent->shedding.running || excess_of(agent) <= 0)
        return;
    agent->shedding.fire = shed;
    timer_start(&agent->progress.timers, &agent->shedding, clock_now() + IDLE_ENOUGH / 4);
}
