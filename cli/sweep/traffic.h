/* An initiator's timed transfers. Each thread keeps its streams on every link in flight. */
#pragma once

#include "report.h"
#include "sweep/node.h"

enum phase { PHASE_PREPARE, PHASE_POST, PHASE_TRANSFER, PHASE_COUNT };

struct traffic {
    int64_t duration; /* from the first thread's start to the last one's end */
    struct timing phases[PHASE_COUNT];
    const char *transport;
};

/* Each thread makes `rounds` transfers on each link. */
tl_status traffic_run(const struct node *node, size_t rounds, struct traffic *traffic);
