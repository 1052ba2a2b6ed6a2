/* The ways to wait for a transfer, and the ways to end one early. */
#include "support/fixture.h"

#include <sys/mman.h>

TEST(a_live_transfer_is_pending_and_cannot_be_changed)
{
    connect_pair();
    tl_transfer *write = main_transfer(WRITE, 0, 100);
    assert_fails(tl_transfer_wait(write, 0), TL_ERR_INVALID, "not been posted");
    child_freeze(&them);
    assert_ok(tl_transfer_post(write));
    assert_status(tl_transfer_wait(write, 0), TL_PENDING);
    assert_status(tl_transfer_wait(write, 5 * MILLISECOND), TL_PENDING);
    assert_fails(tl_transfer_post(write), TL_ERR_BUSY, "still running");
    assert_status(tl_transfer_set_deadline(write, 0), TL_ERR_BUSY);
    assert_status(tl_transfer_set_notification(write, "x", 1), TL_ERR_BUSY);
    assert_int_equal(transfer_info(write).duration, 0);
    assert_int_equal(agent_info(us.agent).live_transfers, 1);
    child_thaw(&them);
    assert_ok(tl_transfer_wait(write, TL_FOREVER));
    tl_transfer_cancel(write);
    assert_ok(tl_transfer_wait(write, 0));
    assert_child_not_notified();
}

TEST(posting_does_not_wait_for_a_frozen_peer)
{
    const tl_run pieces = {0, 100, 200, 15000};
    for (int connected = 0; connected < 2; connected++) {
        open_pair("", "", POOL_SIZE);
        if (connected)
            assert_works(&us, peer);
        child_freeze(&them);
        tl_transfer *write = transfer_of(layout_of(self, us.main.id, pieces),
                                         layout_of(peer, them.node.main.id, pieces));
        assert_ok(tl_transfer_post(write));
        assert_status(tl_transfer_wait(write, 0), TL_PENDING);
        child_thaw(&them);
        assert_ends(write, TL_OK);
        start_over();
    }
}

TEST(polling_alone_sees_the_end)
{
    open_pair("", "", POOL_SIZE);
    tl_transfer *read = main_transfer(READ, 0, POOL_SIZE);
    for (int round = 0; round < 10; round++) {
        assert_ok(tl_transfer_post(read));
        int64_t give_up_at = clock_now() + PATIENCE;
        while (tl_transfer_wait(read, 0) == TL_PENDING)
            require(clock_now() < give_up_at);
        assert_ok(tl_transfer_wait(read, 0));
    }
}

TEST(wait_any_names_the_transfer_that_ended)
{
    connect_pair();
    open_child(&bystander, "bystander", "", POOL_SIZE);
    tl_peer *other = add_peer(child_metadata(&bystander));
    tl_transfer *transfers[] = {
        main_transfer(WRITE, 0, 100),
        keep_transfer(transfer_between(self, us.main.id, 0, other, bystander.node.main.id, 0, MIB)),
    };
    size_t index;
    child_freeze(&them);
    assert_ok(tl_transfer_post(transfers[0]));
    assert_status(tl_transfer_wait_any(transfers, 2, 0, &index), TL_ERR_INVALID);
    assert_status(tl_transfer_wait_any(transfers, 1, MILLISECOND, &index), TL_PENDING);
    assert_ok(tl_transfer_post(transfers[1]));
    assert_ok(tl_transfer_wait_any(transfers, 2, PATIENCE, &index));
    assert_int_equal(index, 1);
    tl_transfer_cancel(transfers[0]);
    assert_ok(tl_transfer_wait_any(transfers, 1, 0, &index));
    assert_int_equal(index, 0);
}

TEST(a_queue_gets_each_tag_once_without_anyone_waiting)
{
    enum { COUNT = 100 };
    connect_pair();
    tl_queue *queue;
    uint64_t tag;
    assert_ok(tl_queue_create(us.agent, &queue));
    child_freeze(&them);
    tl_transfer *transfers[COUNT];
    for (size_t i = 0; i < COUNT; i++) {
        transfers[i] = main_transfer(i % 2 ? READ : WRITE, i * 30000, i * 300);
        assert_ok(tl_transfer_post(transfers[i]));
        assert_ok(tl_queue_watch(queue, transfers[i], i));
    }
    require(!is_readable(tl_queue_fd(queue), 0));
    assert_status(tl_queue_take(queue, &tag), TL_PENDING);
    tl_transfer_cancel(transfers[7]);
    child_thaw(&them);
    bool seen[COUNT] = {0};
    for (size_t i = 0; i < COUNT; i++) {
        require(is_readable(tl_queue_fd(queue), PATIENCE));
        assert_ok(tl_queue_take(queue, &tag));
        require(tag < COUNT && !seen[tag]);
        seen[tag] = true;
        assert_status(tl_transfer_wait(transfers[tag], 0), tag == 7 ? TL_ERR_CANCELLED : TL_OK);
    }
    assert_ok(run(transfers[1]));
    require(!is_readable(tl_queue_fd(queue), 0));
    assert_ok(tl_queue_watch(queue, transfers[1], 1234));
    assert_ok(tl_queue_take(queue, &tag));
    assert_int_equal(tag, 1234);

    child_freeze(&them);
    assert_ok(tl_transfer_post(transfers[1]));
    assert_ok(tl_queue_watch(queue, transfers[1], 1));
    tl_queue_release(queue);
    child_thaw(&them);
    assert_ends(transfers[1], TL_OK);
}

