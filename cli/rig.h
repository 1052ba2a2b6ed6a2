/* Two agents with a pool each, on one path, and single timed and checked rounds between them. */
#pragma once

#include "partner.h"

enum operation { OP_READ, OP_WRITE };

struct rig {
    struct partner *partner;
    const struct path *path;
    struct side side;
    tl_peer *peer;
    tl_region_id their_region;
    int plain; /* a plain TCP socket to the partner, once one is asked for */
};

/* Close it afterwards, even if this fails. */
tl_status rig_open(struct rig *rig, struct partner *partner, const struct path *path,
                   uint64_t pool_size);
void rig_close(struct rig *rig);

/* Each of these moves what `seed` draws, gives the nanoseconds that it took, and checks it. */

/* From choosing the blocks in both layouts to the transfer's release. */
tl_status rig_transfer(struct rig *rig, const struct shape *shape, enum operation operation,
                       uint64_t seed, int64_t *time);
/* The same blocks from another pool in this process, with one memcpy() each. */
tl_status rig_memcpy(struct rig *rig, const struct pool *from, const struct shape *shape,
                     uint64_t seed, int64_t *time);
/* As many bytes from the partner's pool, but in one piece, with write() and read(). */
tl_status rig_stream(struct rig *rig, const struct shape *shape, uint64_t seed, int64_t *time);

/* Times `count` 8-byte transfers, one after another. */
tl_status rig_latency(struct rig *rig, enum operation operation, int64_t *times, size_t count);

/* Checks that nothing but the drawn blocks ever changed, in either pool. */
tl_status rig_audit(struct rig *rig);
