#include "transfer/trace.h"

#include "transfer/trace_events.h"
#include "transfer/trace_file.h"

#define BATCH_SIZE (4 * MIB)
#define WRITE_FROM (BATCH_SIZE / 16)
#define WRITE_DELAY (100 * MILLISECOND) /* for a batch that stays smaller */

/* Each record is a span, unaligned, and then its peer and its failure as strings. */
struct span_batch {
    size_t size;
    uint64_t left_out;
    char records[BATCH_SIZE];
};

struct trace {
    pthread_mutex_t lock; /* never held across a call that can block */
    pthread_cond_t changed;
    struct span_batch *filling;
    bool is_stopping, has_ended, is_abandoned;
    pthread_t thread;

    /* The rest is the thread's. */
    char *path;
    struct log log;
    char agent_name[TL_MAX_NAME + 1];
    bool is_failing, has_lost_spans; /* so that each is logged once */
    struct timeline timeline;
    struct span_batch batches[2];
};

static void destroy(struct trace *trace)
{
    pthread_cond_destroy(&trace->changed);
    free(trace->path);
    free(trace);
}

void trace_add(struct trace *trace, const struct span *span, const char *peer, const char *failure)
{
    size_t peer_size = strlen(peer) + 1, failure_size = strlen(failure) + 1;
    size_t size = sizeof *span + peer_size + failure_size;
    pthread_mutex_lock(&trace->lock);
    struct span_batch *batch = trace->filling;
    size_t before = batch->size;
    if (size > BATCH_SIZE - before) {
        batch->left_out++;
    } else {
        char *next = mempcpy(batch->records + before, span, sizeof *span);
        memcpy(mempcpy(next, peer, peer_size), failure, failure_size);
        batch->size += size;
    }
    if (!before || (before < WRITE_FROM && batch->size >= WRITE_FROM))
        pthread_cond_broadcast(&trace->changed);
    pthread_mutex_unlock(&trace->lock);
}

static void put_batch(struct trace *trace, struct span_batch *batch, FILE *out)
{
    timeline_put_title(&trace->timeline, out); /* each time, since the file may be a new one */
    for (const char *next = batch->records; next < batch->records + batch->size;) {
        struct span span;
        memcpy(&span, next, sizeof span);
        const char *peer = next + sizeof span, *failure = strchr(peer, '\0') + 1;
        batch->left_out += !timeline_put_span(&trace->timeline, out, &span, peer, failure);
        next = strchr(failure, '\0') + 1;
    }
    if (batch->left_out)
        timeline_put_loss(&trace->timeline, out, batch->left_out);
}

static tl_status append_batch(struct trace *trace, struct span_batch *batch)
{
    char *events = NULL;
    size_t size;
    FILE *out = open_memstream(&events, &size);
    if (!out)
        return FAIL_NO_MEMORY("the trace");
    put_batch(trace, batch, out);
    bool is_truncated = ferror(out);
    tl_status status = fclose(out) || is_truncated || !events
                           ? FAIL_NO_MEMORY("the trace")
                           : trace_file_append(trace->path, events, size);
    free(events);
    return status;
}

static void write_batch(struct trace *trace, struct span_batch *batch)
{
    tl_status status = append_batch(trace, batch);
    if (status && !trace->is_failing)
        log_write(&trace->log, LOG_WARN, "%s", tl_last_error());
    if (batch->left_out && !trace->has_lost_spans)
        log_write(&trace->log, LOG_WARN,
                  "the trace leaves out transfers that end faster than '%s' is written",
                  trace->path);
    trace->is_failing = status;
    trace->has_lost_spans |= batch->left_out > 0;
    batch->size = batch->left_out = 0;
}

/* With the trace's lock. NULL once the trace is stopping and has nothing left. */
static struct span_batch *take_batch(struct trace *trace)
{
    struct span_batch *batch = trace->filling;
    while (!batch->size && !trace->is_stopping)
        condition_wait(&trace->changed, &trace->lock, NEVER);
    int64_t due = clock_now() + WRITE_DELAY;
    while (batch->size < WRITE_FROM && !trace->is_stopping && clock_now() < due)
        condition_wait(&trace->changed, &trace->lock, due);
    trace->filling = &trace->batches[batch == trace->batches];
    return batch->size ? batch : NULL;
}

static void *run(void *argument)
{
    struct trace *trace = argument;
    write_batch(trace, &trace->batches[1]); /* an empty one, so that a wrong path is logged now */
    pthread_mutex_lock(&trace->lock);
    for (struct span_batch *batch; (batch = take_batch(trace));) {
        pthread_mutex_unlock(&trace->lock);
        write_batch(trace, batch);
        pthread_mutex_lock(&trace->lock);
    }
    bool is_abandoned = trace->is_abandoned;
    trace->has_ended = true;
    pthread_cond_broadcast(&trace->changed);
    pthread_mutex_unlock(&trace->lock);
    if (is_abandoned)
        destroy(trace);
    return NULL;
}

tl_status trace_start(const struct context *context, struct trace **result)
{
    char *path;
    tl_status status = trace_file_path(context->options.trace, &path);
    if (!path)
        return status;
    struct trace *trace = calloc(1, sizeof *trace);
    if (!trace) {
        free(path);
        return FAIL_NO_MEMORY("the trace");
    }
    trace->lock = (pthread_mutex_t)PTHREAD_MUTEX_INITIALIZER;
    condition_init(&trace->changed);
    trace->filling = trace->batches;
    trace->path = path;
    memcpy(trace->agent_name, context->name, sizeof trace->agent_name);
    trace->log = (struct log){context->options.log_level, trace->agent_name, .doorbell = -1};
    status = timeline_init(&trace->timeline, context->name)
                 ?: system_start_thread(&trace->thread, &context->progress.cores, run, trace);
    if (status)
        destroy(trace);
    else
        *result = trace;
    return status;
}

void trace_stop(struct trace *trace, int64_t patience)
{
    if (!trace)
        return;
    int64_t until = clock_now() + patience;
    pthread_t thread = trace->thread;
    pthread_mutex_lock(&trace->lock);
    trace->is_stopping = true;
    pthread_cond_broadcast(&trace->changed);
    while (!trace->has_ended && clock_now() < until)
        condition_wait(&trace->changed, &trace->lock, until);
    bool is_abandoned = trace->is_abandoned = !trace->has_ended;
    pthread_mutex_unlock(&trace->lock);
    if (is_abandoned) {
        pthread_detach(thread);
    } else {
        pthread_join(thread, NULL);
        destroy(trace);
    }
}
