/* Notifications follow their data, come once and in order, and take bounded memory. */
#include "support/fixture.h"
#include "support/usage.h"
#include "transfer/inbox.h"

struct series {
    uint32_t first, count;
    size_t size; /* of each message, which begins with its number */
};

static tl_transfer *notify_with_handle(const void *message, size_t size)
{
    tl_transfer *transfer;
    assert_ok(tl_notify(peer, message, size, &transfer));
    return keep_transfer(transfer);
}

static void send_series(tl_peer *to, struct series series)
{
    uint32_t *message = allocate(series.size);
    for (*message = series.first; *message < series.first + series.count; ++*message)
        assert_ok(tl_notify(to, message, series.size, NULL));
    free(message);
}

static void take_series(struct node *node, void *argument)
{
    const struct series *series = argument;
    for (uint32_t next = series->first, end = next + series->count; next < end;) {
        tl_notification *taken[50];
        size_t count;
        assert_ok(tl_notification_take(node->agent, PATIENCE, taken,
                                       MIN(COUNT_OF(taken), end - next), &count));
        for (size_t i = 0; i < count; i++, next++) {
            assert_int_equal(taken[i]->size, series->size);
            assert_same_bytes(taken[i]->message, &next, sizeof next);
            tl_notification_release(taken[i]);
        }
    }
}

static void start_collecting(struct node *node, void *argument)
{
    (void)argument;
    tl_notification *taken;
    size_t count;
    assert_status(tl_notification_take(node->agent, 0, &taken, 1, &count), TL_PENDING);
}

TEST(a_notification_on_its_own_arrives_with_its_sender)
{
    open_pair("", "", 4 * KIB);
    assert_ok(tl_notify(peer, "first", 5, NULL));
    assert_ok(tl_notify(peer, NULL, 0, NULL));
    tl_transfer *third = notify_with_handle("third", 5);
    assert_ends(third, TL_OK);
    assert_string_equal(transfer_info(third).transport, setup->transport);
    assert_int_equal(child_info(&them).notifications_waiting, 3);
    assert_child_notified(&them, "us", "first");
    assert_child_notified(&them, "us", "");
    assert_child_notified(&them, "us", "third");
    assert_child_not_notified();
    assert_ok(tl_notify(self, "to myself", 9, NULL));
    assert_notified(us.agent, "us", "to myself");
}

static void check_data_on_notification(struct node *node, void *argument)
{
    const struct pool *source = argument;
    uint8_t *expected = pool_pattern(source);
    assert_notified(node->agent, "us", "landed");
    assert_same_bytes(node->main.bytes, expected + GUARD, source->size);
    free(expected);
}

TEST(a_tied_notification_follows_all_its_data_once_per_post)
{
    open_pair("", "", POOL_SIZE);
    tl_transfer *write = main_transfer(WRITE, 0, POOL_SIZE);
    assert_ok(tl_transfer_set_notification(write, "landed", 6));
    for (int round = 0; round < ROUNDS(12, 4); round++) {
        refill_main(&us, NULL);
        struct pool source = us.main;
        child_begin(&them, check_data_on_notification, &source, sizeof source);
        assert_ok(tl_transfer_post(write));
        child_finish(&them, &source, sizeof source); /* this side neither polls nor waits */
        assert_ends(write, TL_OK);
    }
    assert_ok(tl_transfer_set_notification(write, NULL, 0));
    assert_ok(run(write));
    assert_child_not_notified();
}

static void refill_on_notification(struct node *node, void *argument)
{
    assert_notified(node->agent, "us", "taken");
    refill_main(node, argument);
}

TEST(the_notification_of_a_read_frees_its_source)
{
    open_pair("", "", POOL_SIZE);
    tl_transfer *read = main_transfer(READ, 0, POOL_SIZE);
    assert_ok(tl_transfer_set_notification(read, "taken", 5));
    for (int round = 0; round < ROUNDS(12, 4); round++) {
        uint8_t *expected = pool_pattern(&them.node.main);
        child_begin(&them, refill_on_notification, NULL, 0);
        assert_ok(run(read));
        child_finish(&them, NULL, 0);
        assert_same_bytes(us.main.bytes, expected + GUARD, POOL_SIZE);
        free(expected);
    }
}

