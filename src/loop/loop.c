#include "loop/loop.h"

#include "loop/balance.h"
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
#define RECENT_CALL MILLISECOND
#define TURN_TIME (100 * MICROSECOND)
/* While only polled tasks are awake, this is how long other events may wait. */
#define EPOLL_INTERVAL (20 * MICROSECOND)

tl_status loop_open(struct loop *loop)
{
    loop->epoll = FD_OPEN(epoll_create1(EPOLL_CLOEXEC));
    loop->kick = flag_open();
    /* Level-triggered and lowered by the thread alone, so that a caller's poll cannot swallow it.
     */
    struct epoll_event event = {.events = EPOLLIN, .data.fd = loop->kick};
    if (loop->epoll >= 0 && loop->kick >= 0 &&
        epoll_ctl(loop->epoll, EPOLL_CTL_ADD, loop->kick, &event) == 0)
        return TL_OK;
    loop_close(loop);
    return FAIL(TL_ERR_SYSTEM, "cannot create an epoll set: %m");
}

void loop_close(struct loop *loop)
{
    fd_close(&loop->epoll);
    fd_close(&loop->kick);
}

void loop_kick(struct loop *loop)
{
    if (loop->thread_state != THREAD_ASLEEP)
        return;
    loop->thread_state = THREAD_RUNNING;
    flag_set(loop->kick, true);
}

tl_status watch_start(struct loop *loop, struct watch *watch, uint32_t events)
{
    struct progress *progress = loop->progress;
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
    if (epoll_ctl(loop->epoll, EPOLL_CTL_ADD, watch->fd, &event))
        return FAIL(TL_ERR_SYSTEM, "cannot watch a descriptor: %m");
    progress->watches[index] = watch;
    watch->loop = loop;
    watch->events = events;
    return TL_OK;
}

void watch_renew(struct watch *watch, uint32_t events)
{
    struct epoll_event event = {.events = events | EPOLLET, .data.fd = watch->fd};
    if (watch->loop)
        epoll_ctl(watch->loop->epoll, EPOLL_CTL_MOD, watch->fd, &event);
}

void watch_stop(struct watch *watch)
{
    if (!watch->loop)
        return;
    epoll_ctl(watch->loop->epoll, EPOLL_CTL_DEL, watch->fd, NULL);
    watch->loop->progress->watches[watch->fd] = NULL;
    watch->loop = NULL;
}

static void enqueue(struct task *task)
{
    struct loop *loop = task->loop;
    assert(task->state == TASK_ASLEEP);
    DL_APPEND(loop->queue, task);
    loop->queued++;
    loop->queued_for_events += task->fed_by_events;
    task->state = TASK_QUEUED;
}

static void dequeue(struct task *task)
{
    struct loop *loop = task->loop;
    assert(task->state == TASK_QUEUED && loop->queue);
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a queued task is in this list */
    DL_DELETE(loop->queue, task);
    loop->queued--;
    loop->queued_for_events -= task->fed_by_events;
    task->state = TASK_ASLEEP;
}

void task_wake(struct task *task)
{
    ASSERT_LOCKED(task->loop->progress);
    task->woken = true;
    if (task->state != TASK_ASLEEP)
        return;
    enqueue(task);
    if (!task->loop->callers)
        loop_kick(task->loop);
}

void task_wake_next(struct task *task)
{
    task_wake(task);
    if (task->state != TASK_QUEUED)
        return;
    /* NOLINTNEXTLINE(clang-analyzer-core.NullDereference): a queued task is in this list */
    DL_DELETE(task->loop->queue, task);
    DL_PREPEND(task->loop->queue, task);
    task->loop->has_next = true;
}

void task_end(struct task *task)
{
    ASSERT_LOCKED(task->loop->progress);
    task->ended = true;
    balance_forget(task);
    if (task->state == TASK_QUEUED)
        dequeue(task);
    if (task->state != TASK_RUNNING)
        task->ops->destroy(task);
}

/* The new epoll set reports whatever is ready, so no event is lost. */
void task_move(struct task *task, struct loop *loop)
{
    task->destination = task->state == TASK_RUNNING && loop != task->loop ? loop : NULL;
    if (task->state == TASK_RUNNING || loop == task->loop ||
        watch_start(loop, task->watch, task->watch->events))
        return;
    epoll_ctl(task->loop->epoll, EPOLL_CTL_DEL, task->watch->fd, NULL);
    bool was_queued = task->state == TASK_QUEUED;
    if (was_queued)
        dequeue(task);
    task->loop = loop;
    if (was_queued)
        task_wake(task);
}

