#include "transfer/pairing.h"

#include "region/lease.h"
#include "transfer/peer.h"

#include <inttypes.h>

/* Steps through both sides at once, in the largest pieces that are contiguous on each. */
struct zip {
    const tl_layout *layouts[2];
    const tl_layout *leased; /* if set, the blocks that a leased side's offsets stand for */
    const struct run *runs[2];
    struct cursor next[2];
    struct piece rest[2];
    uint64_t bytes_left;
};

struct span {
    uint64_t start, end;
};

static struct zip zip_start(const tl_layout *source, const tl_layout *destination,
                            const tl_layout *leased)
{
    return (struct zip){.layouts = {source, destination},
                        .leased = leased,
                        .runs = {source->table.runs, destination->table.runs},
                        .bytes_left = source->bytes};
}

static bool zip_next(struct zip *zip, struct span spans[2])
{
    if (!zip->bytes_left)
        return false;
    for (int side = 0; side < 2; side++) {
        while (!zip->rest[side].size) {
            zip->rest[side] = layout_peek(zip->layouts[side], zip->next[side], &zip->runs[side]);
            layout_pass(zip->layouts[side], &zip->next[side], zip->rest[side]);
        }
    }
    uint64_t size = MIN(zip->rest[0].size, zip->rest[1].size);
    uint64_t starts[2] = {zip->rest[0].address, zip->rest[1].address};
    if (zip->leased) {
        uint64_t *start = &starts[layout_is_leased(zip->layouts[1])];
        const struct run *run = zip->leased->table.runs;
        struct piece piece = layout_peek(zip->leased, layout_seek(zip->leased, *start), &run);
        *start = piece.address;
        size = MIN(size, piece.size);
    }
    for (int side = 0; side < 2; side++) {
        spans[side] = (struct span){starts[side], starts[side] + size};
        zip->rest[side].address += size;
        zip->rest[side].size -= size;
    }
    zip->bytes_left -= size;
    return true;
}

uint64_t pairing_segments(const tl_layout *source, const tl_layout *destination)
{
    struct zip zip = zip_start(source, destination, NULL);
    struct span spans[2], last[2] = {0};
    uint64_t segments = 0;
    while (zip_next(&zip, spans)) {
        segments += !segments || spans[0].start != last[0].end || spans[1].start != last[1].end;
        memcpy(last, spans, sizeof last);
    }
    return segments;
}

static tl_status check_sizes(const tl_layout *source, const tl_layout *destination)
{
    if (source->blocks > 1 && destination->blocks > 1 && !source->shape && !destination->shape) {
        if (source->blocks != destination->blocks)
            return FAIL(TL_ERR_INVALID,
                        "unequal lengths: the source has %" PRIu64
                        " blocks and the destination has %" PRIu64,
                        source->blocks, destination->blocks);
        uint64_t size = source->block_size;
        bool all_equal = size != MIXED_SIZES && size == destination->block_size;
        const struct run *from = source->table.runs, *to = destination->table.runs;
        for (uint64_t block = 0; !all_equal && block < source->blocks; block++) {
            if (layout_block(source, block, &from).size !=
                layout_block(destination, block, &to).size)
                return FAIL(TL_ERR_INVALID,
                            "unequal lengths: block %" PRIu64 " has %" PRIu64
                            " bytes at the source and %" PRIu64 " at the destination",
                            block, from->size, to->size);
        }
    }
    if (source->bytes != destination->bytes)
        return FAIL(TL_ERR_INVALID,
                    "unequal lengths: the source has %" PRIu64
                    " bytes and the destination has %" PRIu64,
                    source->bytes, destination->bytes);
    return TL_OK;
}

tl_status pairing_check_writable(const tl_layout *destination)
{
    const struct run *run = destination->table.runs;
    for (uint64_t block = 0; destination->table.has_read_only && block < destination->blocks;
         block++) {
        struct piece piece = layout_block(destination, block, &run);
        if (piece.size && (run->flags & TL_REGION_READ_ONLY))
            return FAIL(TL_ERR_DENIED,
                        "block %" PRIu64 " to be written, at %#" PRIx64
                        ", is in a region that '%s' registered read-only",
                        block, piece.address, destination->owner->name);
    }
    return TL_OK;
}

static int by_start(const void *a, const void *b)
{
    uint64_t left = ((const struct span *)a)->start, right = ((const struct span *)b)->start;
    return (left > right) - (left < right);
}

