/* The thread holds the lock, except around calls into the driver and while it sleeps. A driver can
 * only be polled, so it spins for a while after each sign of life, and then naps ever longer. */
#include "gpu/worker.h"

#include "gpu/borrower.h"
#include "gpu/gate.h"
#include "platform/fd.h"

#include <poll.h>

#define IDLE_SPIN_TIME (50 * MICROSECOND)
#define BUSY_SPIN_TIME (300 * MICROSECOND)
#define EXPECTING_TIME (100 * MICROSECOND)
#define LONGEST_NAP MILLISECOND
#define MOST_MAPPED_LAUNCHES 3 /* enough to keep a GPU busy; a cancel waits for them all */

struct gpu_worker {
    struct gpu_worker *next; /* among the retired */
    struct gpus *gpus;
    pthread_t thread;
    int kick;
    bool is_asleep, is_retired, has_ended;
    struct gpu_job *queued;
    struct gpu_call *calls;
    int64_t last_active; /* ahead of the clock while a job is expected */

    /* The thread's own. */
    struct gpu_job *running;
    struct gpu_job *validating; /* their kernels have ended, and their accesses are not in use */
    struct borrower *borrower;
};

static void finish(struct gpu_job *job)
{
    job->state = JOB_DONE;
    job->done(job);
}

/* ---- Without the lock ---- */

/* Each queue ends its jobs in order, so only the first of each is asked. */
static struct gpu_job *find_ended(const struct gpu_worker *worker)
{
    uint64_t busy_gpus[GPU_QUEUES] = {0};
    struct gpu_job *job;
    DL_FOREACH (worker->running, job) {
        uint64_t gpu = (uint64_t)1 << job->event_gpu;
        uint64_t *busy = &busy_gpus[job_queue(job)];
        tl_status status = *busy & gpu ? TL_PENDING : device_event_query(job->event);
        if (status < 0)
            job_refuse(job, REFUSAL_GPU_FAILED);
        if (status != TL_PENDING)
            break;
        *busy |= gpu;
    }
    if (job && !job->refusal && job->kind == JOB_MAPPED)
        job_refuse(job, borrower_confirm(worker->borrower, &job->remote, job->event_gpu));
    return job;
}

/* ---- With the lock ---- */

/* Asking for a loan waits for the peer, and no access may be in use meanwhile. */
static bool may_start(const struct gpu_worker *worker, const struct gpu_job *job)
{
    if (!worker->borrower || !worker->running)
        return true;
    const struct gpu_job *running;
    size_t count;
    DL_COUNT(worker->running, running, count);
    return count < MOST_MAPPED_LAUNCHES &&
           borrower_has_all(worker->borrower, &job->remote, job->access->gpu);
}

static void leave_accesses(struct gpu_job *job)
{
    access_leave(job->access);
    if (job->source)
        access_leave(job->source);
}

/* The windows are found only now, because an access may have been rebound while it was queued. */
static bool launch(struct gpu_worker *worker, struct gpu_job *job, struct window *sources)
{
    struct gpus *gpus = worker->gpus;
    struct device_queue *queue = gpus->queues[job_gpu(job)][job_queue(job)];
    struct window destinations[MAX_PIECES];
    if (job->kind >= JOB_MAPPED)
        job_find_windows(job->access, destinations);
    access_enter(job->access);
    if (job->source) {
        job_find_windows(job->source, sources);
        access_enter(job->source);
    }
    context_unlock(gpus->context);
    bool is_launched = job_launch(job, queue, worker->borrower, destinations, sources);
    context_lock(gpus->context);
    if (!is_launched)
        leave_accesses(job);
    return is_launched;
}

static bool start_next(struct gpu_worker *worker)
{
    struct gpus *gpus = worker->gpus;
    struct gpu_job *job = worker->queued;
    if (!job || !may_start(worker, job))
        return false;
    DL_DELETE(worker->queued, job);
    job->state = JOB_RUNNING;
    struct window sources[MAX_PIECES];
    if (worker->borrower && !job->access->refusal) {
        context_unlock(gpus->context);
        if (!worker->running)
            borrower_forget_failures(worker->borrower);
        job_refuse(job, borrower_map(worker->borrower, &job->remote, job->access->gpu, sources));
        context_lock(gpus->context);
    }
    if (!job_refusal(job) && launch(worker, job, sources))
        DL_APPEND(worker->running, job);
    else
        finish(job);
    return true;
}

static bool finish_next(struct gpu_worker *worker)
{
    if (!worker->running)
        return false;
    context_unlock(worker->gpus->context);
    struct gpu_job *job = find_ended(worker);
    context_lock(worker->gpus->context);
    if (!job)
        return false;
    DL_DELETE(worker->running, job);
    leave_accesses(job);
    if (job->validation.count && !job_refusal(job))
        DL_APPEND(worker->validating, job);
    else
        finish(job);
    return true;
}

static bool validate_next(struct gpu_worker *worker)
{
    struct gpu_job *job = worker->validating;
    if (!job)
        return false;
    context_unlock(worker->gpus->context);
    bool has_verdict = validation_poll(&job->validation, worker->borrower);
    context_lock(worker->gpus->context);
    if (!has_verdict)
        return false;
    DL_DELETE(worker->validating, job);
    job_refuse(job, job->validation.refusal);
    finish(job);
    return true;
}

static bool call_next(struct gpu_worker *worker)
{
    struct gpu_call *call = worker->calls;
    if (!call)
        return false;
    DL_DELETE(worker->calls, call);
    call->run(call);
    return true;
}