static int64_t spin_time(const struct task *task, int64_t now)
{
    const struct loop *loop = task->loop;
    bool is_contended = now < loop->progress->contention.until;
    if (task->spin == SPIN_PATIENTLY && !is_contended)
        return PATIENT_SPIN_TIME;
    /* With no core free, the thread has probably preempted the caller that woke it, and that caller
     * cannot take its result until the thread sleeps. Over sockets, sleeping at once gains nothing.
     */
    if (is_contended && task->spin == SPIN_BRIEFLY && !task->fed_by_events && !loop->callers &&
        now - loop->caller_left < RECENT_CALL)
        return 0;
    return task->spin == SPIN_NOT || task->is_event_driven ? 0 : SPIN_TIME;
}

static bool may_sleep(struct task *task)
{
    return !task->woken && (!task->ops->arm || task->ops->arm(task));
}

/* Leaves the task queued, unless it has ended or has gone to sleep. */
static void run_task(struct task *task, bool brief, int64_t *now)
{
    struct loop *loop = task->loop;
    bool was_woken = task->woken;
    dequeue(task);
    task->state = TASK_RUNNING;
    task->woken = false;
    loop->running++;
    int64_t start = *now;
    bool worked = task->ops->run(task, brief);
    loop->running--;
    task->state = TASK_ASLEEP;
    if (worked)
        loop->last_active = *now = clock_now();
    if (worked && task->home && !brief && !task->ended)
        balance_record(task, *now - start, *now);
    if (worked || was_woken)
        task->last_active = *now;
    if (task->ended) {
        task->ops->destroy(task);
        progress_wake_waiters(loop->progress);
        return;
    }
    if (*now - task->last_active < spin_time(task, *now) || !may_sleep(task))
        enqueue(task);
    if (task->destination)
        task_move(task, task->destination);
}

void task_nudge(struct task *task)
{
    if (task && task->state == TASK_QUEUED && task->loop == task->loop->progress->loops)
        run_task(task, true, &(int64_t){task->loop->last_active});
}

bool loop_arm_tasks(struct loop *loop)
{
    for (struct task *task; (task = loop->queue);) {
        if (!may_sleep(task))
            return false;
        dequeue(task);
    }
    return true;
}

static void poll_events(struct loop *loop, bool block)
{
    struct progress *progress = loop->progress;
    struct epoll_event events[EVENTS_PER_POLL];
    progress_unlock(progress);
    int count = epoll_wait(loop->epoll, events, EVENTS_PER_POLL, block ? -1 : 0);
    /* Lowered first: whoever raises it afterwards is seen either below, or at the next poll. */
    for (int i = 0; block && i < count; i++) {
        if (events[i].data.fd == loop->kick)
            flag_set(loop->kick, false);
    }
    log_start_writer();
    progress_lock(progress);
    if (block)
        loop->thread_state = THREAD_RUNNING;
    for (int i = 0; i < count; i++) {
        size_t index = (size_t)events[i].data.fd;
        if (index < progress->watch_capacity && progress->watches[index])
            progress->watches[index]->ready(progress->watches[index], events[i].events);
    }
}

void loop_sleep(struct loop *loop)
{
    loop->thread_state = THREAD_ASLEEP;
    poll_events(loop, true);
    loop->last_active = loop->last_epoll = clock_now();
}

void loop_turn(struct loop *loop, int64_t *now)
{
    struct progress *progress = loop->progress;
    int64_t start = *now;
    bool has_news = loop->queue && loop->queue->woken;
    if (start - loop->last_epoll >= EPOLL_INTERVAL ||
        (!has_news && (!loop->queued || loop->queued_for_events))) {
        loop->last_epoll = start;
        poll_events(loop, false);
    }
    loop->holds_up_peer = false;
    for (unsigned left = loop->queued; left && loop->queue && *now - start < TURN_TIME; left--) {
        loop->has_next = false;
        run_task(loop->queue, false, now);
        left += loop->has_next;
    }
    /* Last, so that an answer which has already arrived beats its deadline. */
    if (progress->timers_due && loop == progress->loops) {
        progress->timers_due = false;
        timers_expire(&progress->timers, *now = clock_now());
    }
}
