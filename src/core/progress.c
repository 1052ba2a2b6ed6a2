#include "core/balance.h"
#include "core/engine.h"
#include "platform/containers.h"
#include "platform/cores.h"
#include "platform/error.h"
#include "platform/fd.h"

#include <sys/epoll.h>
#include <sys/timerfd.h>

/* A guest that returns within this time is in a polling loop, and can be left to drive. */
#define EAGER_GAP (10 * MICROSECOND)
#define EAGER_FROM 3
#define EAGER_MOST 9

/* How often a thread that stands aside looks whether the guests have gone. */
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

/* The lock is held for moments, so spinning for it beats sleeping. */
void progress_lock(struct progress *progress)
{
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
    contention_note_yield(&progress->contention, start, end);
}

/* Between two turns: lets other threads have the lock, and when idle, the core. */
static void breathe(const struct engine *engine, int64_t now, int64_t idle_time)
{
    struct progress *progress = engine->progress;
    if (idle_time >= YIELD_AFTER &&
        (now >= progress->contention.until || (engine->holds_up_peer && engine->guests)))
        yield(progress);
    progress_unlock(progress);
    for (int spins = 0; spins < LOCK_SPINS; spins++) {
        if (!atomic_load_explicit(&progress->contenders, memory_order_relaxed))
            break;
        cpu_relax();
    }
    progress_lock(progress);
}

static bool guests_are_driving(const struct engine *engine, int64_t now)
{
    bool is_polled = engine->polling_guests || now - engine->guest_polled < SPIN_TIME;
    return engine->guest_is_waiting || (is_polled && engine->eagerness >= EAGER_FROM);
}

static void *run_thread(void *argument)
{
    struct engine *engine = argument;
    struct progress *progress = engine->progress;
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
        if (guests_are_driving(engine, now)) {
            engine->thread_state = THREAD_STANDBY;
            condition_wait(&engine->standby, &progress->mutex, now + standby);
            engine->thread_state = THREAD_RUNNING;
            standby = MIN(2 * standby, STANDBY_MOST);
            continue;
        }
        standby = STANDBY_LEAST;
        if (engine->queue || (progress->timers_due && engine == progress->engines)) {
            engine_turn(engine, &now);
            breathe(engine, now, now - engine->last_active);
        } else {
            engine_sleep(engine);
        }
    }
    progress_unlock(progress);
    return NULL;
}

/* Drops the lock meanwhile. */
static tl_status start_engine(struct progress *progress, struct engine *engine)
{
    engine->thread_state = THREAD_RUNNING;
    engine->is_starting = true;
    progress_unlock(progress);
    tl_status status = engine_open(engine);
    if (!status &&
        (status = system_start_thread(&engine->thread, &progress->cores, run_thread, engine)))
        engine_close(engine);
    progress_lock(progress);
    engine->is_starting = false;
    if (status)
        engine->thread_state = THREAD_ABSENT;
    progress_announce(progress);
    return status;
}

static bool has_started(void *engine)
{
    return !((struct engine *)engine)->is_starting;
}

struct engine *progress_engine(struct progress *progress, unsigned number)
{
    struct engine *engine = &progress->engines[number % progress->engine_limit];
    progress_sleep(progress, has_started, engine, NEVER);
    if (engine->thread_state == THREAD_ABSENT && start_engine(progress, engine))
        return progress->engines;
    return engine;
}

bool progress_has_engine(struct progress *progress, unsigned number)
{
    const struct engine *engine = &progress->engines[number];
    if (engine->thread_state == THREAD_ABSENT) {
        progress->wanted_engine = number;
        task_wake(&progress->starter);
    }
    return engine->thread_state != THREAD_ABSENT && !engine->is_starting;
}

static bool start_wanted(struct task *task, bool brief)
{
    (void)brief;
    struct progress *progress = task->engine->progress;
    unsigned number = progress->wanted_engine;
    progress->wanted_engine = 0;
    progress_engine(progress, number);
    return number;
}

static bool wants_none(struct task *task)
{
    return !task->engine->progress->wanted_engine;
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
    progress->engine_limit = options->threads ?: MIN(progress->core_count, MAX_ENGINES);
    progress->spread_limit = options->threads || are_given
                                 ? progress->engine_limit
                                 : MIN(progress->core_count / 2, MAX_ENGINES / 2);
}

static bool clean_one(struct task *task, bool brief)
{
    (void)brief;
    struct progress *progress = task->engine->progress;
    struct cleanup *cleanup = progress->cleanups;
    if (!cleanup)
        return false;
    DL_DELETE(progress->cleanups, cleanup);
    progress_unlock(progress);
    cleanup->run(cleanup);
    progress_lock(progress);
    return true;
}

static bool is_all_clean(struct task *task)
{
    return !task->engine->progress->cleanups;
}

void progress_defer(struct progress *progress, struct cleanup *cleanup)
{
    DL_APPEND(progress->cleanups, cleanup);
    task_wake(&progress->cleaner);
}

static void timer_rang(struct watch *watch, uint32_t events)
{
    (void)events;
    CONTAINER_OF(watch, struct progress, timer_watch)->timers_due = true;
}

