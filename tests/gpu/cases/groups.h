/* Groups, their collectives, and the sharing of items and of groups. */
#pragma once

#include "../rig.h"

#define MOST_THREADS 1024

struct census {
    tl_u64 failed_line;
    tl_u32 scope;
    tl_group groups[MOST_THREADS];
    tl_u64 mailbox[MOST_THREADS];
};

KERNEL cooperate(void *argument)
{
    struct census *census = (struct census *)argument;
    tl_group group = group_of(census->scope);
    tl_u32 self = tl_block_index() * tl_block_size() + tl_thread_index(), first = self - group.rank;
    census->groups[self] = group;
    /* Groups take different numbers of turns, so one that waited for another would hang. */
    for (tl_u32 turn = 0; turn < 2 + group.index % 3; turn++) {
        tl_u64 stamp = (tl_u64)(turn + 1) << 40;
        tl_u32 next = first + (group.rank + 1 + turn * 31) % group.size;
        census->mailbox[self] = stamp + self;
        tl_group_sync(group);
        expect(census, census->mailbox[next] == stamp + next);
        expect(census, tl_group_broadcast(group, stamp + self) == stamp + first);
        expect(census, !tl_group_all(group, self != first + (group.size - 1) / (turn + 1)));
        expect(census, tl_group_all(group, true));
    }
}

static void check_census(unsigned scope, unsigned size, unsigned blocks, unsigned threads)
{
    struct census *census = NEW(census);
    census->scope = scope;
    RUN(cooperate, blocks, threads, census);
    unsigned index = 0;
    for (unsigned block = 0; block < blocks; block++) {
        for (unsigned first = 0; first < threads; first += size, index++) {
            unsigned members = threads - first < size ? threads - first : size;
            for (unsigned rank = 0; rank < members; rank++) {
                tl_group group = census->groups[block * threads + first + rank];
                require(group.rank == rank && group.size == members && group.index == index);
                require(group.count == census->groups[0].count);
            }
        }
    }
    require(census->groups[0].count == index);
}

TEST(groups_cover_the_grid_and_cooperate)
{
    const unsigned warp = warp_size(), shapes[] = {1, warp, 2 * warp + 1, 4 * warp - 5};
    for (unsigned i = 0; i < 4; i++) {
        const unsigned sizes[SCOPES] = {1, warp, 2 * warp, shapes[i]};
        for (unsigned scope = 0; scope < SCOPES; scope++)
            check_census(scope, sizes[scope], 2, shapes[i]);
    }
}

TEST(the_largest_block_has_a_barrier_for_each_group)
{
    check_census(TL_SCOPE_MULTIWARP, warp_size() == 32 ? 96 : 128, 1, MOST_THREADS);
}

#define MOST_ITEMS 200

struct visits {
    tl_u64 failed_line;
    tl_u64 items;
    tl_u64 contiguous[MOST_ITEMS], strided[MOST_ITEMS];
};

/* A visit adds 1 above bit 32, and the visitor's index below. */
KERNEL visit_items(void *argument)
{
    struct visits *visits = (struct visits *)argument;
    tl_group group = tl_thread_group();
    TL_FOR_EACH_CONTIGUOUS (item, group, visits->items)
        tl_add_release(&visits->contiguous[item], (1ull << 32) + group.index);
    TL_FOR_EACH_STRIDED (item, group, visits->items)
        tl_add_release(&visits->strided[item], (1ull << 32) + group.index);
}

TEST(each_item_goes_to_one_group)
{
    for (int round = 0; round < 30; round++) {
        struct visits *visits = NEW(visits);
        unsigned blocks = 1 + (unsigned)pick_below(3), threads = 1 + (unsigned)pick_below(6);
        tl_u64 groups = blocks * threads, items = pick_below(round % 2 ? MOST_ITEMS : groups + 1);
        visits->items = items;
        RUN(visit_items, blocks, threads, visits);
        tl_u64 item = 0;
        for (tl_u64 group = 0; group < groups; group++)
            for (tl_u64 turn = group; turn < items; turn += groups, item++)
                require(visits->contiguous[item] == (1ull << 32) + group &&
                        visits->strided[turn] == (1ull << 32) + group);
        for (; item < MOST_ITEMS; item++)
            require(!visits->contiguous[item] && !visits->strided[item]);
    }
}

