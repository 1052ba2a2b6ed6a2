/* What each process of a benchmark has: an agent on one path, and a registered pool. */
#pragma once

#include "pool.h"

#define OUR_SEED 1
#define PARTNER_SEED 2
#define POOL_NAME "pool"

/* A way for bytes to travel. */
struct path {
    const char *name, *transport;
    bool shareable;
};

#define PATH_NAMES "shm, shm-alloc, tcp, ucx, libfabric"
#define PATH_COUNT 5
extern const struct path paths[PATH_COUNT];

/* With up to four options. `is_local` keeps it on loopback, unless they say otherwise. */
tl_status side_create_agent(const char *name, const tl_option *options, size_t count, bool is_local,
                            tl_agent **agent);

struct side {
    tl_agent *agent;
    struct pool pool;
    tl_region_id region;
};

struct side_plan {
    const struct path *path;
    uint64_t pool_size;
    bool is_local;
    unsigned number;  /* 0 for the process that measures, and from 1 for its partners */
    unsigned streams; /* 0 for the agent's default */
};

tl_status side_create(struct side *side, const struct side_plan *plan);
void side_destroy(struct side *side);

/* Makes a transfer, waits for it and releases it. */
tl_status move_layouts(tl_layout *from, tl_layout *to);
