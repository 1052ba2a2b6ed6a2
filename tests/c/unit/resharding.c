/* Shapes on the wire, and bad input to shapes and groups. */
#include "layout/layout.h"
#include "support/fixture.h"
#include "wire/frames.h"

TEST(a_shape_outside_its_block_or_past_a_limit_is_refused)
{
    static const int8_t ids[] = {1, 4, -1};
    static const struct {
        uint64_t offset, size;
        tl_axis axes[2];
        tl_status status;
        const char *words;
    } cases[] = {
        {0, 101, {{1}, {1}}, TL_ERR_RANGE, "outside a block of 100"},
        {UINT64_MAX, 2, {{1}, {1}}, TL_ERR_RANGE, "outside a block of 100"},
        {1, 10, {{2, 50}, {5, 10}}, TL_ERR_RANGE, "axis 1"},
        {9, 10, {{2, -10}, {1}}, TL_ERR_RANGE, "axis 0"},
        {0, 1, {{3, INT64_MIN}, {1}}, TL_ERR_RANGE, "axis 0"},
        {0, 1, {{1}, {4, 1, ids, 2, TL_INT8}}, TL_ERR_RANGE, "index 4 at position 1"},
        {0, 1, {{5, 1, ids, 3, TL_INT8}, {0}}, TL_ERR_RANGE, "index -1 at position 2"},
        /* NOLINTNEXTLINE(clang-analyzer-optin.core.EnumCastOutOfRange): that is the case */
        {0, 1, {{5, 1, ids, 1, 3}, {1}}, TL_ERR_INVALID, "index type"},
        {0, 1, {{5, 1, ids, SIZE_MAX, TL_INT8}, {1}}, TL_ERR_LIMIT, "axis 0"},
        {0, 1, {{1ULL << 32}, {1ULL << 32}}, TL_ERR_LIMIT, "2^63"},
        {0, 1, {{1ULL << 31}, {1ULL << 31}}, TL_ERR_LIMIT, "2^63"},
    };
    open_us("", POOL_SIZE);
    tl_layout *some = main_blocks(100, 4), *layout;
    for (size_t i = 0; i < COUNT_OF(cases); i++)
        assert_fails(
            tl_layout_reshard(some, cases[i].offset, cases[i].size, cases[i].axes, 2, &layout),
            cases[i].status, cases[i].words);
    assert_fails(tl_layout_reshard(some, 0, 1, cases->axes, TL_MAX_AXES + 1, &layout), TL_ERR_LIMIT,
                 "16 axes");
    assert_fails(tl_layout_reshard(both_of(some, main_blocks(9, 1)), 0, 1, NULL, 0, &layout),
                 TL_ERR_INVALID, "one size");
    assert_ok(tl_layout_reshard(some, 0, 10, (tl_axis[]){{2, 50}, {5, 10}}, 2, &layout));
    tl_layout *shaped = keep_layout(layout);
    assert_fails(tl_layout_reshard(shaped, 0, 1, NULL, 0, &layout), TL_ERR_INVALID, "already");
    assert_fails(tl_layout_join(&shaped, 1, &layout), TL_ERR_INVALID, "join first");
    tl_transfer *transfer;
    assert_fails(tl_transfer_create(shaped, main_blocks(100, 5), &transfer), TL_ERR_INVALID,
                 "400 bytes");
    assert_fails(
        tl_transfer_create(shaped, layout_of(self, us.main.id, (tl_run){1, 400, 0, 1}), &transfer),
        TL_ERR_INVALID, "overlap");
}

TEST(blocks_are_chosen_from_a_shape_which_takes_a_few_words_on_the_wire)
{
    open_us("", POOL_SIZE);
    tl_layout *heads, *chosen;
    assert_ok(
        tl_layout_reshard(main_blocks(64 * KIB, 48), 256, 256, &(tl_axis){128, 512}, 1, &heads));
    assert_ok(tl_layout_select(keep_layout(heads), (uint8_t[]){7, 2, 40, 3}, 4, TL_UINT8, &chosen));
    static struct pieces scratch, decoded;
    uint8_t body[MAX_BODY_SIZE], *end = body;
    uint64_t bytes = tl_layout_bytes(keep_layout(chosen));
    assert_int_equal(layout_reach(chosen, (struct cursor){0}, bytes), MAX_PIECES * 256);
    layout_encode(chosen, &(struct cursor){0}, bytes, &scratch, &end);
    assert_int_equal(end - body, 50 + 4 * 8);
    require(pieces_decode(&(struct reader){body, (size_t)(end - body)}, bytes, &decoded));
    assert_int_equal(decoded.count, MAX_PIECES);
    assert_int_equal(decoded.at[129].address, us.main.address + 2 * (64 * KIB) + 512 + 256);
}

TEST(a_bad_group_is_refused_and_a_local_one_notifies_its_agent)
{
    open_us("", POOL_SIZE);
    tl_layout *from = main_blocks(8, 1), *to = layout_of(self, us.spare.id, (tl_run){0, 8, 0, 1});
    tl_layout *sources[] = {from, main_blocks(9, 1)}, *destinations[] = {to, to};
    tl_transfer *group;
    assert_status(tl_transfer_create_group(sources, destinations, 0, &group), TL_ERR_INVALID);
    assert_fails(tl_transfer_create_group(sources, destinations, 2, &group), TL_ERR_INVALID,
                 "in part 1 of the group, unequal lengths");
    assert_fails(tl_transfer_create_group(sources, destinations, TL_MAX_PARTS + 1, &group),
                 TL_ERR_LIMIT, "4096 parts");
    sources[1] = NULL;
    assert_status(tl_transfer_create_group(sources, destinations, 2, &group), TL_ERR_INVALID);
    assert_ok(tl_transfer_create_group(sources, destinations, 1, &group));
    assert_ok(run(keep_transfer(group)));
    assert_same_bytes(us.spare.bytes, us.main.bytes, 8);
    assert_ok(tl_transfer_set_notification(group, "copied", 6));
    assert_ok(run(group));
    assert_notified(us.agent, "us", "copied");
    assert_string_equal(transfer_info(group).transport, "self");
    assert_int_equal(tl_transfer_segments(group), 1);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_shape_outside_its_block_or_past_a_limit_is_refused),
        CASE(blocks_are_chosen_from_a_shape_which_takes_a_few_words_on_the_wire),
        CASE(a_bad_group_is_refused_and_a_local_one_notifies_its_agent),
    };
    return RUN_SUITE(tests, "shm");
}
