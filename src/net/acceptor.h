/* Listens on each allowed transport, and lets in those who show the token. Until then a connection
 * gets a few hundred bytes and a few seconds, and no descriptor or ring. */
#pragma once

#include "agent/agent.h"
#include "wire/frames.h"

/* Fills in the addresses of the agent's contact. Stop it afterwards, even if this fails. */
tl_status acceptor_start(tl_agent *agent);
/* Drops the lock. */
void acceptor_stop(tl_agent *agent);

/* The lane 0 that began with `hello` has closed, and will queue no more. */
void acceptor_keep_receipt(tl_agent *agent, const struct hello *hello, uint64_t queued);
