#include "loop/balance.h"

#include "loop/loop.h"
#include "platform/containers.h"

#define INTERVAL (2 * MILLISECOND)
#define SATURATED 600
#define LEAST_GAIN 100 /* between the two loops, after a move */
#define QUIET 5
#define QUIET_CHECKS 25

static unsigned number_of(const struct loop *loop)
{
    return (unsigned)(loop - loop->progress->loops);
}

unsigned balance_choose(const unsigned *loads, unsigned loops, unsigned current, unsigned load)
{
    unsigned least = 0;
    for (unsigned loop = 1; loop < loops; loop++)
        least = loads[loop] < loads[least] ? loop : least;
    bool gains = load >= QUIET && loads[least] + load + LEAST_GAIN <= loads[current];
    return loads[current] >= SATURATED && gains ? least : current;
}

void balance_record(struct task *task, int64_t time, int64_t now)
{
    struct progress *progress = task->loop->progress;
    if (progress->spread_limit < 2)
        return;
    task->load.time += time;
    if (task->load.prev)
        return;
    DL_APPEND2(progress->loaded, task, load.prev, load.next);
    if (!progress->balance_timer.running) {
        progress->balanced_at = now;
        timer_start(&progress->timers, &progress->balance_timer, now + INTERVAL);
    }
}

void balance_forget(struct task *task)
{
    if (task->load.prev)
        DL_DELETE2(task->loop->progress->loaded, task, load.prev, load.next);
    task->load.prev = NULL;
    task->load.quiet_checks = 0;
}

static unsigned load_of(const struct task *task, int64_t interval)
{
    return (unsigned)(MIN(task->load.time, interval) * 1000 / interval);
}

void balance_check(struct timer *timer)
{
    struct progress *progress = CONTAINER_OF(timer, struct progress, balance_timer);
    int64_t now = clock_now(), interval = MAX(now - progress->balanced_at, 1);
    unsigned loads[MAX_LOOPS] = {0};
    struct task *task, *next;
    DL_FOREACH2 (progress->loaded, task, load.next)
        loads[number_of(task->loop)] += load_of(task, interval);
    DL_FOREACH_SAFE2 (progress->loaded, task, next, load.next) {
        unsigned from = number_of(task->loop), load = load_of(task, interval);
        unsigned to = balance_choose(loads, progress->spread_limit, from, load);
        loads[from] -= load;
        loads[to] += load;
        task->load.time = 0;
        task->load.quiet_checks = load < QUIET ? task->load.quiet_checks + 1 : 0;
        if (to != from && progress_has_loop(progress, to))
            task_move(task, &progress->loops[to]);
        else if (task->load.quiet_checks >= QUIET_CHECKS)
            task_move(task, task->home);
        if (task->load.quiet_checks && task->loop == task->home && !task->destination)
            balance_forget(task);
    }
    progress->balanced_at = now;
    if (progress->loaded)
        timer_start(&progress->timers, timer, now + INTERVAL);
}
