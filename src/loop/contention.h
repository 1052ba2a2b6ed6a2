/* Whether other work is competing for the agent's cores.
 *
 * A thread that waits offers its core, in case the one that it waits for is queued behind it. That
 * costs microseconds, unless the taker computes: it then keeps the core for a whole time slice.
 * Once is chance. If it happens again at once, no core is offered for a while, and for longer each
 * time.
 */
#pragma once

#include "platform/util.h"

#include <stdbool.h>

#define LONG_YIELD MILLISECOND
#define YIELDS_TO_FORGET 8
#define CONTENDED_LEAST (8 * MILLISECOND)
#define CONTENDED_MOST (256 * MILLISECOND)

struct contention {
    int64_t until, duration;
    unsigned short_yields_left; /* before the last long one is forgotten */
};

static inline void contention_record_yield(struct contention *contention, int64_t start,
                                           int64_t end)
{
    if (end - start < LONG_YIELD) {
        contention->short_yields_left -= contention->short_yields_left > 0;
    } else if (end >= contention->until) {
        int64_t longer = MIN(MAX(4 * contention->duration, CONTENDED_LEAST), CONTENDED_MOST);
        contention->duration = contention->short_yields_left ? longer : 0;
        contention->until = end + contention->duration;
        contention->short_yields_left = YIELDS_TO_FORGET;
    }
}
