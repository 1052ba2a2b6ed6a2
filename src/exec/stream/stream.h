/* The executor that moves host memory over a session's lanes, and the last one that a transfer is
 * offered. Its bytes go in one of three ways:
 *
 *   in the stream   the source's end packs them, and the destination's end unpacks them
 *   lent            the source is shareable, so a frame lists it and the other end copies
 * (lending.c) one-sidedly     on busy cores, a reader copies from the owner's process by itself
 * (cma.c)
 */
#pragma once

#include "net/initiator.h"

struct stream_executor {
    struct executor executor;
    struct protocol protocol;
    struct region_observer observer;
    struct net *net;
};

struct stream_state {
    bool avoids_one_copy; /* lending or a one-sided read has failed, so the stream carries it all */
};

struct executor *stream_executor_init(struct stream_executor *stream, struct net *net);

/* serve.c: the target's side. */
extern const struct frame_handler stream_handlers[];

/* ---- lending.c ---- */

/* Replaces the payload in `lane->out->access` with a list of lent pieces in the body, if it can. */
bool lane_lend_payload(struct lane *lane, uint8_t **body_end);

/* Copies the lent pieces that `body` lists into `lane->in->access`, which ends up empty, and
 * refused if the copy does not count. False if the list is malformed. */
bool lane_copy_lent(struct lane *lane, struct reader *body);

/* ---- cma.c ---- */

/* Lets the peer read the regions of an open access by itself from now on, where that is safe. May
 * drop the lock. */
void cma_expose(struct lane *lane, const struct access *access);

/* Whether the transfer would best be read one-sidedly now. */
bool cma_suits(const struct initiator *initiator, const tl_transfer *transfer);

/* Whether to ask the owner to expose regions: a moment's contention is not worth it. */
bool cma_is_worth_asking(const struct initiator *initiator);

/* Reads the transfer's next bytes, and drops the lock; or gives false if they are not exposed. */
bool cma_read(struct initiator *initiator, tl_transfer *transfer);
