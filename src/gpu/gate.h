/* A gate holds a posted transfer back until an event in the caller's stream has happened. */
#pragma once

#include "agent/agent.h"

/* Without the lock. Marks what is in the stream now. */
tl_status gate_open(int gpu, void *stream, struct gate **gate);
/* Without the lock, for one that holds nothing. */
void gate_close(struct gate *gate);

/* The gate is the GPU worker's from here on. */
void gate_hold(struct gate *gate, tl_transfer *transfer);

/* The transfer has its outcome. */
void gate_forget(struct gate *gate);

/* For the agent's GPU worker: lets a transfer go, if one may. Drops the lock. */
bool gates_poll(tl_agent *agent);
