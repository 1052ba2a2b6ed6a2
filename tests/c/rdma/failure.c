/* Two hosts with a link for TCP, and two for RDMA that are cut. The arguments are the library and
 * one case, since the libraries list the interfaces once. */
#include "rdma/observe.h"
#include "support/network.h"

#include <sched.h>

static const char *library;

/* The libraries list the interfaces once, from sysfs, and only those that are running. */
static void show_interfaces(struct child *child)
{
    run_in(child, "mount --make-rprivate / && mount -t sysfs sys /sys && for try in $(seq 200); do "
                  "grep -q up /sys/class/net/second/operstate && exit; sleep 0.05; done; false");
}

static void join(const char *others, const char *devices)
{
    enter_new_network();
    require(unshare(CLONE_NEWNS) == 0);
    child_spawn(&them, COMMAND("unshare", "--net", "--mount"));
    run_in(&them, "ip link set lo up");
    add_veth(&them, "front", "192.0.2.1/26", "192.0.2.2/26");
    add_veth(&them, "fabric", "192.0.2.65/26", "192.0.2.66/26");
    add_veth(&them, "second", "192.0.2.129/26", "192.0.2.130/26");
    show_interfaces(NULL);
    show_interfaces(&them);
    char options[200];
    snprintf(options, sizeof options,
             "transports=%s%s interfaces=front rdma_devices=%s streams=2 stall_timeout=4s log=warn",
             library, others, devices);
    need_rdma_library(options);
    struct config config = config_for("them", options, POOL_SIZE);
    child_open(&them, &config);
    open_us(options, POOL_SIZE);
    peer = add_peer(child_metadata(&them));
    capture_log();
}

static void assert_write_lands(const char *transport)
{
    refill_main(&us, NULL);
    uint8_t *expected = pool_pattern(&them.node.main);
    memcpy(expected + GUARD, us.main.bytes, POOL_SIZE);
    tl_transfer *write = main_transfer(WRITE, 0, POOL_SIZE);
    assert_ok(tl_transfer_set_notification(write, "landed", 6));
    assert_ok(tl_notify(peer, "first", 5, NULL));
    assert_ok(run(write));
    assert_string_equal(transfer_info(write).transport, transport);
    assert_child_notified(&them, "us", "first");
    assert_child_notified(&them, "us", "landed");
    assert_child_not_notified();
    assert_child_holds(&them, expected);
    free(expected);
}

static void assert_is_on_tcp(void)
{
    assert_uses("tcp", library);
    assert_string_equal(peer_info(peer).transport, "tcp");
    assert_contains(captured_log(), "data for 'them' goes over tcp instead of RDMA");
    assert_contains(captured_log(), "share a fabric");
    assert_int_equal(times_logged("towline warning: us"), 1);
    assert_int_equal(rdma_fallbacks(), 1);
}

TEST(after_a_cut_all_goes_on_over_tcp_with_one_warning)
{
    join(",tcp", "tcp:fabric");
    assert_write_lands(library);
    run_in(&them, "ip link set fabric down");
    assert_write_lands("tcp");
    assert_is_on_tcp();
}

TEST(nics_that_never_meet_lose_nothing_and_are_tried_again_later)
{
    join(",tcp", "tcp:fabric");
    run_in(&them, "ip route add blackhole 192.0.2.65/32");
    assert_write_lands("tcp");
    assert_is_on_tcp();
    run_in(&them, "ip route del blackhole 192.0.2.65/32");
    context_lock(&us.agent->context);
    us.agent->rdma.links->retry_at = 0;
    context_unlock(&us.agent->context);
    assert_ok(run(main_transfer(READ, 0, 100)));
    assert_write_lands(library);
}

TEST(without_tcp_data_fails_and_notifications_go_on)
{
    join("", "tcp:fabric");
    assert_write_lands(library);
    run_in(&them, "ip link set fabric down");
    assert_ok(tl_notify(peer, "kept", 4, NULL));
    assert_fails(run(main_transfer(READ, 0, POOL_SIZE)), TL_ERR_UNREACHABLE, "add tcp to");
    assert_child_notified(&them, "us", "kept");
    tl_transfer *reads[] = {main_transfer(READ, 0, 100), main_transfer(READ, 100, 100)};
    for (size_t i = 0; i < COUNT_OF(reads); i++)
        assert_ok(tl_transfer_post(reads[i]));
    for (size_t i = 0; i < COUNT_OF(reads); i++)
        assert_ends(reads[i], TL_ERR_UNREACHABLE);
}

TEST(another_nic_takes_over)
{
    join(",tcp", "tcp:fabric,tcp:second");
    assert_write_lands(library);
    run_in(&them, "ip link set fabric down");
    for (int round = 0; round < 3; round++)
        assert_write_lands(library);
    assert_int_equal(times_logged("towline warning: us"), 1);
    assert_contains(captured_log(), "over the other NICs");
}

TEST(a_frozen_peer_is_not_taken_for_a_failed_nic)
{
    join(",tcp", "tcp:fabric");
    assert_write_lands(library);
    child_freeze(&them);
    tl_transfer *notification;
    assert_ok(tl_notify(peer, "late", 4, &notification));
    assert_int_equal(tl_transfer_wait(keep_transfer(notification), 3 * SECOND / 2), TL_PENDING);
    child_thaw(&them);
    assert_ends(notification, TL_OK);
    assert_child_notified(&them, "us", "late");
    assert_write_lands(library);
    assert_int_equal(rdma_fallbacks(), 0);
}

int main(int argc, char **argv)
{
    serve_if_child(argc, argv);
    require(argc >= 2);
    library = argv[1];
    argv[1] = argv[0];
    argv++, argc--;
    const struct CMUnitTest tests[] = {
        CASE(after_a_cut_all_goes_on_over_tcp_with_one_warning),
        CASE(nics_that_never_meet_lose_nothing_and_are_tried_again_later),
        CASE(without_tcp_data_fails_and_notifications_go_on),
        CASE(another_nic_takes_over),
        CASE(a_frozen_peer_is_not_taken_for_a_failed_nic),
    };
    return RUN_SUITE(tests, "tcp");
}