TEST(notifications_keep_their_order_and_pass_bulk_traffic)
{
    connect_pair();
    tl_transfer *bulk = endless_transfer(WRITE);
    assert_ok(tl_transfer_set_notification(bulk, "landed", 6));
    post_until_moving(bulk);
    struct series series = {0, 3000, 12};
    child_begin(&them, take_series, &series, sizeof series);
    send_series(peer, series);
    child_finish(&them, &series, sizeof series);
    assert_status(tl_transfer_wait(bulk, 0), TL_PENDING);
    tl_transfer_cancel(bulk);
    assert_child_not_notified();
}

static void take_largest(struct node *node, void *argument)
{
    (void)argument;
    tl_notification *taken;
    size_t count;
    void *expected = allocate(TL_MAX_NOTIFICATION);
    fill_pattern(expected, TL_MAX_NOTIFICATION, 1);
    assert_ok(tl_notification_take(node->agent, PATIENCE, &taken, 1, &count));
    assert_int_equal(taken->size, TL_MAX_NOTIFICATION);
    assert_same_bytes(taken->message, expected, TL_MAX_NOTIFICATION);
    tl_notification_release(taken);
    free(expected);
}

TEST(the_largest_notification_arrives_and_a_larger_one_is_refused)
{
    open_pair("", "", 4 * KIB);
    void *message = allocate(TL_MAX_NOTIFICATION + 1);
    fill_pattern(message, TL_MAX_NOTIFICATION, 1);
    assert_fails(tl_notify(peer, message, TL_MAX_NOTIFICATION + 1, NULL), TL_ERR_LIMIT, "4194304");
    assert_ok(tl_notify(peer, message, TL_MAX_NOTIFICATION, NULL));
    tl_transfer *second = notify_with_handle(message, TL_MAX_NOTIFICATION);
    free(message);
    assert_ends(second, TL_OK);
    DO(&them, take_largest);
    DO(&them, take_largest);
    assert_child_not_notified();
}

TEST(a_full_backlog_holds_the_sender_back_without_stalling_it)
{
    open_pair(SHORT_STALL, "notification_backlog=10", POOL_SIZE);
    DO(&them, start_collecting);
    struct series series = {0, 3000, 700};
    send_series(peer, series);
    tl_transfer *last = notify_with_handle("last", 4);
    assert_status(tl_transfer_wait(last, 800 * MILLISECOND), TL_PENDING);
    assert_works(&us, peer);
    assert_int_equal(child_info(&them).notifications_waiting, 10);
    CALL(&them, take_series, &series);
    assert_child_notified(&them, "us", "last");
    assert_ends(last, TL_OK);
    assert_int_equal(child_info(&them).notifications_dropped, 0);
    assert_int_equal(agent_info(us.agent).notifications_unconfirmed, 0);
}

TEST(a_sender_that_is_held_back_queues_a_bounded_amount)
{
    open_pair("", "notification_backlog=1", 4 * KIB);
    DO(&them, start_collecting);
    struct series series = {0, 0, 2 * MIB};
    uint32_t *message = allocate(series.size);
    tl_status status = TL_OK;
    for (; *message < 100 && !(status = tl_notify(peer, message, series.size, NULL));)
        series.count = ++*message;
    free(message);
    assert_fails(status, TL_ERR_LIMIT, "'them', which is not collecting");
    CALL(&them, take_series, &series);
    assert_child_not_notified();
}

