/* Whether the tensors that a pull fills share memory. Tied ones do, and move once. Any other
 * sharing makes what lands depend on the order of the writes, so it must not be passed on. */
#pragma once

#include "weights/shards.h"

/* The memory of a shard that is not empty. Its `start` is still an address. */
struct extent {
    uint64_t start, end;
    struct shard *shard;
};

/* The extents are in order, by GPU and then by start. `may_overlap` is false if no two tensors
 * share a byte, unless they are tied. Errors: TL_ERR_INVALID for an overlap that cannot be meant.
 */
tl_status overlap_check(const struct extent *extents, size_t count, bool *may_overlap);
