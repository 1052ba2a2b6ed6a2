/* The initiator's end of a lane. It pulls work from its session whenever its stream has room, so
 * a faster lane takes more; and it matches answers to requests by their order. */
#pragma once

#include "net/session.h"

struct initiator;

/* connection_prepare(), for an initiator. */
tl_status initiator_prepare(struct connection *connection, unsigned lane);
/* Takes the connection on success. An initiator that `probes` takes no work until a PING has shown
 * that the target serves it, and that its path carries large packets. */
tl_status initiator_open(struct session *session, struct connection *connection, bool probes,
                         struct initiator **result);
bool initiator_is_probing(const struct initiator *initiator);

/* No transfer has a request on it by now. */
void initiator_close(struct initiator *initiator);

struct lane *initiator_lane(struct initiator *initiator);
void initiator_wake_if_useful(struct initiator *initiator);

/* The answers to this transfer's requests will be read, and ignored. */
void initiator_orphan(struct initiator *initiator, const tl_transfer *transfer);

bool initiator_awaits_answer(const struct initiator *initiator);
size_t initiator_unattended_notifications(const struct initiator *initiator);
void initiator_ask_confirmation(struct initiator *initiator);

void initiator_ping(struct initiator *initiator);

/* For the watchdog. Returns how long the peer has been silent while it owed an answer. */
int64_t initiator_check(struct initiator *initiator, int64_t elapsed);

/* After that, where there are several paths. */

/* Whether a frame has come since this was last asked. */
bool initiator_was_answered(struct initiator *initiator);
/* Whether its path has died. `elsewhere` is how much of the latest tick the peer answered on
 * another. */
bool initiator_path_is_down(struct initiator *initiator, int64_t elsewhere);

/* Before it is closed for a new attempt. Its transfers go back in line, for what is unanswered. */
void initiator_give_back_requests(struct initiator *initiator);
/* Likewise for lane 0. False without memory. */
bool initiator_give_back_notifications(struct initiator *initiator,
                                       struct unacknowledged *unacknowledged);
