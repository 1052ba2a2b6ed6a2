/* Spans as events of the Trace Event Format, in lines for trace_file_append(). */
#pragma once

#include "transfer/trace.h"

#include <stdio.h>

#define TRACE_ROWS ((size_t)1 << 16)

/* An agent appears as a process, whose threads are rows of spans that do not overlap. */
struct timeline {
    uint32_t process; /* random, because ranks in containers may all have one process id */
    char title[TL_MAX_NAME + 128];
    int64_t wall_offset; /* the wall clock, less the monotonic one */
    /* A binary tree with its root at 1. A leaf has the microsecond at which its row's last span
     * ends, and any other node the lesser of its children's. */
    int64_t row_ends[2 * TRACE_ROWS];
};

/* Sets up zeroed memory. */
tl_status timeline_init(struct timeline *timeline, const char *agent_name);

void timeline_put_title(const struct timeline *timeline, FILE *out);
/* False if every row is taken during the span. */
bool timeline_put_span(struct timeline *timeline, FILE *out, const struct span *span,
                       const char *peer, const char *failure);
/* Marks the present moment with a number of spans that were left out before it. */
void timeline_put_loss(const struct timeline *timeline, FILE *out, uint64_t spans);
