#include "region/gaps.h"

#include "platform/util.h"

static struct gap gap_before(const struct region *region)
{
    const struct region *before = region->by_key.prev;
    return (struct gap){before ? before->number + 1 : 1, region->number - 1};
}

static void unlist(struct region **ends, struct region *region)
{
    if (region->prev_gap)
        DL_DELETE2(*ends, region, prev_gap, next_gap);
    region->prev_gap = NULL;
}

static void list_first(struct region **ends, struct region *region)
{
    unlist(ends, region);
    DL_PREPEND2(*ends, region, prev_gap, next_gap);
}

void gaps_region_added(struct region **ends, struct region *region)
{
    if (gap_before(region).first < region->number)
        list_first(ends, region);
}

void gaps_region_removed(struct region **ends, struct region *region)
{
    unlist(ends, region);
    if (region->by_key.next)
        list_first(ends, region->by_key.next);
}

struct gaps gaps_take_turn(struct region **ends)
{
    struct gaps gaps = {0};
    const struct region *next = *ends;
    for (; next && gaps.count < MAX_GAPS; next = next->next_gap)
        gaps.at[gaps.count++] = gap_before(next);
    /* Keys are random, so peers that take turns themselves do not each get the same gaps. */
    for (size_t step = next ? MAX_GAPS - (next->key & 1) : 0; step; step--) {
        struct region *region = *ends;
        unlist(ends, region);
        DL_APPEND2(*ends, region, prev_gap, next_gap);
    }
    return gaps;
}

void heard_gaps_add(struct heard_gaps *heard, const struct gaps *gaps)
{
    if (heard->count + gaps->count > heard->capacity) {
        size_t capacity = 2 * heard->capacity + MAX_GAPS;
        struct gap *grown = realloc(heard->at, capacity * sizeof *grown);
        if (!grown)
            return;
        heard->at = grown;
        heard->capacity = capacity;
    }
    for (size_t i = 0; i < gaps->count; i++)
        heard->at[heard->count++] = gaps->at[i];
}

static int by_first(const void *a, const void *b)
{
    uint64_t left = ((const struct gap *)a)->first, right = ((const struct gap *)b)->first;
    return (left > right) - (left < right);
}

/* Gaps that overlap become one, so that a number lies in at most one. */
void heard_gaps_sort(struct heard_gaps *heard)
{
    if (!heard->count)
        return;
    qsort(heard->at, heard->count, sizeof *heard->at, by_first);
    struct gap *last = heard->at;
    for (const struct gap *gap = last + 1; gap < heard->at + heard->count; gap++) {
        if (gap->first <= last->last)
            last->last = MAX(last->last, gap->last);
        else
            *++last = *gap;
    }
    heard->count = (size_t)(last + 1 - heard->at);
}

static int locate(const void *number, const void *in)
{
    const struct gap *gap = in;
    return *(const uint64_t *)number < gap->first ? -1 : *(const uint64_t *)number > gap->last;
}

bool heard_gaps_hold(const struct heard_gaps *heard, uint64_t number)
{
    return heard->count && bsearch(&number, heard->at, heard->count, sizeof *heard->at, locate);
}

void heard_gaps_clear(struct heard_gaps *heard)
{
    free(heard->at);
    *heard = (struct heard_gaps){0};
}
