#include "sweep/traffic.h"

#include "platform/error.h"
#include "platform/util.h"

#include <errno.h>
#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

/* A stream in motion. */
struct flight {
    const struct stream *stream;
    tl_layout *layouts[2]; /* by role */
    tl_transfer *transfer;
    int64_t posted_at;
};

struct crew {
    const struct node *node;
    size_t rounds;
    struct flight *flights; /* one for each of the node's streams */
    pthread_rwlock_t gate;  /* held until every thread exists */
    atomic_int has_failed;  /* exchanging a bool needs libatomic on riscv64, before GCC 13 */
    tl_status status;       /* of the first to fail */
    char error[TL_MAX_MESSAGE + 1];
};

struct worker {
    _Alignas(CACHE_LINE) struct crew *crew;
    size_t number;
    pthread_t thread;
    int64_t *next_times[PHASE_COUNT];
    int64_t start, end;
};

static void drop_layouts(struct flight *flight)
{
    for (enum role role = INITIATOR; role <= TARGET; role++) {
        tl_layout_release(flight->layouts[role]);
        flight->layouts[role] = NULL;
    }
}

static tl_status make_layouts(struct flight *flight)
{
    tl_status status = TL_OK;
    for (enum role role = INITIATOR; role <= TARGET && !status; role++)
        status = batch_layout(&flight->stream->ends[role], &flight->layouts[role]);
    return status;
}

static tl_status prepare(struct worker *worker, struct flight *flight)
{
    const struct plan *plan = worker->crew->node->plan;
    enum role source = plan->of[OP_TYPE] == OP_READ ? TARGET : INITIATOR;
    tl_transfer_release(flight->transfer);
    flight->transfer = NULL;
    if (!plan->of[PREPARES])
        drop_layouts(flight);
    int64_t start = clock_now();
    tl_status status = plan->of[PREPARES] ? TL_OK : make_layouts(flight);
    if (!status)
        status = tl_transfer_create(flight->layouts[source], flight->layouts[!source],
                                    &flight->transfer);
    *worker->next_times[PHASE_PREPARE]++ = clock_now() - start;
    return status;
}

static tl_status launch(struct worker *worker, struct flight *flight)
{
    bool is_needed = !flight->transfer || worker->crew->node->plan->of[RECREATES];
    tl_status status = is_needed ? prepare(worker, flight) : TL_OK;
    if (status)
        return status;
    int64_t start = clock_now();
    status = tl_transfer_post(flight->transfer);
    flight->posted_at = clock_now();
    *worker->next_times[PHASE_POST]++ = flight->posted_at - start;
    return status;
}

static tl_status land(struct worker *worker, struct flight *flight)
{
    tl_status status = tl_transfer_wait(flight->transfer, TL_FOREVER);
    *worker->next_times[PHASE_TRANSFER]++ = clock_now() - flight->posted_at;
    return status;
}

static void give_up(struct crew *crew, tl_status status)
{
    if (atomic_exchange(&crew->has_failed, true))
        return;
    crew->status = status;
    snprintf(crew->error, sizeof crew->error, "%s", tl_last_error());
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    struct crew *crew = worker->crew;
    const struct node *node = crew->node;
    size_t depth = node->plan->of[PIPELINE_DEPTH], link_streams = plan_link_streams(node->plan);
    pthread_rwlock_rdlock(&crew->gate);
    pthread_rwlock_unlock(&crew->gate);
    tl_status status = TL_OK;
    worker->start = clock_now();
    for (size_t round = 0; round < crew->rounds + depth && !status && !crew->has_failed; round++) {
        struct flight *first = &crew->flights[worker->number * depth + round % depth];
        for (size_t link = 0; link < node->post.link_count && !status; link++) {
            if (round >= depth)
                status = land(worker, first + link * link_streams);
            if (round < crew->rounds && !status)
                status = launch(worker, first + link * link_streams);
        }
    }
    worker->end = clock_now();
    if (status)
        give_up(crew, status);
    return NULL;
}

/* `counts` says how many times of each phase a thread records. */
static tl_status run_workers(struct crew *crew, struct worker *workers, int64_t *const *times,
                             const size_t *counts, int64_t *duration)
{
    size_t started = 0;
    pthread_rwlock_wrlock(&crew->gate);
    for (; started < crew->node->plan->of[THREADS]; started++) {
        struct worker *worker = &workers[started];
        *worker = (struct worker){crew, started};
        for (size_t phase = 0; phase < PHASE_COUNT; phase++)
            worker->next_times[phase] = times[phase] + started * counts[phase];
        if ((errno = pthread_create(&worker->thread, NULL, work, worker))) {
            give_up(crew, FAIL(TL_ERR_SYSTEM, "--num_threads: cannot start a thread: %m"));
            break;
        }
    }
    pthread_rwlock_unlock(&crew->gate);
    int64_t start = NEVER, end = 0;
    for (size_t i = 0; i < started; i++) {
        pthread_join(workers[i].thread, NULL);
        start = MIN(start, workers[i].start);
        end = MAX(end, workers[i].end);
    }
    *duration = MAX(end - start, 1);
    return crew->status ? FAIL(crew->status, "%s", crew->error) : TL_OK;
}

static tl_status measure(struct crew *crew, struct traffic *traffic)
{
    const struct plan *plan = crew->node->plan;
    size_t threads = plan->of[THREADS], links = crew->node->post.link_count;
    size_t posts = links * crew->rounds;
    size_t preparations = plan->of[RECREATES] ? posts : links * plan->of[PIPELINE_DEPTH];
    size_t counts[PHASE_COUNT] = {preparations, posts, posts};
    int64_t *all = malloc(threads * (preparations + 2 * posts) * sizeof *all);
    if (!all)
        return FAIL_NO_MEMORY("the times of so many transfers; lower --num_iter");
    int64_t *times[PHASE_COUNT] = {all + 2 * threads * posts, all, all + threads * posts};
    struct worker workers[MAX_THREADS];
    tl_status status = run_workers(crew, workers, times, counts, &traffic->duration);
    for (size_t phase = 0; phase < PHASE_COUNT && !status; phase++)
        traffic->phases[phase] = timing_of(times[phase], threads * counts[phase]);
    free(all);
    tl_transfer_info info = {0};
    if (!status)
        status = tl_transfer_describe(crew->flights->transfer, &info, sizeof info);
    traffic->transport = info.transport;
    return status;
}

tl_status traffic_run(const struct node *node, size_t rounds, struct traffic *traffic)
{
    struct flight *flights = calloc(node->stream_count, sizeof *flights);
    if (!flights)
        return FAIL_NO_MEMORY("transfers");
    struct crew crew = {node, rounds, flights, PTHREAD_RWLOCK_INITIALIZER};
    tl_status status = TL_OK;
    for (size_t i = 0; i < node->stream_count && !status; i++) {
        flights[i].stream = &node->streams[i];
        status = node->plan->of[PREPARES] ? make_layouts(&flights[i]) : TL_OK;
    }
    if (!status)
        status = measure(&crew, traffic);
    for (size_t i = 0; i < node->stream_count; i++) {
        tl_transfer_release(flights[i].transfer);
        drop_layouts(&flights[i]);
    }
    free(flights);
    return status;
}
