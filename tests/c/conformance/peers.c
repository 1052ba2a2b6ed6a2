/* Peers that come and go, freeze, die and restart. */
#include "support/fixture.h"
#include "support/forge.h"

#include <pthread.h>
#include <signal.h>

#define SMALL_POOL (64 * KIB)

#ifdef THREAD_SANITIZED
#define KILLS 30 /* processes start slowly */
#else
#define KILLS 125
#endif

TEST(a_target_serves_an_initiator_that_it_never_added)
{
    connect_pair();
    assert_int_equal(child_info(&them).peers, 0);
    assert_int_equal(agent_info(us.agent).peers, 1);
}

TEST(removing_a_peer_lets_live_transfers_finish)
{
    connect_pair();
    struct blob metadata = child_metadata(&them);
    uint8_t *expected = pool_pattern(&them.node.main);
    for (int round = 0; round < ROUNDS(20, 5); round++) {
        refill_main(&us, NULL);
        tl_transfer *read = main_transfer(READ, 0, POOL_SIZE);
        assert_ok(tl_transfer_set_notification(read, "taken", 5));
        assert_ok(tl_transfer_post(read));
        tl_peer *removed = peer;
        assert_ok(tl_peer_remove(removed));
        assert_ok(tl_peer_remove(removed));
        if (round % 2)
            peer = add_peer(metadata);
        assert_ends(read, TL_OK);
        assert_same_bytes(us.main.bytes, expected + GUARD, POOL_SIZE);
        assert_child_notified(&them, "us", "taken");
        assert_fails(tl_transfer_post(read), TL_ERR_NOT_FOUND, "'them' was removed");
        assert_int_equal(peer_info(removed).state, TL_PEER_REMOVED);
        peer = add_peer(metadata);
    }
    free(expected);
}

TEST(one_peer_comes_and_goes_while_another_is_busy)
{
    connect_pair();
    open_child(&bystander, "bystander", "", SMALL_POOL);
    struct blob metadata = child_metadata(&bystander);
    tl_transfer *busy = endless_transfer(WRITE);
    post_until_moving(busy);
    for (int round = 0; round < ROUNDS(20, 5); round++) {
        tl_peer *other = add_peer(metadata);
        assert_works(&us, other);
        assert_ok(tl_peer_remove(other));
    }
    child_kill(&bystander);
    uint64_t done = transfer_info(busy).bytes_done;
    assert_eventually(transfer_info(busy).bytes_done > done);
    assert_status(tl_transfer_wait(busy, 0), TL_PENDING);
}

TEST(a_frozen_peer_stalls_alone_and_works_again_when_thawed)
{
    skip_on(ON_VERBS, "a NIC serves a frozen process");
    open_pair(SHORT_STALL, "", POOL_SIZE);
    open_child(&bystander, "bystander", "", POOL_SIZE);
    tl_peer *other = add_peer(child_metadata(&bystander));
    assert_works(&us, peer);
    tl_transfer *write = endless_transfer(WRITE);
    tl_transfer *read = keep_transfer(
        transfer_between(peer, them.node.spare.id, 0, self, us.spare.id, POOL_SIZE - 8, 8));
    assert_ok(tl_transfer_set_notification(write, "landed", 6));
    post_until_moving(write);
    child_freeze(&them);
    assert_ok(tl_transfer_post(read));
    assert_works(&us, other);
    assert_fails(tl_transfer_wait(write, PATIENCE), TL_ERR_STALLED, "no progress");
    assert_contains(tl_last_error(), "'them'");
    assert_ends(read, TL_ERR_STALLED);
    assert_int_equal(peer_info(peer).state, TL_PEER_LOST);
    assert_works(&us, other);

    /* This post dials, and the frozen process's kernel accepts the connection. */
    assert_fails(run(read), TL_ERR_STALLED, "did not answer");

    child_thaw(&them);
    assert_eventually(run(read) == TL_OK); /* it has a backlog to work through first */
    refill_main(&us, NULL);
    uint8_t *expected = pool_pattern(&them.node.main);
    memcpy(expected + GUARD, us.main.bytes, POOL_SIZE);
    assert_ok(run(main_transfer(WRITE, 0, POOL_SIZE)));
    assert_child_not_notified();
    assert_child_holds(&them, expected);
    free(expected);
}

