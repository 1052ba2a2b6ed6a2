/* An initiator's timed transfers in a sweep. */
#include "platform/util.h"
#include "sweep/sweep.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* What the threads share. */
struct traffic {
    const struct node *node;
    enum operation operation;
    size_t rounds;
    pthread_rwlock_t gate; /* held until every thread exists */
    atomic_int has_failed; /* exchanging a bool needs libatomic on riscv64, before GCC 13 */
    tl_status status;      /* of the first thread to fail */
    char error[TL_MAX_MESSAGE + 1];
};

struct worker {
    _Alignas(CACHE_LINE) struct traffic *traffic;
    size_t number;
    pthread_t thread;
    int64_t *next_times[PHASE_COUNT];
    int64_t start, end;
};

static tl_status post(struct worker *worker, struct bench_request *request)
{
    const struct plan *plan = worker->traffic->node->plan;
    if (!request->transfer || plan->recreates) {
        bench_request_release(request, plan->prepares);
        int64_t start = clock_now();
        tl_status status = bench_request_prepare(request, worker->traffic->operation);
        *worker->next_times[PHASE_PREPARE]++ = clock_now() - start;
        if (status)
            return status;
    }
    int64_t start = clock_now();
    tl_status status = tl_transfer_post(request->transfer);
    request->posted_at = clock_now();
    *worker->next_times[PHASE_POST]++ = request->posted_at - start;
    return status;
}

static tl_status complete(struct worker *worker, struct bench_request *request)
{
    tl_status status = tl_transfer_wait(request->transfer, TL_FOREVER);
    *worker->next_times[PHASE_TRANSFER]++ = clock_now() - request->posted_at;
    return status;
}

static void give_up(struct traffic *traffic, tl_status status)
{
    if (atomic_exchange(&traffic->has_failed, true))
        return;
    traffic->status = status;
    snprintf(traffic->error, sizeof traffic->error, "%s", tl_last_error());
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct traffic *traffic = worker->traffic;
    const struct node *node = traffic->node;
    size_t rounds = traffic->rounds, depth = node->plan->pipeline_depth;
    size_t link_requests = plan_link_requests(node->plan);
    pthread_rwlock_rdlock(&traffic->gate);
    pthread_rwlock_unlock(&traffic->gate);
    tl_status status = TL_OK;
    worker->start = clock_now();
    for (size_t round = 0; round < rounds + depth && !status && !traffic->has_failed; round++) {
        struct bench_request *first = &node->requests[worker->number * depth + round % depth];
        for (size_t link = 0; link < node->ours.link_count && !status; link++) {
            if (round >= depth)
                status = complete(worker, first + link * link_requests);
            if (round < rounds && !status)
                status = post(worker, first + link * link_requests);
        }
    }
    worker->end = clock_now();
    if (status)
        give_up(traffic, status);
    return NULL;
}

/* `counts` says how many times of each phase a thread records. */
static tl_status run_workers(struct traffic *traffic, int64_t *const *times, const size_t *counts,
                             int64_t *duration)
{
    struct worker workers[MAX_THREADS];
    size_t started = 0;
    pthread_rwlock_wrlock(&traffic->gate);
    for (; started < traffic->node->plan->threads; started++) {
        struct worker *worker = &workers[started];
        *worker = (struct worker){traffic, started};
        for (size_t phase = 0; phase < PHASE_COUNT; phase++)
            worker->next_times[phase] = times[phase] + started * counts[phase];
        if ((errno = pthread_create(&worker->thread, NULL, work, worker))) {
            give_up(traffic, FAIL(TL_ERR_SYSTEM, "--num_threads: cannot start a thread: %m"));
            break;
        }
    }
    pthread_rwlock_unlock(&traffic->gate);
    int64_t start = NEVER, end = 0;
    for (size_t i = 0; i < started; i++) {
        pthread_join(workers[i].thread, NULL);
        start = MIN(start, workers[i].start);
        end = MAX(end, workers[i].end);
    }
    *duration = MAX(end - start, 1);
    return traffic->status ? FAIL(traffic->status, "%s", traffic->error) : TL_OK;
}

tl_status traffic_run(struct node *node, enum operation operation, void *context)
{
    struct outcome *outcome = context;
    const struct plan *plan = node->plan;
    size_t threads = plan->threads, posts = node->ours.link_count * outcome->rounds;
    size_t preparations = plan->recreates ? posts : node->ours.link_count * plan->pipeline_depth;
    size_t counts[PHASE_COUNT] = {preparations, posts, posts};
    int64_t *all = malloc(threads * (preparations + 2 * posts) * sizeof *all);
    if (!all)
        return FAIL_NO_MEMORY("the times of so many transfers; lower --num_iter");
    int64_t *times[PHASE_COUNT] = {all + 2 * threads * posts, all, all + threads * posts};
    struct traffic traffic = {node, operation, outcome->rounds, PTHREAD_RWLOCK_INITIALIZER};
    tl_status status = TL_OK;
    for (size_t i = 0; i < node->request_count && plan->prepares && !status; i++)
        status = bench_request_make_layouts(&node->requests[i]);
    if (!status)
        status = run_workers(&traffic, times, counts, &outcome->duration);
    for (size_t phase = 0; phase < PHASE_COUNT && !status; phase++)
        outcome->phases[phase] = timing_of(times[phase], threads * counts[phase]);
    free(all);
    tl_transfer_info info = {0};
    if (!status)
        status = tl_transfer_describe(node->requests->transfer, &info, sizeof info);
    outcome->transport = info.transport;
    for (size_t i = 0; i < node->request_count; i++)
        bench_request_release(&node->requests[i], false);
    return status;
}
