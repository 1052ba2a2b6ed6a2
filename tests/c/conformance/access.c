/* The memory's owner decides every access, and deregistering is final. */
#include "support/fixture.h"
#include "support/forge.h"

static const char soft_roce_hangs[] =
    "Soft-RoCE may never end a read whose key is revoked, and UCX waits for that";
static const uint64_t small_and_large[] = {8, POOL_SIZE};

static void unmap_main(struct node *node, void *argument)
{
    (void)argument;
    pool_unmap(&node->main);
}

static void deregister_and_refill(struct node *node, void *argument)
{
    deregister_main(node, argument);
    refill_main(node, argument);
}

static void deregister_and_unmap(struct node *node, void *argument)
{
    deregister_main(node, argument);
    unmap_main(node, argument);
}

/* A frozen peer cannot give back GPU memory that it has mapped, so that stays allocated. Refilling
 * it must still never reach a transfer that succeeds. */
static void deregister_beside_a_frozen_peer(bool unmaps)
{
    tl_status status = tl_deregister(us.agent, us.main.id);
    if (status == TL_ERR_BUSY && setup->maps && IS_ON_GPU(setup->ours))
        unmaps = false;
    else
        assert_ok(status);
    (unmaps ? unmap_main : refill_main)(&us, NULL);
}

TEST(stale_metadata_is_refused_by_the_owner)
{
    skip_on(UCX_ON_TCP, "UCX checks no key over TCP");
    connect_pair();
    assert_ok(run(main_transfer(READ, 0, POOL_SIZE)));
    refill_main(&us, NULL);
    DO(&them, deregister_and_refill);
    for (int unmapped = 0; unmapped < 2; unmapped++) {
        for (size_t i = 0; i < COUNT_OF(small_and_large); i++) {
            for (enum direction direction = READ; direction <= WRITE; direction++) {
                tl_transfer *transfer = main_transfer(direction, 0, small_and_large[i]);
                assert_ok(tl_transfer_set_notification(transfer, "landed", 6));
                assert_fails(run(transfer), TL_ERR_STALE, "region 'main'");
                assert_contains(tl_last_error(), "'them'");
            }
        }
        assert_works(&us, peer);
        if (!unmapped)
            DO(&them, check_main_untouched);
        DO(&them, unmap_main);
    }
    assert_pool_untouched(&us.main);
    assert_child_not_notified();
}

TEST(the_target_deregisters_in_mid_transfer)
{
    skip_on(UCX_ON_VERBS, soft_roce_hangs);
    skip_on(ON_TCP, "a software provider finishes an operation whose key has been revoked");
    for (int unmaps = 0; unmaps < 2; unmaps++) {
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            connect_pair();
            tl_transfer *transfer = endless_transfer(direction);
            post_until_moving(transfer);
            DO(&them, unmaps ? deregister_and_unmap : deregister_and_refill);
            assert_ends(transfer, TL_ERR_STALE);
            assert_works(&us, peer);
            if (!unmaps)
                DO(&them, check_main_untouched);
            start_over();
        }
    }
}

/* Deregistering returns even if the target is frozen. */
static void initiator_deregisters(enum direction direction, bool freezes, bool unmaps)
{
    connect_pair();
    tl_transfer *transfer = endless_transfer(direction);
    post_until_moving(transfer);
    if (freezes) {
        child_freeze(&them);
        deregister_beside_a_frozen_peer(unmaps);
    } else {
        deregister_and_refill(&us, NULL);
    }
    child_thaw(&them);
    assert_ends(transfer, TL_ERR_STALE);
    assert_works(&us, peer);
    assert_status(run(transfer), TL_ERR_STALE);
    if (!unmaps)
        assert_pool_untouched(&us.main);
    DO(&them, check_guards);
    start_over();
}

TEST(the_initiator_deregisters_in_mid_transfer)
{
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        initiator_deregisters(direction, false, false);
        initiator_deregisters(direction, true, false);
        initiator_deregisters(direction, true, true);
    }
}

struct errand {
    struct blob metadata;
    enum direction direction;
};

static tl_peer *errand_peer;
static tl_transfer *errand_transfer;

