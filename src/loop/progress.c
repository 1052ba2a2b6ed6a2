#include "loop/balance.h"
#include "loop/loop.h"
#include "platform/containers.h"
#include "platform/cores.h"
#include "platform/error.h"
#include "platform/fd.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

/* A caller that returns within this time is in a polling loop, and can be left to drive. */
#define EAGER_GAP (10 * MICROSECOND)
#define EAGER_FROM 3
#define EAGER_MOST 9

/* How often a thread that stands by looks whether the callers have gone. */
#define STANDBY_LEAST (100 * MICROSECOND)
#define STANDBY_MOST (500 * MICROSECOND)

/* From here on a spinner offers its core, in case the one it waits for is queued behind it. */
#define YIELD_AFTER (5 * MICROSECOND)
#define LOCK_SPINS 200

struct sleeper {
    struct sleeper *prev, *next;
    pthread_cond_t wake;
    condition_fn *condition;
    void *argument;
};

_Thread_local const struct progress *progress_held;

/* The lock is held for moments, so spinning for it beats sleeping. */
void progress_lock(struct progress *progress)
{
#ifndef NDEBUG
    assert(!progress_held);
    progress_held = progress;
#endif
    if (pthread_mutex_trylock(&progress->mutex) == 0)
        return;
    atomic_fetch_add_explicit(&progress->contenders, 1, memory_order_relaxed);
    for (int spins = 0; pthread_mutex_trylock(&progress->mutex); spins++) {
        if (spins == LOCK_SPINS) {
            pthread_mutex_lock(&progress->mutex);
            break;
        }
        cpu_relax();
    }
    atomic_fetch_sub_explicit(&progress->contenders, 1, memory_order_relaxed);
}

static void yield(struct progress *progress)
{
    progress_unlock(progress);
    int64_t start = clock_now();
    sched_yield();
    int64_t end = clock_now();
    progress_lock(progress);
    contention_record_yield(&progress->contention, start, end);
}

/* Between two turns: lets other threads have the lock, and when idle, the core. */
static void between_turns(const struct loop *loop, int64_t now, int64_t idle_time)
{
    struct progress *progress = loop->progress;
    if (idle_time >= YIELD_AFTER &&
        (now >= progress->contention.until || (loop->holds_up_peer && loop->callers)))
        yield(progress);
    progress_unlock(progress);
    for (int spins = 0; spins < LOCK_SPINS; spins++) {
        if (!atomic_load_explicit(&progress->contenders, memory_order_relaxed))
            break;
        cpu_relax();
    }
    progress_lock(progress);
}

static bool callers_are_driving(const struct loop *loop, int64_t now)
{
    bool is_polled = loop->polling_callers || now - loop->caller_polled < SPIN_TIME;
    return loop->caller_is_waiting || (is_polled && loop->eagerness >= EAGER_FROM);
}

static void *run_thread(void *argument)
{
    struct loop *loop = argument;
    struct progress *progress = loop->progress;
    int64_t standby = STANDBY_LEAST;
    bool is_prompt = false;
    progress_lock(progress);
    while (!progress->stopping) {
        int64_t now = clock_now();
        /* On cores that are free, short time slices would only lose the thread to pollers. */
        if (is_prompt != (now < progress->contention.until)) {
            progress_unlock(progress);
            cores_wake_promptly(is_prompt = !is_prompt);
            progress_lock(progress);
            continue;
        }
        if (callers_are_driving(loop, now)) {
            loop->thread_state = THREAD_STANDBY;
            condition_wait(&loop->standby, &progress->mutex, now + standby);
            loop->thread_state = THREAD_RUNNING;
            standby = MIN(2 * standby, STANDBY_MOST);
            continue;
        }
        standby = STANDBY_LEAST;
        if (loop->queue || (progress->timers_due && loop == progress->loops)) {
            loop_turn(loop, &now);
            between_turns(loop, now, now - loop->last_active);
        } else {
            loop_sleep(loop);
        }
    }
    progress_unlock(progress);
    return NULL;
}

/* Drops the lock meanwhile. */
static tl_status start_loop(struct progress *progress, struct loop *loop)
{
    loop->thread_state = THREAD_RUNNING;
    loop->is_starting = true;
    progress_unlock(progress);
    tl_status status = loop_open(loop);
    if (!status &&
        (status = system_start_thread(&loop->thread, &progress->cores, run_thread, loop)))
        loop_close(loop);
    progress_lock(progress);
    loop->is_starting = false;
    if (status)
        loop->thread_state = THREAD_ABSENT;
    progress_wake_waiters(progress);
    return status;
}

