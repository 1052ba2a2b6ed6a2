/* Copies against memcpy(), with the bytes around each destination as guards. */
#pragma once

#include "../rig.h"

#define COPY_SOURCE_SIZE (128 << 10)
#define COPY_AREA_SIZE (3 << 20)
#define MOST_COPIES (16 * 16 * 81)

struct copy {
    tl_u32 to, from, size;
};

struct copies {
    unsigned char source[COPY_SOURCE_SIZE], area[COPY_AREA_SIZE];
    struct copy each[MOST_COPIES];
    tl_u32 count, used, scope;
    bool shared;
    tl_u64 failed_line;
};

KERNEL make_copies(void *argument)
{
    struct copies *copies = (struct copies *)argument;
    tl_group group = group_of(copies->scope);
    for (tl_u32 i = 0; i < copies->count; i++) {
        struct copy copy = copies->each[i];
        if (copies->shared)
            tl_copy_share(group, copies->area + copy.to, copies->source + copy.from, copy.size);
        else if (i % group.count == group.index)
            tl_copy(group, copies->area + copy.to, copies->source + copy.from, copy.size);
    }
}

static struct copies *plan_copies(unsigned scope, bool shared)
{
    struct copies *copies = NEW(copies);
    copies->scope = scope;
    copies->shared = shared;
    scramble(copies->source, COPY_SOURCE_SIZE);
    return copies;
}

/* Alignments are a pair of remainders by 16, in one number. */
static void add_copy(struct copies *copies, tl_u32 alignments, tl_u32 size)
{
    struct copy copy = {copies->used + 16 + alignments % 16,
                        (tl_u32)pick_below(64) * 16 + alignments / 16, size};
    copies->each[copies->count++] = copy;
    copies->used = (copy.to + size + 15) / 16 * 16;
    require(copies->used + 16 <= COPY_AREA_SIZE && copy.from + size <= COPY_SOURCE_SIZE);
}

static void check_copies(struct copies *copies, unsigned blocks, unsigned threads)
{
    unsigned char *expected = (unsigned char *)pinned(COPY_AREA_SIZE);
    memset(copies->area, 0xee, COPY_AREA_SIZE);
    memset(expected, 0xee, COPY_AREA_SIZE);
    for (const struct copy *copy = copies->each; copy < copies->each + copies->count; copy++)
        memcpy(expected + copy->to, copies->source + copy->from, copy->size);
    RUN(make_copies, blocks, threads, copies);
    assert_same_bytes(copies->area, expected, COPY_AREA_SIZE);
}

TEST(every_small_size_is_copied_at_every_alignment)
{
    for (unsigned scope = TL_SCOPE_THREAD; scope <= TL_SCOPE_WARP; scope++) {
        struct copies *copies = plan_copies(scope, false);
        for (tl_u32 alignments = 0; alignments < 256; alignments++)
            for (tl_u32 size = 0; size <= 80; size++)
                add_copy(copies, alignments, size);
        check_copies(copies, 1, scope == TL_SCOPE_THREAD ? 2 : warp_size() + 3);
    }
}

TEST(large_copies_match_memcpy)
{
    for (unsigned variant = 0; variant < 2 * SCOPES; variant++) {
        unsigned scope = variant / 2, threads = threads_for(scope);
        struct copies *copies = plan_copies(scope, variant % 2);
        /* Half of the sizes lie around the ends of the unrolled batches. */
        for (tl_u32 i = 0; copies->used < COPY_AREA_SIZE / 2 && i < 1000; i++) {
            tl_u32 edge = (1 + (tl_u32)pick_below(4)) * TL_COPY_DEPTH / 2 * 16 * threads;
            add_copy(copies, (tl_u32)(i % 3 ? pick_below(256) : pick_below(16) * 17),
                     (tl_u32)(i % 2 ? edge - 20 + pick_below(80) : pick_below(edge + 2000)));
        }
        check_copies(copies, 2, threads + 3); /* so some groups are short */
    }
}
