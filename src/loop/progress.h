/* The agent's lock, and which thread does its work.
 *
 * One lock guards all of an agent's state, and nothing that can block runs under it: it is dropped
 * to touch users' memory, map or unmap, flush a socket, run TLS or start a thread. Every function
 * in this layer and above needs the lock, unless it says otherwise.
 *
 * Work is split into tasks, and each belongs to one loop: an epoll set with a thread. A task is
 * polled while it has work, and is put to sleep once it has been idle for a while; an event or
 * task_wake() wakes it. A user's thread that posts, polls or waits is a caller. Callers drive the
 * first loop, whose thread stands by meanwhile, so that an agent spins on one core, not two.
 *
 * The invariant: while a loop has a task that is awake, either a caller is driving it, or its
 * thread is running or will be within STANDBY_MOST.
 */
#pragma once

#include "loop/contention.h"
#include "loop/options.h"
#include "loop/timer.h"
#include "platform/system.h"

#include <assert.h>
#include <stdatomic.h>

struct progress;

/* Events are edge-triggered, and may be spurious. */
struct watch {
    int fd;
    struct loop *loop; /* NULL while stopped */
    void (*ready)(struct watch *watch, uint32_t events);
    uint32_t events;
};

struct task;

struct task_ops {
    /* Does a bounded amount of work, and says whether there was any. May drop the lock. A brief
     * turn runs inside a post, and only gets the work started. */
    bool (*run)(struct task *task, bool brief);
    /* Optional. Prepares for sleep, so that an event wakes the task. False if there is work. */
    bool (*arm)(struct task *task);
    void (*destroy)(struct task *task);
};

struct task {
    const struct task_ops *ops;
    struct loop *loop;
    struct task *prev, *next;
    enum { TASK_ASLEEP, TASK_QUEUED, TASK_RUNNING } state;
    bool woken;           /* since its latest turn began */
    bool ended;           /* destroyed as soon as no thread is running it */
    bool is_event_driven; /* it is never polled: it has one turn for each time that it is woken */
    bool fed_by_events;   /* polling it finds nothing that epoll has not reported */
    enum {
        SPIN_BRIEFLY,
        SPIN_PATIENTLY, /* the other process is known to be at work */
        SPIN_NOT        /* the other process needs this core */
    } spin;
    int64_t last_active;

    /* A task with a home may be moved to another loop, together with its one watch. */
    struct loop *home, *destination;
    struct watch *watch;
    struct {
        struct task *prev, *next;
        int64_t time;
        unsigned quiet_checks;
    } load; /* balance.c */
};

/* Work that may block, left behind by code that cannot drop the lock. */
struct cleanup {
    struct cleanup *prev, *next;
    void (*run)(struct cleanup *cleanup); /* called without the lock */
};

struct loop {
    struct progress *progress;
    int epoll, kick;
    pthread_t thread;
    pthread_cond_t standby;
    enum { THREAD_ABSENT, THREAD_RUNNING, THREAD_STANDBY, THREAD_ASLEEP } thread_state;
    bool is_starting;

    struct task *queue;
    unsigned queued, queued_for_events, running;
    bool has_next; /* task_wake_next() has put a task at the front */
    int64_t last_epoll, last_active;
    bool holds_up_peer; /* in its last turn, a task waited for a peer that is queued on this core */

    unsigned callers, polling_callers; /* a caller that only posts does not drive */
    bool caller_is_waiting;            /* one caller at most spins; other waiters sleep at once */
    unsigned eagerness;                /* high while callers come back to back */
    int64_t caller_left, caller_polled;
};

struct progress {
    pthread_mutex_t mutex;
    atomic_uint contenders;
    struct sleeper *sleepers;
    bool stopping;

    cpu_set_t cores;
    unsigned core_count;   /* of `cores`, or as many as the cgroup's quota is worth */
    unsigned loop_limit;   /* for one transfer's streams or slices */
    unsigned spread_limit; /* for lanes that are moved */
    struct contention contention;
    struct loop loops[MAX_LOOPS];
    struct watch **watches; /* by descriptor, so that a stale event never holds a pointer */
    size_t watch_capacity;

    struct timers timers;
    struct watch timer_watch;
    bool timers_due;

    struct task *loaded;
    struct timer balance_timer;
    int64_t balanced_at;
    struct cleanup starter; /* of `wanted_loop`, while that is not 0 */
    unsigned wanted_loop;

    struct task cleaner;
    struct cleanup *cleanups;
};

typedef bool condition_fn(void *argument);

/* Called without the lock. Stop and then destroy, even after a failed start. */
tl_status progress_start(struct progress *progress, const struct options *options);
void progress_stop(struct progress *progress);
void progress_destroy(struct progress *progress);

/* Whose lock the calling thread holds. Only builds with assertions keep it up. */
extern _Thread_local const struct progress *progress_held;

#define ASSERT_LOCKED(progress) assert(progress_held == (progress))

void progress_lock(struct progress *progress);

static inline void progress_unlock(struct progress *progress)
{
#ifndef NDEBUG
    ASSERT_LOCKED(progress);
    progress_held = NULL;
#endif
    pthread_mutex_unlock(&progress->mutex);
}

/* Returns loop `number`, which starts on first use, or the first loop if that fails. For the first
 * loop's tasks only. May drop the lock. */
struct loop *progress_loop(struct progress *progress, unsigned number);

/* Whether that loop's thread runs. If not, the first loop starts it soon. */
bool progress_has_loop(struct progress *progress, unsigned number);

/* Whether other work has lately kept the agent's threads off their cores. */
static inline bool progress_is_contended(const struct progress *progress)
{
    return progress->loops->last_active < progress->contention.until;
}

/* Has the first loop run the cleanup soon. progress_stop() runs any that are left. */
void progress_defer(struct progress *progress, struct cleanup *cleanup);

/* Brackets a call that creates work, which can then start on the caller's thread. */
void progress_enter(struct progress *progress, int64_t now);
void progress_leave(struct progress *progress, int64_t now);

/* For a caller that leaves its work queued, and is likely to bring more: the loop's thread stands
 * by, as it does for one that polls. Once the batch is full, the caller takes a turn. */
void progress_batch(struct progress *progress, int64_t now, bool is_full);

/* Whether callers are coming back to back, as in a polling loop. */
bool progress_is_polled_back_to_back(const struct progress *progress);

/* Works until the condition holds, and sleeps when there is no work. False on timeout. */
bool progress_wait(struct progress *progress, condition_fn *condition, void *argument,
                   int64_t timeout);

/* Sleeps until the condition holds. False if `until` comes first. */
bool progress_sleep(struct progress *progress, condition_fn *condition, void *argument,
                    int64_t until);

/* Call after any change that a sleeper's condition may depend on. */
void progress_wake_waiters(struct progress *progress);

tl_status watch_start(struct loop *loop, struct watch *watch, uint32_t events);
/* Arms a watch again after EPOLLONESHOT has fired. What is ready already gives an event. */
void watch_renew(struct watch *watch, uint32_t events);
void watch_stop(struct watch *watch);

void task_wake(struct task *task);
/* Wakes the task, and has it run next, within the turn that its loop is taking. */
void task_wake_next(struct task *task);
void task_end(struct task *task);
/* Moves the task now, or when its turn ends. If epoll refuses, the task stays. */
void task_move(struct task *task, struct loop *loop);

/* Gives the task a brief turn on the caller's thread, if it is queued on the first loop. Ignores
 * NULL. Only between progress_enter() and progress_leave(); may drop the lock. */
void task_nudge(struct task *task);