tl_status progress_start(struct progress *progress, const struct options *options)
{
    static const struct task_ops cleaning = {clean_one, is_all_clean},
                                 starting = {start_wanted, wants_none};
    pthread_mutex_init(&progress->mutex, NULL);
    progress->cleaner = (struct task){.ops = &cleaning, .engine = progress->engines};
    progress->starter = (struct task){.ops = &starting, .engine = progress->engines};
    progress->balance_timer.fire = balance_check;
    count_cores(progress, options);
    for (size_t i = 0; i < MAX_ENGINES; i++) {
        progress->engines[i] = (struct engine){.progress = progress, .epoll = -1, .kick = -1};
        condition_init(&progress->engines[i].standby);
    }
    int fd = FD_OPEN(timerfd_create(CLOCK_MONOTONIC, TFD_CLOEXEC | TFD_NONBLOCK));
    progress->timers = (struct timers){.fd = fd, .alarm = NEVER};
    progress->timer_watch = (struct watch){.fd = fd, .ready = timer_rang};
    if (fd < 0)
        return FAIL(TL_ERR_SYSTEM, "cannot create a timer: %m");
    progress_lock(progress);
    tl_status status = start_engine(progress, progress->engines);
    if (!status)
        status = watch_start(progress->engines, &progress->timer_watch, EPOLLIN);
    progress_unlock(progress);
    return status;
}

static bool has_no_guests(void *engine)
{
    return !((struct engine *)engine)->guests;
}

/* Drops the lock meanwhile. */
static void join_engine(struct progress *progress, struct engine *engine)
{
    if (engine->thread_state == THREAD_ABSENT)
        return;
    engine_kick(engine);
    pthread_cond_signal(&engine->standby);
    progress_unlock(progress);
    pthread_join(engine->thread, NULL);
    progress_lock(progress);
}

void progress_stop(struct progress *progress)
{
    progress_lock(progress);
    progress->stopping = true;
    progress_sleep(progress, has_no_guests, progress->engines, NEVER);
    /* In order, because the first engine may be starting another. */
    for (size_t i = 0; i < MAX_ENGINES; i++)
        join_engine(progress, &progress->engines[i]);
    watch_stop(&progress->timer_watch);
    while (clean_one(&progress->cleaner, false))
        continue;
    progress_unlock(progress);
    for (size_t i = 0; i < MAX_ENGINES; i++)
        engine_close(&progress->engines[i]);
    fd_close(&progress->timers.fd);
}

void progress_destroy(struct progress *progress)
{
    for (size_t i = 0; i < MAX_ENGINES; i++)
        pthread_cond_destroy(&progress->engines[i].standby);
    pthread_mutex_destroy(&progress->mutex);
    free(progress->watches);
}

void progress_enter(struct progress *progress, int64_t now)
{
    struct engine *engine = progress->engines;
    int64_t gap = engine->guests++ ? 0 : now - engine->guest_left;
    /* One late return, as after an interrupt, does not end a polling loop. */
    if (gap < EAGER_GAP)
        engine->eagerness = MIN(engine->eagerness + 1, EAGER_MOST);
    else
        engine->eagerness = gap < STANDBY_MOST ? engine->eagerness / 2 : 0;
}

void progress_leave(struct progress *progress, int64_t now)
{
    struct engine *engine = progress->engines;
    engine->guest_left = now;
    if (--engine->guests)
        return;
    bool will_return = engine->eagerness >= EAGER_FROM;
    if (progress->stopping)
        progress_announce(progress);
    else if (engine->thread_state == THREAD_STANDBY && !will_return)
        pthread_cond_signal(&engine->standby);
    else if (engine->thread_state == THREAD_ASLEEP && (will_return || !engine_rest_tasks(engine)))
        engine_kick(engine);
}

void progress_batch(struct progress *progress, int64_t now, bool is_full)
{
    struct engine *engine = progress->engines;
    engine->guest_polled = now;
    if (!is_full)
        return;
    engine->polling_guests++;
    engine_turn(engine, &now);
    engine->polling_guests--;
    engine->guest_polled = now;
}

bool progress_is_hammered(const struct progress *progress)
{
    return progress->engines->eagerness >= EAGER_FROM;
}

/* Returns when the condition holds, the time is up, or there has been no work for a while. */
static bool drive(struct progress *progress, condition_fn *condition, void *argument, int64_t *now,
                  int64_t until)
{
    struct engine *engine = progress->engines;
    int64_t active = *now;
    for (;;) {
        engine_turn(engine, now);
        if (condition(argument))
            return true;
        active = MAX(active, engine->last_active);
        bool is_idle = !engine->queue && !engine->running && *now - active >= SPIN_TIME;
        if (*now >= until || is_idle || progress->stopping)
            return false;
        breathe(engine, *now, *now - active);
        *now = clock_now();
    }
}

bool progress_wait(struct progress *progress, condition_fn *condition, void *argument,
                   int64_t timeout)
{
    if (condition(argument))
        return true;
    struct engine *engine = progress->engines;
    int64_t now = clock_now(), until = clock_after(now, timeout);
    if (!engine->guest_is_waiting && !progress->stopping) {
        progress_enter(progress, now);
        engine->guest_is_waiting = timeout != 0;
        engine->polling_guests++;
        bool done = drive(progress, condition, argument, &now, until);
        engine->polling_guests--;
        engine->guest_polled = now;
        if (timeout)
            engine->guest_is_waiting = false;
        if (!done && now < until)
            engine->eagerness = 0;
        else if (!done && engine->eagerness == EAGER_MOST &&
                 now - engine->last_active >= YIELD_AFTER)
            breathe(engine, now, YIELD_AFTER);
        progress_leave(progress, now);
    }
    return now < until ? progress_sleep(progress, condition, argument, until) : condition(argument);
}

bool progress_sleep(struct progress *progress, condition_fn *condition, void *argument,
                    int64_t until)
{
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

void progress_announce(struct progress *progress)
{
    struct sleeper *sleeper;
    DL_FOREACH (progress->sleepers, sleeper) {
        if (sleeper->condition(sleeper->argument))
            pthread_cond_signal(&sleeper->wake);
    }
}
