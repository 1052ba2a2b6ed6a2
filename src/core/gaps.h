/* Which of an agent's regions have gone, as ranges of their numbers. Partial metadata carries a
 * few, so that a peer can forget what it remembers of those. Regions that come and go among a few
 * that stay leave only a few gaps, however many they were. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#define MAX_GAPS 16

struct gap {
    uint64_t first, last;
};

struct gaps {
    size_t count;
    struct gap at[MAX_GAPS];
};

/* Replaces those that the new one spans; or, if there is no room, the narrowest. */
static inline void gaps_add(struct gaps *gaps, struct gap added)
{
    size_t kept = 0, narrowest = 0;
    for (size_t i = 0; i < gaps->count; i++) {
        struct gap gap = gaps->at[i];
        if (gap.first >= added.first && gap.last <= added.last)
            continue;
        gaps->at[kept] = gap;
        if (gap.last - gap.first < gaps->at[narrowest].last - gaps->at[narrowest].first)
            narrowest = kept;
        kept++;
    }
    gaps->at[kept < MAX_GAPS ? kept++ : narrowest] = added;
    gaps->count = kept;
}

static inline bool gaps_hold(const struct gaps *gaps, uint64_t number)
{
    for (size_t i = 0; i < gaps->count; i++) {
        if (number >= gaps->at[i].first && number <= gaps->at[i].last)
            return true;
    }
    return false;
}
