/* What the kernel knows: randomness, where this process runs, and threads. */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <stdbool.h>
#include <towline/plugin.h>

/* Zeros stand for unknown, as when /proc is not mounted. */
struct place {
    uint64_t host;
    uint64_t network;
};

tl_status system_random(void *into, size_t size);

struct place system_place(void);
tl_distance place_distance(struct place here, struct place there);

/* The cores that the calling thread may use; at least one is counted. */
unsigned system_cores(cpu_set_t *cores);

/* The thread takes no signals, and runs on `cores` whatever its creator has been pinned to. */
tl_status system_start_thread(pthread_t *thread, const cpu_set_t *cores, void *(*run)(void *),
                              void *argument);

/* A condition variable whose timeouts are on CLOCK_MONOTONIC. */
void condition_init(pthread_cond_t *condition);
void condition_wait(pthread_cond_t *condition, pthread_mutex_t *mutex, int64_t until);