static void start_errand(struct node *node, void *argument)
{
    const struct errand *errand = argument;
    assert_ok(
        tl_peer_add(node->agent, errand->metadata.bytes, errand->metadata.size, &errand_peer));
    pool_allow_races(&node->main);
    tl_run endless = {0, node->main.size, 0, 1000000};
    tl_layout *near = layout_of(tl_agent_self(node->agent), node->main.id, endless),
              *far = layout_of(errand_peer, region_named(errand_peer, "main"), endless);
    errand_transfer = directed(errand->direction, near, far);
    post_until_moving(errand_transfer);
}

static void check_errand_is_refused(struct node *node, void *argument)
{
    (void)argument;
    assert_ends(errand_transfer, TL_ERR_STALE);
    assert_works(node, errand_peer);
    tl_peer_release(errand_peer);
    start_over();
}

TEST(the_target_deregisters_while_the_initiator_is_frozen)
{
    skip_on(UCX_ON_VERBS, soft_roce_hangs);
    skip_on(ON_TCP, "a software provider finishes an operation whose key has been revoked");
    for (int unmaps = 0; unmaps < 2; unmaps++) {
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            open_pair("", "", POOL_SIZE);
            pool_allow_races(&us.main);
            struct errand errand = {agent_metadata(us.agent), direction};
            CALL(&them, start_errand, &errand);
            child_freeze(&them);
            deregister_beside_a_frozen_peer(unmaps);
            child_thaw(&them);
            DO(&them, check_errand_is_refused);
            if (!unmaps)
                assert_pool_untouched(&us.main);
            start_over();
        }
    }
}

/* The source is refilled while the write waits for a frozen target. It may succeed only if it had
 * taken its bytes by then. */
TEST(a_write_never_succeeds_with_bytes_read_after_deregistering)
{
    static const uint64_t sizes[] = {8, 100000, POOL_SIZE};
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        connect_pair();
        uint8_t *expected = pool_pattern(&them.node.main);
        memcpy(expected + GUARD, us.main.bytes, sizes[i]);
        tl_transfer *write = main_transfer(WRITE, 0, sizes[i]);
        child_freeze(&them);
        assert_ok(tl_transfer_post(write));
        deregister_beside_a_frozen_peer(false);
        child_thaw(&them);
        if (tl_transfer_wait(write, PATIENCE) == TL_OK)
            assert_child_holds(&them, expected);
        else
            assert_ends(write, TL_ERR_STALE);
        free(expected);
        start_over();
    }
}

static void revoke_after_a_pause(struct node *node, void *pause)
{
    pause_for(*(int64_t *)pause);
    deregister_and_refill(node, NULL);
    assert_ok(
        pool_register(node->agent, &node->main, 0, node->main.size, 0, "main", &node->main.id));
}

TEST(a_read_never_succeeds_with_bytes_read_after_deregistering)
{
    skip_on(UCX_ON_VERBS, soft_roce_hangs);
    skip_on(ON_TCP, "a software provider finishes an operation whose key has been revoked");
    connect_pair();
    for (int round = 0; round < ROUNDS(30, 8); round++) {
        add_peer(child_metadata(&them));
        uint8_t *expected = pool_pattern(&them.node.main);
        tl_transfer *read = main_transfer(READ, 0, POOL_SIZE);
        int64_t pause = (int64_t)random_below(2 * MILLISECOND);
        child_begin(&them, revoke_after_a_pause, &pause, sizeof pause);
        while (run(read) == TL_OK)
            assert_same_bytes(us.main.bytes, expected + GUARD, POOL_SIZE);
        assert_ends(read, TL_ERR_STALE);
        child_finish(&them, &pause, sizeof pause);
        free(expected);
    }
}

static tl_region_info their_main(void)
{
    const struct pool *pool = &them.node.main;
    return (tl_region_info){pool->id, pool->address, pool->size, pool_reported_flags(pool)};
}

static void load_in_place_of_the_truth(struct blob metadata)
{
    assert_ok(tl_peer_remove(peer));
    peer = add_peer(metadata);
}

static void assert_refusals_changed_nothing(void)
{
    load_in_place_of_the_truth(child_metadata(&them));
    assert_works(&us, peer);
    assert_child_not_notified();
    DO(&them, check_main_untouched);
    assert_pool_untouched(&us.main);
}

