/* The processes of a run, with collectives as in MPI. Each rank talks only to rank 0: over its
 * standard input and output if rank 0 started it, and otherwise by notifications, between agents
 * that carry no measured data.
 *
 * A rank that waits for a notification keeps pinging the sender. So the wait fails at once if the
 * sender dies, and after the agent's `stall_timeout` if the sender freezes or is cut off.
 */
#pragma once

#include "runner/partner.h"
#include "runner/plan.h"

#define MAX_RANKS (2 * MAX_DEVICES)
#define MAX_SHARE (16 * 1024) /* the bytes that one rank gives to a collective */
#define PING_INTERVAL (250 * MILLISECOND)

enum message_type { MESSAGE_JOIN, MESSAGE_ACCEPT, MESSAGE_PING, MESSAGE_DATA, MESSAGE_FAILURE };

struct message {
    uint64_t version, type, rank, size;
    char bytes[]; /* a received message has a zero after them */
};

struct membership {
    uint64_t rank, size;
};

struct member {
    struct partner pipes;          /* in a team without an agent */
    tl_peer *peer;                 /* in a team with an agent */
    char loss[TL_MAX_MESSAGE + 1]; /* why a notification did not reach the member */
};

struct team {
    size_t rank, size;
    tl_agent *agent;
    struct member members[MAX_RANKS]; /* by rank */
};

/* Starts the other ranks, from `first_remote` on through `command`; each calls team_join(). Call
 * team_leave() afterwards, even after a failure. */
tl_status team_start(struct team *team, size_t size, size_t first_remote, const char *command);
tl_status team_join(struct team *team);
/* The other ranks fail with the message `failure`, unless it is NULL. */
void team_leave(struct team *team, const char *failure);

/* Every rank makes the same calls, in one order. With a size of 0 they only synchronise, and the
 * pointers may be NULL. Only a team on pipes may gather twice with no broadcast in between. */

/* Rank 0 waits for every rank's bytes, and gets them in the order of rank. No other rank waits. */
tl_status team_gather(struct team *team, const void *ours, size_t size, void *all);
/* Every other rank waits for rank 0's bytes. */
tl_status team_broadcast(struct team *team, void *bytes, size_t size);
tl_status team_allgather(struct team *team, const void *ours, size_t size, void *all);

/* Sends a notification, and returns when the peer has queued it. */
tl_status message_send(tl_peer *peer, enum message_type type, size_t rank, const void *bytes,
                       size_t size, int64_t timeout);
/* Gives a message to free, or TL_PENDING. */
tl_status message_take(tl_agent *agent, int64_t timeout, struct message **message);