static bool has_started(void *loop)
{
    return !((struct loop *)loop)->is_starting;
}

struct loop *progress_loop(struct progress *progress, unsigned number)
{
    struct loop *loop = &progress->loops[number % progress->loop_limit];
    progress_sleep(progress, has_started, loop, NEVER);
    if (loop->thread_state == THREAD_ABSENT && start_loop(progress, loop))
        return progress->loops;
    return loop;
}

bool progress_has_loop(struct progress *progress, unsigned number)
{
    const struct loop *loop = &progress->loops[number];
    if (loop->thread_state == THREAD_ABSENT && !progress->wanted_loop) {
        progress->wanted_loop = number;
        progress_defer(progress, &progress->starter);
    }
    return loop->thread_state != THREAD_ABSENT && !loop->is_starting;
}

static void start_wanted(struct cleanup *cleanup)
{
    struct progress *progress = CONTAINER_OF(cleanup, struct progress, starter);
    progress_lock(progress);
    if (!progress->stopping)
        progress_loop(progress, progress->wanted_loop);
    progress->wanted_loop = 0;
    progress_unlock(progress);
}

/* Unless the user says otherwise, half of the cores are left to the program that is being served.
 */
static void count_cores(struct progress *progress, const struct options *options)
{
    progress->cores = options->cpus;
    bool are_given = CPU_COUNT(&progress->cores);
    unsigned count =
        are_given ? (unsigned)CPU_COUNT(&progress->cores) : system_cores(&progress->cores);
    progress->core_count = MIN(count, cores_in_quota(""));
    progress->loop_limit = options->threads ?: MIN(progress->core_count, MAX_LOOPS);
    progress->spread_limit = options->threads || are_given
                                 ? progress->loop_limit
                                 : MIN(progress->core_count / 2, MAX_LOOPS / 2);
}

static bool clean_one(struct task *task, bool brief)
{
    struct progress *progress = task->loop->progress;
    struct cleanup *cleanup = progress->cleanups;
    if (!cleanup)
        return false;
    DL_DELETE(progress->cleanups, cleanup);
    progress_unlock(progress);
    cleanup->run(cleanup);
    progress_lock(progress);
    task->woken |= progress->cleanups != NULL;
    return true;
}

void progress_defer(struct progress *progress, struct cleanup *cleanup)
{
    DL_APPEND(progress->cleanups, cleanup);
    task_wake(&progress->cleaner);
}

static void timer_rang(struct watch *watch, uint32_t events)
{
    CONTAINER_OF(watch, struct progress, timer_watch)->timers_due = true;
}

