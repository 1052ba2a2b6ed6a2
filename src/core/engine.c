#include "core/engine.h"

#include "core/balance.h"
#include "platform/containers.h"
#include "platform/error.h"
#include "platform/fd.h"
#include "platform/log.h"

#include <sys/epoll.h>

#define EVENTS_PER_POLL 64
/* Waking an idle core can take longer than filling a ring. If both ends of a large transfer slept
 * after SPIN_TIME, each would keep finding the other asleep. On busy cores no such wake-up is
 * needed, and spinning would use up the thread's share. */
#define PATIENT_SPIN_TIME (2 * MILLISECOND)
#define TURN_TIME (100 * MICROSECOND)
/* While only in-memory tasks are lively, this is how long other events may wait. */
#define EPOLL_INTERVAL (20 * MICROSECOND)

tl_status engine_open(struct engine *engine)
{
    engine->epoll = FD_OPEN(epoll_create1(EPOLL_CLOEXEC));
    engine->kick = flag_open();
    /* Level-triggered and lowered by the thread alone, so that a guest's poll cannot swallow it. */
    struct epoll_event event = {.events = EPOLLIN, .data.fd = engine->kick};
    if (engine->epoll >= 0 && engine->kick >= 0 &&
        epoll_ctl(engine->epoll, EPOLL_CTL_ADD, engine->kick, &event) == 0)
        return TL_OK;
    engine_close(engine);
    return FAIL(TL_ERR_SYSTEM, "cannot create an epoll set: %m");
}

void engine_close(struct engine *engine)
{
    fd_close(&engine->epoll);
    fd_close(&engine->kick);
}

void engine_kick(struct engine *engine)
{
    if (engine->thread_state != THREAD_ASLEEP)
        return;
    engine->thread_state = THREAD_RUNNING;
    flag_set(engine->kick, true);
}

tl_status watch_start(struct engine *engine, struct watch *watch, uint32_t events)
{
    struct progress *progress = engine->progress;
    size_t index = (size_t)watch->fd, capacity = progress->watch_capacity;
    if (index >= capacity) {
        size_t larger = 2 * index + 64;
        struct watch **grown = realloc(progress->watches, larger * sizeof(struct watch *));
        if (!grown)
            return FAIL_NO_MEMORY("the descriptor table");
        memset(grown + capacity, 0, (larger - capacity) * sizeof(struct watch *));
        progress->watches = grown;
        progress->watch_capacity = larger;
    }
    struct epoll_event event = {.events = events | EPOLLET, .data.fd = watch->fd};
    if (epoll_ctl(engine->epoll, EPOLL_CTL_ADD, watch->fd, &event))
        return FAIL(TL_ERR_SYSTEM, "cannot watch a descriptor: %m");
    progress->watches[index] = watch;
    watch->engine = engine;
    watch->events = events;
    return TL_OK;
}

void watch_renew(struct watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events | EPOLLET, .data.fd = watch->fd};
    if (watch->engine)
        epoll_ctl(watch->engine->epoll, EPOLL_CTL_MOD, watch->fd, &event);
}

void watch_stop(struct watch *watch)
{
    if (!watch->engine)
        return;
    epoll_ctl(watch->engine->epoll, EPOLL_CTL_DEL, watch->fd, NULL);
    watch->engine->progress->watches[watch->fd] = NULL;
    watch->engine = NULL;
}

static void enqueue(struct task *task)
{
    struct engine *engine = task->engine;
    DL_APPEND(engine->queue, task);
    engine->queued++;
    engine->queued_for_events += task->fed_by_events;
    task->state = TASK_QUEUED;
}

static void dequeue(struct task *task)
{
    struct engine *engine = task->engine;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a queued task is in this list */
    DL_DELETE(engine->queue, task);
    engine->queued--;
    engine->queued_for_events -= task->fed_by_events;
    task->state = TASK_RESTING;
}

void task_wake(struct task *task)
{
    task->woken = true;
    if (task->state != TASK_RESTING)
        return;
    enqueue(task);
    if (!task->engine->guests)
        engine_kick(task->engine);
}

void task_end(struct task *task)
{
    task->ended = true;
    balance_forget(task);
    if (task->state == TASK_QUEUED)
        dequeue(task);
    if (task->state != TASK_RUNNING)
        task->ops->destroy(task);
}

