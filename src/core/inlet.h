/* The target's end of a lane. It serves one request at a time, and keeps nothing between requests
 * but its place in the peer's notifications. */
#pragma once

#include "core/lane.h"

enum fence {
    FENCE_CLEAR,
    FENCE_WAIT, /* an old lane is closed, but a thread or a GPU is still at work for it */
    FENCE_LATE  /* the dialler has since made a newer attempt */
};

/* Closes what is left of the dialler's earlier attempts, so that nothing from a link that it has
 * given up can land after, or overtake, what it sends next. */
enum fence inlets_fence(tl_agent *agent, const struct hello *hello);

/* Takes the link on success. */
tl_status inlet_open(tl_agent *agent, struct lane_link link, const struct hello *hello);

void inlets_close_all(tl_agent *agent);
