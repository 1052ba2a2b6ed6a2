#include "core/gpu/segments.h"

#define SLOTS (2 * MAX_PIECES)

void segments_stage(struct gpu_job *job)
{
    const struct pieces *pieces = &job->access->pieces;
    struct segment *next = job->segments;
    uint64_t staged = (uintptr_t)job->data;
    for (const struct piece *piece = pieces->at; piece < pieces->at + pieces->count; piece++) {
        for (uint64_t done = 0, size; done < piece->size; done += size, staged += size) {
            size = MIN(piece->size - done, SEGMENT_BYTES);
            uint64_t there = piece->address + done;
            *next++ = job->kind == JOB_PACK ? (struct segment){staged, there, (unsigned)size}
                                            : (struct segment){there, staged, (unsigned)size};
        }
    }
    job->segment_count = (size_t)(next - job->segments);
}

/* Numbers the regions of one side as they turn up. Keys are random, so they hash as they are. */
struct numbering {
    struct pieces *regions;
    int gpu;
    uint16_t slots[SLOTS]; /* a region's number + 1 */
};

/* -1 if the region has to wait for the next list. */
static int number_of(struct numbering *numbering, const struct run *run, uint64_t address)
{
    struct pieces *regions = numbering->regions;
    size_t slot = run->key % SLOTS;
    while (numbering->slots[slot] && regions->at[numbering->slots[slot] - 1].key != run->key)
        slot = (slot + 1) % SLOTS;
    if (numbering->slots[slot])
        return numbering->slots[slot] - 1;
    if (!regions->count)
        numbering->gpu = TL_REGION_GPU(run->flags);
    if (regions->count == MAX_PIECES || TL_REGION_GPU(run->flags) != numbering->gpu)
        return -1;
    regions->at[regions->count] = (struct piece){run->key, address, 1};
    regions->bytes = ++regions->count;
    numbering->slots[slot] = (uint16_t)regions->count;
    return (int)regions->count - 1;
}

/* What is left of the block before `next_block`. Small enough to live in registers. */
struct walk {
    const struct run *run;
    uint64_t next_block, address, left;
    int region;
};

static inline __attribute__((always_inline)) void
next_block(const tl_layout *layout, struct walk *walk, struct numbering *numbering, bool is_first)
{
    const struct run *before = walk->run;
    struct piece piece;
    do
        piece = layout_block(layout, walk->next_block++, &walk->run);
    while (!piece.size);
    walk->address = piece.address;
    walk->left = piece.size;
    if (is_first || walk->run != before)
        walk->region = number_of(numbering, walk->run, piece.address);
}

static struct walk walk_start(struct segment_side side, struct numbering *numbering)
{
    struct walk walk = {side.layout->table.runs, side.cursor->block};
    side.regions->count = 0;
    next_block(side.layout, &walk, numbering, true);
    walk.address += side.cursor->offset;
    walk.left -= side.cursor->offset;
    return walk;
}

static struct cursor cursor_of(struct walk walk)
{
    return walk.left ? (struct cursor){walk.next_block - 1, walk.run->size - walk.left}
                     : (struct cursor){walk.next_block, 0};
}

void segments_list(struct gpu_job *job, struct segment_side to, struct segment_side from,
                   uint64_t bytes)
{
    struct numbering destinations = {to.regions}, sources = {from.regions};
    struct walk into = walk_start(to, &destinations), out_of = walk_start(from, &sources);
    struct segment *next = job->segments, *end = next + JOB_SEGMENTS;
    uint64_t left = bytes;
    while ((into.region | out_of.region) >= 0) {
        uint64_t size = MIN(MIN(into.left, out_of.left), SEGMENT_BYTES);
        *next++ = (struct segment){into.address, out_of.address, (unsigned)size,
                                   (unsigned short)into.region, (unsigned short)out_of.region};
        into.address += size;
        into.left -= size;
        out_of.address += size;
        out_of.left -= size;
        left -= size;
        if (!left || next == end)
            break;
        if (!into.left)
            next_block(to.layout, &into, &destinations, false);
        if (!out_of.left)
            next_block(from.layout, &out_of, &sources, false);
    }
    *to.cursor = cursor_of(into);
    *from.cursor = cursor_of(out_of);
    job->segment_count = (size_t)(next - job->segments);
    job->bytes = bytes - left;
}

static bool refuse(struct gpu_job *job, const struct piece *region)
{
    job->refused_key = region->key;
    return false;
}

bool segments_admit(struct gpu_job *job, const struct window *sources)
{
    size_t destination_count = job->access->pieces.count, source_count = job->far.count;
    struct segment *segment = job->segments;
    for (const struct segment *end = segment + job->segment_count; segment < end; segment++) {
        if (segment->size - 1 >= SEGMENT_BYTES || segment->to_region >= destination_count ||
            segment->from_region >= source_count)
            return false;
        if (!window_covers(&job->windows[segment->to_region], segment->to, segment->size))
            return refuse(job, &job->access->pieces.at[segment->to_region]);
        if (!window_covers(&sources[segment->from_region], segment->from, segment->size))
            return refuse(job, &job->far.at[segment->from_region]);
        segment->from += sources[segment->from_region].shift;
    }
    return true;
}
