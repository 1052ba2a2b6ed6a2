/* How fast a lane has been while it had work, over about the last quarter of a second of that. */
#pragma once

#include "platform/util.h"

#include <stdbool.h>

/* What a lane may have unanswered until its rate is known. */
#define RATE_TRIAL_BYTES MIB

struct rate_estimate {
    double bytes, time;
    double latest_flight; /* on a long link, the bytes answered in about the last round trip */
    int64_t since;        /* the latest answer, or the request that ended a pause */
    int64_t round_trip;   /* the shortest time to the first answer after a pause; 0 until one */
    bool is_known, was_paused;
};

static inline void rate_start(struct rate_estimate *rate)
{
    rate->since = clock_now();
    rate->was_paused = true;
}

static inline void rate_record(struct rate_estimate *rate, uint64_t bytes, int64_t long_round_trip)
{
    int64_t now = clock_now();
    if (rate->was_paused && (!rate->round_trip || now - rate->since < rate->round_trip))
        rate->round_trip = now - rate->since;
    rate->was_paused = false;
    /* A peer that was frozen says little about the link. */
    double time = (double)MIN(now - rate->since, 250 * MILLISECOND) + 1;
    double kept = 1 / (1 + time / (double)(250 * MILLISECOND));
    rate->bytes = rate->bytes * kept + (double)bytes;
    rate->time = rate->time * kept + time;
    if (long_round_trip)
        rate->latest_flight =
            rate->latest_flight / (1 + time / (double)long_round_trip) + (double)bytes;
    rate->since = now;
    rate->is_known |= rate->bytes >= 2 * RATE_TRIAL_BYTES || (bytes && rate->time >= 1e8);
}

static inline bool rate_is_known(const struct rate_estimate *rate)
{
    return rate->is_known;
}

/* Bytes per nanosecond; above zero once it is known. */
static inline double rate_of(const struct rate_estimate *rate)
{
    return (rate->bytes + 1) / rate->time;
}

/* A few milliseconds' worth, so that a slow path never holds the end of a transfer up for long. */
static inline uint64_t rate_request_bytes(const struct rate_estimate *rate)
{
    double bytes = rate->is_known ? rate_of(rate) * (double)(4 * MILLISECOND) : 0;
    return (uint64_t)MIN(MAX(bytes, 128 * KIB), MIB) / (4 * KIB) * (4 * KIB);
}

/* What a long link may have unanswered: enough to keep up with TCP's slow start. */
static inline uint64_t rate_long_window(const struct rate_estimate *rate)
{
    return (uint64_t)(3 * rate->latest_flight);
}

/* Twice what a round trip holds, so that the window can grow, and what a hiccup at either end does.
 */
static inline uint64_t rate_window(const struct rate_estimate *rate)
{
    double time = (double)(2 * rate->round_trip + 8 * MILLISECOND);
    return (uint64_t)MAX(rate->is_known ? rate_of(rate) * time : 4 * MIB, 512 * KIB);
}
