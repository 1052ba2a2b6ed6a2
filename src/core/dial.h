/* Opens one lane without blocking. Lane 0 tries each route of each allowed transport in turn, and
 * writes down why each one failed; further lanes follow the route that worked. A dial ends in
 * session_add_lane() or session_fail(), possibly before dial_start() returns; a further lane that
 * nothing waits for just gives up. */
#pragma once

#include "core/session.h"

void dial_start(struct session *session, unsigned lane);
void dial_cancel(struct dial *dial);
