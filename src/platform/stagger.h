/* The pace at which a host's addresses are dialled side by side, after RFC 8305 (Happy Eyeballs).
 * Each address has a head start on the next, which shrinks as more stay silent, so that hundreds
 * cost little more than two. */
#pragma once

#include "platform/util.h"

/* The most connections of one dial that wait at once. */
#define MAX_CANDIDATES 128
/* For an address that cannot be waited for longer: enough for two lost SYNs. */
#define CONNECT_TIME (3500 * MILLISECOND)

/* The head start of the latest of `waiting` connections, which is at least 1. */
static inline int64_t stagger_connect(size_t waiting)
{
    return 100 * MILLISECOND >> MIN(waiting - 1, 9);
}

/* When there is no room for another connection, one makes way. The likeliest never do, so this
 * gives how many of those that wait are spared. */
static inline size_t stagger_spared(size_t waiting)
{
    return (waiting + 6) / 8;
}

/* How long a connection waits before it makes way. */
static inline int64_t stagger_least_wait(size_t waiting)
{
    return stagger_spared(waiting) ? 250 * MILLISECOND : CONNECT_TIME;
}
