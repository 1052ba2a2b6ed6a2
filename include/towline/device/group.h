/* Thread groups: the threads that do one piece of work together.
 *
 * A function that takes a group and touches memory or other threads is collective: every thread of
 * the group calls it, with the same arguments, and gets the same result. A grid has fewer than 2^32
 * groups.
 */
#ifndef TOWLINE_DEVICE_GROUP_H
#define TOWLINE_DEVICE_GROUP_H

#include "port.h"

typedef enum tl_scope {
    TL_SCOPE_THREAD,
    TL_SCOPE_WARP,
    TL_SCOPE_MULTIWARP,
    TL_SCOPE_BLOCK,
} tl_scope;

typedef struct tl_group {
    tl_scope scope;
    tl_u32 rank, size;   /* this thread, among the group's threads */
    tl_u32 index, count; /* this group, among those of the grid or of its part */
    tl_u32 width;        /* its size, had the block not run out of threads */
    tl_u32 place;        /* this group, among those of its block */
} tl_group;

/* Splits each block into groups of `size` threads, of which the last may be smaller. */
TL_DEVICE tl_group tl_cut_block(tl_scope scope, tl_u32 size)
{
    tl_u32 per_block = (tl_block_size() + size - 1) / size;
    tl_group group;
    group.scope = scope;
    group.width = size;
    group.place = tl_thread_index() / size;
    group.rank = tl_thread_index() % size;
    group.size = (tl_u32)tl_min(size, tl_block_size() - group.place * size);
    group.index = tl_block_index() * per_block + group.place;
    group.count = tl_block_count() * per_block;
    return group;
}

TL_DEVICE tl_group tl_thread_group(void)
{
    tl_group group = tl_cut_block(TL_SCOPE_THREAD, 1);
    group.size = 1; /* lets the compiler see it */
    return group;
}

TL_DEVICE tl_group tl_warp_group(void)
{
    return tl_cut_block(TL_SCOPE_WARP, tl_warp_size());
}

TL_DEVICE tl_group tl_block_group(void)
{
    tl_group group;
    group.scope = TL_SCOPE_BLOCK;
    group.width = group.size = tl_block_size();
    group.place = 0;
    group.rank = tl_thread_index();
    group.index = tl_block_index();
    group.count = tl_block_count();
    return group;
}

/* Groups of `warps` warps, or of 3 where a block would otherwise have 16 groups. The whole block
 * calls this, which ends the use of its earlier multi-warp groups. On CUDA, they take the named
 * barriers from 1 up. */
TL_DEVICE tl_group tl_multiwarp_group(tl_u32 warps)
{
    if (warps <= 1)
        return tl_warp_group();
    if (warps == 2 && tl_block_size() > 30 * tl_warp_size())
        warps = 3;
    tl_group group =
        tl_cut_block(TL_SCOPE_MULTIWARP, (tl_u32)tl_min(warps, TL_MAX_WARPS) * tl_warp_size());
    tl_block_sync();
#ifndef TL_HAS_NAMED_BARRIERS
    if (group.rank == 0)
        tl_block_scratch()->arrivals[group.place] = 0;
    tl_block_sync();
#endif
    return group;
}

TL_DEVICE bool tl_group_is_leader(tl_group group)
{
    return group.rank == 0;
}

/* ---- Synchronising. Each of these orders the group's earlier accesses before its later. ---- */

TL_DEVICE tl_u32 tl_group_warps(tl_group group)
{
    return (group.size + tl_warp_size() - 1) / tl_warp_size();
}

TL_DEVICE void tl_multiwarp_sync(tl_group group)
{
    tl_u32 warps = tl_group_warps(group);
#ifdef TL_HAS_NAMED_BARRIERS
    tl_named_barrier_sync(1 + group.place, warps);
#else
    tl_group warp = tl_warp_group();
    tl_warp_sync(warp.size);
    if (tl_group_is_leader(warp)) {
        tl_u64 *arrivals = &tl_block_scratch()->arrivals[group.place];
        tl_u64 everyone = (tl_fetch_add_in_block(arrivals, 1) / warps + 1) * warps;
        while (tl_load_in_block(arrivals) < everyone)
            tl_pause();
    }
    tl_warp_sync(warp.size);
#endif
}

TL_DEVICE void tl_group_sync(tl_group group)
{
    if (group.scope == TL_SCOPE_WARP)
        tl_warp_sync(group.size);
    else if (group.scope == TL_SCOPE_MULTIWARP)
        tl_multiwarp_sync(group);
    else if (group.scope == TL_SCOPE_BLOCK)
        tl_block_sync();
}

/* One value for each warp of the group. A warp writes only its own, so groups never collide. */
TL_DEVICE tl_u64 *tl_group_scratch(tl_group group)
{
    return tl_block_scratch()->values + (tl_thread_index() - group.rank) / tl_warp_size();
}

/* The leader's value. */
TL_DEVICE tl_u64 tl_group_broadcast(tl_group group, tl_u64 value)
{
    if (group.scope == TL_SCOPE_WARP) {
        value = tl_warp_first(group.size, value);
    } else if (group.scope != TL_SCOPE_THREAD) {
        if (tl_group_is_leader(group))
            *tl_group_scratch(group) = value;
        tl_group_sync(group);
        value = *tl_group_scratch(group);
    }
    tl_group_sync(group);
    return value;
}

/* Whether it holds for every thread. */
TL_DEVICE bool tl_group_all(tl_group group, bool holds)
{
    if (group.scope == TL_SCOPE_THREAD)
        return holds;
    tl_group warp = tl_warp_group();
    holds = tl_warp_all(warp.size, holds);
    if (group.scope != TL_SCOPE_WARP) {
        tl_u64 *votes = tl_group_scratch(group);
        if (tl_group_is_leader(warp))
            votes[group.rank / tl_warp_size()] = holds;
        tl_group_sync(group);
        for (tl_u32 i = 0; i < tl_group_warps(group); i++)
            holds = holds && votes[i];
    }
    tl_group_sync(group);
    return holds;
}

/* ---- Sharing items among groups ---- */

typedef struct tl_share {
    tl_u64 begin, end;
} tl_share;

/* This group's run of the items. Runs differ in length by at most one, and longer ones are first.
 */
TL_DEVICE tl_share tl_group_share(tl_group group, tl_u64 items)
{
    tl_u64 each = items / group.count, extra = items % group.count;
    tl_share share;
    share.begin = group.index * each + tl_min(group.index, extra);
    share.end = share.begin + each + (group.index < extra);
    return share;
}

/* Each item goes to one group, all of whose threads see it as the tl_u64 `item`. */

#define TL_FOR_EACH_CONTIGUOUS(item, group, items)             \
    for (tl_u64 item = tl_group_share(group, items).begin,     \
                item##_end = tl_group_share(group, items).end; \
         (item) < item##_end; (item)++)

#define TL_FOR_EACH_STRIDED(item, group, items) \
    for (tl_u64 item = (group).index; (item) < (items); (item) += (group).count)

#endif
