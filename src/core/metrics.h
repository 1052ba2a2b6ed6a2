/* What the core tells the agent's metrics. Every call is made with the lock held, and is cheap. */
#pragma once

#include "core/agent.h"

enum fallback {
    FALLBACK_TRANSPORT, /* a link was made over a transport after a preferred one had failed */
    FALLBACK_RDMA,      /* RDMA failed, and later transfers use the link's own transport */
    FALLBACK_PATH,      /* one of several paths to a peer was lost */
    FALLBACK_STAGING,   /* a transfer's GPU memory could not be mapped */
    FALLBACK_KINDS
};

/* It has its verdict and its duration. */
void metrics_note_transfer(tl_agent *agent, const tl_transfer *transfer);

/* A peer's request has been answered. `transport` is static. */
void metrics_note_served(tl_agent *agent, const char *peer, const char *transport, bool is_write,
                         uint64_t bytes, bool was_refused);

void metrics_note_fallback(tl_agent *agent, const char *peer, enum fallback fallback);
