/* The initiator's end of a lane. It pulls work from its session whenever its stream has room, so
 * a faster lane takes more; and it matches answers to requests by their order. */
#pragma once

#include "core/session.h"

struct outlet;

/* connection_prepare(), for an outlet. */
tl_status outlet_prepare(struct connection *connection, unsigned lane);
/* Takes the connection on success. An outlet that `probes` takes no work until a PING has shown
 * that the target serves it, and that its path carries large packets. */
tl_status outlet_open(struct session *session, struct connection *connection, bool probes,
                      struct outlet **result);
bool outlet_is_probing(const struct outlet *outlet);

/* No transfer has a request on it by now. */
void outlet_close(struct outlet *outlet);

struct lane *outlet_lane(struct outlet *outlet);
void outlet_wake_if_useful(struct outlet *outlet);

/* The answers to this transfer's requests will be read, and ignored. */
void outlet_orphan(struct outlet *outlet, const tl_transfer *transfer);

bool outlet_awaits_answer(const struct outlet *outlet);
size_t outlet_unattended_notes(const struct outlet *outlet);
void outlet_ask_confirmation(struct outlet *outlet);

void outlet_ping(struct outlet *outlet);

/* For the watchdog. Returns how long the peer has been silent while it owed an answer. */
int64_t outlet_check(struct outlet *outlet, int64_t elapsed);

/* After that, where there are several paths. */

/* Whether a frame has come since this was last asked. */
bool outlet_was_answered(struct outlet *outlet);
/* Whether its path has died. `elsewhere` is how much of the latest tick the peer answered on
 * another. */
bool outlet_is_cut(struct outlet *outlet, int64_t elsewhere);

/* Before it is closed for a new attempt. Its transfers go back in line, for what is unanswered. */
void outlet_give_back_requests(struct outlet *outlet);
/* Likewise for lane 0. False without memory. */
bool outlet_give_back_notes(struct outlet *outlet, struct doubts *doubts);
