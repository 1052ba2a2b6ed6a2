/* What the core tells the agent's metrics. Every note is made with the lock held, and is cheap.
 *
 * Each peer that has been used has a row, up to a limit. When rows run out, those of peers that are
 * gone and have been silent for a while are dropped, so that churn cannot use them up for good.
 */
#pragma once

#include "agent/agent.h"

#include <towline/metrics.h>

enum fallback {
    FALLBACK_TRANSPORT, /* a link was made over a transport after a preferred one had failed */
    FALLBACK_RDMA,      /* RDMA failed, and later transfers use the link's own transport */
    FALLBACK_PATH,      /* one of several paths to a peer was lost */
    FALLBACK_STAGING,   /* a transfer's GPU memory could not be mapped */
    FALLBACK_KINDS
};

/* It has its outcome and its duration. */
void count_transfer(tl_agent *agent, const tl_transfer *transfer);

/* A peer's request has been answered. `transport` is static. */
void count_served(tl_agent *agent, const char *peer, const char *transport, bool is_write,
                  uint64_t bytes, bool was_refused);

void count_served_reads(tl_agent *agent, const char *peer, const char *transport, uint64_t requests,
                        uint64_t bytes);

void count_fallback(tl_agent *agent, const char *peer, enum fallback fallback);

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
};

/* Takes the lock. */
tl_status metrics_totals(tl_agent *agent, struct totals *totals);

/* Drops the rows of absent peers that have been silent since the sweep before. */
void metrics_sweep(tl_agent *agent);

tl_status metrics_create(struct metrics **metrics);
void metrics_destroy(struct metrics *metrics);
