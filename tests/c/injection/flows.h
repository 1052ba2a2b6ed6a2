/* The library's main flows, written to survive the failure of any call. Each gives the first error,
 * and fails the test if a success has wrong bytes. */
#pragma once

#include "support/check.h"

#include <towline/ep.h>

#define BLOCK 3001
#define BLOCKS 400 /* enough for several streams */
#define BYTES ((size_t)BLOCK * BLOCKS)
#define MARGIN 64

/* What is made stays, so that a flow which is run again uses the agents that met the failure. */
struct side {
    const char *name;
    tl_agent *agent;
    uint8_t *memory; /* a margin, then two areas, then a margin */
    tl_region_id region;
    uint16_t port;
    tl_ep *ep;
};

struct world {
    const char *transport, *folder;
    bool shares, encrypts;
    struct side near, far;
};

typedef tl_status flow_fn(struct world *world);

flow_fn transfers_flow, leases_flow, listener_flow, files_flow, experts_flow, weights_flow;

void world_close(struct world *world);
