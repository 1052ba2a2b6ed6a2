/* Two hosts with a link for TCP, and one for RDMA that is cut. The argument is the library. */
#include "rdma/observe.h"
#include "support/network.h"

#include <sched.h>

static const char *library;

/* The libraries list the interfaces once, from sysfs, and only those that are running. */
static void show_interfaces(struct child *child)
{
    run_in(child, "mount --make-rprivate / && mount -t sysfs sys /sys && for try in $(seq 200); do "
                  "grep -q up /sys/class/net/fabric/operstate && exit; sleep 0.05; done; false");
}

static void join(void)
{
    enter_new_network();
    require(unshare(CLONE_NEWNS) == 0);
    child_spawn(&them, COMMAND("unshare", "--net", "--mount"));
    run_in(&them, "ip link set lo up");
    add_veth(&them, "front", "192.0.2.1/25", "192.0.2.2/25");
    add_veth(&them, "fabric", "192.0.2.129/25", "192.0.2.130/25");
    show_interfaces(NULL);
    show_interfaces(&them);
    char options[200];
    snprintf(options, sizeof options,
             "transports=%s,tcp interfaces=front rdma_devices=tcp:fabric stall_timeout=2s log=warn",
             library);
    need_rdma_library(options);
    struct config config = config_for("them", options, POOL_SIZE);
    child_open(&them, &config);
    open_us(options, POOL_SIZE);
    peer = add_peer(child_metadata(&them));
}

TEST(transfers_go_on_over_tcp_and_that_is_logged_and_counted)
{
    join();
    assert_uses(library, "");
    capture_log();
    uint8_t *expected = pool_pattern(&them.node.main);
    memcpy(expected + GUARD, us.main.bytes, POOL_SIZE);
    tl_transfer *write = main_transfer(WRITE, 0, POOL_SIZE);
    assert_ok(tl_transfer_set_notification(write, "landed", 6));
    run_in(&them, "ip link set fabric down");
    assert_ok(run(write));
    assert_string_equal(transfer_info(write).transport, "tcp");
    assert_child_notified(&them, "us", "landed");
    assert_child_not_notified();
    assert_child_holds(&them, expected);
    free(expected);
    assert_uses("tcp", library);
    assert_string_equal(peer_info(peer).transport, "tcp");
    assert_contains(captured_log(), "data for 'them' goes over tcp instead of RDMA");
    assert_int_equal(rdma_fallbacks(), 1);
}

int main(int argc, char **argv)
{
    serve_if_child(argc, argv);
    require(argc == 2);
    library = argv[--argc];
    const struct CMUnitTest tests[] = {
        CASE(transfers_go_on_over_tcp_and_that_is_logged_and_counted)};
    return RUN_SUITE(tests, "tcp");
}
