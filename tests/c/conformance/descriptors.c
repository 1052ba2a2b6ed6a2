/* Running out of descriptors, at either end, makes work wait or go slower, and it recovers. */
#include "support/leases.h"
#include "support/usage.h"

#include <sys/resource.h>
#include <unistd.h>

#define LIMIT 100
#define CROWD (2 * LIMIT)

static int hogs[LIMIT], hog_count;
static struct rlimit usual;

static void lower_limit(struct node *node, void *argument)
{
    (void)node, (void)argument;
    getrlimit(RLIMIT_NOFILE, &usual);
    require(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){LIMIT, usual.rlim_max}));
}

/* Takes all descriptors but that many. */
static void exhaust(struct node *node, void *spare)
{
    lower_limit(node, NULL);
    while ((hogs[hog_count] = dup(STDERR_FILENO)) >= 0)
        hog_count++;
    for (int i = 0; i < *(int *)spare; i++)
        close(hogs[--hog_count]);
}

static void relieve(struct node *node, void *argument)
{
    (void)node, (void)argument;
    while (hog_count)
        close(hogs[--hog_count]);
    setrlimit(RLIMIT_NOFILE, &usual);
}

static void at_one_end(bool is_ours, child_fn *function, int argument)
{
    if (is_ours)
        function(&us, &argument);
    else
        CALL(&them, function, &argument);
}

TEST(a_link_that_is_up_carries_everything_without_another_descriptor)
{
    for (int round = 0; round < 4; round++) {
        bool is_ours = round % 2;
        open_pair("", "", POOL_SIZE);
        assert_ok(run(main_transfer(READ, 0, 8)));
        /* With one to spare, a stream gets its socket and not its ring. */
        at_one_end(is_ours, exhaust, round / 2);
        tl_transfer *small = main_transfer(READ, 0, 8);
        assert_ok(tl_transfer_post(small));
        assert_works(&us, peer);
        assert_ends(small, TL_OK);
        at_one_end(is_ours, relieve, 0);
        for (enum direction direction = READ; direction <= WRITE && setup->maps; direction++) {
            tl_transfer *large = main_transfer(direction, 0, POOL_SIZE);
            assert_eventually(run(large) == TL_OK &&
                              transfer_info(large).bytes_mapped == POOL_SIZE);
        }
        assert_works(&us, peer);
        start_over();
    }
}

TEST(a_first_transfer_waits_for_a_descriptor)
{
    for (int round = 0; round < 4; round++) {
        bool is_ours = round % 2;
        open_pair("", "", 4 * KIB);
        at_one_end(is_ours, exhaust, round / 2);
        tl_transfer *read = main_transfer(READ, 0, 8);
        assert_ok(tl_transfer_post(read));
        tl_status status = tl_transfer_wait(read, 60 * MILLISECOND);
        at_one_end(is_ours, relieve, 0);
        require(status == TL_PENDING || (round / 2 && !status));
        assert_ends(read, TL_OK);
        assert_string_equal(transfer_info(read).transport, setup->transport);
        start_over();
    }
}

TEST(a_shortage_that_lasts_is_named_and_spares_what_needs_no_link)
{
    open_pair(SHORT_STALL, "", MIB);
    pool_allow_races(&us.main);
    tl_run endless = {0, MIB, 0, 10000000};
    tl_transfer *copy =
        transfer_of(layout_of(self, us.spare.id, endless), layout_of(self, us.main.id, endless));
    struct stub ticket = grant(&us, (struct terms){{0, 8, 0, 1}, TL_LEASE_READ, TL_FOREVER});
    tl_transfer *over_own_link = transfer_of(redeem(self, ticket, (tl_run){0, 8, 0, 1}),
                                             layout_of(self, us.spare.id, (tl_run){0, 8, 0, 1}));
    at_one_end(true, exhaust, 0);
    assert_ok(tl_transfer_post(copy));
    tl_status status = run(over_own_link);
    assert_ok(tl_notify(self, "saved", 5, NULL));
    assert_notified(us.agent, "us", "saved");
    at_one_end(true, relieve, 0);
    require(status < 0);
    assert_fails(tl_transfer_wait(over_own_link, 0), TL_ERR_SYSTEM, "Too many open files");
    assert_status(tl_transfer_wait(copy, 0), TL_PENDING);
}

TEST(more_peers_than_descriptors_take_turns)
{
    if (STARTS_SLOWLY)
        skip_because("so many agents take too long to start");
    static tl_agent *crowd[CROWD];
    static tl_transfer *notes[CROWD];
    struct rlimit ours;
    getrlimit(RLIMIT_NOFILE, &ours);
    ours.rlim_cur = ours.rlim_max;
    if (ours.rlim_max < (rlim_t)20 * CROWD || setrlimit(RLIMIT_NOFILE, &ours))
        skip_because("this process may not open enough files");
    open_child(&them, "them", "", 4 * KIB);
    struct blob metadata = child_metadata(&them);
    struct usage baseline = usage_of(&them);
    /* Either its links alone would pass the limit, or its program holds most descriptors. */
    if (setup->maps)
        at_one_end(false, exhaust, LIMIT / 3);
    else
        DO(&them, lower_limit);
    for (int i = 0; i < CROWD; i++) {
        tl_peer *target;
        assert_ok(agent_create("member", setup->options, &crowd[i]));
        assert_ok(tl_peer_add(crowd[i], metadata.bytes, metadata.size, &target));
        assert_ok(tl_notify(target, "here", 4, &notes[i]));
        tl_peer_release(target);
    }
    for (int round = 0; round < 2; round++) {
        for (int i = 0; i < CROWD; i++) {
            assert_ends(notes[i], TL_OK);
            if (!round)
                assert_ok(tl_transfer_post(notes[i]));
        }
    }
    DO(&them, relieve);
    assert_int_equal(child_info(&them).notifications_waiting, 2 * CROWD);
    for (int i = 0; i < CROWD; i++) {
        tl_transfer_release(notes[i]);
        tl_agent_release(crowd[i]);
    }
    assert_back_at(&them, baseline);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_link_that_is_up_carries_everything_without_another_descriptor),
        CASE(a_first_transfer_waits_for_a_descriptor),
        CASE(a_shortage_that_lasts_is_named_and_spares_what_needs_no_link),
        CASE(more_peers_than_descriptors_take_turns),
    };
    return RUN_SUITE(tests, NULL);
}