TEST(a_wrong_token_is_refused)
{
    connect_pair();
    struct blob truth = child_metadata(&them);
    struct identity identity = contact_in(truth).identity;
    const uint8_t *halves[] = {identity.client_token, identity.server_token};
    for (size_t i = 0; i < COUNT_OF(halves); i++) {
        struct blob forged = forge_field(truth, halves[i], TOKEN_SIZE);
        tl_peer *refused;
        assert_fails(tl_peer_add(us.agent, forged.bytes, forged.size, &refused), TL_ERR_DENIED,
                     "wrong token");
        load_in_place_of_the_truth(forged);
        for (enum direction direction = READ; direction <= WRITE; direction++)
            assert_fails(run(main_transfer(direction, 0, 100)), TL_ERR_DENIED, "wrong token");
        tl_transfer *note;
        assert_ok(tl_notify(peer, "forged", 6, &note));
        assert_ends(keep_transfer(note), TL_ERR_DENIED);
        assert_refusals_changed_nothing();
    }
}

TEST(a_wrong_region_key_is_refused)
{
    connect_pair();
    uint64_t key = htole64(them.node.main.id);
    load_in_place_of_the_truth(forge_field(child_metadata(&them), &key, sizeof key));
    tl_run some = {0, 100000, 0, 1};
    for (enum direction direction = READ; direction <= WRITE; direction++)
        assert_status(run(directed(direction, layout_of(self, us.main.id, some),
                                   layout_of(peer, region_named(peer, "main"), some))),
                      TL_ERR_STALE);
    assert_refusals_changed_nothing();
}

TEST(forged_bounds_are_refused)
{
    static const tl_run outside[] = {
        {0, 8, 0, 1},
        {GUARD - 1, 2, 0, 1},
        {GUARD - 1, 100000, 0, 1},
        {GUARD + POOL_SIZE, 1, 0, 1},
        {GUARD + POOL_SIZE - 99999, 100000, 0, 1},
    };
    connect_pair();
    tl_region_info wider = their_main();
    wider.address -= GUARD;
    wider.size += 2 * GUARD;
    load_in_place_of_the_truth(forge_region(child_metadata(&them), wider));
    for (size_t i = 0; i < COUNT_OF(outside); i++) {
        tl_layout *ours = layout_of(self, us.main.id, (tl_run){0, outside[i].size, 0, 1});
        for (enum direction direction = READ; direction <= WRITE; direction++)
            assert_fails(run(directed(direction, ours, layout_of(peer, wider.id, outside[i]))),
                         TL_ERR_RANGE, "outside region 'main'");
    }
    assert_refusals_changed_nothing();
}

static void make_main_read_only(struct node *node, void *argument)
{
    deregister_main(node, argument);
    assert_ok(pool_register(node->agent, &node->main, 0, node->main.size, TL_REGION_READ_ONLY,
                            "main", &node->main.id));
}

TEST(a_forged_right_to_write_is_refused)
{
    connect_pair();
    DO(&them, make_main_read_only);
    load_in_place_of_the_truth(forge_region(child_metadata(&them), their_main()));
    for (size_t i = 0; i < COUNT_OF(small_and_large); i++) {
        tl_transfer *write = main_transfer(WRITE, 0, small_and_large[i]);
        assert_ok(tl_transfer_set_notification(write, "landed", 6));
        assert_fails(run(write), TL_ERR_DENIED, "region 'main' is read-only");
    }
    assert_refusals_changed_nothing();
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(stale_metadata_is_refused_by_the_owner),
        CASE(the_target_deregisters_in_mid_transfer),
        CASE(the_initiator_deregisters_in_mid_transfer),
        CASE(the_target_deregisters_while_the_initiator_is_frozen),
        CASE(a_write_never_succeeds_with_bytes_read_after_deregistering),
        CASE(a_read_never_succeeds_with_bytes_read_after_deregistering),
        CASE(a_wrong_token_is_refused),
        CASE(a_wrong_region_key_is_refused),
        CASE(forged_bounds_are_refused),
        CASE(a_forged_right_to_write_is_refused),
    };
    return RUN_SUITE(tests, NULL);
}
