/* The processes of a sweep. Each talks only to rank 0: over its standard input and output if rank 0
 * started it, and otherwise by notifications, between agents that carry no measured data.
 *
 * A rank that waits for another by notification keeps sending it pings. So the wait fails at once
 * if that one dies, and after the agent's `stall_timeout` if it freezes or is cut off.
 */
#pragma once

#include "sweep/plan.h"

#define MAX_RANKS (2 * MAX_DEVICES)
#define MAX_SHARE (16 * 1024)
#define PING_INTERVAL (250 * MILLISECOND)

enum message_type { MESSAGE_KNOCK, MESSAGE_WELCOME, MESSAGE_PING, MESSAGE_SHARE, MESSAGE_FAILURE };

struct message {
    uint64_t version, type, rank, size;
    char bytes[]; /* and a zero after them, once it has been received */
};

struct seat {
    uint64_t rank, size;
};

struct teammate {
    struct partner pipes;          /* without an agent */
    tl_peer *peer;                 /* with one */
    char loss[TL_MAX_MESSAGE + 1]; /* why a message did not reach it */
};

struct team {
    size_t rank, size;
    tl_agent *agent;
    struct teammate mates[MAX_RANKS]; /* by rank */
};

/* Leave the team afterwards, even if one of these three fails. */

/* Starts the other ranks; `command` is partner_start()'s, for the ranks from `first_far` on. */
tl_status team_start(struct team *team, size_t size, size_t first_far, const char *command);
/* The other end of that. */
tl_status team_enlist(struct team *team);
/* Waits until `size` processes of the group have come to etcd. The first gets rank 0. */
tl_status team_meet(struct team *team, size_t size, const char *endpoints, const char *group,
                    int64_t timeout);

/* Every rank gives `size` bytes, waits for the others, and gets everybody's in the order of rank.
 */
tl_status team_share(struct team *team, const void *ours, size_t size, void *all);
tl_status team_barrier(struct team *team);

/* After a failure, the others are told the thread's last error, which stays as it is. */
void team_leave(struct team *team, tl_status outcome);

/* For team_meet(). */

/* Returns when it has been delivered. */
tl_status message_send(tl_peer *peer, enum message_type type, size_t rank, const void *bytes,
                       size_t size, int64_t timeout);
/* A message to free, or TL_PENDING. */
tl_status message_take(tl_agent *agent, int64_t timeout, struct message **message);
