/* Streams, each a thread, and events. One lock guards them all. */
#include "ep/steps/layout.h"
#include "model.h"

#include <signal.h>
#include <stdlib.h>
#include <string.h>

#define EITHER_GPU (-1)

struct stream {
    int gpu;
    pthread_t thread;
    pthread_cond_t may_run;
    struct work *first, **last; /* the first stays until it has ended */
    struct work *graph;         /* steps that were captured */
    bool is_held, is_capturing, is_closing;
    int error;       /* for the next event */
    bool has_failed; /* its latest event has */
    struct stream *next;
};

struct event {
    int gpu, error;
    uint64_t recorded, reached; /* tickets */
    int references;
    struct event *next;
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t progressed = PTHREAD_COND_INITIALIZER;
static struct stream *streams, *default_stream;
static struct event *events; /* so that those left at exit are the driver's, and not leaks */
static bool work_is_held;

static bool is_kernel(const struct work *work)
{
    return work->kind < WORK_UPLOAD;
}

static void drop_event(struct event *event)
{
    if (--event->references)
        return;
    struct event **link = &events;
    while (*link != event)
        link = &(*link)->next;
    *link = event->next;
    free(event);
}

static void run_first(struct stream *stream)
{
    struct work *work = stream->first;
    if (work->kind == WORK_RECORD) {
        if (work->value == work->event->recorded) {
            work->event->reached = work->value;
            work->event->error = stream->error;
        }
        stream->has_failed = stream->error;
        if (!model_has_fault(STANDIN_FAIL_WORK))
            stream->error = 0;
        drop_event(work->event);
    } else if (work->kind == WORK_STORE) {
        if (!stream->has_failed)
            __atomic_store_n((uint64_t *)(uintptr_t)work->to, work->value, __ATOMIC_RELEASE);
    } else if (is_kernel(work) && model_has_fault(STANDIN_FAIL_WORK)) {
        stream->error = RESULT_ILLEGAL_ADDRESS;
    } else {
        stream->error = 0;
        pthread_mutex_unlock(&lock);
        model_run(stream->gpu, work);
        pthread_mutex_lock(&lock);
    }
    if (!(stream->first = work->next))
        stream->last = &stream->first;
    model_tally(STANDIN_PENDING_WORK, -is_kernel(work));
    free(work->payload);
    free(work);
    pthread_cond_broadcast(&progressed);
}

static void *serve(void *argument)
{
    struct stream *stream = argument;
    pthread_mutex_lock(&lock);
    while (stream->first || !stream->is_closing) {
        if (!stream->first || stream->is_held || (work_is_held && is_kernel(stream->first)))
            pthread_cond_wait(&stream->may_run, &lock);
        else
            run_first(stream);
    }
    pthread_mutex_unlock(&lock);
    return NULL;
}

static struct stream *add_stream(int gpu)
{
    struct stream *stream = model_allocate(sizeof *stream);
    *stream = (struct stream){gpu, .may_run = PTHREAD_COND_INITIALIZER, .last = &stream->first,
                              .next = streams};
    sigset_t quiet, before;
    sigfillset(&quiet);
    sigdelset(&quiet, SIGSEGV);
    pthread_sigmask(SIG_SETMASK, &quiet, &before);
    if (pthread_create(&stream->thread, NULL, serve, stream))
        model_abort("cannot start a stream's thread");
    pthread_sigmask(SIG_SETMASK, &before, NULL);
    return streams = stream;
}

/* Takes the lock. NULL if there is no such stream. */
static struct stream *lock_stream(const void *handle)
{
    pthread_mutex_lock(&lock);
    if (!handle)
        return default_stream ?: (default_stream = add_stream(EITHER_GPU));
    struct stream *stream = streams;
    while (stream && stream != handle)
        stream = stream->next;
    return stream;
}

static struct stream *lock_known_stream(const void *handle)
{
    struct stream *stream = lock_stream(handle);
    if (!stream)
        model_abort("%p is not a stream", handle);
    return stream;
}

void *standin_stream_open(int gpu)
{
    pthread_mutex_lock(&lock);
    struct stream *stream = add_stream(gpu);
    pthread_mutex_unlock(&lock);
    return stream;
}

void standin_stream_close(void *handle)
{
    struct stream *stream = lock_known_stream(handle), **link = &streams;
    while (*link != stream)
        link = &(*link)->next;
    *link = stream->next;
    if (stream == default_stream)
        default_stream = NULL;
    stream->is_held = false;
    stream->is_closing = true;
    pthread_cond_signal(&stream->may_run);
    pthread_mutex_unlock(&lock);
    pthread_join(stream->thread, NULL);
    for (struct work *work; (work = stream->graph); free(work)) {
        stream->graph = work->next;
        free(work->payload);
    }
    free(stream);
}

void standin_stream_hold(void *handle, bool is_held)
{
    struct stream *stream = lock_known_stream(handle);
    stream->is_held = is_held;
    pthread_cond_signal(&stream->may_run);
    pthread_mutex_unlock(&lock);
}

void standin_stream_capture(void *handle, bool is_capturing)
{
    struct stream *stream = lock_known_stream(handle);
    model_count_capture(is_capturing - stream->is_capturing);
    stream->is_capturing = is_capturing;
    pthread_mutex_unlock(&lock);
}

void standin_hold_work(bool is_held)
{
    pthread_mutex_lock(&lock);
    work_is_held = is_held;
    for (struct stream *stream = streams; stream; stream = stream->next)
        pthread_cond_signal(&stream->may_run);
    pthread_mutex_unlock(&lock);
}

static bool is_busy(void)
{
    const struct stream *stream = streams;
    while (stream && !stream->first)
        stream = stream->next;
    return stream;
}

void standin_block_until_idle(void)
{
    pthread_rwlock_wrlock(&model_driver_lock);
    standin_hold_work(false);
    pthread_mutex_lock(&lock);
    while (is_busy())
        pthread_cond_wait(&progressed, &lock);
    pthread_mutex_unlock(&lock);
    pthread_rwlock_unlock(&model_driver_lock);
}

static void append(struct stream *stream, struct work work)
{
    struct work *posted = model_allocate(sizeof *posted);
    *posted = work;
    *stream->last = posted;
    stream->last = &posted->next;
    model_tally(STANDIN_PENDING_WORK, is_kernel(&work));
    pthread_cond_signal(&stream->may_run);
}

static void capture(struct stream *stream, struct work work)
{
    if (work.kind != WORK_STEP)
        model_abort("work went into a stream that is being captured");
    struct work **end = &stream->graph;
    while (*end)
        end = &(*end)->next;
    *(*end = model_allocate(sizeof work)) = work;
}

void standin_stream_replay(void *handle)
{
    struct stream *stream = lock_known_stream(handle);
    size_t size = sizeof(struct ep_call);
    for (const struct work *work = stream->graph; work; work = work->next)
        append(stream, (struct work){WORK_STEP, .to = work->to, .value = work->value,
                                     .payload = memcpy(model_allocate(size), work->payload, size)});
    pthread_mutex_unlock(&lock);
}

int model_post(void *handle, struct work work)
{
    struct stream *stream = lock_stream(handle);
    int gpu = work.event ? work.event->gpu : model_current_gpu();
    bool is_usable =
        stream && (stream->gpu == gpu || (work.kind >= WORK_STORE && stream->gpu == EITHER_GPU));
    if (is_usable && stream->is_capturing) {
        capture(stream, work);
    } else if (is_usable) {
        if (work.event) {
            work.event->references++;
            work.value = ++work.event->recorded;
        }
        append(stream, work);
    } else {
        free(work.payload);
    }
    pthread_mutex_unlock(&lock);
    EXPECT(is_usable, RESULT_INVALID_HANDLE);
    return 0;
}

int model_get_priorities(int *least, int *greatest)
{
    ADMIT();
    *least = 0;
    *greatest = -5;
    return 0;
}

int model_stream_create(void **stream, unsigned flags, int priority)
{
    ADMIT();
    EXPECT(flags == STREAM_NON_BLOCKING && priority == -5, RESULT_INVALID_VALUE);
    *stream = standin_stream_open(model_current_gpu());
    model_tally(STANDIN_STREAMS, 1);
    return 0;
}

int model_stream_destroy(void *stream)
{
    ADMIT();
    standin_stream_close(stream);
    model_tally(STANDIN_STREAMS, -1);
    return 0;
}

int model_stream_wait(void *handle)
{
    ADMIT();
    const struct stream *stream = lock_known_stream(handle);
    while (stream->first)
        pthread_cond_wait(&progressed, &lock);
    int error = stream->error;
    pthread_mutex_unlock(&lock);
    EXPECT(!error, error);
    return 0;
}

int model_stream_is_capturing(void *handle, int *state)
{
    ADMIT();
    const struct stream *stream = lock_stream(handle);
    *state = stream && stream->is_capturing;
    pthread_mutex_unlock(&lock);
    EXPECT(stream, RESULT_INVALID_HANDLE);
    return 0;
}

int model_event_create(void **handle, unsigned flags)
{
    ADMIT();
    EXPECT(flags == (EVENT_BLOCKING | EVENT_UNTIMED), RESULT_INVALID_VALUE);
    struct event *event = *handle = model_allocate(sizeof *event);
    pthread_mutex_lock(&lock);
    *event = (struct event){model_current_gpu(), .references = 1, .next = events};
    events = event;
    pthread_mutex_unlock(&lock);
    model_tally(STANDIN_EVENTS, 1);
    return 0;
}

int model_event_destroy(void *event)
{
    ADMIT();
    pthread_mutex_lock(&lock);
    drop_event(event);
    pthread_mutex_unlock(&lock);
    model_tally(STANDIN_EVENTS, -1);
    return 0;
}

int model_event_record(void *event, void *stream)
{
    ADMIT();
    return model_post(stream, (struct work){WORK_RECORD, .event = event});
}

static int outcome(const struct event *event, bool waits)
{
    ADMIT();
    bool ruins_capture =
        model_is_capturing() && model_is_hip_before(7, 3) && !model_is_hip_before(7, 0);
    model_tally(STANDIN_RUINED_CAPTURES, ruins_capture);
    EXPECT(!ruins_capture, RESULT_CAPTURE_UNSUPPORTED);
    pthread_mutex_lock(&lock);
    while (waits && event->reached != event->recorded)
        pthread_cond_wait(&progressed, &lock);
    int result = event->reached == event->recorded ? event->error : RESULT_NOT_READY;
    pthread_mutex_unlock(&lock);
    EXPECT(!result, result);
    return 0;
}

int model_event_query(void *event)
{
    return outcome(event, false);
}

int model_event_wait(void *event)
{
    return outcome(event, true);
}
