/* The target's end of a lane. It serves one request at a time, unless an extension takes several,
 * and keeps nothing between requests but its place in the peer's notifications. */
#pragma once

#include "net/lane.h"

/* ---- For frame handlers ---- */

/* Makes `answer` send the target's next frame. No request is read until that has happened, and so
 * `lane->in->frame` stays as it is. The answer may set a further one. */
void target_owe(struct lane *lane, void (*answer)(struct lane *lane));

/* Answers that send the DONE for a request whose data has moved through `lane->out->access`, or
 * through `lane->in->access`. The access is closed by then, and says whether it was refused. */
void target_finish_read(struct lane *lane);
void target_finish_write(struct lane *lane);

/* Counts requests in the metrics of the agent that has dialled. */
void target_count(struct lane *lane, bool is_write, uint64_t requests, uint64_t bytes,
                  bool were_refused);

/* ---- For the acceptor ---- */

enum fence {
    FENCE_CLEAR,
    FENCE_WAIT, /* an old lane is closed, but a thread or a GPU is still at work for it */
    FENCE_LATE  /* the dialler has since made a newer attempt */
};

/* Closes what is left of the dialler's earlier attempts, so that nothing from a link that it has
 * given up can land after, or overtake, what it sends next. */
enum fence targets_fence(struct net *net, const struct hello *hello);

/* connection_prepare(), with a target's size. */
tl_status target_prepare(struct connection *connection, unsigned lane);
/* Takes the connection on success, and welcomes the dialler. */
tl_status target_open(struct connection *connection, const struct hello *hello,
                      uint64_t lost_queued);

void targets_close_all(struct net *net);
