/* How fast a lane has been while it had work, over about the last quarter of a second of that. */
#pragma once

#include "platform/util.h"

#include <stdbool.h>

/* What a lane may have unanswered until its pace is known. */
#define PACE_TRIAL_BYTES MIB

struct pace {
    double bytes, time;
    int64_t since; /* the latest answer, or the request that ended a pause */
    bool is_known;
};

static inline void pace_start(struct pace *pace)
{
    pace->since = clock_now();
}

static inline void pace_note(struct pace *pace, uint64_t bytes)
{
    int64_t now = clock_now();
    double time = (double)(now - pace->since) + 1;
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
