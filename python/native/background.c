#include "background.h"

#include "platform/patience.h"
#include "platform/system.h"

#include <pthread.h>
#include <semaphore.h>
#include <stdio.h>
#include <sys/syscall.h>
#include <unistd.h>

/* Starting a thread costs several calls, so an idle one stays this long. */
#define IDLE_TIME (10 * SECOND)

struct runner {
    sem_t has_call, has_result;
    pthread_t thread;
    int core;                     /* that it is pinned to, or -1 */
    struct background_call *call; /* NULL tells it to end */
};

/* Guards the next two. */
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static struct runner *idle_runner;
/* Abandoned calls that have returned. Their references need the GIL, so the next call drops them.
 */
static struct background_call *returned_calls;
static _Thread_local enum { THREAD_UNKNOWN, THREAD_MAIN, THREAD_OTHER } this_thread;

static void reset_in_child(void)
{
    pthread_mutex_init(&lock, NULL);
    idle_runner = NULL;
    returned_calls = NULL;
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

/* False after the timeout, or a signal. A step of the wall clock only changes how long that is. */
static bool await(sem_t *semaphore, int64_t timeout)
{
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    struct timespec until = clock_timespec(now.tv_sec * SECOND + now.tv_nsec + timeout);
    return sem_timedwait(semaphore, &until) == 0;
}

static void run_call(struct background_call *call)
{
    if ((call->status = call->run(call)))
        snprintf(call->failure, sizeof call->failure, "%s", tl_last_error());
}

static void free_runner(struct runner *runner)
{
    sem_destroy(&runner->has_call);
    sem_destroy(&runner->has_result);
    free(runner);
}

/* False if the runner has been idle for too long, and is no longer offered. */
static bool await_call(struct runner *runner)
{
    while (!await(&runner->has_call, IDLE_TIME)) {
        pthread_mutex_lock(&lock);
        bool is_idle = idle_runner == runner;
        if (is_idle)
            idle_runner = NULL;
        pthread_mutex_unlock(&lock);
        if (is_idle)
            return false;
    }
    return runner->call;
}

static void retire_abandoned(struct background_call *call)
{
    if (!call->status && call->undo)
        call->undo(call);
    pthread_mutex_lock(&lock);
    call->next = returned_calls;
    returned_calls = call;
    pthread_mutex_unlock(&lock);
}

/* A caller that leaves posts its call a second time, whether or not the result has come by then. */
static void *serve(void *argument)
{
    struct runner *runner = argument;
    while (await_call(runner)) {
        struct background_call *call = runner->call;
        if (call->has_run) {
            retire_abandoned(call);
            break;
        }
        run_call(call);
        call->has_run = true;
        sem_post(&runner->has_result);
    }
    free_runner(runner);
    return NULL;
}

static struct runner *swap_idle_runner(struct runner *runner)
{
    pthread_mutex_lock(&lock);
    struct runner *before = idle_runner;
    idle_runner = runner;
    pthread_mutex_unlock(&lock);
    return before;
}

/* NULL if no thread can be had. */
static struct runner *take_runner(void)
{
    struct runner *runner = swap_idle_runner(NULL);
    if (runner || !(runner = calloc(1, sizeof *runner)))
        return runner;
    sem_init(&runner->has_call, 0, 0);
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

static void give_back(struct runner *runner)
{
    /* A signal's handler may have made a call meanwhile. */
    struct runner *spare = swap_idle_runner(runner);
    if (spare) {
        spare->call = NULL;
        sem_post(&spare->has_call);
    }
}

static void drop_returned_calls(void)
{
    pthread_mutex_lock(&lock);
    struct background_call *call = returned_calls;
    returned_calls = NULL;
    pthread_mutex_unlock(&lock);
    for (struct background_call *next; call; call = next) {
        next = call->next;
        Py_DECREF(call->self);
        Py_DECREF(call->arguments);
        free(call);
    }
}

/* False with the exception of a signal's handler. A call is given one whole interval, so that an
 * interrupt leaves only a slow one to be undone after its caller has gone. */
static bool await_result(struct runner *runner)
{
    int64_t patient_until = clock_now() + INTERRUPT_INTERVAL;
    for (;;) {
        PyThreadState *state = runner->call->keeps_gil ? NULL : PyEval_SaveThread();
        bool has_result = await(&runner->has_result, INTERRUPT_INTERVAL);
        if (state)
            PyEval_RestoreThread(state);
        if (has_result)
            return true;
        if (clock_now() >= patient_until && PyErr_CheckSignals())
            return false;
    }
}

bool background_call_make(struct background_call *call, PyObject *self, PyObject *arguments)
{
    drop_returned_calls();
    struct runner *runner = is_main_thread() ? take_runner() : NULL;
    if (runner) {
        place(runner, call->starts_threads);
        runner->call = call;
        sem_post(&runner->has_call);
        if (!await_result(runner)) {
            call->self = Py_NewRef(self);
            call->arguments = Py_NewRef(arguments);
            call->is_abandoned = true;
            sem_post(&runner->has_call);
            return false;
        }
        give_back(runner);
    } else if (call->keeps_gil) {
        run_call(call);
    } else {
        RUN_WITHOUT_GIL(run_call(call));
    }
    if (!call->status)
        return true;
    PyObject *message = text_from(call->failure);
    if (message)
        raise_as(call->status, "%U", message);
    Py_XDECREF(message);
    free(call);
    return false;
}