static tl_status check_sorted_apart(const struct span *from, const struct span *to, size_t count)
{
    for (size_t i = 0, j = 0; i < count && j < count;) {
        if (from[i].end <= to[j].start)
            i++;
        else if (to[j].end <= from[i].start)
            j++;
        else
            return FAIL(TL_ERR_INVALID,
                        "the source and the destination overlap at %#" PRIx64
                        "; copy through other memory",
                        MAX(from[i].start, to[j].start));
    }
    return TL_OK;
}

/* Blocks are copied in no set order, so an overlap would give wrong bytes. A block that is copied
 * onto itself is harmless. Sorting is needed only if the two sides' extents meet. */
static tl_status check_apart(const tl_layout *source, const tl_layout *destination,
                             const tl_layout *leased)
{
    const struct run_table *read = &(layout_is_leased(source) ? leased : source)->table;
    const struct run_table *written =
        &(layout_is_leased(destination) ? leased : destination)->table;
    if (read->end <= written->start || written->end <= read->start)
        return TL_OK;
    struct span spans[2], extents[2] = {{UINT64_MAX, 0}, {UINT64_MAX, 0}};
    size_t count = 0, moved = 0;
    struct zip zip = zip_start(source, destination, leased);
    for (; zip_next(&zip, spans); count++) {
        for (int side = 0; side < 2; side++)
            extents[side] = (struct span){MIN(extents[side].start, spans[side].start),
                                          MAX(extents[side].end, spans[side].end)};
    }
    if (!count || extents[0].end <= extents[1].start || extents[1].end <= extents[0].start)
        return TL_OK;
    struct span *from = malloc(2 * count * sizeof *from);
    if (!from)
        return FAIL_NO_MEMORY("checking a copy for overlap");
    struct span *to = from + count;
    for (zip = zip_start(source, destination, leased); zip_next(&zip, spans);) {
        from[moved] = spans[0];
        to[moved] = spans[1];
        moved += spans[0].start != spans[1].start;
    }
    qsort(from, moved, sizeof *from, by_start);
    qsort(to, moved, sizeof *to, by_start);
    tl_status status = check_sorted_apart(from, to, moved);
    free(from);
    return status;
}

static tl_status check_own_sides_apart(const tl_layout *source, const tl_layout *destination)
{
    const tl_layout *redeemed = layout_is_leased(source) ? source : destination;
    if (!layout_is_leased(redeemed))
        return check_apart(source, destination, NULL);
    /* Without its lease, or outside it, the transfer fails before it moves anything. */
    tl_layout *leased =
        lease_hold_blocks(layout_peer(redeemed)->registry, redeemed->table.lease.key);
    tl_status status = leased && redeemed->table.end <= leased->bytes
                           ? check_apart(source, destination, leased)
                           : TL_OK;
    tl_layout_release(leased);
    return status;
}

static tl_status check_leases(const tl_layout *source, const tl_layout *destination)
{
    bool reads = layout_is_leased(source), writes = layout_is_leased(destination);
    const tl_layout *leased = reads ? source : destination, *other = reads ? destination : source;
    if (!reads && !writes)
        return TL_OK;
    if (layout_is_leased(other) || !peer_is_self(layout_peer(other)))
        return FAIL(TL_ERR_INVALID,
                    "opposite a lease must be memory that the agent has registered");
    if (!(leased->table.lease.rights & (reads ? TL_LEASE_READ : TL_LEASE_WRITE)))
        return FAIL(TL_ERR_DENIED, "the lease from '%s' is not for %s", leased->owner->name,
                    reads ? "reading" : "writing");
    return TL_OK;
}

tl_status pairing_check(const tl_layout *source, const tl_layout *destination)
{
    const tl_peer *from = layout_peer(source), *to = layout_peer(destination);
    if (from->context != to->context)
        return FAIL(TL_ERR_INVALID, "the source and the destination were made by different agents");
    if (!peer_is_self(from) && !peer_is_self(to))
        return FAIL(TL_ERR_INVALID,
                    "one side must be the agent's own memory, but they belong to '%s' and '%s'",
                    from->name, to->name);
    tl_status status = check_leases(source, destination) ?: check_sizes(source, destination) ?: pairing_check_writable(destination);
    return status || from != to ? status : check_own_sides_apart(source, destination);
}
