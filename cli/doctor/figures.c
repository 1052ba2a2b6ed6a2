/* Timing round trips, and printing figures. */
#include "doctor/peer.h"

#define MOST_ROUND_TRIPS 101
#define TIMING_TIME (100 * MILLISECOND)

const char *format_time(int64_t time, char text[FIGURE_SIZE])
{
    bool is_short = time < MILLISECOND;
    snprintf(text, FIGURE_SIZE, "%.1f %s",
             (double)time / (double)(is_short ? MICROSECOND : MILLISECOND), is_short ? "us" : "ms");
    return text;
}

const char *format_rate(double bytes_per_second, char text[FIGURE_SIZE])
{
    bool is_slow = bytes_per_second < 1e9;
    snprintf(text, FIGURE_SIZE, "%.1f %s", bytes_per_second / (is_slow ? 1e6 : 1e9),
             is_slow ? "MB/s" : "GB/s");
    return text;
}

static int compare_times(const void *a, const void *b)
{
    return (*(const int64_t *)a > *(const int64_t *)b) -
           (*(const int64_t *)a < *(const int64_t *)b);
}

tl_status time_round_trips(tl_status (*round_trip)(void *argument), void *argument, int64_t *median)
{
    int64_t times[MOST_ROUND_TRIPS], until = clock_now() + TIMING_TIME;
    size_t count = 0;
    for (int64_t start; count < MOST_ROUND_TRIPS && ((start = clock_now()) < until || count < 3);) {
        tl_status status = round_trip(argument);
        if (status)
            return status;
        times[count++] = clock_now() - start;
    }
    qsort(times, count, sizeof *times, compare_times);
    *median = times[count / 2];
    return TL_OK;
}