TEST(a_peer_that_dies_or_closes_fails_live_transfers_at_once)
{
    for (int dies = 0; dies < 2; dies++) {
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            connect_pair();
            tl_transfer *transfer = endless_transfer(direction);
            post_until_moving(transfer);
            if (dies)
                child_kill(&them);
            else
                DO(&them, close_node);
            /* PATIENCE is shorter than the stall timeout. An owner that closes also recalls what it
             * has lent, which may be noticed first. */
            tl_status status = tl_transfer_wait(transfer, PATIENCE);
            if (dies || !setup->maps || status != TL_ERR_STALE)
                assert_fails(status, TL_ERR_DISCONNECTED, "'them'");
            assert_eventually(peer_info(peer).state == TL_PEER_LOST);
            assert_fails(run(transfer), TL_ERR_UNREACHABLE, "refused");
            assert_guards_untouched(&us.main);
            start_over();
        }
    }
}

static void *kill_after_a_pause(void *pause)
{
    pause_for(*(int64_t *)pause);
    kill(them.pid, SIGKILL);
    return NULL;
}

/* Loads metadata, dials and reads until the peer is dead. Whatever succeeds must be right. */
static tl_status read_until_it_fails(struct blob metadata, const uint8_t *expected)
{
    tl_peer *doomed;
    assert_ok(tl_peer_add(us.agent, metadata.bytes, metadata.size, &doomed));
    tl_transfer *read =
        transfer_between(doomed, region_named(doomed, "main"), 0, self, us.main.id, 0, SMALL_POOL);
    assert_ok(tl_transfer_set_notification(read, "taken", 5));
    tl_status status;
    while ((status = run(read)) == TL_OK) {
        assert_same_bytes(us.main.bytes, expected, SMALL_POOL);
        memset(us.main.bytes, 0, SMALL_POOL);
    }
    tl_transfer_release(read);
    tl_peer_release(doomed);
    return status;
}

TEST(a_peer_killed_at_any_moment_gives_only_errors)
{
    open_us("", SMALL_POOL);
    for (int round = 0; round < LONG_ROUNDS(500, STARTS_SLOWLY ? KILLS / 5 : KILLS); round++) {
        open_child(&them, "them", "", SMALL_POOL);
        struct blob metadata = child_metadata(&them);
        uint8_t *expected = pool_pattern(&them.node.main);
        /* From before the metadata is loaded to well after the link is up. */
        int64_t pause = (int64_t)random_below((uint64_t)MICROSECOND << random_below(13));
        pthread_t killer;
        require(pthread_create(&killer, NULL, kill_after_a_pause, &pause) == 0);
        tl_status status = read_until_it_fails(metadata, expected + GUARD);
        pthread_join(killer, NULL);
        if (status != TL_ERR_UNREACHABLE && status != TL_ERR_OUTCOME_UNKNOWN)
            assert_status(status, TL_ERR_DISCONNECTED);
        child_kill(&them);
        free(expected);
    }
    assert_int_equal(agent_info(us.agent).live_transfers, 0);
    assert_guards_untouched(&us.main);
}

TEST(a_peer_that_restarts_on_its_port_works_and_old_handles_are_stale)
{
    open_pair("", "", SMALL_POOL);
    char same_port[32];
    snprintf(same_port, sizeof same_port, "tcp_port=%u", child_port(&them));
    for (int round = 0; round < LONG_ROUNDS(100, AGENT_ROUNDS(100, 15)); round++) {
        assert_works(&us, peer);
        tl_peer *old_peer = peer;
        tl_transfer *old_write = main_transfer(WRITE, 0, SMALL_POOL);
        if (round % 10)
            child_kill(&them);
        else
            require(child_end(&them));
        open_child(&them, "them", same_port, SMALL_POOL);
        if (round % 2) {
            assert_eventually(peer_info(peer).state == TL_PEER_LOST);
            assert_fails(run(old_write), TL_ERR_STALE, "current metadata");
        }
        peer = add_peer(child_metadata(&them));
        assert_fails(tl_transfer_post(old_write), TL_ERR_STALE, "'them' has restarted");
        assert_status(tl_notify(old_peer, "x", 1, NULL), TL_ERR_STALE);
        assert_int_equal(peer_info(old_peer).state, TL_PEER_REMOVED);
        DO(&them, check_main_untouched);
    }
    assert_int_equal(agent_info(us.agent).peers, 1);
}

