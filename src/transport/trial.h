/* Chooses between two ways to move bytes, where the faster depends on the processor and on where
 * threads happen to run: it times them, uses the cheaper, and tries the other now and then. */
#pragma once

#include "platform/util.h"

#include <stdbool.h>

#define TRIAL_EVERY 32 /* samples */

struct trial {
    int64_t cost[2]; /* nanoseconds per MiB; 0 until tried */
    unsigned samples;
};

/* Whether to take the second way, whose cost counts `percent` of what was measured. */
static inline bool trial_takes_second(const struct trial *trial, int64_t percent)
{
    bool is_better = percent * trial->cost[true] < 100 * trial->cost[false];
    return is_better != (trial->samples % TRIAL_EVERY == TRIAL_EVERY - 1);
}

static inline void trial_record(struct trial *trial, bool took_second, size_t bytes, int64_t time)
{
    int64_t *cost = &trial->cost[took_second];
    int64_t sample = MIN(time, SECOND) * (int64_t)MIB / (int64_t)bytes + 1;
    /* An interrupt or a page fault in one sample says nothing about the next. */
    *cost = *cost && sample > *cost ? *cost + (MIN(sample, 2 * *cost) - *cost) / 4
                                    : (sample + (*cost ? *cost : sample)) / 2;
    trial->samples++;
}
