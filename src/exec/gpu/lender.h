/* Exports the agent's GPU memory to one borrower, and knows what that has mapped. A lender outlives
 * the lane that brought its socket: only the borrower can say that its mappings are gone. */
#pragma once

#include "agent/agent.h"

/* Takes the socket, which came from a peer and may be anything. */
void lender_open(tl_agent *agent, int socket);

/* The region has left the table. */
void lenders_recall(tl_agent *agent, uint64_t key);

/* Whether no borrower has the region mapped, by the end of that wait; drops the lock. */
bool lenders_have_back(tl_agent *agent, uint64_t key, int64_t patience);

/* Waits for the region's borrowers to unmap it; drops the lock. Errors: TL_ERR_BUSY. */
tl_status lenders_await(tl_agent *agent, uint64_t key);

/* Recalls everything, and gives the borrowers a moment to unmap it. Drops the lock. */
void lenders_close_all(tl_agent *agent);
