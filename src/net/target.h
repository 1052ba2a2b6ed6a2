/* The target's end of a lane. It serves one request at a time, and keeps nothing between requests
 * but its place in the peer's notifications. */
#pragma once

#include "net/lane.h"

enum fence {
    FENCE_CLEAR,
    FENCE_WAIT, /* an old lane is closed, but a thread or a GPU is still at work for it */
    FENCE_LATE  /* the dialler has since made a newer attempt */
};

/* Closes what is left of the dialler's earlier attempts, so that nothing from a link that it has
 * given up can land after, or overtake, what it sends next. */
enum fence targets_fence(tl_agent *agent, const struct hello *hello);

/* connection_prepare(), for a target. */
tl_status target_prepare(struct connection *connection, unsigned lane);
/* Takes the connection on success, and welcomes the dialler. */
tl_status target_open(struct connection *connection, const struct hello *hello,
                      uint64_t lost_queued);

void targets_close_all(tl_agent *agent);
