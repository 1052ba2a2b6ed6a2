/* The caller's tensors as registered memory, and the buffers that casts go through. All of these
 * regions are unlisted, so a peer learns of them only from a manifest. */
#pragma once

#include "weights/shards.h"

/* The ranges of memory that tensors lie in. Tensors that overlap share one. */
struct spans {
    size_t count;
    uint64_t *addresses, *sizes;
    int *gpus;
};

struct tensors {
    struct shards shards;
    struct spans spans;
    tl_region_id *regions; /* by span */
    bool may_overlap;      /* see overlap.h */
};

/* `flags` is TL_REGION_READ_ONLY for a model, or TL_REGION_LEASE_ONLY for tensors to fill. After
 * any result, deregister the regions and free the tensors. */
tl_status tensors_register(struct tensors *tensors, tl_agent *agent, const tl_tensor *list,
                           size_t count, uint32_t flags);
void tensors_free(struct tensors *tensors);

/* Registers the spans once more, as a new list of regions to deregister and free. */
tl_status spans_register(const struct spans *spans, tl_agent *agent, uint32_t flags,
                         tl_region_id **regions);

struct buffer {
    char *memory; /* NULL until it is opened */
    size_t size;
    tl_region_id region;
    bool is_shareable;
};

/* Does nothing if the buffer is open. One that peers may read is shareable, and the others are
 * lease-only. */
tl_status buffer_open(struct buffer *buffer, tl_agent *agent, size_t size, bool is_for_peers);
void buffer_close(struct buffer *buffer, tl_agent *agent);
