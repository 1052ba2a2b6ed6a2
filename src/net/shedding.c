/* Keeping the process within its budget of connections. Idle links are closed, oldest first, and
 * their next post dials again. Only an initiator knows that nothing is on its way, so a target
 * asks. */
#include "net/lane.h"

#define IDLE_ENOUGH (200 * MILLISECOND)

/* A few links are worth more than the descriptors that they would free, which the program may take.
 */
#define NEVER_SHED 16

static long excess_of(const struct net *net)
{
    long count = connections_count();
    long relief = net->lacks_descriptors ? MIN(count - NEVER_SHED, count / 4) : 0;
    return MAX(count - connections_budget(), relief);
}

static void shed(struct timer *timer)
{
    struct net *net = CONTAINER_OF(timer, struct net, shedding);
    int64_t now = clock_now();
    long excess = excess_of(net);
    net->lacks_descriptors = false;
    struct lane *lane, *next;
    bool may_shed_later = false;
    DL_FOREACH_SAFE (net->lanes, lane, next) {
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
        lanes_shed(net, false);
}

void lanes_shed(struct net *net, bool is_short)
{
    net->lacks_descriptors |= is_short;
    if (net->shedding.running || excess_of(net) <= 0)
        return;
    net->shedding.fire = shed;
    timer_start(&net->context->progress.timers, &net->shedding, clock_now() + IDLE_ENOUGH / 4);
}
