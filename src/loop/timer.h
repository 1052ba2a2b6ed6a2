/* Timers in a pairing heap, behind one timerfd. Starting one never allocates, so it cannot fail. */
#pragma once

#include <stdbool.h>
#include <stdint.h>

struct timer {
    void (*fire)(struct timer *timer);
    int64_t when;
    bool running;
    struct timer *child, *sibling, *back; /* `back` is the parent of a first child */
};

struct timers {
    struct timer *first;
    int fd;
    int64_t alarm; /* when the timerfd will ring; it is only ever moved earlier */
};

void timer_start(struct timers *timers, struct timer *timer, int64_t when);
void timer_stop(struct timers *timers, struct timer *timer);

/* Fires what is due. Call it after the timerfd has rung. */
void timers_expire(struct timers *timers, int64_t now);
