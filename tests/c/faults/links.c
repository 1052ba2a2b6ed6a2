/* TCP links that are refused, delayed or cut, by a proxy in front of the target. */
#include "platform/fd.h"
#include "support/fixture.h"
#include "support/forge.h"
#include "support/proxy.h"
#include "support/raw_link.h"

#include <netinet/in.h>
#include <unistd.h>

#define STREAMS 4

static void open_behind_proxy(const char *our_options, size_t pool_size)
{
    char ours[64], advertise[64];
    snprintf(ours, sizeof ours, "streams=%d %s", STREAMS, our_options);
    snprintf(advertise, sizeof advertise, "advertise=127.0.0.1:%u", proxy_open());
    open_pair(ours, advertise, pool_size);
}

static void connect_through_proxy(const char *our_options, size_t pool_size)
{
    open_behind_proxy(our_options, pool_size);
    proxy_forward(child_port(&them));
    assert_works(&us, peer);
    assert_eventually(proxy_links() == 1 + STREAMS);
    assert_works(&us, peer);
}

static tl_transfer *post_notifying(enum direction direction)
{
    tl_transfer *transfer = main_transfer(direction, 0, us.main.size);
    assert_ok(tl_transfer_set_notification(transfer, "landed", 6));
    assert_ok(tl_transfer_post(transfer));
    return transfer;
}

static void assert_main_pools_are_equal(void)
{
    uint8_t *expected = pool_pattern(&them.node.main);
    memcpy(expected + GUARD, us.main.bytes, us.main.size);
    assert_child_holds(&them, expected);
    free(expected);
}

TEST(a_peer_that_was_refused_works_later_without_being_added_again)
{
    open_behind_proxy("", POOL_SIZE);
    tl_transfer *write = main_transfer(WRITE, 0, POOL_SIZE);
    for (int attempt = 0; attempt < 20; attempt++)
        assert_fails(run(write), TL_ERR_UNREACHABLE, "refused");
    assert_int_equal(peer_info(peer).state, TL_PEER_LOST);
    assert_contains(peer_info(peer).explanation, "tcp: 127.0.0.1:");
    proxy_forward(child_port(&them));
    assert_ok(run(write));
    assert_main_pools_are_equal();
}

TEST(a_write_ends_only_when_its_bytes_have_arrived)
{
    static const uint64_t sizes[] = {8, 100000, POOL_SIZE};
    connect_through_proxy("", POOL_SIZE);
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        refill_main(&us, NULL);
        tl_transfer *write = main_transfer(WRITE, 0, sizes[i]);
        proxy_hold(EVERY_LANE, TO_TARGET, sizes[i] - 1);
        assert_ok(tl_transfer_post(write));
        assert_eventually(proxy_is_holding());
        assert_status(tl_transfer_wait(write, 30 * MILLISECOND), TL_PENDING);
        proxy_release();
        assert_ends(write, TL_OK);
    }
    assert_main_pools_are_equal();
}

static void check_data_on_notification(struct node *node, void *source)
{
    uint8_t *expected = pool_pattern(source);
    assert_notified(node->agent, "us", "landed");
    assert_same_bytes(node->main.bytes, expected + GUARD, node->main.size);
    free(expected);
}

TEST(a_notification_waits_for_the_slowest_stream)
{
    /* More than one stream's window, so that the others must carry some. */
    connect_through_proxy("", 20 * MIB);
    proxy_hold(1, TO_TARGET, 0);
    tl_transfer *write = post_notifying(WRITE);
    assert_eventually(proxy_is_holding() && transfer_info(write).bytes_done > 0);
    assert_status(tl_transfer_wait(write, 50 * MILLISECOND), TL_PENDING);
    assert_child_not_notified();
    struct pool source = us.main;
    child_begin(&them, check_data_on_notification, &source, sizeof source);
    proxy_release();
    child_finish(&them, &source, sizeof source);
    assert_ends(write, TL_OK);
}

