#include "background.h"

#include "platform/error.h"
#include "platform/patience.h"
#include "platform/system.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Starting a thread costs as much as several calls, so an idle thread stays this long. */
#define IDLE_TIME (10 * SECOND)

/* A background thread, which ends after a call that has been abandoned. */
struct runner {
    sem_t has_order, has_result;
    atomic_uint calls; /* that it has been given; an order without a new one tells it to end */
    pthread_t thread;
    int core; /* that the thread is pinned to, or -1 */
    struct runner *next;
    tl_status status;
    char failure[TL_MAX_MESSAGE + 1];
    union {
        struct background_call call;
        char room[MAX_CALL_SIZE];
    };
};

static struct runner *_Atomic idle_runner;
/* Runners whose abandoned calls have returned. Dropping the calls' references needs the GIL. */
static struct runner *_Atomic retired_runners;
static _Thread_local enum { THREAD_UNKNOWN, THREAD_MAIN, THREAD_OTHER } this_thread;

static void reset_in_child(void)
{
    idle_runner = NULL;
    retired_runners = NULL;
    this_thread = THREAD_UNKNOWN;
}

static void watch_forks(void)
{
    pthread_atfork(NULL, NULL, reset_in_child);
}

static bool is_main_thread(void)
{
    if (this_thread == THREAD_UNKNOWN) {
        static pthread_once_t once = PTHREAD_ONCE_INIT;
        pthread_once(&once, watch_forks);
        this_thread = syscall(SYS_gettid) == getpid() ? THREAD_MAIN : THREAD_OTHER;
    }
    return this_thread == THREAD_MAIN;
}

/* False after the timeout, or a signal. A step of the wall clock only changes the timeout. */
static bool await(sem_t *semaphore, int64_t timeout)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct timespec until = clock_timespec(now.tv_sec * SECOND + now.tv_nsec + timeout);
    return sem_timedwait(semaphore, &until) == 0;
}

static void free_runner(struct runner *runner)
{
    sem_destroy(&runner->has_order);
    sem_destroy(&runner->has_result);
    free(runner);
}

/* False if the runner has been idle for too long and is no longer offered. */
static bool await_order(struct runner *runner)
{
    while (!await(&runner->has_order, IDLE_TIME)) {
        if (atomic_compare_exchange_strong(&idle_runner, &(struct runner *){runner}, NULL))
            return false;
    }
    return true;
}

static void *serve(void *argument)
{
    struct runner *runner = argument;
    struct background_call *call = &runner->call;
    for (unsigned done = 0; await_order(runner) && done != runner->calls; done++) {
        if ((runner->status = call->run(call)))
            snprintf(runner->failure, sizeof runner->failure, "%s", tl_last_error());
        sem_post(&runner->has_result);
    }
    if (!call->is_abandoned) {
        free_runner(runner);
        return NULL;
    }
    if (!runner->status && call->undo)
        call->undo(call);
    struct runner *first = retired_runners;
    do
        runner->next = first;
    while (!atomic_compare_exchange_weak(&retired_runners, &first, runner));
    return NULL;
}

/* NULL if no thread can be had. */
static struct runner *take_runner(void)
{
    struct runner *runner = atomic_exchange(&idle_runner, NULL);
    if (runner || !(runner = calloc(1, sizeof *runner)))
        return runner;
    sem_init(&runner->has_order, 0, 0);
    sem_init(&runner->has_result, 0, 0);
    runner->core = -1;
    cpu_set_t cores;
    system_cores(&cores);
    if (system_start_thread(&runner->thread, &cores, serve, runner)) {
        free_runner(runner);
        return NULL;
    }
    pthread_detach(runner->thread);
    return runner;
}

/* The caller is about to sleep, and taking over its core costs less than waking another. */
static void place(struct runner *runner, bool starts_threads)
{
    int core = starts_threads ? -1 : sched_getcpu();
    if (core == runner->core || core >= CPU_SETSIZE)
        return;
    cpu_set_t cores;
    CPU_ZERO(&cores);
    if (core < 0)
        system_cores(&cores);
    else
        CPU_SET(core, &cores);
    pthread_setaffinity_np(runner->thread, sizeof cores, &cores);
    runner->core = core;
}

