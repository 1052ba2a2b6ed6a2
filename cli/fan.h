/* One agent and several partners on one path, and timed and checked rounds with all at once. */
#pragma once

#include "rig.h"

#define MOST_PEERS 16

struct fan_plan {
    const struct path *path;
    const char *peer_command;
    uint64_t pool_size; /* ours; each partner's is an equal share of it */
    unsigned peers;
    unsigned streams; /* 0 for the agents' default */
};

struct fan {
    struct side side;
    struct shape shape; /* of the request to each partner */
    uint64_t share;     /* the bytes of our pool that belong to one partner */
    tl_layout *ours;
    size_t count;
    struct fan_peer {
        struct partner partner;
        tl_peer *peer;
        tl_layout *blocks;
    } peers[MOST_PEERS];
};

/* Close the fan afterwards, even if this fails. */
tl_status fan_open(struct fan *fan, const struct fan_plan *plan, uint64_t block_size);
void fan_close(struct fan *fan);

/* Posts one request to each partner, and gives the nanoseconds until the last has ended. */
tl_status fan_transfer(struct fan *fan, enum operation operation, uint64_t seed, int64_t *time);

/* Checks that nothing but the drawn blocks ever changed, in any pool. */
tl_status fan_audit(struct fan *fan);
