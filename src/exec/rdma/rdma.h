/* RDMA, as the rest of the core sees it. It is an add-on to a session whose link is up: that link
 * carries identity, liveness and notifications, and on lane 0 the peer's address and keys.
 *
 * Posting a transfer makes no call into the library. Memory is pinned when it is first used.
 * Everything here is called with the lock held, unless it says otherwise.
 */
#pragma once

#include "agent/options.h"

struct frame;
struct lane;
struct reader;
struct region;
struct session;
struct rdma_link;
struct rkey_server;

/* An agent's part. */
struct rdma_state {
    struct rdma *running; /* NULL if neither library is in use */
    bool is_missed;       /* there is a NIC, and nobody has been told yet that it goes unused */
    char details[RDMA_LIBRARIES][384]; /* what each runs on, or why it does not */
};

/* Without the lock. Loads nothing unless there is a NIC, or the options ask for it. */
tl_status rdma_start(tl_agent *agent);
/* The agent has no sessions and no lanes. Drops the lock. */
void rdma_stop(tl_agent *agent);
void rdma_describe(const tl_agent *agent, size_t library, tl_transport_info *info);

/* Why an agent that runs neither library does not. */
void rdma_explain(const tl_agent *agent, char *text, size_t capacity);

/* The region has left the table. */
void rdma_revoke_region(tl_agent *agent, const struct region *region);
/* Returns once no NIC can touch the region's memory; drops the lock meanwhile. */
void rdma_await_region(tl_agent *agent, uint64_t key);

/* ---- The initiator ---- */

/* Lane 0 is up. Gives the session a link, or adds to its explanation why not. It may fail it. */
void rdma_session_connected(struct session *session);
/* No transfer is live by now. */
void rdma_link_close(struct rdma_link *link);
/* The library's name while the link is in use, or NULL. */
const char *rdma_link_name(const struct rdma_link *link);

/* False if the transfer is to go through the lanes. */
bool rdma_link_take(struct rdma_link *link, tl_transfer *transfer);
/* The transfer has succeeded, either way. */
void rdma_link_learn(struct rdma_link *link, const tl_transfer *transfer);

/* For lane 0. */
bool rdma_link_has_ask(const struct rdma_link *link);
void rdma_link_send_ask(struct rdma_link *link, struct lane *lane);
bool rdma_link_awaits_answer(const struct rdma_link *link);
/* Takes a GRANT or a REVOKED. Returns NULL, or how the peer has broken the protocol. */
const char *rdma_link_hear(struct rdma_link *link, const struct frame *frame, struct reader *body);

/* ---- The target: a target has a desk from its first ASK on ---- */

/* Returns NULL, or why the lane must close. */
const char *rkey_server_hear(struct rkey_server **server, struct lane *lane,
                             const struct frame *frame);
bool rkey_server_has_frame(const struct rkey_server *server);
void rkey_server_send(struct rkey_server *server);
void rkey_server_close(struct rkey_server *server);