#define MOST_GROUPS 40
#define MOST_PARTS 9
#define SPLITS 400

struct split {
    tl_u32 groups, parts, weights[MOST_PARTS];
    tl_part even[MOST_GROUPS], interleaved[MOST_GROUPS], weighted[MOST_GROUPS];
};

struct splits {
    tl_u64 failed_line;
    struct split each[SPLITS];
};

KERNEL split_groups(void *argument)
{
    tl_group group = tl_thread_group();
    TL_FOR_EACH_STRIDED (i, tl_thread_group(), SPLITS) {
        struct split *split = &((struct splits *)argument)->each[i];
        group.count = split->groups;
        for (group.index = 0; group.index < group.count; group.index++) {
            split->even[group.index] = tl_partition(group, split->parts);
            split->interleaved[group.index] = tl_partition_interleaved(group, split->parts);
            split->weighted[group.index] =
                tl_partition_weighted(group, split->weights, split->parts);
        }
    }
}

/* Counts each part's groups, and checks that they are numbered in order. */
static void tally(const struct split *split, const tl_part *parts, tl_u32 *sizes)
{
    memset(sizes, 0, MOST_PARTS * sizeof *sizes);
    for (tl_u32 i = 0; i < split->groups; i++) {
        require(parts[i].index < split->parts);
        require(parts[i].group.index == sizes[parts[i].index]);
        sizes[parts[i].index]++;
    }
    for (tl_u32 i = 0; i < split->groups; i++)
        require(parts[i].group.count == sizes[parts[i].index]);
}

static void check_equal_parts(const struct split *split)
{
    if (split->parts == 0 || split->parts > split->groups) {
        for (tl_u32 i = 0; i < split->groups; i++)
            require(split->even[i].index == TL_NO_PART &&
                    split->interleaved[i].index == TL_NO_PART);
        return;
    }
    tl_u32 even[MOST_PARTS], dealt[MOST_PARTS];
    tally(split, split->even, even);
    tally(split, split->interleaved, dealt);
    assert_same_bytes(even, dealt, sizeof even);
    for (tl_u32 i = 0; i < split->groups; i++) {
        require(split->interleaved[i].index == i % split->parts);
        require(i == 0 || split->even[i].index >= split->even[i - 1].index);
    }
}

static void check_weighted_parts(const struct split *split)
{
    double total = 0;
    tl_u32 takers = 0, sizes[MOST_PARTS];
    for (tl_u32 part = 0; part < split->parts; part++) {
        total += split->weights[part];
        takers += split->weights[part] != 0;
    }
    if (takers == 0 || takers > split->groups || total > 0xffffffffu) {
        for (tl_u32 i = 0; i < split->groups; i++)
            require(split->weighted[i].index == TL_NO_PART);
        return;
    }
    tally(split, split->weighted, sizes);
    for (tl_u32 part = 0; part < split->parts; part++) {
        double fair = 1 + split->weights[part] / total * (split->groups - takers);
        require((sizes[part] != 0) == (split->weights[part] != 0));
        require(!sizes[part] || (sizes[part] > fair - 1 && sizes[part] < fair + 1));
    }
    for (tl_u32 i = 1; i < split->groups; i++)
        require(split->weighted[i].index >= split->weighted[i - 1].index);
}

TEST(partitions_match_their_model)
{
    struct splits *splits = NEW(splits);
    for (struct split *split = splits->each; split < splits->each + SPLITS; split++) {
        split->groups = 1 + (tl_u32)pick_below(MOST_GROUPS);
        split->parts = (tl_u32)pick_below(MOST_PARTS + 1);
        tl_u64 heaviest = 2ull << pick_below(32);
        for (tl_u32 part = 0; part < split->parts; part++)
            split->weights[part] = pick_below(4) ? (tl_u32)pick_below(heaviest) : 0;
    }
    RUN(split_groups, 2, 4, splits);
    for (unsigned i = 0; i < SPLITS; i++) {
        check_equal_parts(&splits->each[i]);
        check_weighted_parts(&splits->each[i]);
    }
}
