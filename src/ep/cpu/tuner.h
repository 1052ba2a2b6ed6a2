/* Finding the quickest way to move a low-latency call's rows, by trying each now and then.
 *
 * Which is quickest depends on whether the ranks and their threads share a cache, and on what else
 * fills it; a virtual machine cannot even know the first. Every way gives the same bits. Ranks
 * count the same calls, so those that began together try a way together, and see its cost to the
 * reader.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A way is a set of these. */
enum {
    WAY_STREAMS_MESSAGES = 1, /* around the caches, where the reader has none in common with us */
    WAY_CACHES_OUTPUT = 2,    /* however large */
    WAY_ONE_THREAD = 4,
};

#define TUNER_PERIOD 512u /* calls in which each class of sizes gets one round of trials */
#define SIZE_CLASSES 3u

/* It starts zeroed. */
struct tuner {
    unsigned calls;
    struct size_class {
        unsigned best, tried_in; /* a way, and the period of its latest round, from 1 */
    } classes[SIZE_CLASSES], *on_trial;
    unsigned trial_way;
    /* The current call's. */
    unsigned way;
    bool is_combine, is_timed;
    uint64_t work, time;
    /* The least time for a byte, in dispatch and in combine; 0 if none was timed. */
    double costs[2], best_costs[2];
};

/* Ends the last call's timing, and sets `way` and `is_timed` for the next, whose rows come to about
 * `size` bytes. */
void tuner_begin_call(struct tuner *tuner, bool is_combine, uint64_t size);

/* Counts a step of a call that is timed. */
static inline void tuner_add(struct tuner *tuner, uint64_t work, int64_t time)
{
    tuner->work += work;
    tuner->time += (uint64_t)time;
}
