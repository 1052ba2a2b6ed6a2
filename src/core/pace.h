/* How fast a lane has been while it had work, over about the last quarter of a second of that. */
#pragma once

#include "platform/util.h"

#include <stdbool.h>

/* What a lane may have unanswered until its pace is known. */
#define PACE_TRIAL_BYTES MIB

struct pace {
    double bytes, time;
    int64_t since;      /* the latest answer, or the request that ended a pause */
    int64_t round_trip; /* the shortest time to the first answer after a pause; 0 until one */
    bool is_known, was_paused;
};

static inline void pace_start(struct pace *pace)
{
    pace->since = clock_now();
    pace->was_paused = true;
}

static inline void pace_note(struct pace *pace, uint64_t bytes)
{
    int64_t now = clock_now();
    if (pace->was_paused && (!pace->round_trip || now - pace->since < pace->round_trip))
        pace->round_trip = now - pace->since;
    pace->was_paused = false;
    /* A peer that was frozen says little about the link. */
    double time = (double)MIN(now - pace->since, 250 * MILLISECOND) + 1;
    double kept = 1 / (1 + time / (double)(250 * MILLISECOND));
    pace->bytes = pace->bytes * kept + (double)bytes;
    pace->time = pace->time * kept + time;
    pace->since = now;
    pace->is_known |= pace->bytes >= 2 * PACE_TRIAL_BYTES || (bytes && pace->time >= 1e8);
}

static inline bool pace_is_known(const struct pace *pace)
{
    return pace->is_known;
}

/* Bytes per nanosecond; above zero once it is known. */
static inline double pace_rate(const struct pace *pace)
{
    return (pace->bytes + 1) / pace->time;
}

/* A few milliseconds' worth, so that a slow path never holds the end of a transfer up for long. */
static inline uint64_t pace_request_bytes(const struct pace *pace)
{
    double bytes = pace->is_known ? pace_rate(pace) * (double)(4 * MILLISECOND) : 0;
    return (uint64_t)MIN(MAX(bytes, 128 * KIB), MIB) / (4 * KIB) * (4 * KIB);
}

/* Twice what a round trip holds, so that the window can grow, and what a hiccup at either end does.
 */
static inline uint64_t pace_window(const struct pace *pace)
{
    double time = (double)(2 * pace->round_trip + 8 * MILLISECOND);
    return (uint64_t)MAX(pace->is_known ? pace_rate(pace) * time : 4 * MIB, 512 * KIB);
}
