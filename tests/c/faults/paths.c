/* Two hosts with two links between them, each limited so that a transfer is caught in flight. */
#include "platform/address.h"
#include "support/leases.h"
#include "support/network.h"

#include <fcntl.h>
#include <unistd.h>

#define LARGE (24 * MIB)

static const char *const links[] = {"veth0", "veth1"};
static const char *const their_hosts[] = {"192.0.2.2", "192.0.2.130"};

static void join(bool in_one_subnet, const char *our_options, const char *their_options)
{
    enter_new_network();
    spawn_in_own_network(&them);
    int prefix = in_one_subnet ? 24 : 25;
    for (int link = 0; link < 2; link++) {
        char ours[32], theirs[32];
        snprintf(ours, sizeof ours, "192.0.2.%d/%d", 128 * link + 1, prefix);
        snprintf(theirs, sizeof theirs, "%s/%d", their_hosts[link], prefix);
        add_veth(&them, links[link], ours, theirs);
        if (!succeeds(COMMAND("tc", "qdisc", "add", "dev", links[link], "root", "tbf", "rate",
                              "400mbit", "burst", "128k", "latency", "20ms")))
            skip_because("this machine lacks tc(8), or its kernel the tbf discipline");
        run_in(&them, "tc qdisc add dev %s root tbf rate 400mbit burst 128k latency 20ms",
               links[link]);
    }
    /* As a host with two interfaces in one subnet has to, it answers by the link that asked. */
    if (in_one_subnet)
        run_in(&them, "ip route add 192.0.2.129 dev veth1");
    char options[128];
    snprintf(options, sizeof options, "interfaces=all %s", their_options);
    struct config config = config_for("them", options, LARGE);
    child_open(&them, &config);
    snprintf(options, sizeof options, "interfaces=all %s", our_options);
    open_us(options, LARGE);
    peer = add_peer(child_metadata(&them));
}

static bool uses(int link)
{
    char with_port[32];
    snprintf(with_port, sizeof with_port, "%s:", their_hosts[link]);
    return strstr(peer_info(peer).address, with_port);
}

/* Both ways together. */
static uint64_t bytes_on(int link)
{
    FILE *table = fopen("/proc/thread-self/net/dev", "r");
    require(table);
    uint64_t bytes = 0;
    for (char line[512], *rest; fgets(line, sizeof line, table);) {
        if (!strstr(line, links[link]))
            continue;
        rest = strchr(line, ':') + 1;
        for (int column = 0; column <= 8; column++)
            bytes += strtoull(rest, &rest, 10) * (column % 8 == 0);
    }
    fclose(table);
    return bytes;
}

/* The first transfer brings both paths up. */
static void warm_up(void)
{
    assert_eventually(run(main_transfer(READ, 0, 2 * MIB)) == TL_OK && uses(0) && uses(1));
}

static void check_on_notification(struct node *node, void *source)
{
    uint8_t *expected = pool_pattern(source);
    assert_notified(node->agent, "us", "landed");
    assert_same_bytes(node->main.bytes, expected + GUARD, LARGE);
    assert_guards_untouched(&node->main);
    free(expected);
}

static tl_transfer *post_fresh_bytes(enum direction direction)
{
    refill_main(&us, NULL);
    tl_transfer *transfer = main_transfer(direction, 0, LARGE);
    assert_ok(tl_transfer_set_notification(transfer, "landed", 6));
    assert_ok(tl_transfer_post(transfer));
    return transfer;
}

static void assert_arrives_whole_and_once(tl_transfer *transfer, enum direction direction)
{
    struct pool source = direction == READ ? them.node.main : us.main;
    if (direction == WRITE)
        CALL(&them, check_on_notification, &source);
    assert_ends(transfer, TL_OK);
    assert_int_equal(transfer_info(transfer).bytes_done, LARGE);
    if (direction == READ) {
        uint8_t *expected = pool_pattern(&source);
        assert_same_bytes(us.main.bytes, expected + GUARD, LARGE);
        assert_guards_untouched(&us.main);
        assert_child_notified(&them, "us", "landed");
        free(expected);
    }
    assert_child_not_notified();
}

