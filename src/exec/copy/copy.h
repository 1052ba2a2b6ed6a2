/* Transfers within the agent's own memory. They are copied a slice at a time, like any other work,
 * so posting one returns at once and cancelling one works. */
#pragma once

#include "agent/agent.h"

tl_status copier_prepare(tl_agent *agent);
void copier_submit(tl_agent *agent, tl_transfer *transfer);

/* Every transfer has its outcome by now. */
void copier_close(tl_agent *agent);
