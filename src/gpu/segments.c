#include "gpu/segments.h"

#define SLOTS (2 * MAX_PIECES)

/* A list was last written by another core, and a processor's own prefetching stops at each page. */
static inline void claim_next_page(const struct segment *segment)
{
    const char *ahead = (const char *)((uintptr_t)segment + 4096);
#ifdef __x86_64__ /* where the builtin only reads, unless the target is named */
    __asm__ volatile("prefetchw (%0)" : : "r"(ahead));
#else
    __builtin_prefetch(ahead, 1);
#endif
}

void segments_stage(struct gpu_job *job)
{
    const struct pieces *pieces = &job->access->pieces;
    struct segment *next = job->segments;
    uint64_t staged = (uintptr_t)job->data;
    unsigned short region = 0;
    for (const struct piece *piece = pieces->at; piece < pieces->at + pieces->count; piece++) {
        region += piece > pieces->at && piece->key != piece[-1].key;
        for (uint64_t done = 0, size; done < piece->size; done += size, staged += size) {
            size = MIN(piece->size - done, SEGMENT_BYTES);
            uint64_t there = piece->address + done;
            *next++ = job->kind == JOB_PACK
                          ? (struct segment){staged, there, (unsigned)size, 0, region}
                          : (struct segment){there, staged, (unsigned)size, region, 0};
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

/* The usual case, at a quarter of the cost: up to `most` whole blocks of one size, for as long as
 * both sides stay in their runs. `model` has their regions. Returns how many. */
static inline __attribute__((always_inline)) size_t list_alike(
    struct segment *restrict next, size_t most, size_t segments_each, struct segment model,
    const tl_layout *to, const struct walk *into, const tl_layout *from, const struct walk *out_of)
{
    const struct run destination = *into->run, source = *out_of->run;
    uint64_t to_block = into->next_block, from_block = out_of->next_block;
    size_t count = 0;
    for (; count < most; count++) {
        uint32_t to_number = layout_number(to, to_block + count) - destination.first;
        uint32_t from_number = layout_number(from, from_block + count) - source.first;
        if (to_number >= destination.count || from_number >= source.count)
            break;
        for (uint64_t i = 0, done = 0; i < segments_each; i++, done += SEGMENT_BYTES) {
            model.to = destination.address + to_number * destination.stride + done;
            model.from = source.address + from_number * source.stride + done;
            model.size = (unsigned)MIN(source.size - done, SEGMENT_BYTES);
            claim_next_page(next);
            *next++ = model;
        }
    }
    return count;
}

static void list_blocks(struct gpu_job *job, struct segment_side to, struct segment_side from,
                        uint64_t bytes)
{
    struct numbering destinations = {to.regions}, sources = {from.regions};
    struct walk into = walk_start(to, &destinations), out_of = walk_start(from, &sources);
    struct segment *next = job->segments, *end = next + JOB_SEGMENTS;
    uint64_t left = bytes;
    while ((into.region | out_of.region) >= 0) {
        uint64_t size = MIN(MIN(into.left, out_of.left), MIN(left, SEGMENT_BYTES));
        *next++ = (struct segment){into.address, out_of.address, (unsigned)size,
                                   (unsigned short)into.region, (unsigned short)out_of.region};
        into.address += size;
        into.left -= size;
        out_of.address += size;
        out_of.left -= size;
        left -= size;
        uint64_t block = into.run->size;
        if (!into.left && !out_of.left && out_of.run->size == block) {
            size_t each = (block + SEGMENT_BYTES - 1) / SEGMENT_BYTES;
            size_t most = MIN((size_t)(end - next) / each, left / block);
            /* With a constant, the inner loop falls away. */
            size_t count = each == 1 ? list_alike(next, most, 1, next[-1], to.layout, &into,
                                                  from.layout, &out_of)
                                     : list_alike(next, most, each, next[-1], to.layout, &into,
                                                  from.layout, &out_of);
            next += count * each;
            into.next_block += count;
            out_of.next_block += count;
            left -= count * block;
        }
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

/* Reads the pieces of a shape or a lease, which are listed a few hundred at a time. */
struct piece_reader {
    const tl_layout *layout;
    struct cursor cursor;
    uint64_t unlisted;
    struct numbering numbering;
    struct run run; /* only its key and flags */
    int region;
    struct piece *next;
    struct pieces pieces;
};

static void reader_start(struct piece_reader *reader, struct segment_side side, uint64_t bytes)
{
    reader->layout = side.layout;
    reader->cursor = *side.cursor;
    reader->unlisted = bytes;
    reader->numbering = (struct numbering){side.regions};
    reader->next = reader->pieces.at;
    side.regions->count = reader->pieces.count = 0;
}

/* The most that the next segment may take; 0 if its region has to wait for the next list. */
static inline uint64_t reader_offer(struct piece_reader *reader)
{
    const tl_layout *layout = reader->layout;
    if (reader->next == reader->pieces.at + reader->pieces.count) {
        uint64_t bytes = layout_reach(layout, reader->cursor, reader->unlisted);
        reader->run = (struct run){.flags = TL_REGION_ON_GPU(layout_gpu(layout, reader->cursor))};
        layout_walk(layout, &reader->cursor, bytes, &reader->pieces);
        reader->unlisted -= bytes;
        reader->next = reader->pieces.at;
    }
    const struct piece *piece = reader->next;
    if (piece->key != reader->run.key) {
        reader->run.key = piece->key;
        reader->region = number_of(&reader->numbering, &reader->run, piece->address);
    }
    uint64_t grain = layout->table.lease.grain;
    uint64_t most = grain ? MIN(piece->size, grain - piece->address % grain) : piece->size;
    return reader->region < 0 ? 0 : most;
}

static inline void reader_take(struct piece_reader *reader, uint64_t size)
{
    reader->next->address += size;
    reader->next->size -= size;
    reader->next += !reader->next->size;
}

static void list_pieces(struct gpu_job *job, struct segment_side to, struct segment_side from,
                        uint64_t bytes)
{
    struct piece_reader into, out_of;
    reader_start(&into, to, bytes);
    reader_start(&out_of, from, bytes);
    job->bytes = job->segment_count = 0;
    while (job->bytes < bytes && job->segment_count < JOB_SEGMENTS) {
        uint64_t room = reader_offer(&into), size = reader_offer(&out_of);
        if (!(size = MIN(MIN(size, room), SEGMENT_BYTES)))
            break;
        job->segments[job->segment_count++] =
            (struct segment){into.next->address, out_of.next->address, (unsigned)size,
                             (unsigned short)into.region, (unsigned short)out_of.region};
        reader_take(&into, size);
        reader_take(&out_of, size);
        job->bytes += size;
    }
    layout_skip(to.layout, to.cursor, job->bytes);
    layout_skip(from.layout, from.cursor, job->bytes);
}

static bool is_plain(const tl_layout *layout)
{
    return !layout->shape && !layout_is_leased(layout);
}

void segments_list(struct gpu_job *job, struct segment_side to, struct segment_side from,
                   uint64_t bytes)
{
    (is_plain(to.layout) && is_plain(from.layout) ? list_blocks : list_pieces)(job, to, from,
                                                                               bytes);
}

enum refusal segments_translate(struct gpu_job *job, const tl_layout *blocks, bool destinations)
{
    struct numbering numbering = {&job->access->pieces};
    const struct run *run = blocks->table.runs;
    numbering.regions->count = 0;
    for (struct segment *at = job->segments; at < job->segments + job->segment_count; at++) {
        unsigned long long *address = destinations ? &at->to : &at->from;
        if (*address >= blocks->bytes)
            return REFUSAL_BOUNDS;
        struct piece piece = layout_peek(blocks, layout_seek(blocks, *address), &run);
        if (at->size > piece.size)
            return REFUSAL_BOUNDS;
        int region = number_of(&numbering, run, piece.address);
        if (region < 0)
            return FAIL(REFUSAL_UNMAPPED, "a request spans more than %d regions of its lease",
                        MAX_PIECES);
        *address = piece.address;
        *(destinations ? &at->to_region : &at->from_region) = (unsigned short)region;
    }
    return REFUSAL_NONE;
}

static bool refuse(struct gpu_job *job, const struct piece *region)
{
    job->refused_key = region->key;
    return false;
}

/* The segment's size and both its regions, as one word. */
static uint64_t kind_of(const struct segment *segment)
{
    uint64_t kind;
    memcpy(&kind, (const char *)segment + offsetof(struct segment, size), sizeof kind);
    return kind;
}

bool segments_admit(struct gpu_job *job, const struct window *destinations,
                    const struct window *sources)
{
    struct segment *segment = job->segments;
    for (const struct segment *end = segment + job->segment_count; segment < end;) {
        const struct segment first = *segment;
        if (first.size - 1 >= SEGMENT_BYTES || first.to_region >= job->access->pieces.count ||
            first.from_region >= job->remote.count)
            return false;
        const struct window to = destinations[first.to_region], from = sources[first.from_region];
        for (uint64_t kind = kind_of(segment); segment < end && kind_of(segment) == kind;
             segment++) {
            if (!window_covers(&to, segment->to, first.size))
                return refuse(job, &job->access->pieces.at[first.to_region]);
            if (!window_covers(&from, segment->from, first.size))
                return refuse(job, &job->remote.at[first.from_region]);
            claim_next_page(segment);
            segment->to += to.shift;
            segment->from += from.shift;
        }
    }
    return true;
}