tl_status progress_start(struct progress *progress, const struct options *options)
{
    static const struct task_ops cleaning = {clean_one};
    pthread_mutex_init(&progress->mutex, NULL);
    progress->cleaner = (struct task){.ops = &cleaning, .loop = progress->loops};
    progress->starter.run = start_wanted;
    progress->balance_timer.fire = balance_check;
    count_cores(progress, options);
    for (size_t i = 0; i < MAX_LOOPS; i++) {
        progress->loops[i] = (struct loop){.progress = progress, .epoll = -1, .kick = -1};
        condition_init(&progress->loops[i].standby);
    }
    int fd = FD_OPEN(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    progress->timers = (struct timers){.fd = fd, .alarm = NEVER};
    progress->timer_watch = (struct watch){.fd = fd, .ready = timer_rang};
    if (fd < 0)
        return FAIL(TL_ERR_SYSTEM, "cannot create a timer: %m");
    progress_lock(progress);
    tl_status status = start_loop(progress, progress->loops);
    if (!status)
        status = watch_start(progress->loops, &progress->timer_watch, EPOLLIN);
    progress_unlock(progress);
    return status;
}

static bool has_no_callers(void *loop)
{
    return !((struct loop *)loop)->callers;
}

/* Drops the lock meanwhile. */
static void join_loop(struct progress *progress, struct loop *loop)
{
    if (loop->thread_state == THREAD_ABSENT)
        return;
    loop_kick(loop);
    pthread_cond_signal(&loop->standby);
    progress_unlock(progress);
    pthread_join(loop->thread, NULL);
    progress_lock(progress);
}

void progress_stop(struct progress *progress)
{
    progress_lock(progress);
    progress->stopping = true;
    progress_sleep(progress, has_no_callers, progress->loops, NEVER);
    /* In order, because the first loop may be starting another. */
    for (size_t i = 0; i < MAX_LOOPS; i++)
        join_loop(progress, &progress->loops[i]);
    watch_stop(&progress->timer_watch);
    while (clean_one(&progress->cleaner, false))
        continue;
    progress_unlock(progress);
    for (size_t i = 0; i < MAX_LOOPS; i++)
        loop_close(&progress->loops[i]);
    fd_close(&progress->timers.fd);
}

void progress_destroy(struct progress *progress)
{
    for (size_t i = 0; i < MAX_LOOPS; i++)
        pthread_cond_destroy(&progress->loops[i].standby);
    pthread_mutex_destroy(&progress->mutex);
    free(progress->watches);
}

void progress_enter(struct progress *progress, int64_t now)
{
    struct loop *loop = progress->loops;
    int64_t gap = loop->callers++ ? 0 : now - loop->caller_left;
    /* One late return, as after an interrupt, does not end a polling loop. */
    if (gap < EAGER_GAP)
        loop->eagerness = MIN(loop->eagerness + 1, EAGER_MOST);
    else
        loop->eagerness = gap < STANDBY_MOST ? loop->eagerness / 2 : 0;
}

void progress_leave(struct progress *progress, int64_t now)
{
    struct loop *loop = progress->loops;
    loop->caller_left = now;
    if (--loop->callers)
        return;
    bool will_return = loop->eagerness >= EAGER_FROM;
    if (progress->stopping)
        progress_wake_waiters(progress);
    else if (loop->thread_state == THREAD_STANDBY && !will_return)
        pthread_cond_signal(&loop->standby);
    else if (loop->thread_state == THREAD_ASLEEP && (will_return || !loop_arm_tasks(loop)))
        loop_kick(loop);
}

void progress_batch(struct progress *progress, int64_t now, bool is_full)
{
    struct loop *loop = progress->loops;
    loop->caller_polled = now;
    if (!is_full)
        return;
    loop->polling_callers++;
    loop_turn(loop, &now);
    loop->polling_callers--;
    loop->caller_polled = now;
}

bool progress_is_polled_back_to_back(const struct progress *progress)
{
    return progress->loops->eagerness >= EAGER_FROM;
}

/* Returns when the condition holds, the time is up, or there has been no work for a while. */
static bool drive(struct progress *progress, condition_fn *condition, void *argument, int64_t *now,
                  int64_t until)
{
    struct loop *loop = progress->loops;
    int64_t active = *now;
    for (;;) {
        loop_turn(loop, now);
        if (condition(argument))
            return true;
        active = MAX(active, loop->last_active);
        bool is_idle = !loop->queue && !loop->running && *now - active >= SPIN_TIME;
        if (*now >= until || is_idle || progress->stopping)
            return false;
        between_turns(loop, *now, *now - active);
        *now = clock_now();
    }
}

bool progress_wait(struct progress *progress, condition_fn *condition, void *argument,
                   int64_t timeout)
{
    if (condition(argument))
        return true;
    struct loop *loop = progress->loops;
    int64_t now = clock_now(), until = clock_after(now, timeout);
    if (!loop->caller_is_waiting && !progress->stopping) {
        progress_enter(progress, now);
        loop->caller_is_waiting = timeout != 0;
        loop->polling_callers++;
        bool done = drive(progress, condition, argument, &now, until);
        loop->polling_callers--;
        loop->caller_polled = now;
        if (timeout)
            loop->caller_is_waiting = false;
        if (!done && now < until)
            loop->eagerness = 0;
        else if (!done && loop->eagerness == EAGER_MOST && now - loop->last_active >= YIELD_AFTER)
            between_turns(loop, now, YIELD_AFTER);
        progress_leave(progress, now);
    }
    return now < until ? progress_sleep(progress, condition, argument, until) : condition(argument);
}

bool progress_sleep(struct progress *progress, condition_fn *condition, void *argument,
                    int64_t until)
{
    ASSERT_LOCKED(progress);
    if (condition(argument))
        return true;
    struct sleeper sleeper = {.condition = condition, .argument = argument};
    condition_init(&sleeper.wake);
    DL_APPEND(progress->sleepers, &sleeper);
    bool done;
    do
        condition_wait(&sleeper.wake, &progress->mutex, until);
    while (!(done = condition(argument)) && clock_now() < until);
    DL_DELETE(progress->sleepers, &sleeper);
    pthread_cond_destroy(&sleeper.wake);
    return done;
}

void progress_wake_waiters(struct progress *progress)
{
    ASSERT_LOCKED(progress);
    struct sleeper *sleeper;
    DL_FOREACH (progress->sleepers, sleeper) {
        if (sleeper->condition(sleeper->argument))
            pthread_cond_signal(&sleeper->wake);
    }
}