static bool has_events_to_poll(const struct gpu_worker *worker)
{
    return worker->running || (!worker->borrower && worker->gpus->gates);
}

/* Without the lock, while no kernel is running. Returns how long the worker may sleep. */
static int64_t tend_loans(struct gpu_worker *worker)
{
    int64_t patience = worker->validating ? TL_FOREVER : borrower_validate_idle(worker->borrower);
    bool awaited = borrower_awaits_verdict(worker->borrower);
    borrower_settle(worker->borrower);
    bool has_verdict =
        (awaited || worker->validating) && !borrower_awaits_verdict(worker->borrower);
    return has_verdict ? 0 : patience;
}

static void idle(struct gpu_worker *worker, int64_t idle_time)
{
    struct borrower *borrower = worker->running ? NULL : worker->borrower;
    bool is_polling = has_events_to_poll(worker);
    bool sleeps = idle_time >= (is_polling || worker->validating ? BUSY_SPIN_TIME : IDLE_SPIN_TIME);
    worker->is_asleep = sleeps;
    context_unlock(worker->gpus->context);
    int64_t patience = is_polling ? MIN(MAX(idle_time, 0) / 8, LONGEST_NAP)
                       : borrower ? tend_loans(worker)
                                  : TL_FOREVER;
    struct pollfd events[] = {{worker->kick, POLLIN},
                              {borrower ? borrower_socket(borrower) : -1, POLLIN}};
    struct timespec nap = clock_timespec(patience);
    if (sleeps)
        ppoll(events, COUNT_OF(events), patience < 0 ? NULL : &nap, NULL);
    else
        sched_yield();
    context_lock(worker->gpus->context);
    if (sleeps && !worker->is_asleep)
        flag_set(worker->kick, false);
    worker->is_asleep = false;
}

static void *run(void *argument)
{
    struct gpu_worker *worker = argument;
    struct gpus *gpus = worker->gpus;
    context_lock(gpus->context);
    worker->last_active = clock_now();
    for (;;) {
        bool worked = start_next(worker);
        worked |= finish_next(worker);
        worked |= validate_next(worker);
        worked |= call_next(worker);
        worked |= !worker->borrower && gates_poll(gpus);
        if (worked)
            worker->last_active = clock_now();
        else if (worker->is_retired && !worker->queued && !worker->validating &&
                 !has_events_to_poll(worker))
            break;
        else if (!worker->calls && (!worker->queued || !may_start(worker, worker->queued)))
            idle(worker, clock_now() - worker->last_active);
    }
    context_unlock(gpus->context);
    borrower_close(worker->borrower);
    context_lock(gpus->context);
    fd_close(&worker->kick);
    worker->has_ended = true;
    progress_wake_waiters(&gpus->context->progress);
    context_unlock(gpus->context);
    return NULL;
}

/* A worker that has ended needs the lock no more, so joining it under the lock is safe. */
static void join_ended(struct gpus *gpus)
{
    for (struct gpu_worker **link = &gpus->retired, *worker; (worker = *link);) {
        if (worker->has_ended) {
            *link = worker->next;
            pthread_join(worker->thread, NULL);
            free(worker);
        } else {
            link = &worker->next;
        }
    }
}

static bool all_have_ended(void *gpus)
{
    struct gpu_worker *busy;
    LL_SEARCH_SCALAR(((struct gpus *)gpus)->retired, busy, has_ended, false);
    return !busy;
}

void gpu_workers_join(struct gpus *gpus)
{
    progress_sleep(&gpus->context->progress, all_have_ended, gpus, NEVER);
    join_ended(gpus);
}

tl_status gpu_worker_start(struct gpus *gpus, struct borrower *borrower, struct gpu_worker **result)
{
    join_ended(gpus);
    struct gpu_worker *worker = malloc(sizeof *worker);
    if (!worker)
        return FAIL_NO_MEMORY("a GPU's thread");
    *worker = (struct gpu_worker){.gpus = gpus, .kick = flag_open(), .borrower = borrower};
    tl_status status =
        worker->kick < 0
            ? FAIL(TL_ERR_SYSTEM, "cannot create an eventfd: %m")
            : system_start_thread(&worker->thread, &gpus->context->progress.cores, run, worker);
    if (status) {
        fd_close(&worker->kick);
        free(worker);
    } else {
        *result = worker;
    }
    return status;
}

void gpu_worker_wake(struct gpu_worker *worker)
{
    if (worker->is_asleep)
        flag_set(worker->kick, true);
    worker->is_asleep = false;
}

void gpu_worker_expect(struct gpu_worker *worker)
{
    if (!worker)
        return;
    worker->last_active = clock_now() + EXPECTING_TIME;
    gpu_worker_wake(worker);
}

void gpu_worker_submit(struct gpu_worker *worker, struct gpu_job *job)
{
    job->state = JOB_QUEUED;
    job->worker = worker;
    DL_APPEND(worker->queued, job);
    gpu_worker_wake(worker);
}

void gpu_worker_call(struct gpu_worker *worker, struct gpu_call *call)
{
    DL_APPEND(worker->calls, call);
    gpu_worker_wake(worker);
}

void gpu_worker_withdraw(struct gpu_job *job)
{
    DL_DELETE(job->worker->queued, job);
    job->state = JOB_HELD;
}

void gpu_worker_retire(struct gpu_worker *worker)
{
    worker->is_retired = true;
    if (worker->borrower)
        borrower_interrupt(worker->borrower);
    gpu_worker_wake(worker);
    LL_PREPEND(worker->gpus->retired, worker);
}
