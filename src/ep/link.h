/* What a rank keeps for one incarnation of a peer: a box of its own, and a way to the peer's.
 *
 * A box is a head and two slots. How a pair uses its two boxes depends on how they meet:
 *
 *   Host memory, mapped   Each writes its own box and reads the other's.
 *   GPU memory, mapped    Each writes the other's box and reads its own.
 *   Anything else         A message is made in one's own box, in the slot that is not due to
 *                         receive, and a transfer takes it to the other's. Stamps travel as
 *                         notifications.
 *
 * In that last case a GPU rank's box is pinned host memory, so that no transfer calls the driver.
 * While a step waits for the transfer, any thread of the application may hold the driver's lock
 * until the GPU is idle, as loading a kernel and copying to pageable memory do.
 *
 * Unless it says otherwise, a function here is called with the group's `linking` lock held.
 */
#pragma once

#include "ep/group.h"

struct box_head {
    tl_u64 stamp;
    tl_u64 reserved[15];
    atomic_uint is_asleep; /* host memory: its owner waits on the other box's stamp */
    atomic_int core;       /* host memory: where its owner last published a stamp, plus 1 */
    struct life_sign life; /* host memory */
    uint8_t fence[8];      /* see send_fence() */
};

#define BOX_HEAD_SIZE 256

enum note_kind { NOTE_HELLO = 1, NOTE_READY, NOTE_STAMP, NOTE_GOODBYE };

/* A notification between groups. Boxes are named by their regions, which are never reused. */
struct ep_note {
    uint32_t kind, rank;
    uint64_t from_box, to_box;
    /* A stamp, which in a goodbye is the last; whether the box is mapped; or in a hello, the box
     * that this one replaces. */
    uint64_t value;
};

/* The sender's metadata follows. */
struct ep_hello {
    struct ep_note note;
    uint32_t version, ranks, experts, box_kind;
    uint64_t buffer_size;
};

/* Where the sender of NOTE_READY runs. */
struct ep_ready {
    struct ep_note note;
    uint64_t host;
    cpu_set_t cores;
};

struct link {
    struct link *next;
    int rank;
    char *box;
    enum box_kind box_kind;
    tl_region_id box_id, their_box_id;
    tl_peer *peer; /* unlisted, so that no namesake replaces it; NULL until its hello */

    /* Meeting. Only the thread that connects uses the first five. */
    tl_transfer *invitation; /* our hello to the agent that the caller named */
    tl_transfer *greeting;   /* our hello to `peer`, and then our being ready */
    struct ep_hello hello;
    bool has_said_ready;
    tl_region_id replaced_box;
    tl_region_id ready_from, goodbye_from; /* the boxes whose owners have said that to ours */
    bool they_have_mapped, is_met;
    bool shares_cores; /* the peer may run on some of ours */

    char *their_box; /* if it is mapped */
    struct borrower *borrower;

    /* Without mappings. */
    tl_transfer *sending[3]; /* from each slot, and the fence */
    tl_transfer *delay;
    tl_u64 forwarded;
    tl_u64 landed, seen[2], held_up;
    tl_u64 last_stamp; /* which the peer's goodbye named, and may have overtaken */

    /* Once it is retired. The box and the peer are each NULL when they have been given up. */
    tl_transfer *goodbye;
    bool is_awaited; /* its peer may still be waiting for our last message */
    int64_t expiry;

    tl_u64 known_state; /* the latest that the steps have given it, but for EP_ABSENT */
};

static inline uint64_t box_size(const tl_ep *ep)
{
    return BOX_HEAD_SIZE + 2 * ep->site.slot_size;
}

static inline uint64_t box_slot_offset(const tl_ep *ep, unsigned slot)
{
    return BOX_HEAD_SIZE + slot * ep->site.slot_size;
}

/* ---- link.c. These are called without the lock, on a link that only the caller changes. ---- */

tl_status link_open(tl_ep *ep, int rank, struct link **link);
/* Replaces the link's GPU box by a pinned one, for which the peer has yet to get ready. */
tl_status link_pin_box(tl_ep *ep, struct link *link);
/* Maps the peer's box if it can, and logs why if it cannot. */
void link_map(tl_ep *ep, struct link *link, int64_t patience);
/* On a GPU, this ends the mapping too. */
void link_release_loan(struct link *link);
void link_unmap(tl_ep *ep, struct link *link);
struct ep_route link_route(const tl_ep *ep, const struct link *link);
/* Takes the rank's link out of the group and says goodbye, without waiting. */
void link_retire(tl_ep *ep, int rank);
/* Gives retired links' last messages that long to arrive, and frees the links that are done. */
void links_reap(tl_ep *ep, int64_t patience);
/* Frees them all. A box that a peer still has mapped stays allocated. */
void links_close(tl_ep *ep);

/* The rank's link if it has been met, or NULL. It takes the lock. */
struct link *link_of(tl_ep *ep, int rank);

/* ---- post.c ---- */

/* Sends what the steps have published for an unmapped peer. False if there was nothing. */
bool link_forward(tl_ep *ep, struct link *link);
/* Marks the peer as having left, if its goodbye and all that it sent before have come. */
void link_heed_goodbye(const tl_ep *ep, const struct link *link);
/* Without the lock. `transfer` gets a handle. */
tl_status link_notify(const tl_ep *ep, const struct link *link, enum note_kind kind, uint64_t value,
                      tl_transfer **transfer);
/* Without the lock. The link's `greeting` gets a handle. */
tl_status link_say_ready(const tl_ep *ep, struct link *link);

/* These three take the lock. */

/* Waits up to `timeout` for notifications, and acts on all that there are. False without any. */
bool ep_take_notes(tl_ep *ep, int64_t timeout);
/* Takes the notifications, and finds the links that have been lost. */
void ep_check_links(tl_ep *ep);
/* Logs each rank that the steps have given up on since the last time. */
void ep_log_losses(tl_ep *ep);