TEST(a_new_incarnation_fails_transfers_to_the_frozen_old_one)
{
    connect_pair();
    tl_transfer *read = endless_transfer(READ);
    post_until_moving(read);
    child_freeze(&them);
    open_child(&bystander, "them", "", POOL_SIZE);
    tl_peer *successor = add_peer(child_metadata(&bystander));
    assert_fails(tl_transfer_wait(read, PATIENCE), TL_ERR_STALE, "restarted");
    refill_main(&us, NULL);
    child_thaw(&them);
    assert_works(&us, successor);
    assert_pool_untouched(&us.main);
}

/* As if its host's clock were far out. */
static struct blob with_start_time(struct blob metadata, int64_t time)
{
    uint64_t started_at = htole64((uint64_t)contact_in(metadata).started_at);
    uint8_t *field = memmem(metadata.bytes, metadata.size, &started_at, sizeof started_at);
    require(field);
    memcpy(field, &(uint64_t){htole64((uint64_t)time)}, sizeof started_at);
    forge_checksum(&metadata);
    return metadata;
}

TEST(a_dead_incarnation_neither_displaces_nor_locks_out_a_live_one_whatever_the_clocks_say)
{
    open_child(&them, "them", "", SMALL_POOL);
    struct blob dead = child_metadata(&them);
    child_kill(&them);
    open_child(&them, "them", "", SMALL_POOL);
    open_us("", SMALL_POOL);
    for (int round = 0; round < 4; round++) {
        struct blob late = with_start_time(dead, round % 2 ? INT64_MAX : 1);
        tl_peer *refused, *usurper = round / 2 ? add_peer(late) : NULL;
        peer = add_peer(child_metadata(&them));
        if (usurper)
            assert_int_equal(peer_info(usurper).state, TL_PEER_REMOVED);
        assert_fails(tl_peer_add(us.agent, late.bytes, late.size, &refused), TL_ERR_STALE,
                     "'them'");
        assert_works(&us, peer);
        assert_int_equal(agent_info(us.agent).peers, 1);
        assert_ok(tl_peer_remove(peer));
    }
}

TEST(an_older_incarnation_gets_its_name_back_once_the_newer_has_died)
{
    connect_pair();
    struct blob older = child_metadata(&them);
    open_child(&bystander, "them", "", SMALL_POOL);
    tl_peer *newer = add_peer(child_metadata(&bystander)), *refused;
    assert_fails(tl_peer_add(us.agent, older.bytes, older.size, &refused), TL_ERR_STALE,
                 "before 'them' restarted");
    assert_works(&us, newer);
    child_kill(&bystander);
    assert_works(&us, add_peer(older));
}

TEST(a_later_incarnation_that_is_silent_does_not_displace_one_that_answers)
{
    struct child silent;
    open_child(&silent, "them", "", SMALL_POOL);
    struct blob late = with_start_time(child_metadata(&silent), INT64_MAX);
    child_freeze(&silent);
    open_pair("stall_timeout=1", "", SMALL_POOL);
    assert_works(&us, peer);
    tl_peer *refused;
    assert_fails(tl_peer_add(us.agent, late.bytes, late.size, &refused), TL_ERR_STALE,
                 "still answers");
    assert_works(&us, peer);
    child_kill(&silent);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_target_serves_an_initiator_that_it_never_added),
        CASE(removing_a_peer_lets_live_transfers_finish),
        CASE(one_peer_comes_and_goes_while_another_is_busy),
        CASE(a_frozen_peer_stalls_alone_and_works_again_when_thawed),
        CASE(a_peer_that_dies_or_closes_fails_live_transfers_at_once),
        CASE(a_peer_killed_at_any_moment_gives_only_errors),
        CASE(a_peer_that_restarts_on_its_port_works_and_old_handles_are_stale),
        CASE(a_new_incarnation_fails_transfers_to_the_frozen_old_one),
        CASE(a_dead_incarnation_neither_displaces_nor_locks_out_a_live_one_whatever_the_clocks_say),
        CASE(an_older_incarnation_gets_its_name_back_once_the_newer_has_died),
        CASE(a_later_incarnation_that_is_silent_does_not_displace_one_that_answers),
    };
    return RUN_SUITE(tests, NULL);
}