/* The new epoll set reports whatever is ready, so no event is lost. */
void task_move(struct task *task, struct engine *engine)
{
    task->destination = task->state == TASK_RUNNING && engine != task->engine ? engine : NULL;
    if (task->state == TASK_RUNNING || engine == task->engine ||
        watch_start(engine, task->watch, task->watch->events))
        return;
    epoll_ctl(task->engine->epoll, EPOLL_CTL_DEL, task->watch->fd, NULL);
    bool was_queued = task->state == TASK_QUEUED;
    if (was_queued)
        dequeue(task);
    task->engine = engine;
    if (was_queued)
        task_wake(task);
}

static int64_t spin_time(const struct task *task, int64_t now)
{
    if (task->spin == SPIN_PATIENTLY && now >= task->engine->progress->contention.until)
        return PATIENT_SPIN_TIME;
    return task->spin == SPIN_NOT ? 0 : SPIN_TIME;
}

/* Leaves the task queued, unless it has ended or has gone to rest. */
static void run_task(struct task *task, bool brief, int64_t *now)
{
    struct engine *engine = task->engine;
    bool was_woken = task->woken;
    dequeue(task);
    task->state = TASK_RUNNING;
    task->woken = false;
    engine->running++;
    int64_t start = *now;
    bool worked = task->ops->run(task, brief);
    engine->running--;
    task->state = TASK_RESTING;
    if (worked)
        engine->last_active = *now = clock_now();
    if (worked && task->home && !brief && !task->ended)
        balance_note(task, *now - start, *now);
    if (worked || was_woken)
        task->last_active = *now;
    if (task->ended) {
        task->ops->destroy(task);
        progress_announce(engine->progress);
        return;
    }
    if (task->woken || *now - task->last_active < spin_time(task, *now) || !task->ops->rest(task))
        enqueue(task);
    if (task->destination)
        task_move(task, task->destination);
}

void task_nudge(struct task *task)
{
    int64_t now = task->engine->last_active;
    if (task->state == TASK_QUEUED && task->engine == task->engine->progress->engines)
        run_task(task, true, &now);
}

bool engine_rest_tasks(struct engine *engine)
{
    for (struct task *task; (task = engine->queue);) {
        if (task->woken || !task->ops->rest(task))
            return false;
        dequeue(task);
    }
    return true;
}

static void poll_events(struct engine *engine, bool block)
{
    struct progress *progress = engine->progress;
    struct epoll_event events[EVENTS_PER_POLL];
    progress_unlock(progress);
    int count = epoll_wait(engine->epoll, events, EVENTS_PER_POLL, block ? -1 : 0);
    /* Lowered first: whoever raises it afterwards is seen either below, or at the next poll. */
    for (int i = 0; block && i < count; i++) {
        if (events[i].data.fd == engine->kick)
            flag_set(engine->kick, false);
    }
    log_start_writer();
    progress_lock(progress);
    if (block)
        engine->thread_state = THREAD_RUNNING;
    for (int i = 0; i < count; i++) {
        size_t index = (size_t)events[i].data.fd;
        if (index < progress->watch_capacity && progress->watches[index])
            progress->watches[index]->ready(progress->watches[index], events[i].events);
    }
}

void engine_sleep(struct engine *engine)
{
    engine->thread_state = THREAD_ASLEEP;
    poll_events(engine, true);
    engine->last_active = engine->last_epoll = clock_now();
}

void engine_turn(struct engine *engine, int64_t *now)
{
    struct progress *progress = engine->progress;
    int64_t start = *now;
    bool has_news = engine->queue && engine->queue->woken;
    if (start - engine->last_epoll >= EPOLL_INTERVAL ||
        (!has_news && (!engine->queued || engine->queued_for_events))) {
        engine->last_epoll = start;
        poll_events(engine, false);
    }
    engine->holds_up_peer = false;
    for (unsigned left = engine->queued; left && engine->queue && *now - start < TURN_TIME; left--)
        run_task(engine->queue, false, now);
    /* Last, so that an answer which has already arrived beats its deadline. */
    if (progress->timers_due && engine == progress->engines) {
        progress->timers_due = false;
        timers_expire(&progress->timers, *now = clock_now());
    }
}
