/* The counts behind the agent's metrics. Counting needs the lock, and is cheap.
 *
 * Each peer that has been used has a row, up to a limit. When rows run out, those of peers that are
 * gone and have been silent for a while are dropped, so that churn cannot use them up for good.
 */
#pragma once

#include "transfer/dispatcher.h"

#include <towline/metrics.h>

enum fallback {
    FALLBACK_TRANSPORT, /* a link was made over a transport after a preferred one had failed */
    FALLBACK_RDMA,      /* RDMA failed, and later transfers use the link's own transport */
    FALLBACK_PATH,      /* one of several paths to a peer was lost */
    FALLBACK_STAGING,   /* a transfer's GPU memory could not be mapped */
    FALLBACK_KINDS
};

/* Counts a transfer that has its outcome and its duration. */
void count_transfer(const tl_transfer *transfer);

/* Counts requests of a peer that have been served, or else refused. `transport` is static. */
void count_served(struct dispatcher *dispatcher, const char *peer, const char *transport,
                  bool is_write, uint64_t requests, uint64_t bytes, bool were_refused);

void count_fallback(struct dispatcher *dispatcher, const char *peer, enum fallback fallback);

/* Counts a pull of weights that has ended. Bytes and duration count only for a success. */
void count_pull(struct dispatcher *dispatcher, tl_status outcome, uint64_t bytes, int64_t duration);

struct pull_counts {
    uint64_t ended, bytes;
    uint64_t causes[TL_CAUSES];
    tl_histogram durations;
};

/* What the RDMA library has been given, and how long its calls for that took. */
struct rdma_counts {
    uint64_t operations, messages;
    int64_t posting_time;
};

/* Over all peers, dropped rows included; of the agent's own reads and writes. */
struct totals {
    struct flow {
        uint64_t requests, bytes, last_bytes;
    } read, written;
    struct timing {
        tl_histogram histogram;
        uint64_t last;
    } moving, posting;
    uint64_t causes[TL_CAUSES];
    struct rdma_counts rdma; /* for peers' transfers too */
    struct pull_counts pulls;
    uint64_t leases[LEASE_STATES]; /* as in the registry */
};

/* The counts that RDMA adds to. They last as long as the agent. */
struct rdma_counts *counters_rdma(struct dispatcher *dispatcher);

/* These three take the lock. The last two are tl_metrics_traffic() and tl_metrics_fallbacks(). */
tl_status counters_totals(struct dispatcher *dispatcher, struct totals *totals);
tl_status counters_traffic(struct dispatcher *dispatcher, tl_traffic *entries, size_t entry_size,
                           size_t capacity, size_t *count);
tl_status counters_fallbacks(struct dispatcher *dispatcher, tl_fallbacks *entries,
                             size_t entry_size, size_t capacity, size_t *count);

/* Drops the rows of absent peers that have been silent since the sweep before. */
void counters_sweep(struct dispatcher *dispatcher);

tl_status counters_create(struct counters **counters);
void counters_destroy(struct counters *counters);