TEST(what_was_confirmed_before_the_first_poll_is_all_there)
{
    open_pair("", "notification_backlog=10", 4 * KIB);
    send_series(peer, (struct series){0, 2999, 4});
    assert_ends(notify_with_handle(&(uint32_t){2999}, 4), TL_OK);
    assert_int_equal(child_info(&them).notifications_waiting, 3000);
    struct series all = {0, 3000, 4};
    CALL(&them, take_series, &all);
    assert_child_not_notified();
}

#define REPEATS 5000

static void take_repeats(struct node *node, void *argument)
{
    (void)argument;
    for (int i = 0; i < 2 * REPEATS + 1; i++)
        assert_notified(node->agent, "us", i == REPEATS ? "other" : "same");
}

TEST(repeats_before_the_first_poll_take_no_memory_and_keep_their_order)
{
    open_pair("", "", 4 * KIB);
    assert_works(&us, peer);
    struct usage baseline = usage_of(&them);
    for (int i = 0; i < 2 * REPEATS; i++)
        assert_ok(tl_notify(peer, i == REPEATS ? "other" : "same", i == REPEATS ? 5 : 4, NULL));
    assert_ends(notify_with_handle("same", 4), TL_OK);
    assert_back_at(&them, baseline);
    assert_int_equal(child_info(&them).notifications_waiting, 2 * REPEATS + 1);
    DO(&them, take_repeats);
    assert_child_not_notified();
}

TEST(an_agent_that_never_collects_refuses_past_its_limit_and_says_so)
{
    if (IS_SANITIZED || setup->rdma & ON_VERBS || IS_ON_GPU(setup->ours) ||
        IS_ON_GPU(setup->theirs))
        skip_because("it sends 256 MiB, and other set-ups carry notifications in the same way");
    open_pair("", "", 4 * KIB);
    struct series kept = {0, UNCOLLECTED_MIB * MIB / TL_MAX_NOTIFICATION, TL_MAX_NOTIFICATION};
    uint32_t *message = allocate(kept.size);
    for (; *message < kept.count; ++*message) {
        assert_ends(notify_with_handle(message, kept.size), TL_OK);
        release_handles();
        peer = add_peer(child_metadata(&them));
    }
    free(message);
    assert_fails(tl_transfer_wait(notify_with_handle("more", 4), PATIENCE), TL_ERR_LIMIT,
                 "never collected");
    assert_eventually(tl_notify(peer, "more", 4, NULL) == TL_ERR_LIMIT);
    assert_contains(tl_last_error(), "'them' refuses notifications");
    assert_ends(notify_with_handle("more", 4), TL_ERR_LIMIT);
    assert_works(&us, peer);
    assert_int_equal(child_info(&them).notifications_dropped,
                     agent_info(us.agent).notifications_unconfirmed + 2);
    CALL(&them, take_series, &kept);
    assert_ends(notify_with_handle("welcome", 7), TL_OK);
    assert_child_notified(&them, "us", "welcome");
    assert_child_not_notified();
}

TEST(an_agent_that_notifies_itself_is_held_back_like_any_sender)
{
    open_us("notification_backlog=10", 4 * KIB);
    start_collecting(&us, NULL);
    struct series series = {0, 100, 4};
    send_series(self, series);
    assert_int_equal(agent_info(us.agent).notifications_waiting, 10);
    take_series(&us, &series);
}

TEST(a_link_lost_before_the_confirmation_leaves_the_outcome_unknown)
{
    open_pair("", "notification_backlog=1", 4 * KIB);
    DO(&them, start_collecting);
    assert_ends(notify_with_handle("fills the backlog", 17), TL_OK);
    assert_ok(tl_notify(peer, "unattended", 10, NULL));
    tl_transfer *held = notify_with_handle("held", 4);
    assert_works(&us, peer); /* small transfers share its stream, so it has been sent */
    child_kill(&them);
    assert_fails(tl_transfer_wait(held, PATIENCE), TL_ERR_OUTCOME_UNKNOWN, "once or not at all");
    assert_int_equal(agent_info(us.agent).notifications_unconfirmed, 1);
}

