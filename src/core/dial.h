/* Opens one lane without blocking. Lane 0 tries each route of each allowed transport in turn, and
 * writes down why each one failed; a further lane has its one path. A dial ends in
 * session_add_lane(), session_dial_failed() or session_fail(), possibly before it has returned. */
#pragma once

#include "core/session.h"

void dial_start(struct session *session, unsigned lane);
/* Lane 0 again, on the first of the session's paths in this list that works. */
void dial_resume(struct session *session, const unsigned *paths, size_t count);
void dial_cancel(struct dial *dial);