TEST(a_delayed_write_does_not_land_in_revoked_memory)
{
    for (size_t allowance = 0; allowance < POOL_SIZE; allowance += POOL_SIZE / 2) {
        connect_through_proxy("", POOL_SIZE);
        proxy_hold(EVERY_LANE, TO_TARGET, allowance);
        tl_transfer *write = post_notifying(WRITE);
        assert_eventually(proxy_is_holding());
        DO(&them, deregister_main);
        DO(&them, refill_main);
        proxy_release();
        assert_ends(write, TL_ERR_STALE);
        assert_works(&us, peer);
        assert_child_not_notified();
        DO(&them, check_main_untouched);
        start_over();
    }
}

TEST(bytes_from_an_abandoned_link_do_not_land_after_newer_ones)
{
    connect_through_proxy(SHORT_STALL, POOL_SIZE);
    proxy_hold(EVERY_LANE, TO_TARGET, 100000);
    assert_ends(post_notifying(WRITE), TL_ERR_STALLED);
    refill_main(&us, NULL);
    assert_ok(run(main_transfer(WRITE, 0, POOL_SIZE)));
    proxy_release();
    assert_eventually(proxy_links() == 1 + STREAMS);
    assert_child_not_notified();
    assert_main_pools_are_equal();
}

TEST(a_cut_link_fails_the_transfer_and_the_next_one_reconnects)
{
    connect_through_proxy("", POOL_SIZE);
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        refill_main(&us, NULL);
        proxy_hold(EVERY_LANE, direction == READ ? TO_INITIATOR : TO_TARGET, POOL_SIZE / 2);
        tl_transfer *transfer = post_notifying(direction);
        assert_eventually(proxy_is_holding());
        proxy_cut();
        assert_fails(tl_transfer_wait(transfer, PATIENCE), TL_ERR_DISCONNECTED,
                     "tcp link was lost");
        assert_child_not_notified();
        assert_ends(transfer, TL_ERR_DISCONNECTED);
        assert_ok(run(transfer));
        assert_child_notified(&them, "us", "landed");
        assert_main_pools_are_equal();
        assert_eventually(proxy_links() == 1 + STREAMS);
    }
}

TEST(a_link_cut_while_idle_is_dialled_again)
{
    connect_through_proxy("", POOL_SIZE);
    proxy_cut();
    assert_eventually(peer_info(peer).state == TL_PEER_LOST);
    assert_works(&us, peer);
}

TEST(a_notification_whose_confirmation_is_lost_came_once)
{
    connect_through_proxy("", POOL_SIZE);
    proxy_hold(0, TO_INITIATOR, 0);
    tl_transfer *write = post_notifying(WRITE);
    assert_child_notified(&them, "us", "landed");
    proxy_cut();
    assert_fails(tl_transfer_wait(write, PATIENCE), TL_ERR_OUTCOME_UNKNOWN, "data has landed");
    assert_child_not_notified();
    assert_main_pools_are_equal();
}

TEST(a_slow_link_that_keeps_moving_is_not_a_stall)
{
    /* One request takes twice the stall timeout to trickle through. */
    enum { STEPS = 20, STEP = 32 * KIB };
    connect_through_proxy(SHORT_STALL, POOL_SIZE);
    tl_transfer *write = main_transfer(WRITE, 0, (uint64_t)(STEPS + 2) * STEP);
    proxy_hold(EVERY_LANE, TO_TARGET, 0);
    assert_ok(tl_transfer_post(write));
    for (int step = 0; step < STEPS; step++) {
        proxy_hold(EVERY_LANE, TO_TARGET, STEP);
        assert_status(tl_transfer_wait(write, 50 * MILLISECOND), TL_PENDING);
    }
    proxy_release();
    assert_ends(write, TL_OK);
}

