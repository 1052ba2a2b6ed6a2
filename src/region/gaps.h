/* Which of an agent's regions have gone, as ranges of their numbers. Partial metadata carries a
 * few, so that a peer can forget what it remembers of those. A gap ends at a live region, so there
 * are no more gaps than those, however many have come and gone.
 */
#pragma once

#include "region/region_table.h"

#define MAX_GAPS 16

struct gap {
    uint64_t first, last;
};

struct gaps {
    size_t count;
    struct gap at[MAX_GAPS];
};

/* The owner's side. `ends` lists the regions that follow a gap. */

/* The region has just been added to its table, or is about to be removed. */
void gaps_region_added(struct region **ends, struct region *region);
void gaps_region_removed(struct region **ends, struct region *region);

/* Picks the gaps for one piece of metadata. Those that have changed come first; the others take
 * turns, for peers that missed them. */
struct gaps gaps_take_turn(struct region **ends);

/* A peer's side: the gaps heard of since it last looked through its table. */
struct heard_gaps {
    struct gap *at;
    size_t count, capacity;
};

/* Without memory the gaps are left out; later metadata names them again. */
void heard_gaps_add(struct heard_gaps *heard, const struct gaps *gaps);
void heard_gaps_sort(struct heard_gaps *heard);
/* Whether a region's number lies in one of the gaps, which have been sorted. */
bool heard_gaps_hold(const struct heard_gaps *heard, uint64_t number);
void heard_gaps_clear(struct heard_gaps *heard);
