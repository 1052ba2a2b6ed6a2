/* What loop.c, which runs tasks, offers progress.c, which decides who runs them. */
#pragma once

#include "loop/progress.h"
#include "platform/util.h"

/* How long a task is polled, and a waiter spins, after the last sign of life. About what a sleep
 * and a wake-up cost, so that spinning is never much worse than sleeping at once. */
#define SPIN_TIME (50 * MICROSECOND)

tl_status loop_open(struct loop *loop);
void loop_close(struct loop *loop);

/* Gets the thread out of epoll. */
void loop_kick(struct loop *loop);

/* For the thread alone: sleeps until there is an event. */
void loop_sleep(struct loop *loop);

/* Handles events and gives queued tasks a turn each, for a bounded time. Keeps `now` current. */
void loop_turn(struct loop *loop, int64_t *now);

/* False if some task still has work. */
bool loop_arm_tasks(struct loop *loop);
