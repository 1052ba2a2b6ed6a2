/* Finds the fastest strategy for copying a low-latency call's rows, by timing each periodically.
 *
 * The winner depends on which caches the ranks and their threads share, which a virtual machine
 * cannot query. Results are identical under every strategy. Unlike transport/trial.h, trials follow
 * the call count, so that all ranks try a strategy together and see its cost to readers.
 */
#pragma once

#include <stdbool.h>
#include <stdint.h>

/* A strategy is a set of these flags. */
enum {
    STRATEGY_STREAMS_MESSAGES = 1, /* non-temporal stores, for a reader with other caches */
    STRATEGY_CACHES_OUTPUT = 2,    /* ordinary stores, however large the output */
    STRATEGY_ONE_THREAD = 4,
};

#define TUNER_PERIOD 512u /* calls in which each class of sizes gets one round of trials */
#define SIZE_CLASSES 3u

/* Starts zeroed. */
struct tuner {
    unsigned calls;
    struct size_class {
        unsigned best, tried_in; /* a strategy; the period of its latest round, from 1 */
    } classes[SIZE_CLASSES], *on_trial;
    unsigned trial_strategy;
    /* The current call's. */
    unsigned strategy;
    bool is_combine, is_timed;
    uint64_t work, time;
    /* The least time for a byte, in dispatch and in combine; 0 if none was timed. */
    double costs[2], best_costs[2];
};

/* Ends the last call's timing, and sets `strategy` and `is_timed` for the next, whose rows come to
 * about `size` bytes. */
void tuner_begin_call(struct tuner *tuner, bool is_combine, uint64_t size);

/* Counts a step of a call that is timed. */
static inline void tuner_add(struct tuner *tuner, uint64_t work, int64_t time)
{
    tuner->work += work;
    tuner->time += (uint64_t)time;
}
