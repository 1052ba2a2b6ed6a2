/* A gate holds a posted transfer back until an event in the caller's GPU stream has happened. */
#pragma once

#include "gpu/gpus.h"

/* tl_transfer_post_after(). Called without the lock. */
tl_status gate_post(struct gpus *gpus, tl_transfer *transfer, int gpu, void *stream);

/* For the agent's GPU worker: lets go the transfers whose events have happened. Drops the lock. */
bool gates_poll(struct gpus *gpus);