TEST(one_transfer_spreads_over_both_links)
{
    for (int in_one_subnet = 0; in_one_subnet < 2; in_one_subnet++) {
        join(in_one_subnet, "", "");
        warm_up();
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            uint64_t before[] = {bytes_on(0), bytes_on(1)};
            assert_arrives_whole_and_once(post_fresh_bytes(direction), direction);
            for (int link = 0; link < 2; link++)
                require(bytes_on(link) - before[link] > LARGE / 8);
        }
        start_over();
    }
}

TEST(only_the_chosen_interfaces_are_used)
{
    for (int is_ours = 0; is_ours < 2; is_ours++) {
        join(false, is_ours ? "interfaces=veth1" : "", is_ours ? "" : "interfaces=veth1");
        assert_works(&us, peer);
        require(uses(1) && !uses(0) && bytes_on(0) < 4 * KIB);
        start_over();
    }
}

enum cut { OUR_END_GOES_DOWN, THEIR_END_GOES_DOWN, PACKETS_VANISH, SOCKETS_BREAK, CUTS };

static bool leads_over(int fd, int link)
{
    union ip_address address = {0};
    char text[ADDRESS_TEXT_SIZE];
    socklen_t size = sizeof address;
    if (getpeername(fd, &address.any, &size) || address.any.sa_family != AF_INET)
        return false;
    address_format(&address, size, text);
    *strrchr(text, ':') = '\0';
    return !strcmp(text, their_hosts[link]);
}

/* The agent answers the first break by giving its descriptors' numbers to new sockets, so all are
 * chosen before any breaks, and held as copies. */
static void break_sockets(int link)
{
    enum { FDS = 256 };
    int copies[FDS], count = 0;
    for (int fd = 0; fd < FDS; fd++) {
        if (leads_over(fd, link))
            copies[count++] = fcntl(fd, F_DUPFD_CLOEXEC, FDS);
    }
    require(count);
    while (count--) {
        shutdown(copies[count], SHUT_RDWR);
        close(copies[count]);
    }
}

static void cut(int link, enum cut how)
{
    if (how == SOCKETS_BREAK)
        break_sockets(link);
    else if (how == PACKETS_VANISH)
        run_in(NULL, "ip neighbour replace %s lladdr 02:00:00:00:00:01 dev %s", their_hosts[link],
               links[link]);
    else
        run_in(how == THEIR_END_GOES_DOWN ? &them : NULL, "ip link set %s down", links[link]);
}

TEST(a_transfer_survives_the_loss_of_either_link)
{
    for (int round = 0; round < 2 * CUTS; round += ROUNDS(1, 3)) {
        enum direction direction = round % 2;
        int lost = (round / 2 + round) % 2;
        join(false, "", "");
        warm_up();
        tl_transfer *transfer = post_fresh_bytes(direction);
        assert_eventually(transfer_info(transfer).bytes_done > 0);
        cut(lost, round / 2);
        assert_arrives_whole_and_once(transfer, direction);
        require(uses(!lost));
        assert_contains(peer_info(peer).explanation, lost ? "over veth1 was lost" : "over veth0");
        start_over();
    }
}

