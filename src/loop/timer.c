#include "loop/timer.h"

#include "platform/util.h"

#include <sys/timerfd.h>

static struct timer *meld(struct timer *a, struct timer *b)
{
    if (!a || !b)
        return a ? a : b;
    struct timer *parent = a->when <= b->when ? a : b, *child = parent == a ? b : a;
    child->sibling = parent->child;
    if (child->sibling)
        child->sibling->back = child;
    child->back = parent;
    parent->child = child;
    return parent;
}

static struct timer *pop(struct timer **list)
{
    struct timer *timer = *list;
    if (timer) {
        *list = timer->sibling;
        timer->sibling = timer->back = NULL;
    }
    return timer;
}

static struct timer *meld_siblings(struct timer *siblings)
{
    struct timer *pairs = NULL, *root = NULL;
    while (siblings) {
        struct timer *left = pop(&siblings), *pair = meld(left, pop(&siblings));
        pair->sibling = pairs;
        pairs = pair;
    }
    while (pairs)
        root = meld(root, pop(&pairs));
    return root;
}

static void set_alarm(struct timers *timers)
{
    if (!timers->first || timers->first->when >= timers->alarm)
        return;
    timers->alarm = timers->first->when;
    struct itimerspec alarm = {.it_value = clock_timespec(timers->alarm)};
    timerfd_settime(timers->fd, TFD_TIMER_ABSTIME, &alarm, NULL);
}

void timer_start(struct timers *timers, struct timer *timer, int64_t when)
{
    timer_stop(timers, timer);
    timer->when = when;
    timer->running = true;
    timers->first = meld(timers->first, timer);
    set_alarm(timers);
}

void timer_stop(struct timers *timers, struct timer *timer)
{
    if (!timer->running)
        return;
    struct timer *orphans = meld_siblings(timer->child);
    if (timer == timers->first) {
        timers->first = orphans;
    } else {
        *(timer->back->child == timer ? &timer->back->child : &timer->back->sibling) =
            timer->sibling;
        if (timer->sibling)
            timer->sibling->back = timer->back;
        timers->first = meld(timers->first, orphans);
    }
    *timer = (struct timer){.fire = timer->fire};
}

void timers_expire(struct timers *timers, int64_t now)
{
    while (timers->first && timers->first->when <= now) {
        struct timer *timer = timers->first;
        timer_stop(timers, timer);
        timer->fire(timer);
    }
    timers->alarm = NEVER;
    set_alarm(timers);
}
