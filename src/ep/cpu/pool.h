/* Threads that help the caller through the blocks of one step.
 *
 * Each thread starts on the same share of the blocks in every step, which its caches may still
 * hold, and then helps with the other shares. The caller waits only for workers that have joined
 * in, so one that gets no core delays nothing. Idle workers sleep.
 */
#pragma once

#include <pthread.h>
#include <sched.h>
#include <semaphore.h>
#include <stdatomic.h>
#include <towline/ep.h>

struct pool_job {
    void (*run)(const void *argument, unsigned block, unsigned blocks);
    const void *argument;
    uint64_t work; /* in bytes moved; with 0, it is one block */
};

struct ep_pool {
    const cpu_set_t *cores; /* NULL until pool_init() */
    pthread_t workers[TL_EP_MAX_THREADS - 1];
    unsigned started;
    atomic_uint numbered;
    uint64_t thread_work; /* the fewest bytes that repay waking a worker */
    atomic_bool is_stopping;

    /* Semaphores, because signalling a condition variable can wait for an earlier waiter to run. */
    sem_t wakeups, all_left;
    atomic_uint joined;                   /* workers in the job, and the IS_OPEN bit */
    atomic_uint taken[TL_EP_MAX_THREADS]; /* blocks of each share */
    const struct pool_job *job;
    unsigned shares, share_blocks;
};

void pool_init(struct ep_pool *pool, const cpu_set_t *cores);
void pool_destroy(struct ep_pool *pool);

/* Splits the job into blocks, and runs them on up to `threads` threads, the caller's included.
 * Workers start when first needed; the job runs without any that fail to start. One thread at a
 * time calls this. */
void pool_run(struct ep_pool *pool, const struct pool_job *job, unsigned threads);
