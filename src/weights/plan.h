/* A plan says which source supplies each element of a pull, and in which transfers.
 *
 * The needs, end to end, are cut into boxes. Those depend on the needs alone, so a relay can say
 * how far it has got with one number. Each box is cut into slices, which one holder has. A chunk is
 * a run of boxes, and a step is slices of one chunk and one source that move together.
 */
#pragma once

#include "weights/match.h"
#include "weights/views.h"

enum path {
    PATH_DIRECT,
    PATH_CAST,  /* through a slot of the source's, which narrows fp32 */
    PATH_STAGED /* through a slot of ours, and from there by a cast or a copy */
};

struct slice {
    const struct shard *need, *held;
    enum path path;
    bool has_gaps; /* it is staged together with the bytes between its rows */
    struct box box;
};

struct step {
    size_t first, count;             /* of the slices */
    uint64_t chunk_start, chunk_end; /* in bytes of the needs */
    tl_transfer *read;               /* on the direct path, once it has been made */
};

struct plan {
    struct slice *slices;
    size_t slice_count, slice_capacity;
    struct step *steps;
    size_t step_count, step_capacity;
    uint64_t bytes;
    uint64_t window;              /* how many bytes may be on their way */
    size_t slot_size, slot_count; /* for staging */
};

enum source_kind { SOURCE_PUBLISHERS, SOURCE_RELAY, SOURCE_FILES, SOURCE_OBJECTS };

/* Plans the bytes from `start` on, which is between two boxes. Free the plan after any result.
 * Errors: TL_ERR_NOT_FOUND for a part that nobody holds. */
tl_status plan_make(struct plan *plan, const struct matches *matches, const struct source *sources,
                    size_t source_count, enum source_kind kind, uint64_t start);
void plan_free(struct plan *plan);

/* Where a slice that is not direct lies in a slot, from `*start`, which is moved past it. */
struct view slice_in_slot(const struct slice *slice, const struct buffer *buffer, uint64_t *start);
