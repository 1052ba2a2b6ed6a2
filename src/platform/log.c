#include "platform/log.h"

#include "platform/containers.h"
#include "platform/fd.h"
#include "platform/system.h"
#include "platform/util.h"

#include <stdarg.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#define QUEUE_BYTES (4 * MIB)
#define MESSAGE_SIZE (2 * TL_MAX_MESSAGE)

_Static_assert((int)LOG_ERROR == TL_LOG_ERROR && (int)LOG_DEBUG == TL_LOG_DEBUG,
               "the levels stand for the public ones");

struct log_line {
    struct log_line *prev, *next;
    enum log_level level;
    size_t size;
    size_t dropped_after; /* lines that found the queue full */
    const char *message;
    char agent_name[];
};

static pthread_once_t initialised = PTHREAD_ONCE_INIT;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t changed;
static atomic_bool wants_writer;

static struct log_state {
    struct log_line *lines;
    size_t bytes;
    enum { WRITER_ABSENT, WRITER_STARTING, WRITER_RUNNING, WRITER_ENDED } writer_state;
    pthread_t writer;
    bool is_in_callback;
    uint64_t callbacks_ended;
} state;

static tl_log_callback *callback;
static void *callback_argument;
static _Thread_local bool is_writer;

static void lock_log(void)
{
    pthread_mutex_lock(&lock);
}

static void unlock_log(void)
{
    pthread_mutex_unlock(&lock);
}

/* The queued lines are the parent's to write. */
static void reset_in_child(void)
{
    struct log_line *line, *next;
    DL_FOREACH_SAFE (state.lines, line, next)
        free(line);
    state = (struct log_state){0};
    wants_writer = false;
    condition_init(&changed);
    unlock_log();
}

static void linger(void)
{
    tl_log_flush(LOG_LINGER);
}

static void initialise(void)
{
    condition_init(&changed);
    pthread_atfork(lock_log, unlock_log, reset_in_child);
    atexit(linger);
}

static void enter(void)
{
    pthread_once(&initialised, initialise);
    lock_log();
}

/* One write, so that processes which share a pipe do not mix their lines. */
static void write_to_stderr(void *argument, tl_log_level level, const char *agent,
                            const char *message)
{
    static const char *const labels[] = {"", "error", "warning", "info", "debug"};
    (void)argument;
    char text[MESSAGE_SIZE + TL_MAX_NAME + 32];
    int size = snprintf(text, sizeof text, "towline %s: %s: %s\n", labels[level], agent, message);
    for (ssize_t done = 0, wrote = 1; done < size && wrote > 0; done += wrote)
        wrote = write(STDERR_FILENO, text + done, (size_t)(size - done));
}

/* Passes one line to the callback or stderr, with the log's lock dropped. */
static void emit(enum log_level level, const char *agent_name, const char *message)
{
    tl_log_callback *sink = callback ?: write_to_stderr;
    void *argument = callback_argument;
    state.is_in_callback = callback;
    unlock_log();
    sink(argument, (tl_log_level)level, agent_name, message);
    lock_log();
    state.is_in_callback = false;
    state.callbacks_ended++;
    pthread_cond_broadcast(&changed);
}

static void *run_writer(void *unused)
{
    is_writer = true;
    lock_log();
    while (state.writer_state == WRITER_STARTING)
        condition_wait(&changed, &lock, NEVER);
    for (struct log_line *line; (line = state.lines); free(line)) {
        DL_DELETE(state.lines, line);
        state.bytes -= line->size;
        emit(line->level, line->agent_name, line->message);
        if (!line->dropped_after)
            continue;
        char notice[96];
        snprintf(notice, sizeof notice,
                 "%zu lines were left out, because the log is read too slowly",
                 line->dropped_after);
        emit(LOG_WARN, line->agent_name, notice);
    }
    state.writer_state = WRITER_ENDED;
    pthread_cond_broadcast(&changed);
    unlock_log();
    return unused;
}

/* Joins a writer that has ended, and starts one if there are lines. If the thread cannot be
 * started, the next line or flush tries again. Drops the log's lock meanwhile. */
static void renew_writer(void)
{
    if (state.writer_state == WRITER_STARTING || state.writer_state == WRITER_RUNNING)
        return;
    bool must_join = state.writer_state == WRITER_ENDED, is_running = false;
    pthread_t thread = state.writer;
    state.writer_state = WRITER_STARTING;
    unlock_log();
    if (must_join)
        pthread_join(thread, NULL);
    lock_log();
    if (state.lines) {
        unlock_log();
        cpu_set_t cores;
        system_cores(&cores);
        is_running = !system_start_thread(&thread, &cores, run_writer, NULL);
        lock_log();
    }
    state.writer = thread;
    state.writer_state = is_running ? WRITER_RUNNING : WRITER_ABSENT;
    pthread_cond_broadcast(&changed);
}

void log_start_writer(void)
{
    if (!atomic_load_explicit(&wants_writer, memory_order_relaxed))
        return;
    lock_log();
    wants_writer = false;
    renew_writer();
    unlock_log();
}

void log_write(const struct log *log, enum log_level level, const char *format, ...)
{
    if (level > log->level)
        return;
    char message[MESSAGE_SIZE];
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(message, sizeof message, format, arguments);
    va_end(arguments);
    size_t name_size = strlen(log->agent_name) + 1, message_size = strlen(message) + 1;
    size_t size = sizeof(struct log_line) + name_size + message_size;
    enter();
    struct log_line *line = state.bytes < QUEUE_BYTES ? malloc(size) : NULL;
    if (line) {
        *line = (struct log_line){.level = level, .size = size};
        memcpy(line->agent_name, log->agent_name, name_size);
        line->message = memcpy(line->agent_name + name_size, message, message_size);
        DL_APPEND(state.lines, line);
        state.bytes += size;
    } else if (state.lines) {
        state.lines->prev->dropped_after++;
    }
    if (log->doorbell < 0) {
        renew_writer();
    } else if (state.writer_state != WRITER_RUNNING) {
        wants_writer = true;
        flag_set(log->doorbell, true);
    }
    unlock_log();
}

void log_forget_doorbell(struct log *log)
{
    enter();
    log->doorbell = -1;
    unlock_log();
}

tl_status tl_log_set_callback(tl_log_callback *function, void *argument, int64_t timeout)
{
    int64_t until = clock_after(clock_now(), timeout);
    enter();
    callback = function;
    callback_argument = argument;
    uint64_t ended = state.callbacks_ended;
    bool is_running;
    while ((is_running = state.is_in_callback && ended == state.callbacks_ended && !is_writer) &&
           clock_now() < until)
        condition_wait(&changed, &lock, until);
    unlock_log();
    return is_running ? TL_PENDING : TL_OK;
}

tl_status tl_log_flush(int64_t timeout)
{
    int64_t until = clock_after(clock_now(), timeout);
    enter();
    for (renew_writer(); state.writer_state != WRITER_ABSENT && !is_writer && clock_now() < until;
         renew_writer())
        condition_wait(&changed, &lock, until);
    bool is_flushed = !state.lines && state.writer_state == WRITER_ABSENT;
    unlock_log();
    return is_flushed ? TL_OK : TL_PENDING;
}