static void end_runner(struct runner *runner)
{
    if (runner)
        sem_post(&runner->has_order);
}

static void free_retired_runners(void)
{
    struct runner *runner = atomic_exchange(&retired_runners, NULL);
    for (struct runner *next; runner; runner = next) {
        next = runner->next;
        Py_DECREF(runner->call.self);
        Py_XDECREF(runner->call.arguments);
        free_runner(runner);
    }
}

void background_tidy(void)
{
    end_runner(atomic_exchange(&idle_runner, NULL));
    free_retired_runners();
}

/* Lets the runner make a short call while the caller stays runnable. A caller that slept would be
 * woken on another, idle core, which costs several such calls. If the yield takes long, it has
 * given a time slice to some other thread, so for a while callers sleep at once. */
static void hand_over_core(void)
{
    static int64_t contended_until; /* only the main thread comes here */
    int64_t start = clock_now();
    if (start < contended_until)
        return;
    sched_yield();
    if (clock_now() - start > MILLISECOND / 2)
        contended_until = start + SECOND;
}

/* False with the exception of a signal's handler. A call is given one whole interval, so that an
 * interrupt abandons only a slow one. */
static bool await_result(struct runner *runner)
{
    int64_t patient_until = clock_now() + INTERRUPT_INTERVAL;
    sem_t *has_result = &runner->has_result;
    if (!sem_trywait(has_result))
        return true;
    if (!runner->call.keeps_gil)
        RUN_WITHOUT_GIL(hand_over_core());
    while (!(runner->call.keeps_gil ? await(has_result, INTERRUPT_INTERVAL)
                                    : WITHOUT_GIL(await(has_result, INTERRUPT_INTERVAL)))) {
        if (clock_now() >= patient_until && PyErr_CheckSignals())
            return false;
    }
    return true;
}

tl_status background_run(struct background_call *call, size_t size)
{
    struct runner *runner = NULL;
    if (!call->is_quick && is_main_thread()) {
        free_retired_runners();
        runner = take_runner();
    }
    if (!runner)
        return call->keeps_gil ? call->run(call) : WITHOUT_GIL(call->run(call));
    place(runner, call->starts_threads);
    memcpy(runner->room, call, size);
    runner->calls++;
    sem_post(&runner->has_order);
    if (!await_result(runner)) {
        Py_INCREF(call->self);
        Py_XINCREF(call->arguments);
        runner->call.is_abandoned = true;
        end_runner(runner);
        return TL_PENDING;
    }
    memcpy(call, runner->room, size);
    tl_status status = runner->status ? FAIL(runner->status, "%s", runner->failure) : TL_OK;
    /* A signal's handler may have left another runner idle. */
    end_runner(atomic_exchange(&idle_runner, runner));
    return status;
}

struct handle_call {
    struct background_call call;
    tl_status (*function)(void *handle, tl_region_id region);
    tl_region_id region;
};

static tl_status run_handle_call(struct background_call *call)
{
    const struct handle_call *own = (struct handle_call *)call;
    return own->function(HANDLE(call->self)->any, own->region);
}

tl_status background_run_on(PyObject *self,
                            tl_status (*function)(void *handle, tl_region_id region),
                            tl_region_id region, bool is_quick)
{
    struct handle_call own = {
        {run_handle_call, .self = self, .is_quick = is_quick}, function, region};
    return background_run(&own.call, sizeof own);
}

static _Thread_local const volatile char *cancel_flag;

PyObject *background_cancel_on(PyObject *Py_UNUSED(module), PyObject *flag)
{
    cancel_flag = PyByteArray_Check(flag) ? PyByteArray_AsString(flag) : NULL;
    Py_RETURN_NONE;
}

bool background_is_cancelled(void)
{
    return cancel_flag && *cancel_flag;
}
