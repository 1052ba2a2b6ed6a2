/* What the kernel knows: randomness, where this process runs, and threads. */
#pragma once

#include "platform/util.h"

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <towline/plugin.h>

/* Identifies a host, by its boot id, and a network namespace. Zero stands for unknown, as when
 * /proc is not mounted. */
struct place {
    uint64_t host;
    uint64_t network;
};

tl_status system_random(void *into, size_t size);

/* Reads the start of a file in /proc or /sys, and returns `text`, which is "" on failure. */
char *system_read_text(const char *folder, const char *name, char *text, size_t capacity);

struct place system_place(void);
tl_distance place_distance(struct place here, struct place there);

/* The cores that the calling thread may use; at least one is counted. */
unsigned system_cores(cpu_set_t *cores);

/* The thread takes no signals, and runs on `cores` whatever its creator has been pinned to. */
tl_status system_start_thread(pthread_t *thread, const cpu_set_t *cores, void *(*run)(void *),
                              void *argument);

/* A condition variable whose timeouts are on CLOCK_MONOTONIC. */
static inline void condition_init(pthread_cond_t *condition)
{
    pthread_condattr_t attributes;
    pthread_condattr_init(&attributes);
    pthread_condattr_setclock(&attributes, CLOCK_MONOTONIC);
    pthread_cond_init(condition, &attributes);
    pthread_condattr_destroy(&attributes);
}

/* Waits until signalled, or until the time `until`, which may be NEVER. */
static inline void condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t until)
{
    struct timespec time = clock_timespec(until);
    if (until == NEVER)
        pthread_cond_wait(condition, mutex);
    else
        pthread_cond_timedwait(condition, mutex, &time);
}