/* As when a receiver closes as soon as it is notified, with some streams still unanswered. */
TEST(a_stream_that_is_no_longer_needed_may_fail_to_connect)
{
    if (strcmp(setup->name, "tls") == 0)
        skip_because("the scripted target speaks no TLS");
    open_pair("", "", MIB);
    struct contact target = contact_in(child_metadata(&them));
    DO(&them, close_node);
    int listener = raw_listen(&target);
    tl_transfer *write = post_notifying(WRITE);
    struct raw_link lanes[1 + STREAMS], *control = &lanes[0], *stream = &lanes[1];
    for (struct raw_link *lane = lanes; lane <= lanes + STREAMS; lane++) {
        *lane = raw_accept(listener);
        if (lane <= stream) {
            raw_welcome(lane, &target);
            raw_open_stream(lane, false);
        }
    }
    fd_close(&listener);
    for (uint64_t left = MIB, size; left; left -= size) {
        size = raw_receive_frame(stream).value;
        raw_receive(stream, us.spare.bytes, size);
        raw_send_header(stream, (struct frame){.type = FRAME_DONE});
    }
    assert_int_equal(raw_receive_frame(control).type, FRAME_NOTIFY);
    for (struct raw_link *lane = stream; lane <= lanes + STREAMS; lane++)
        raw_close(lane);
    assert_status(tl_transfer_wait(write, 30 * MILLISECOND), TL_PENDING);
    raw_send_header(control, (struct frame){FRAME_ACK, .value = 1});
    assert_ends(write, TL_OK);
    raw_close(control);
}

TEST(a_silent_address_leaves_time_for_the_next)
{
    /* A listener whose queue is full ignores whoever comes next. */
    struct sockaddr_in address = {AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    struct sockaddr *any = (struct sockaddr *)&address;
    socklen_t size = sizeof address;
    int silent = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    int filler = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    require(silent >= 0 && !bind(silent, any, size) && !listen(silent, 0));
    require(filler >= 0 && !getsockname(silent, any, &size) && !connect(filler, any, size));
    char option[64];
    snprintf(option, sizeof option, "advertise=127.0.0.1:%u,127.0.0.1", ntohs(address.sin_port));
    open_pair("stall_timeout=2s", option, POOL_SIZE);
    assert_works(&us, peer);
    assert_contains(peer_info(peer).explanation, "nothing answers there");
    close(filler);
    close(silent);
}

TEST(an_occupied_port_is_reported)
{
    char option[32], address[32];
    tl_agent *agent;
    open_us("tcp_port=0", 4 * KIB);
    uint16_t port = agent_port(us.agent);
    assert_int_not_equal(port, 0);
    snprintf(option, sizeof option, "tcp_port=%u", port);
    snprintf(address, sizeof address, "127.0.0.1:%u", port);
    assert_fails(agent_create("second", option, &agent), TL_ERR_SYSTEM, address);
    assert_contains(tl_last_error(), "in use");
    node_close(&us);
    open_us(option, 4 * KIB);
    assert_int_equal(agent_port(us.agent), port);
}

TEST(losing_one_stream_fails_nothing)
{
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        connect_through_proxy("", 20 * MIB);
        proxy_hold(1, direction == READ ? TO_INITIATOR : TO_TARGET, 0);
        tl_transfer *transfer = post_notifying(direction);
        /* The other streams may take all of it. */
        for (; !proxy_is_holding(); pause_for(MILLISECOND)) {
            if (tl_transfer_wait(transfer, 0) == TL_OK) {
                assert_child_notified(&them, "us", "landed");
                assert_ok(tl_transfer_post(transfer));
            }
        }
        proxy_cut_lane(1);
        assert_ends(transfer, TL_OK);
        assert_child_notified(&them, "us", "landed");
        assert_child_not_notified();
        assert_main_pools_are_equal();
        assert_contains(peer_info(peer).explanation, "a stream was lost");
        start_over();
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_peer_that_was_refused_works_later_without_being_added_again),
        CASE(a_write_ends_only_when_its_bytes_have_arrived),
        CASE(a_notification_waits_for_the_slowest_stream),
        CASE(a_delayed_write_does_not_land_in_revoked_memory),
        CASE(bytes_from_an_abandoned_link_do_not_land_after_newer_ones),
        CASE(a_cut_link_fails_the_transfer_and_the_next_one_reconnects),
        CASE(losing_one_stream_fails_nothing),
        CASE(a_link_cut_while_idle_is_dialled_again),
        CASE(a_notification_whose_confirmation_is_lost_came_once),
        CASE(a_slow_link_that_keeps_moving_is_not_a_stall),
        CASE(a_stream_that_is_no_longer_needed_may_fail_to_connect),
        CASE(a_silent_address_leaves_time_for_the_next),
        CASE(an_occupied_port_is_reported),
    };
    return RUN_SUITE(tests, argc > 1 ? NULL : "tcp_streams");
}
