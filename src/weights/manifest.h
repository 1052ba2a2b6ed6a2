/* A manifest lists the shards that an agent serves, and holds the metadata for their memory.
 * docs/protocol.md lays it out. */
#pragma once

#include "weights/shards.h"

#define MAX_MANIFEST (384 * MIB) /* more than any agent makes */

struct manifest {
    struct shards shards;
    tl_region_id cast_slots; /* 0 if the agent has nothing to cast */
    const void *metadata;    /* in the bytes that were decoded */
    size_t metadata_size;
};

/* Encodes the shards, each in the one of `regions` that its `source` gives. The result is to free.
 */
tl_status manifest_encode(tl_agent *agent, const struct shard *const *shards, size_t count,
                          const tl_region_id *regions, size_t region_count, tl_region_id cast_slots,
                          struct iovec *encoded);

/* Free the shards after any result. Errors: TL_ERR_PROTOCOL. */
tl_status manifest_decode(struct manifest *manifest, const void *bytes, size_t size);
