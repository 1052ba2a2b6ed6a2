/* A transfer's wait follows its own size, and work spreads over threads without harm. */
#include "support/fixture.h"

#define AHEAD 8

static uint64_t bytes_done(tl_transfer **transfers)
{
    uint64_t bytes = 0;
    for (size_t i = 0; i < AHEAD; i++)
        bytes += transfer_info(transfers[i]).bytes_done;
    return bytes;
}

/* All are posted while the peer is frozen, so only their order of service decides. */
TEST(smaller_transfers_end_before_larger_ones_that_were_posted_first)
{
    static const uint64_t sizes[] = {32 * KIB, 700 * KIB, 2 * MIB};
    const uint64_t repeats = 16;
    skip_on(ANY_RDMA, "a NIC's queue has its own order");
    connect_pair();
    pool_allow_races(&us.main);
    child_freeze(&them);
    tl_transfer *large[AHEAD], *small[COUNT_OF(sizes)];
    tl_run all = {0, POOL_SIZE, 0, repeats};
    for (size_t i = 0; i < AHEAD; i++) {
        large[i] =
            transfer_of(layout_of(peer, them.node.main.id, all), layout_of(self, us.main.id, all));
        assert_ok(tl_transfer_post(large[i]));
    }
    for (size_t i = 0; i < COUNT_OF(sizes); i++)
        assert_ok(tl_transfer_post(small[i] = main_transfer(READ, 0, sizes[i])));
    child_thaw(&them);
    assert_ends(large[AHEAD - 1], TL_OK);
    tl_transfer_info last = transfer_info(large[AHEAD - 1]);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        assert_ends(small[i], TL_OK);
        tl_transfer_info info = transfer_info(small[i]);
        require(info.posted_at + info.duration < last.posted_at + last.duration);
    }
    for (size_t i = 0; i < AHEAD; i++)
        assert_ends(large[i], TL_OK);
    assert_int_equal(bytes_done(large), AHEAD * repeats * POOL_SIZE);
}

TEST(lanes_that_move_between_threads_keep_their_bytes_and_notifications)
{
    skip_on(ANY_RDMA, "its bytes do not pass through lanes");
    open_pair("progress_threads=4", "progress_threads=4", POOL_SIZE);
    pool_allow_races(&us.spare);
    open_child(&bystander, "bystander", "progress_threads=4", POOL_SIZE);
    tl_peer *other = add_peer(child_metadata(&bystander));
    tl_run spare = {0, POOL_SIZE, 0, 1000000};
    tl_transfer *load = transfer_of(layout_of(other, bystander.node.main.id, spare),
                                    layout_of(self, us.spare.id, spare));
    post_until_moving(load);
    uint8_t *expected = pool_pattern(&them.node.main);
    for (int round = 0; round < ROUNDS(40, 8); round++) {
        refill_main(&us, NULL);
        tl_transfer *read = main_transfer(READ, 0, POOL_SIZE);
        assert_ok(tl_transfer_set_notification(read, "read", 4));
        assert_ok(run(read));
        assert_same_bytes(us.main.bytes, expected + GUARD, POOL_SIZE);
    }
    free(expected);
    assert_status(tl_transfer_wait(load, 0), TL_PENDING);
}

TEST(a_large_copy_is_shared_among_threads_and_can_be_cancelled)
{
    open_us("progress_threads=4", POOL_SIZE);
    pool_allow_races(&us.spare);
    tl_run often = {0, POOL_SIZE, 0, 8}, endless = {0, POOL_SIZE, 0, 1000000};
    tl_transfer *copy =
        transfer_of(layout_of(self, us.main.id, endless), layout_of(self, us.spare.id, endless));
    post_until_moving(copy);
    tl_transfer_cancel(copy);
    pool_fill(&us.spare, random_next());
    assert_ok(
        run(transfer_of(layout_of(self, us.main.id, often), layout_of(self, us.spare.id, often))));
    assert_same_bytes(us.spare.bytes, us.main.bytes, POOL_SIZE);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(smaller_transfers_end_before_larger_ones_that_were_posted_first),
        CASE(lanes_that_move_between_threads_keep_their_bytes_and_notifications),
        CASE(a_large_copy_is_shared_among_threads_and_can_be_cancelled),
    };
    return RUN_SUITE(tests, NULL);
}
