/* What an agent has moved, and how that went. Counting is always on; serving is opt-in.
 * towline.h gives the conventions, and docs/metrics.md the names of the series.
 */
#ifndef TOWLINE_METRICS_H
#define TOWLINE_METRICS_H

#include <towline/towline.h>

#ifdef __cplusplus
extern "C" {
#endif

/* This many peers are counted by name, and the rest together, under the name "". */
#define TL_MAX_NAMED_PEERS 64
#define TL_CAUSES 32
/* Bucket i holds what is above bucket i - 1 and at most 2^i microseconds; the last has no bound. */
#define TL_BUCKETS 27

typedef struct tl_histogram {
    uint64_t sum; /* nanoseconds */
    uint64_t buckets[TL_BUCKETS];
} tl_histogram;

typedef struct tl_traffic {
    char peer[TL_MAX_NAME + 1];
    const char *transport; /* static; "none" for transfers that failed before they had one */
    /* Static. "read", "write", "copy" or "notify" for the agent's own transfers; "served_read" or
     * "served_write" for a peer's requests, of which a large transfer makes many. */
    const char *operation;
    uint64_t requests; /* that have ended, well or badly */
    uint64_t failures;
    uint64_t bytes; /* of those that succeeded */
    /* The rest covers the agent's own transfers only. */
    uint64_t causes[TL_CAUSES]; /* failures, indexed by the negated tl_status */
    tl_histogram durations;     /* of successes, from posting to the end */
    uint64_t
        queued_time; /* of `durations.sum`: the nanoseconds before a transfer's first request */
} tl_traffic;

typedef struct tl_fallbacks {
    char peer[TL_MAX_NAME + 1];
    const char *kind; /* static: "transport", "rdma", "path" or "staging" */
    uint64_t count;
} tl_fallbacks;

/* Each fills up to `capacity` entries, as of one moment, and sets `count` to how many there are. */
TL_API tl_status tl_metrics_traffic(tl_agent *agent, tl_traffic *entries, size_t entry_size,
                                    size_t capacity, size_t *count);
TL_API tl_status tl_metrics_fallbacks(tl_agent *agent, tl_fallbacks *entries, size_t entry_size,
                                      size_t capacity, size_t *count);

enum {
    TL_METRICS_NIXL_NAMES = 1 /* adds the agent's totals, named as NIXL's exporter names them */
};

/* Everything, in Prometheus's text format. Free it with free(). */
TL_API tl_status tl_metrics_text(tl_agent *agent, uint32_t flags, char **text);

/* Serves that text at /metrics from one more thread, until the agent closes; the `metrics` option
 * does the same. `address` is "port" or "host:port", where no host means loopback, port 0 picks
 * one, and "first-last" takes the first that is free. An agent serves once. With
 * TL_METRICS_NIXL_NAMES, the agents of a process that give the same one port share its page.
 * Errors: TL_ERR_UNSUPPORTED without the http plugin. */
TL_API tl_status tl_metrics_serve(tl_agent *agent, const char *address, uint32_t flags);

/* The port that is served, or 0. */
TL_API tl_status tl_metrics_port(tl_agent *agent, uint16_t *port);

#ifdef __cplusplus
}
#endif

#endif
