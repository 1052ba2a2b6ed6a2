/* Making the lists that the copy kernel reads. None of this needs the lock. */
#pragma once

#include "gpu/job.h"
#include "layout/layout.h"

/* Lists the copies between the job's access and its data. */
void segments_stage(struct gpu_job *job);

/* One side of a mapped transfer. Listing moves the cursor, and fills in the regions. */
struct segment_side {
    const tl_layout *layout;
    struct cursor *cursor;
    struct pieces *regions; /* one byte of each */
};

/* Lists as much of the next `bytes` as fits in one job and lies on one GPU at each end, in the
 * owners' addresses. Sets the job's count and bytes. */
void segments_list(struct gpu_job *job, struct segment_side to, struct segment_side from,
                   uint64_t bytes);

/* A holder's list has offsets in a lease of these blocks, as its destinations or else its sources.
 * Replaces them by addresses, and lists their regions in the job's access. */
enum refusal segments_translate(struct gpu_job *job, const tl_layout *blocks, bool destinations);

/* Checks a list that may have come from a peer, and moves its addresses to where they are mapped.
 * False if a segment is malformed, or outside its regions. */
bool segments_admit(struct gpu_job *job, const struct window *destinations,
                    const struct window *sources);
