/* What engine.c, which runs tasks, offers progress.c, which decides who runs them. */
#pragma once

#include "core/progress.h"
#include "platform/util.h"

/* How long a task is polled, and a waiter spins, after the last sign of life. About what a sleep
 * and a wake-up cost, so that spinning is never much worse than sleeping at once. */
#define SPIN_TIME (50 * MICROSECOND)

tl_status engine_open(struct engine *engine);
void engine_close(struct engine *engine);

/* Gets the thread out of epoll. */
void engine_kick(struct engine *engine);

/* For the thread alone: sleeps until there is an event. */
void engine_sleep(struct engine *engine);

/* Handles events and gives queued tasks a turn each, for a bounded time. Keeps `now` current. */
void engine_turn(struct engine *engine, int64_t *now);

/* False if some task still has work. */
bool engine_rest_tasks(struct engine *engine);
