/* A link to one incarnation of a peer: our buffer for it, and a mapping of or route to its buffer.
 *
 * A buffer is a header and two message slots. A pair uses its two buffers in one of three ways:
 *
 *   Host memory, mapped   Each rank writes its own buffer and reads the other's.
 *   GPU memory, mapped    Each rank writes the other's buffer and reads its own.
 *   Unmapped              A rank builds a message in the slot of its own buffer that is not due to
 *                         receive, and WRITEs it to the peer's. Notifications carry `sequence`.
 *
 * An unmapped GPU rank's buffer is pinned host memory, so that no transfer calls the driver. While
 * a step waits for the transfer, any thread of the application may hold the driver's lock until the
 * GPU is idle, as loading a kernel and copying to pageable memory do.
 *
 * Unless it says otherwise, a function here is called with the group's `link_lock` held.
 */
#pragma once

#include "ep/group.h"

struct buffer_header {
    tl_u64 sequence;
    tl_u64 reserved[15];
    atomic_uint is_asleep;        /* host memory: its owner sleeps on the peer's `sequence` */
    atomic_int core;              /* host memory: 1 + the core that last published here */
    struct robust_futex liveness; /* host memory */
    uint8_t fence[8];             /* see send_fence() */
};

#define BUFFER_HEADER_SIZE 256

enum control_kind { CONTROL_HELLO = 1, CONTROL_READY, CONTROL_SEQUENCE, CONTROL_GOODBYE };

/* A notification between groups. Buffers are named by their regions, which are never reused. */
struct ep_control {
    uint32_t kind, rank;
    uint64_t from_buffer, to_buffer;
    /* The sequence number (in a goodbye, the last one). In CONTROL_READY, whether the sender has
     * mapped our buffer. In a hello, the buffer that `from_buffer` replaces. */
    uint64_t value;
};

/* The sender's metadata follows. */
struct ep_hello {
    struct ep_control control;
    uint32_t version, ranks, experts, buffer_kind;
    uint64_t buffer_size;
};

/* Where the sender of CONTROL_READY runs. */
struct ep_ready {
    struct ep_control control;
    uint64_t host;
    cpu_set_t cores;
};

struct ep_link {
    struct ep_link *next;
    int rank;
    char *buffer;
    enum buffer_kind buffer_kind;
    tl_region_id buffer_id, remote_buffer_id;
    tl_peer *peer; /* unlisted, so that no namesake replaces it; NULL until its hello */

    /* The handshake. Only the connecting thread uses the first five fields. */
    tl_transfer *first_hello; /* our hello to the agent that the caller named */
    tl_transfer *handshake;   /* our hello to `peer`, then our CONTROL_READY */
    struct ep_hello hello;
    bool has_sent_ready;
    tl_region_id replaced_buffer;
    tl_region_id ready_from, goodbye_from; /* the `from_buffer` of each of those messages */
    bool peer_has_mapped, is_connected;
    bool shares_cores; /* the peer's CPU mask overlaps ours */
    /* Our buffer has fabric handles. Its loan ends with the link, though NVLink may still work. */
    bool may_stay_mapped;
    bool is_remote; /* the peer imports our buffer, and cannot be using it in place */

    char *remote_buffer; /* if it is mapped */
    struct borrower *borrower;

    /* Without mappings. */
    tl_transfer *sending[3]; /* from each slot, and the fence */
    tl_transfer *delay;
    tl_u64 forwarded;
    tl_u64 landed, seen[2], delayed;
    tl_u64 last_sequence; /* from the peer's goodbye, which may overtake messages */

    /* For a retired link. `buffer` and `peer` become NULL as each is released. */
    tl_transfer *goodbye;
    bool is_awaited; /* its peer may still be waiting for our last message */
    int64_t expiry;

    tl_u64 known_state; /* the steps' latest state for the peer, ignoring EP_ABSENT */
};

static inline void release_transfer(tl_transfer **transfer)
{
    tl_transfer_release(*transfer);
    *transfer = NULL;
}

static inline uint64_t link_buffer_size(const tl_ep *ep)
{
    return BUFFER_HEADER_SIZE + 2 * ep->context.slot_size;
}

static inline uint64_t buffer_slot_offset(const tl_ep *ep, unsigned slot)
{
    return BUFFER_HEADER_SIZE + slot * ep->context.slot_size;
}

static inline struct ep_control control_for(const tl_ep *ep, const struct ep_link *link,
                                            enum control_kind kind, uint64_t value)
{
    return (struct ep_control){kind, ep->context.rank, link->buffer_id, link->remote_buffer_id,
                               value};
}

/* ---- link.c. These are called without the lock, on a link that only the caller changes. ---- */

tl_status link_open(tl_ep *ep, int rank, enum buffer_kind kind, struct ep_link **link);
/* Replaces the link's GPU buffer by a pinned one. The handshake must then be repeated. */
tl_status link_pin_buffer(tl_ep *ep, struct ep_link *link);
/* Maps the peer's buffer if it can, and logs why if it cannot. */
void link_map(tl_ep *ep, struct ep_link *link, int64_t patience);
/* On a GPU, this ends the mapping too. */
void link_close_borrower(struct ep_link *link);
void link_unmap(tl_ep *ep, struct ep_link *link);
struct ep_route link_route(const tl_ep *ep, const struct ep_link *link);
/* Takes the rank's link out of the group and says goodbye, without waiting. */
void link_retire(tl_ep *ep, int rank);
/* Waits up to `patience` for retired links' last messages, and frees the links that are done. */
void links_reap(tl_ep *ep, int64_t patience);
/* Frees all retired links. A buffer that a peer on this host still maps stays allocated. */
void links_close(tl_ep *ep);

/* The rank's link, if it has one whose handshake is over (or is not). Takes the lock. */
struct ep_link *link_find(tl_ep *ep, int rank, bool is_connected);
#define connected_link(ep, rank) link_find(ep, rank, true)
#define pending_link(ep, rank) link_find(ep, rank, false)

/* ---- messages.c ---- */

/* Sends what the steps have published for an unmapped peer. False if there was nothing. */
bool link_forward(tl_ep *ep, struct ep_link *link);
/* Marks the peer as having left, if its goodbye and all that it sent before have come. */
void link_apply_goodbye(const tl_ep *ep, const struct ep_link *link);
/* Without the lock. The handle replaces `*transfer`. */
tl_status link_notify(const tl_ep *ep, const struct ep_link *link, enum control_kind kind,
                      uint64_t value, tl_transfer **transfer);

/* These three take the lock. */

/* Waits up to `timeout` for notifications, and acts on all that there are. False without any. */
bool ep_poll_notifications(tl_ep *ep, int64_t timeout);
/* Takes the notifications, and finds the links that have been lost. */
void ep_check_links(tl_ep *ep);
/* Logs each rank that the steps have given up on since the last time. */
void ep_log_losses(tl_ep *ep);
