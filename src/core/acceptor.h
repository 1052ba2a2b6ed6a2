/* Listens on each allowed transport, and lets in those who show the token. Until then a connection
 * gets a few hundred bytes and a few seconds, and no descriptor or ring. */
#pragma once

#include "core/agent.h"

/* Fills in the addresses of the agent's contact. Stop it afterwards, even if this fails. */
tl_status acceptor_start(tl_agent *agent);
void acceptor_stop(tl_agent *agent);