TEST(nothing_touches_the_buffer_of_a_cancelled_read)
{
    connect_pair();
    tl_transfer *read = endless_transfer(READ);
    assert_ok(tl_transfer_set_notification(read, "landed", 6));
    for (int round = 0; round < ROUNDS(8, 2); round++) {
        post_until_moving(read);
        if (round % 2)
            child_freeze(&them);
        tl_transfer_cancel(read);
        refill_main(&us, NULL);
        assert_fails(tl_transfer_wait(read, 0), TL_ERR_CANCELLED, "cancelled");
        child_thaw(&them);
        assert_works(&us, peer);
        assert_pool_untouched(&us.main);
    }
    assert_child_not_notified();
}

TEST(the_buffer_of_a_released_transfer_can_be_unmapped)
{
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        connect_pair();
        child_freeze(&them);
        tl_region_id ours = us.main.id, theirs = them.node.main.id;
        tl_transfer *transfer = direction == READ
                                    ? transfer_between(peer, theirs, 0, self, ours, 0, POOL_SIZE)
                                    : transfer_between(self, ours, 0, peer, theirs, 0, POOL_SIZE);
        assert_ok(tl_transfer_set_notification(transfer, "landed", 6));
        assert_ok(tl_transfer_post(transfer));
        assert_status(tl_transfer_wait(transfer, MILLISECOND), TL_PENDING);
        tl_transfer_release(transfer);
        /* Any access now faults, or fails its system call and with it the link. */
        require(mprotect(us.main.bytes - GUARD, POOL_SIZE + 2 * GUARD, PROT_NONE) == 0);
        child_thaw(&them);
        assert_works(&us, peer);
        assert_child_not_notified();
        assert_int_equal(agent_info(us.agent).live_transfers, 0);
        start_over();
    }
}

TEST(a_cancelled_write_never_overtakes_a_later_one)
{
    connect_pair();
    tl_transfer *cancelled = endless_transfer(WRITE);
    for (int round = 0; round < ROUNDS(6, 2); round++) {
        uint64_t size = round % 2 ? 1000 : POOL_SIZE;
        tl_transfer *later = main_transfer(WRITE, 0, size);
        post_until_moving(cancelled);
        tl_transfer_cancel(cancelled);
        assert_ends(cancelled, TL_ERR_CANCELLED);
        refill_main(&us, NULL);
        assert_ok(run(later));
        assert_works(&us, peer);
        assert_ok(run(keep_transfer(
            transfer_between(peer, them.node.main.id, 0, self, us.spare.id, 0, size))));
        assert_same_bytes(us.spare.bytes, us.main.bytes, size);
    }
    DO(&them, check_guards);
}

TEST(a_cancelled_copy_stops)
{
    const tl_run endless = {0, POOL_SIZE, 0, 100000};
    open_us("", POOL_SIZE);
    pool_allow_races(&us.main); /* several threads write its one block */
    tl_transfer *copy =
        transfer_of(layout_of(self, us.spare.id, endless), layout_of(self, us.main.id, endless));
    post_until_moving(copy);
    tl_transfer_cancel(copy);
    refill_main(&us, NULL);
    assert_ends(copy, TL_ERR_CANCELLED);
    assert_works(&us, self);
    assert_pool_untouched(&us.main);
}

TEST(a_detached_transfer_runs_on)
{
    connect_pair();
    uint8_t *expected = pool_pattern(&them.node.main);
    memcpy(expected + GUARD, us.main.bytes, POOL_SIZE);
    tl_transfer *write =
        transfer_between(self, us.main.id, 0, peer, them.node.main.id, 0, POOL_SIZE);
    assert_ok(tl_transfer_set_notification(write, "landed", 6));
    child_freeze(&them);
    assert_ok(tl_transfer_post(write));
    tl_transfer_detach(write);
    child_thaw(&them);
    assert_child_notified(&them, "us", "landed");
    assert_child_holds(&them, expected);
    assert_eventually(agent_info(us.agent).live_transfers == 0);
    free(expected);
}