TEST(a_lease_holds_across_the_loss_of_a_link)
{
    enum { FINISHES, ONLY_USES, IS_REVOKED, ROUND_COUNT };
    for (int round = 0; round < ROUND_COUNT; round++) {
        join(false, "", "");
        warm_up();
        tl_run all = {0, LARGE, 0, 1}, some = {0, round == ONLY_USES ? 0 : LARGE, 0, 1};
        struct stub ticket = child_grant(&them, (struct terms){all, TL_LEASE_WRITE, TL_FOREVER, 1});
        refill_main(&us, NULL);
        tl_transfer *write =
            transfer_of(layout_of(self, us.main.id, some), redeem(peer, ticket, some));
        assert_ok(tl_transfer_set_notification(write, "landed", 6));
        /* The USE arrives, and its answer is lost. */
        if (round == ONLY_USES)
            run_in(&them, "ip neighbour replace 192.0.2.1 lladdr 02:00:00:00:00:01 dev veth0");
        assert_ok(tl_transfer_post(write));
        if (round != ONLY_USES) {
            assert_eventually(transfer_info(write).bytes_done > 0);
            cut(0, PACKETS_VANISH);
        }
        if (round == IS_REVOKED) {
            DO(&them, revoke_and_refill);
            assert_ends(write, TL_ERR_LEASE_ENDED);
            assert_works(&us, peer);
            DO(&them, check_main_untouched);
        } else if (round == FINISHES) {
            assert_arrives_whole_and_once(write, WRITE);
        } else {
            assert_ends(write, TL_OK);
        }
        assert_int_equal(child_lease_info(&them).uses, round != IS_REVOKED);
        start_over();
    }
}

TEST(a_link_that_comes_back_is_used_again)
{
    join(false, "", "");
    warm_up();
    cut(0, OUR_END_GOES_DOWN);
    assert_works(&us, peer);
    require(!uses(0));
    run_in(NULL, "ip link set veth0 up");
    warm_up();
    cut(1, THEIR_END_GOES_DOWN);
    assert_works(&us, peer);
}

#define NOTES 3000

static void take_in_order(struct node *node, void *argument)
{
    (void)argument;
    for (uint32_t number = 0; number < NOTES; number++) {
        tl_notification *taken;
        size_t count;
        assert_ok(tl_notification_take(node->agent, PATIENCE, &taken, 1, &count));
        assert_same_bytes(taken->message, &number, sizeof number);
        tl_notification_release(taken);
    }
}

TEST(notifications_cross_a_loss_once_and_in_order)
{
    static uint32_t message[2000];
    for (enum cut how = PACKETS_VANISH; how <= SOCKETS_BREAK; how++) {
        join(false, "", how == SOCKETS_BREAK ? "notification_backlog=100" : "");
        warm_up();
        child_begin(&them, take_in_order, NULL, 0);
        tl_transfer *handles[NOTES] = {0};
        for (uint32_t number = 0; number < NOTES; number++) {
            *message = number;
            assert_ok(
                tl_notify(peer, message, sizeof message, number % 2 ? &handles[number] : NULL));
            keep_transfer(handles[number]);
        }
        assert_ends(handles[101], TL_OK);
        cut(0, how);
        child_finish(&them, NULL, 0);
        for (size_t number = 1; number < NOTES; number += 2)
            assert_ends(handles[number], TL_OK);
        assert_child_not_notified();
        assert_contains(peer_info(peer).explanation, "veth0 was lost");
        assert_int_equal(agent_info(us.agent).notifications_unconfirmed, 0);
        start_over();
    }
}

TEST(a_dead_peer_is_not_taken_for_a_lost_link)
{
    join(false, "", "");
    warm_up();
    tl_transfer *transfer = endless_transfer(READ);
    post_until_moving(transfer);
    child_begin(&them, close_node, NULL, 0);
    assert_fails(tl_transfer_wait(transfer, PATIENCE), TL_ERR_DISCONNECTED, "'them'");
    child_finish(&them, NULL, 0);
}

TEST(a_frozen_peer_is_not_taken_for_a_lost_link)
{
    join(false, "", "");
    warm_up();
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        child_freeze(&them);
        tl_transfer *transfer = post_fresh_bytes(direction);
        assert_status(tl_transfer_wait(transfer, SECOND), TL_PENDING);
        child_thaw(&them);
        assert_arrives_whole_and_once(transfer, direction);
    }
    require(!strstr(peer_info(peer).explanation, "was lost"));
}

