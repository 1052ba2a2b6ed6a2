/* Chooses how bulk data is stored into the ring.
 *
 * Between cores that share a cache, ordinary stores are fastest. Between chiplets or sockets, each
 * one must first take its line back from the reader, and streaming stores through memory are more
 * than twice as fast. Threads move, and a virtual machine hides where they are, so the sender times
 * its slices, uses the cheaper way, and tries the other now and then.
 */
#pragma once

#include "platform/util.h"

#include <stdbool.h>

#define PACKING_TRIAL_EVERY 32 /* slices */

struct packing {
    int64_t cost[2]; /* nanoseconds per MiB, by whether it streams; 0 until tried */
    unsigned slices;
};

static inline bool packing_streams(const struct packing *packing)
{
    /* Streaming also costs the reader a trip to memory, so it has to win clearly. */
    bool is_better = 5 * packing->cost[true] < 4 * packing->cost[false];
    return is_better != (packing->slices % PACKING_TRIAL_EVERY == PACKING_TRIAL_EVERY - 1);
}

static inline void packing_record(struct packing *packing, bool streamed, size_t bytes,
                                  int64_t time)
{
    int64_t *cost = &packing->cost[streamed];
    int64_t sample = MIN(time, SECOND) * (int64_t)MIB / (int64_t)bytes + 1;
    /* An interrupt or a page fault in one slice says nothing about the next. */
    *cost = *cost && sample > *cost ? *cost + (MIN(sample, 2 * *cost) - *cost) / 4
                                    : (sample + (*cost ? *cost : sample)) / 2;
    packing->slices++;
}