TEST(a_detached_transfer_that_fails_is_freed)
{
    connect_pair();
    tl_transfer *read = transfer_between(peer, them.node.main.id, 0, self, us.main.id, 0, MIB);
    child_freeze(&them);
    assert_ok(tl_transfer_post(read));
    tl_transfer_detach(read);
    assert_int_equal(agent_info(us.agent).live_transfers, 1);
    child_kill(&them);
    assert_eventually(agent_info(us.agent).live_transfers == 0);
}

TEST(a_deadline_fails_its_own_transfer_alone)
{
    connect_pair();
    tl_transfer *hurried = main_transfer(READ, 0, POOL_SIZE);
    tl_transfer *patient =
        keep_transfer(transfer_between(self, us.spare.id, 0, peer, them.node.spare.id, 0, MIB));
    assert_ok(tl_transfer_set_deadline(hurried, 20 * MILLISECOND));
    child_freeze(&them);
    assert_ok(tl_transfer_post(patient));
    assert_fails(run(hurried), TL_ERR_DEADLINE, "deadline of 0.02 s");
    require(transfer_info(hurried).duration >= 20 * MILLISECOND);
    child_thaw(&them);
    assert_ends(patient, TL_OK);
    assert_works(&us, peer);
    assert_pool_untouched(&us.main);
    assert_ok(tl_transfer_set_deadline(hurried, TL_FOREVER));
    assert_ok(run(hurried));
}

TEST(a_transfer_first_polled_after_its_deadline_has_succeeded)
{
    const int64_t deadline = 300 * MILLISECOND;
    connect_pair();
    tl_transfer *write = main_transfer(WRITE, 0, 100);
    assert_ok(tl_transfer_set_deadline(write, deadline));
    assert_ok(tl_transfer_post(write));
    pause_for(deadline + 20 * MILLISECOND);
    assert_ok(tl_transfer_wait(write, 0));
}

TEST(closing_fails_live_transfers_and_leaves_handles_valid)
{
    connect_pair();
    tl_transfer *read = endless_transfer(READ);
    post_until_moving(read);
    tl_agent_close(us.agent);
    refill_main(&us, NULL);
    tl_agent_close(us.agent);
    assert_fails(tl_transfer_wait(read, 0), TL_ERR_CLOSED, "closed");
    assert_status(tl_deregister(us.agent, us.main.id), TL_ERR_CLOSED);
    tl_agent_release(us.agent);
    us.agent = NULL;
    assert_fails(tl_transfer_post(read), TL_ERR_CLOSED, "agent 'us' is closed");
    assert_status(tl_notify(peer, "x", 1, NULL), TL_ERR_CLOSED);
    assert_string_equal(tl_peer_name(peer), "them");
    assert_pool_untouched(&us.main);
}

static void refill_on_notification(struct node *node, void *argument)
{
    assert_notified(node->agent, "us", "the blocks are free");
    refill_main(node, argument);
}

TEST(a_cancelled_write_never_lands_after_an_empty_one_or_a_notification)
{
    static const char message[] = "the blocks are free";
    connect_pair();
    tl_transfer *cancelled = endless_transfer(WRITE), *empty = main_transfer(WRITE, 0, 0);
    assert_ok(tl_transfer_set_notification(empty, message, strlen(message)));
    for (int round = 0; round < ROUNDS(6, 2); round++) {
        child_begin(&them, refill_on_notification, NULL, 0);
        post_until_moving(cancelled);
        tl_transfer_cancel(cancelled);
        assert_ok(round % 2 ? run(empty) : tl_notify(peer, message, strlen(message), NULL));
        child_finish(&them, NULL, 0);
        assert_works(&us, peer);
        DO(&them, check_main_untouched);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_live_transfer_is_pending_and_cannot_be_changed),
        CASE(posting_does_not_wait_for_a_frozen_peer),
        CASE(polling_alone_sees_the_end),
        CASE(wait_any_names_the_transfer_that_ended),
        CASE(a_queue_gets_each_tag_once_without_anyone_waiting),
        CASE(nothing_touches_the_buffer_of_a_cancelled_read),
        CASE(the_buffer_of_a_released_transfer_can_be_unmapped),
        CASE(a_cancelled_write_never_overtakes_a_later_one),
        CASE(a_cancelled_write_never_lands_after_an_empty_one_or_a_notification),
        CASE(a_cancelled_copy_stops),
        CASE(a_detached_transfer_runs_on),
        CASE(a_detached_transfer_that_fails_is_freed),
        CASE(a_deadline_fails_its_own_transfer_alone),
        CASE(a_transfer_first_polled_after_its_deadline_has_succeeded),
        CASE(closing_fails_live_transfers_and_leaves_handles_valid),
    };
    return RUN_SUITE(tests, NULL);
}
