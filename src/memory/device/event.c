/* Events.
 *
 * Where asking the driver about an event would ruin a graph capture on any other thread, the stream
 * also stores a ticket in pinned memory, and that is polled. The driver is asked only after a long
 * silence, which means a failure, or that another event has since used the ticket's word.
 */
#include "memory/device/runtime.h"
#include "platform/util.h"

#include <stdlib.h>
#include <string.h>

#define TICKET_WORDS 4096
#define LONG_SILENCE SECOND
#define TICKET_NAP (20 * MICROSECOND)

struct device_event {
    int gpu;
    void *handle;
    uint64_t *words; /* NULL unless tickets are used */
    uint64_t ticket; /* 0 unless one is awaited */
    int64_t recorded_at;
};

/* The words are kept for good, because a stream may store into one after its event has closed. */
static tl_status find_words(int gpu, uint64_t **result)
{
    static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
    static void *words;
    size_t size = TICKET_WORDS * sizeof(uint64_t);
    tl_status status = TL_OK;
    pthread_mutex_lock(&lock);
    if (!words && !(status = device_alloc_pinned(gpu, size, &words)))
        memset(words, 0, size);
    *result = words;
    pthread_mutex_unlock(&lock);
    return status;
}

tl_status device_event_open(int gpu, struct device_event **result)
{
    struct device_event *event = calloc(1, sizeof *event);
    if (!event)
        return FAIL_NO_MEMORY("a GPU event");
    event->gpu = gpu;
    tl_status status = device_prepare(gpu);
    if (!status && driver.events_ruin_captures)
        status = find_words(gpu, &event->words);
    if (!status)
        status = ON_GPU(gpu, DRIVER(event_create, &event->handle, EVENT_BLOCKING | EVENT_UNTIMED));
    if (status)
        free(event);
    else
        *result = event;
    return status;
}

void device_event_close(struct device_event *event)
{
    if (event)
        RELEASE_ON_GPU(event->gpu, event_destroy, event->handle);
    free(event);
}

/* An event recorded during a capture would join the graph, and never happen. */
static tl_status record(const struct device_event *event, void *stream)
{
    int is_captured = 0;
    const char *call = driver.names.stream_is_capturing;
    int result = DRIVER_QUIETLY(stream_is_capturing, stream, &is_captured);
    if (result == RESULT_CAPTURE_IMPLICIT || (!result && is_captured))
        return FAIL(TL_ERR_INVALID,
                    "stream %p is being captured into a graph, which a transfer cannot join; post "
                    "it after the graph's launch",
                    stream);
    if (!result) {
        call = driver.names.event_record;
        result = DRIVER_QUIETLY(event_record, event->handle, stream);
    }
    if (result == RESULT_INVALID_HANDLE)
        return FAIL(TL_ERR_INVALID, "stream %p is not a stream of GPU %d", stream, event->gpu);
    return driver_status(result, call);
}

/* The ticket follows the event, whose fence has made the work's stores visible by then. */
static tl_status order_ticket(struct device_event *event, void *stream)
{
    static _Atomic uint64_t last_ticket;
    if (!event->words)
        return TL_OK;
    event->ticket = ++last_ticket;
    event->recorded_at = clock_now();
    return driver.runtime->store_word(stream, &event->words[event->ticket % TICKET_WORDS],
                                      event->ticket);
}

tl_status device_event_record(struct device_event *event, void *stream)
{
    return ON_GPU(event->gpu, record(event, stream) ?: order_ticket(event, stream));
}

/* Whether the ticket answers for the event, which has then ended unless `event->ticket` is set. */
static bool is_known_by_ticket(struct device_event *event)
{
    if (!event->words)
        return false;
    const uint64_t *word = &event->words[event->ticket % TICKET_WORDS];
    if (__atomic_load_n(word, __ATOMIC_ACQUIRE) == event->ticket)
        event->ticket = 0;
    return !event->ticket || clock_now() - event->recorded_at < LONG_SILENCE;
}

static tl_status outcome(const struct device_event *event, int result, const char *call)
{
    if (driver_result(result) == RESULT_NOT_READY)
        return TL_PENDING;
    tl_status status = driver_status(result, call);
    return status ? FAIL(status, "work on GPU %d failed: %s", event->gpu, tl_last_error()) : TL_OK;
}

static tl_status query(struct device_event *event)
{
    if (is_known_by_ticket(event))
        return event->ticket ? TL_PENDING : TL_OK;
    return outcome(event, driver.calls.event_query(event->handle), driver.names.event_query);
}

tl_status device_event_query(struct device_event *event)
{
    return ON_GPU(event->gpu, query(event));
}

static tl_status wait_for(struct device_event *event)
{
    while (is_known_by_ticket(event)) {
        if (!event->ticket)
            return TL_OK;
        nanosleep(&(struct timespec){.tv_nsec = TICKET_NAP}, NULL);
    }
    return outcome(event, driver.calls.event_wait(event->handle), driver.names.event_wait);
}

tl_status device_event_wait(struct device_event *event)
{
    return ON_GPU(event->gpu, wait_for(event));
}
