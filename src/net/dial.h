/* Opens one lane, as a task of the first loop. Lane 0 tries each allowed transport in turn, and
 * that transport's routes side by side. It writes down why each one failed, and waits while the
 * process is out of descriptors. Any other lane has just one path to try. A dial ends in
 * session_add_lane(), session_dial_failed() or session_fail(). */
#pragma once

#include "net/session.h"

/* Without memory for lane 0, these two fail the session before they return. */
void dial_start(struct session *session, unsigned lane);
/* Dials lane 0 again, on one of the session's paths in this list, which has the best first. */
void dial_resume(struct session *session, const unsigned *paths, size_t count);

void dial_cancel(struct dial *dial);
