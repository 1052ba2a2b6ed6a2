/* A loop's epoll set and its queue of tasks. progress.c decides which thread drives them. */
#pragma once

#include "loop/progress.h"
#include "platform/util.h"

/* How long a task is polled, and a waiter spins, after the last sign of life. About what a sleep
 * and a wake-up cost, so that spinning is never much worse than sleeping at once. */
#define SPIN_TIME (50 * MICROSECOND)

tl_status loop_open(struct loop *loop);
void loop_close(struct loop *loop);

/* Wakes the loop's thread from epoll_wait(). */
void loop_kick(struct loop *loop);

/* Sleeps until there is an event. Only the loop's own thread may. */
void loop_sleep(struct loop *loop);

/* Handles events and gives queued tasks a turn each, for a bounded time. Keeps `now` current. */
void loop_turn(struct loop *loop, int64_t *now);

/* Puts the queued tasks to sleep. False if one still has work. */
bool loop_arm_tasks(struct loop *loop);