TEST(losing_both_links_fails_the_transfer)
{
    join(false, "stall_timeout=2s", "");
    warm_up();
    tl_transfer *transfer = endless_transfer(WRITE);
    post_until_moving(transfer);
    for (int link = 0; link < 2; link++)
        cut(link, PACKETS_VANISH);
    tl_status status = tl_transfer_wait(transfer, PATIENCE);
    require(status == TL_ERR_DISCONNECTED || status == TL_ERR_STALLED);
    run_in(NULL, "ip neighbour flush all nud permanent");
    assert_works(&us, peer);
}

/* A bucket that is smaller than a packet never passes it. */
static void drop_large_packets(struct child *sender, int link)
{
    run_in(sender, "tc qdisc replace dev %s root tbf rate 400mbit burst 1000 latency 20ms",
           links[link]);
}

TEST(a_link_that_drops_only_large_packets_is_a_lost_link)
{
    for (int round = 0; round < 4; round += ROUNDS(1, 3)) {
        enum direction direction = round % 2;
        int lost = round / 2;
        join(false, "", "");
        warm_up();
        drop_large_packets(direction == READ ? &them : NULL, lost);
        for (int again = 0; again < 3; again++)
            assert_arrives_whole_and_once(post_fresh_bytes(direction), direction);
        require(uses(!lost) && !uses(lost));
        start_over();
    }
}

TEST(a_small_transfer_leaves_a_first_link_that_drops_large_packets)
{
    join(false, "", "");
    assert_ok(run(main_transfer(READ, 0, 8)));
    int first = uses(1);
    drop_large_packets(&them, first);
    assert_ok(run(main_transfer(READ, 0, 8 * KIB)));
    require(uses(!first));
}

TEST(either_link_stands_in_after_both_were_cut_for_a_moment)
{
    for (int lost = 0; lost < 2; lost++) {
        join(false, "stall_timeout=5s", "");
        warm_up();
        for (int link = 0; link < 2; link++)
            cut(link, PACKETS_VANISH);
        tl_transfer *transfer = post_fresh_bytes(WRITE);
        assert_eventually(!uses(0) || !uses(1));
        run_in(NULL, "ip neighbour flush all nud permanent");
        assert_arrives_whole_and_once(transfer, WRITE);
        drop_large_packets(NULL, lost);
        assert_arrives_whole_and_once(post_fresh_bytes(WRITE), WRITE);
        start_over();
    }
}

TEST(a_small_transfer_finds_that_a_lost_link_has_come_back)
{
    join(false, "", "");
    warm_up();
    cut(1, PACKETS_VANISH);
    assert_arrives_whole_and_once(post_fresh_bytes(WRITE), WRITE);
    require(!uses(1));
    cut(0, PACKETS_VANISH);
    tl_transfer *small = main_transfer(WRITE, 0, 8);
    assert_ok(tl_transfer_post(small));
    assert_status(tl_transfer_wait(small, SECOND), TL_PENDING);
    run_in(NULL, "ip neighbour flush dev %s nud permanent", links[1]);
    assert_ends(small, TL_OK);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(one_transfer_spreads_over_both_links),
        CASE(only_the_chosen_interfaces_are_used),
        CASE(a_transfer_survives_the_loss_of_either_link),
        CASE(a_lease_holds_across_the_loss_of_a_link),
        CASE(a_link_that_comes_back_is_used_again),
        CASE(a_link_that_drops_only_large_packets_is_a_lost_link),
        CASE(a_small_transfer_leaves_a_first_link_that_drops_large_packets),
        CASE(either_link_stands_in_after_both_were_cut_for_a_moment),
        CASE(a_small_transfer_finds_that_a_lost_link_has_come_back),
        CASE(notifications_cross_a_loss_once_and_in_order),
        CASE(a_dead_peer_is_not_taken_for_a_lost_link),
        CASE(a_frozen_peer_is_not_taken_for_a_lost_link),
        CASE(losing_both_links_fails_the_transfer),
    };
    return RUN_SUITE(tests, argc > 1 ? NULL : "tcp");
}
