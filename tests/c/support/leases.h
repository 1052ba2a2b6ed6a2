/* Leases on a node's main pool. A process has one at a time, until the next or the test's end. */
#pragma once

#include "support/fixture.h"

struct terms {
    tl_run blocks;
    uint32_t rights;
    int64_t duration;
    uint64_t uses;
};

struct stub {
    uint8_t bytes[TL_TICKET_SIZE];
};

extern tl_lease *lease;

/* All of the main pool, for reading and writing, for ever. */
struct terms whole_pool(void);

struct stub grant_blocks(tl_layout *blocks, struct terms terms);
struct stub grant(struct node *node, struct terms terms);
struct stub child_grant(struct child *child, struct terms terms);
void release_lease(void);

tl_lease_info lease_info(tl_lease *of);
tl_lease_info child_lease_info(struct child *child);

/* The layout is kept until the test ends. */
tl_layout *redeem(tl_peer *owner, struct stub ticket, tl_run run);

uint64_t key_in(struct stub ticket);

/* For DO(). */
child_fn revoke_and_refill, make_main_lease_only;
