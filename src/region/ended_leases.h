/* How the leases that were released lately had ended, so that a late holder is told. */
#pragma once

#include "loop/timer.h"

#include <towline/towline.h>

struct registry;

struct ended_leases {
    struct ended_lease *by_key; /* iterates from the oldest */
    struct timer expiry;
};

/* Without memory, the holder only learns that the lease has ended. */
void ended_leases_add(struct registry *registry, uint64_t key, tl_lease_state outcome);
/* Returns TL_LEASE_LIVE for a key that is not remembered. */
tl_lease_state ended_leases_find(const struct registry *registry, uint64_t key);
void ended_leases_clear(struct registry *registry);
