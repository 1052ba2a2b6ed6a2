#include "emulation/emulation.h"

#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <towline/device/port.h>

#define MAX_THREADS 1024
#define STACK_SIZE ((size_t)256 << 10)

struct warp {
    pthread_barrier_t barrier;
    unsigned lanes;
    tl_u64 values[64];
};

/* Runs one block after another. */
struct processor {
    pthread_barrier_t barrier;
    tl_scratch scratch;
    struct warp warps[TL_MAX_WARPS];
};

struct thread {
    pthread_t handle;
    struct grid grid;
    void (*kernel)(void *);
    void *argument;
    struct processor *processor;
    unsigned index, block;
};

static _Thread_local struct thread *self;

static void insist(bool holds, const char *complaint)
{
    if (holds)
        return;
    fprintf(stderr, "GPU emulation: %s\n", complaint);
    abort();
}

tl_u32 tl_thread_index(void)
{
    return self->index;
}

tl_u32 tl_block_size(void)
{
    return self->grid.threads;
}

tl_u32 tl_block_index(void)
{
    return self->block;
}

tl_u32 tl_block_count(void)
{
    return self->grid.blocks;
}

void tl_block_sync(void)
{
    pthread_barrier_wait(&self->processor->barrier);
}

tl_scratch *tl_block_scratch(void)
{
    return &self->processor->scratch;
}

tl_u32 tl_warp_size(void)
{
    return self->grid.warp_size;
}

static struct warp *own_warp(void)
{
    return &self->processor->warps[self->index / tl_warp_size()];
}

void tl_warp_sync(tl_u32 lanes)
{
    insist(lanes == own_warp()->lanes, "a warp operation names the wrong lanes");
    pthread_barrier_wait(&own_warp()->barrier);
}

/* The values stand until the warp's next barrier. */
static const tl_u64 *exchange(tl_u32 lanes, tl_u64 value)
{
    own_warp()->values[self->index % tl_warp_size()] = value;
    tl_warp_sync(lanes);
    return own_warp()->values;
}

tl_u64 tl_warp_first(tl_u32 lanes, tl_u64 value)
{
    value = exchange(lanes, value)[0];
    tl_warp_sync(lanes);
    return value;
}

bool tl_warp_all(tl_u32 lanes, bool holds)
{
    const tl_u64 *votes = exchange(lanes, holds);
    for (tl_u32 lane = 0; lane < lanes; lane++)
        holds = holds && votes[lane];
    tl_warp_sync(lanes);
    return holds;
}

tl_u32 tl_warp_swap(tl_u32 lanes, tl_u32 value, tl_u32 mask)
{
    value = (tl_u32)exchange(lanes, value)[(self->index % tl_warp_size()) ^ mask];
    tl_warp_sync(lanes);
    return value;
}

tl_u64 tl_nanoseconds(void)
{
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (tl_u64)now.tv_sec * 1000000000 + (tl_u64)now.tv_nsec;
}

static void *run_thread(void *argument)
{
    self = argument;
    for (; self->block < self->grid.blocks; self->block += self->grid.resident) {
        /* Shared memory starts out as garbage. */
        if (self->index == 0)
            memset(tl_block_scratch(), 0xa5, sizeof(tl_scratch));
        tl_block_sync();
        self->kernel(self->argument);
        tl_block_sync();
    }
    return NULL;
}

static void open_processor(struct processor *processor, struct grid grid)
{
    pthread_barrier_init(&processor->barrier, NULL, grid.threads);
    for (unsigned first = 0; first < grid.threads; first += grid.warp_size) {
        struct warp *warp = &processor->warps[first / grid.warp_size];
        warp->lanes = (unsigned)tl_min(grid.warp_size, grid.threads - first);
        pthread_barrier_init(&warp->barrier, NULL, warp->lanes);
    }
}

static void close_processor(struct processor *processor)
{
    pthread_barrier_destroy(&processor->barrier);
    for (unsigned i = 0; i < TL_MAX_WARPS && processor->warps[i].lanes; i++)
        pthread_barrier_destroy(&processor->warps[i].barrier);
}

void emulate(struct grid grid, void (*kernel)(void *), void *argument)
{
    insist(grid.blocks && grid.threads && grid.threads <= MAX_THREADS, "no GPU runs such a grid");
    insist(grid.warp_size == 32 || grid.warp_size == 64, "a warp has 32 or 64 threads");
    if (!grid.resident || grid.resident > grid.blocks)
        grid.resident = grid.blocks;

    unsigned count = grid.resident * grid.threads;
    struct processor *processors = calloc(grid.resident, sizeof *processors);
    struct thread *threads = calloc(count, sizeof *threads);
    insist(processors && threads, "out of memory");
    for (unsigned i = 0; i < grid.resident; i++)
        open_processor(&processors[i], grid);

    pthread_attr_t attributes;
    pthread_attr_init(&attributes);
    pthread_attr_setstacksize(&attributes, STACK_SIZE);
    for (unsigned i = 0; i < count; i++) {
        threads[i] = (struct thread){.grid = grid,
                                     .kernel = kernel,
                                     .argument = argument,
                                     .processor = &processors[i / grid.threads],
                                     .index = i % grid.threads,
                                     .block = i / grid.threads};
        insist(pthread_create(&threads[i].handle, &attributes, run_thread, &threads[i]) == 0,
               "cannot start a thread for each of the resident blocks' threads");
    }
    pthread_attr_destroy(&attributes);

    for (unsigned i = 0; i < count; i++)
        pthread_join(threads[i].handle, NULL);
    for (unsigned i = 0; i < grid.resident; i++)
        close_processor(&processors[i]);
    free(threads);
    free(processors);
}
