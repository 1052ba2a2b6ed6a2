/* The blocks at each end of a stream, and how they are filled and checked. */
#pragma once

#include "sweep/plan.h"

struct block {
    tl_region_id region;
    uint64_t start;
};

struct batch {
    tl_peer *owner;
    struct block *blocks;
    struct step step;
    char *bytes;   /* where the blocks lie end to end, if this process can touch them */
    uint64_t seed; /* of what they hold before a transfer */
};

struct stream {
    struct batch ends[2]; /* by role */
};

/* Host memory through which the blocks of a GPU or a store are filled and checked. */
struct staging {
    tl_agent *agent;
    struct pool pool;
    tl_region_id region;
};

tl_status batch_layout(const struct batch *batch, tl_layout **layout);

tl_status batch_fill(const struct batch *batch, struct staging *staging);

/* Checks that it holds what `source` does, and puts its own bytes back. */
tl_status batch_settle(const struct batch *batch, const struct batch *source,
                       struct staging *staging);
