#include "ep/cpu/pool.h"

#include "platform/system.h"
#include "platform/util.h"

#define IS_OPEN (1u << 31)
/* A worker that has a core ends its last block within this. */
#define SPIN_TIME (50 * MICROSECOND)

static void take_blocks(struct ep_pool *pool, unsigned own_share)
{
    unsigned shares = pool->shares, each = pool->share_blocks;
    for (unsigned i = 0; i < shares; i++) {
        unsigned share = (own_share + i) % shares;
        for (unsigned block; (block = pool->taken[share]++) < each;)
            pool->job->run(pool->job->argument, share * each + block, shares * each);
    }
}

static bool try_to_join(struct ep_pool *pool)
{
    unsigned seen = pool->joined;
    while (seen & IS_OPEN) {
        if (atomic_compare_exchange_weak(&pool->joined, &seen, seen + 1))
            return true;
    }
    return false;
}

static void *work(void *argument)
{
    struct ep_pool *pool = argument;
    unsigned number = ++pool->numbered;
    while (!pool->is_stopping) {
        if (sem_wait(&pool->wakeups) || !try_to_join(pool))
            continue;
        take_blocks(pool, number);
        if (--pool->joined == 0)
            sem_post(&pool->all_left);
    }
    return NULL;
}

void pool_init(struct ep_pool *pool, const cpu_set_t *cores)
{
    pool->cores = cores;
    pool->thread_work = 2 * MIB;
    sem_init(&pool->wakeups, 0, 0);
    sem_init(&pool->all_left, 0, 0);
}

void pool_destroy(struct ep_pool *pool)
{
    if (!pool->cores)
        return;
    pool->is_stopping = true;
    for (unsigned i = 0; i < pool->started; i++)
        sem_post(&pool->wakeups);
    for (unsigned i = 0; i < pool->started; i++)
        pthread_join(pool->workers[i], NULL);
    sem_destroy(&pool->wakeups);
    sem_destroy(&pool->all_left);
}

static void await_workers(struct ep_pool *pool)
{
    for (int64_t until = clock_now() + SPIN_TIME; pool->joined && clock_now() < until;)
        cpu_relax();
    while (sem_wait(&pool->all_left))
        ;
}

void pool_run(struct ep_pool *pool, const struct pool_job *job, unsigned threads)
{
    if (threads < 2 || job->work < 2 * pool->thread_work) {
        job->run(job->argument, 0, 1);
        return;
    }
    uint64_t units = job->work / pool->thread_work;
    pool->shares = threads = (unsigned)MIN(threads, units);
    pool->share_blocks = (unsigned)MIN(8 * units / threads, 32);
    while (pool->started + 1 < threads &&
           system_start_thread(&pool->workers[pool->started], pool->cores, work, pool) == TL_OK)
        pool->started++;
    pool->job = job;
    for (unsigned share = 0; share < threads; share++)
        atomic_store_explicit(&pool->taken[share], 0, memory_order_relaxed);
    pool->joined = IS_OPEN;
    for (unsigned i = 0; i < MIN(pool->started, threads - 1); i++)
        sem_post(&pool->wakeups);
    take_blocks(pool, 0);
    while (sem_trywait(&pool->wakeups) == 0)
        ;
    if (atomic_fetch_and(&pool->joined, ~IS_OPEN) != IS_OPEN)
        await_workers(pool);
}
