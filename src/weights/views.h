/* Moving boxes between two strided places: as one transfer, or by this thread with a cast. */
#pragma once

#include "weights/memory.h"

/* Where the elements of a box are. The fields are as in a shard. */
struct view {
    tl_region_id region;
    uint64_t start;
    char *address;
    tl_dtype dtype;
    int64_t strides[TL_MAX_DIMENSIONS];
};

struct view view_in_shard(const struct shard *shard, const struct box *box);
/* The box in row-major order from `*start` of the buffer, which is moved past it. The buffer may be
 * a peer's, with no memory here. */
struct view view_in_buffer(const struct buffer *buffer, uint64_t *start, tl_dtype dtype,
                           const struct box *box);
/* From the first byte to the last, in a view without negative strides. */
uint64_t view_reach(const struct view *view, const struct box *box);

/* Whether view_cast() can touch both views, and would not be much slower than a transfer. */
bool views_suit_host(const struct view *to, const struct view *from, const struct box *box);
/* Both views have an address. Equal dtypes make it a copy. */
void view_cast(const struct view *to, const struct view *from, const struct box *box);

/* The boxes of one transfer, fewer than TL_MAX_PARTS. The first failure stays in `status`. */
struct moves {
    tl_peer *from, *to;
    tl_status status;
    /* Boxes that are evenly spaced rows on both sides share one part. */
    struct paired_run *runs;
    size_t run_count, run_capacity;
    /* Each of the others is a part of its own. */
    tl_layout **sources, **destinations;
    size_t part_count;
};

/* The two views have one dtype. */
void moves_add(struct moves *moves, const struct view *to, const struct view *from,
               const struct box *box);
void moves_add_bytes(struct moves *moves, const struct view *to, const struct view *from,
                     uint64_t size);
/* Frees the moves, and gives a transfer that is not posted; NULL if there were no boxes. */
tl_status moves_finish(struct moves *moves, tl_transfer **transfer);
/* moves_finish(), for a transfer that is run to its end at once. */
tl_status moves_run(struct moves *moves);