TEST(notifications_arrive_when_the_sender_closes_right_after)
{
    open_child(&them, "them", "", 4 * KIB);
    for (uint32_t round = 0; round < AGENT_ROUNDS(20, 10); round++) {
        open_us("", 4 * KIB);
        tl_peer *receiver = add_peer(child_metadata(&them));
        if (round % 2)
            assert_works(&us, receiver);
        struct series series = {round, 1 + round % 3 * 200, 100};
        send_series(receiver, series);
        node_close(&us);
        CALL(&them, take_series, &series);
    }
    assert_int_equal(child_info(&them).notifications_waiting, 0);
}

static void close_on_notification(struct node *node, void *argument)
{
    (void)argument;
    assert_notified(node->agent, "us", "done");
    node_close(node);
}

TEST(a_transfer_succeeds_when_the_receiver_closes_right_after)
{
    static const uint64_t sizes[] = {0, 8, 100000, MIB};
    open_pair("", "", MIB);
    struct config config = them.node.config;
    for (size_t round = 0; round < AGENT_ROUNDS(80, 16); round++) {
        tl_transfer *transfer = main_transfer(round / 4 % 2 ? READ : WRITE, 0, sizes[round % 4]);
        assert_ok(tl_transfer_set_notification(transfer, "done", 4));
        child_begin(&them, close_on_notification, NULL, 0);
        assert_ok(run(transfer));
        child_finish(&them, NULL, 0);
        child_open(&them, &config);
        peer = add_peer(child_metadata(&them));
    }
}

static void notify_twice(struct node *node, void *argument)
{
    const struct blob *metadata = argument;
    tl_peer *parent;
    tl_transfer *second;
    assert_ok(tl_peer_add(node->agent, metadata->bytes, metadata->size, &parent));
    assert_ok(tl_notify(parent, "one", 3, NULL));
    assert_ok(tl_notify(parent, "two", 3, &second));
    assert_ends(second, TL_OK);
    tl_transfer_release(second);
    tl_peer_release(parent);
}

TEST(the_descriptor_is_readable_while_notifications_wait)
{
    open_pair("", "", 4 * KIB);
    int fd;
    assert_ok(tl_notification_fd(us.agent, &fd));
    require(!is_readable(fd, 0));
    struct blob ours = agent_metadata(us.agent);
    CALL(&them, notify_twice, &ours);
    require(is_readable(fd, 0));
    assert_notified(us.agent, "them", "one");
    require(is_readable(fd, 0));
    assert_notified(us.agent, "them", "two");
    require(!is_readable(fd, 0));
    tl_agent_close(us.agent);
    require(is_readable(fd, 0));
    tl_notification *taken;
    size_t count;
    assert_status(tl_notification_take(us.agent, TL_FOREVER, &taken, 1, &count), TL_ERR_CLOSED);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_notification_on_its_own_arrives_with_its_sender),
        CASE(a_tied_notification_follows_all_its_data_once_per_post),
        CASE(the_notification_of_a_read_frees_its_source),
        CASE(notifications_keep_their_order_and_pass_bulk_traffic),
        CASE(the_largest_notification_arrives_and_a_larger_one_is_refused),
        CASE(a_full_backlog_holds_the_sender_back_without_stalling_it),
        CASE(a_sender_that_is_held_back_queues_a_bounded_amount),
        CASE(what_was_confirmed_before_the_first_poll_is_all_there),
        CASE(repeats_before_the_first_poll_take_no_memory_and_keep_their_order),
        CASE(an_agent_that_never_collects_refuses_past_its_limit_and_says_so),
        CASE(an_agent_that_notifies_itself_is_held_back_like_any_sender),
        CASE(a_link_lost_before_the_confirmation_leaves_the_outcome_unknown),
        CASE(notifications_arrive_when_the_sender_closes_right_after),
        CASE(a_transfer_succeeds_when_the_receiver_closes_right_after),
        CASE(the_descriptor_is_readable_while_notifications_wait),
    };
    return RUN_SUITE(tests, NULL);
}
