/* Waits for a host name of the agent's own, which a cluster's DNS may learn only after the process
 * has started. */
#pragma once

#include "loop/context.h"

struct name_wait {
    struct context *context;
    int64_t give_up_at; /* 0 at first */
};

/* Follows each call that looks up a name, without the lock. After TL_ERR_UNREACHABLE it pauses and
 * returns true, until `stall_timeout` has passed; then it makes the status TL_ERR_INVALID. */
bool name_wait_goes_on(struct name_wait *wait, tl_status *status);
