/* An agent's trace: a span for each transfer that has ended, in a file that Perfetto opens.
 *
 * Adding a span only copies it into a bounded buffer. A thread of the trace's own formats and
 * writes the spans. That thread never touches the agent, so it may outlive one whose disk hangs.
 */
#pragma once

#include "loop/context.h"

struct span {
    const char *operation; /* static, such as "read from" */
    const char *transport; /* static, or NULL */
    int64_t start, queued_time, duration;
    uint64_t bytes;
    tl_status outcome;
};

struct trace;

/* Obeys the `trace` option, and leaves `*trace` alone if that is off. Called without the lock. */
tl_status trace_start(const struct context *context, struct trace **trace);

/* `peer` and `failure` may be "". Never blocks, so it may be called under the agent's lock. */
void trace_add(struct trace *trace, const struct span *span, const char *peer, const char *failure);

/* Waits up to `patience` for the last spans to be written, and lets go of the trace. Ignores NULL.
 * Called without the lock. */
void trace_stop(struct trace *trace, int64_t patience);
