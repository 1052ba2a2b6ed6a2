/* A lease opens its blocks and no others, and its end is final. */
#include "support/leases.h"
#include "support/forge.h"
#include "wire/ticket.h"

#define ALL ((tl_run){0, POOL_SIZE, 0, 1})
#define ENDLESS ((tl_run){0, POOL_SIZE, 0, 1000000})

static tl_transfer *under(struct stub ticket, enum direction direction, tl_run run)
{
    return directed(direction, layout_of(self, us.main.id, run), redeem(peer, ticket, run));
}

static void assert_lease_is(tl_lease_info info, tl_lease_state state, uint64_t uses)
{
    assert_int_equal(info.state, state);
    assert_int_equal(info.uses, uses);
}

TEST(leased_blocks_are_read_and_written_end_to_end)
{
    static const tl_run cases[] = {
        {5, 8, 0, 1}, {1, 61, 100, 3000}, {64, 4 * KIB, 8 * KIB, 300}, {3, MIB + 1, MIB + 7, 2}};
    connect_pair();
    for (size_t round = 0; round < 2 * COUNT_OF(cases); round++) {
        const tl_run *blocks = &cases[round % COUNT_OF(cases)];
        if (round == COUNT_OF(cases))
            DO(&them, make_main_lease_only);
        struct terms terms = whole_pool();
        terms.blocks = *blocks;
        struct stub ticket = child_grant(&them, terms);
        tl_run dense = {0, blocks->size * blocks->count, 0, 1};
        DO(&them, refill_main);
        uint8_t *theirs = pool_pattern(&them.node.main);
        tl_transfer *read = under(ticket, READ, dense);
        assert_ok(run(read));
        for (uint64_t i = 0; i < blocks->count; i++)
            assert_same_bytes(us.main.bytes + i * blocks->size,
                              theirs + GUARD + blocks->start + i * blocks->stride, blocks->size);
        bool may_use_nic = round < COUNT_OF(cases) && dense.size > 64 * KIB;
        assert_string_equal(transfer_info(read).transport, setup->transport);
        require(may_use_nic || !transfer_info(read).bytes_direct);
        assert_lease_is(child_lease_info(&them), TL_LEASE_LIVE, 1);

        refill_main(&us, NULL);
        tl_transfer *write = under(ticket, WRITE, dense);
        assert_ok(tl_transfer_set_notification(write, "landed", 6));
        assert_ok(run(write));
        assert_string_equal(transfer_info(write).transport, setup->transport);
        assert_int_equal(transfer_info(write).bytes_direct, 0);
        assert_child_notified(&them, "us", "landed");
        assert_lease_is(child_lease_info(&them), TL_LEASE_LIVE, 2);
        for (uint64_t i = 0; i < blocks->count; i++)
            memcpy(theirs + GUARD + blocks->start + i * blocks->stride,
                   us.main.bytes + i * blocks->size, blocks->size);
        assert_child_holds(&them, theirs);
        free(theirs);
        if (dense.size > 16 * KIB) {
            assert_int_equal(transfer_info(read).bytes_mapped, setup->maps ? dense.size : 0);
            assert_int_equal(transfer_info(write).bytes_mapped, setup->maps ? dense.size : 0);
        }
    }
}

static void release_there(struct node *node, void *argument)
{
    (void)node;
    (void)argument;
    release_lease();
}

static void expire_and_refill(struct node *node, void *argument)
{
    assert_ok(tl_lease_renew(lease, MILLISECOND));
    assert_ok(tl_lease_wait(lease, PATIENCE));
    assert_int_equal(lease_info(lease).state, TL_LEASE_EXPIRED);
    refill_main(node, argument);
}

static void assert_all_are_refused(struct stub ticket, tl_status status, const char *words)
{
    static const uint64_t sizes[] = {0, 8, POOL_SIZE};
    refill_main(&us, NULL);
    DO(&them, refill_main);
    for (size_t i = status == TL_ERR_STALE; i < COUNT_OF(sizes); i++) {
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            tl_transfer *transfer = under(ticket, direction, (tl_run){0, sizes[i], 0, 1});
            assert_ok(tl_transfer_set_notification(transfer, "landed", 6));
            assert_fails(run(transfer), status, words);
        }
    }
    assert_works(&us, peer);
    assert_child_not_notified();
    DO(&them, check_main_untouched);
    assert_pool_untouched(&us.main);
}

TEST(a_late_transfer_changes_nothing_and_says_why)
{
    connect_pair();
    struct stub ticket = child_grant(&them, whole_pool());
    assert_ok(run(under(ticket, READ, ALL)));
    DO(&them, revoke_and_refill);
    assert_all_are_refused(ticket, TL_ERR_LEASE_ENDED, "was revoked");
    assert_lease_is(child_lease_info(&them), TL_LEASE_REVOKED, 1);
    DO(&them, release_there);
    assert_all_are_refused(ticket, TL_ERR_LEASE_ENDED, "was revoked");

    ticket = child_grant(&them, whole_pool());
    DO(&them, expire_and_refill);
    assert_all_are_refused(ticket, TL_ERR_LEASE_ENDED, "has expired");

    ticket = child_grant(&them, whole_pool());
    DO(&them, deregister_main);
    assert_all_are_refused(ticket, TL_ERR_STALE, "leased memory was deregistered");
}

TEST(a_lease_ends_with_its_last_use)
{
    connect_pair();
    struct terms terms = whole_pool();
    terms.uses = 3;
    struct stub ticket = child_grant(&them, terms);
    tl_transfer *read = under(ticket, READ, ALL);
    assert_ok(run(read));
    assert_ok(run(read));
    assert_lease_is(child_lease_info(&them), TL_LEASE_LIVE, 2);
    assert_ok(run(under(ticket, READ, (tl_run){0})));
    assert_lease_is(child_lease_info(&them), TL_LEASE_USED, 3);
    assert_all_are_refused(ticket, TL_ERR_LEASE_ENDED, "was used up");
}

static void close_once_used(struct node *node, void *argument)
{
    assert_ok(tl_lease_wait(lease, PATIENCE));
    release_lease();
    close_node(node, argument);
}

TEST(the_owner_may_close_as_soon_as_the_lease_is_used)
{
    for (int round = 0; round < AGENT_ROUNDS(12, 4); round++) {
        connect_pair();
        struct terms terms = whole_pool();
        terms.uses = 1;
        tl_transfer *transfer = under(child_grant(&them, terms), round % 2 ? WRITE : READ, ALL);
        child_begin(&them, close_once_used, NULL, 0);
        assert_ok(run(transfer));
        child_finish(&them, NULL, 0);
        start_over();
    }
}

TEST(the_owner_ends_a_lease_in_mid_transfer)
{
    for (int expires = 0; expires < 2; expires++) {
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            connect_pair();
            endless_transfer(direction);
            tl_transfer *transfer = under(child_grant(&them, whole_pool()), direction, ENDLESS);
            post_until_moving(transfer);
            DO(&them, expires ? expire_and_refill : revoke_and_refill);
            assert_ends(transfer, TL_ERR_LEASE_ENDED);
            assert_works(&us, peer);
            DO(&them, check_main_untouched);
            assert_int_equal(child_lease_info(&them).uses, 0);
            start_over();
        }
    }
}

struct errand {
    struct blob metadata;
    struct stub ticket;
    enum direction direction;
    tl_run run;
    struct pool source;
};

static tl_peer *errand_peer;
static tl_transfer *errand_transfer;

static void prepare_errand(struct node *node, void *argument)
{
    const struct errand *errand = argument;
    assert_ok(
        tl_peer_add(node->agent, errand->metadata.bytes, errand->metadata.size, &errand_peer));
    pool_allow_races(&node->main);
    errand_transfer = directed(errand->direction,
                               layout_of(tl_agent_self(node->agent), node->main.id, errand->run),
                               redeem(errand_peer, errand->ticket, errand->run));
    tl_peer_release(errand_peer); /* the layout keeps it */
}

static void start_errand(struct node *node, void *argument)
{
    prepare_errand(node, argument);
    post_until_moving(errand_transfer);
}

static void check_errand_is_refused(struct node *node, void *argument)
{
    (void)argument;
    assert_ends(errand_transfer, TL_ERR_LEASE_ENDED);
    assert_works(node, errand_peer);
}

TEST(a_lease_ends_while_its_holder_is_frozen)
{
    for (int expires = 0; expires < 2; expires++) {
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            open_pair("", "", POOL_SIZE);
            pool_allow_races(&us.main);
            struct errand errand = {agent_metadata(us.agent), grant(&us, whole_pool()), direction,
                                    ENDLESS};
            CALL(&them, start_errand, &errand);
            child_freeze(&them);
            (expires ? expire_and_refill : revoke_and_refill)(&us, NULL);
            child_thaw(&them);
            DO(&them, check_errand_is_refused);
            assert_pool_untouched(&us.main);
            start_over();
        }
    }
}

/* Gives the number of reads that succeeded, in place of the run's count. */
static void read_until_refused(struct node *node, void *argument)
{
    struct errand *errand = argument;
    uint8_t *expected = pool_pattern(&errand->source);
    for (errand->run.count = 0; run(errand_transfer) == TL_OK; errand->run.count++)
        assert_same_bytes(node->main.bytes, expected + GUARD, errand->run.size);
    assert_ends(errand_transfer, TL_ERR_LEASE_ENDED);
    free(expected);
}

/* A holder that copies from a mapping may be stopped after the owner has served every request. */
TEST(a_read_never_succeeds_with_bytes_read_after_the_end)
{
    open_pair("", "", POOL_SIZE);
    for (int round = 0; round < ROUNDS(30, 6); round++) {
        struct errand errand = {agent_metadata(us.agent),
                                grant(&us, whole_pool()),
                                READ,
                                {0, POOL_SIZE / 2, 0, 1},
                                us.main};
        CALL(&them, prepare_errand, &errand);
        child_begin(&them, read_until_refused, &errand, sizeof errand);
        assert_eventually(lease_info(lease).uses > 0);
        pause_for((int64_t)random_below(MILLISECOND));
        child_freeze(&them);
        revoke_and_refill(&us, NULL);
        uint64_t uses = lease_info(lease).uses;
        child_thaw(&them);
        child_finish(&them, &errand, sizeof errand);
        assert_int_equal(errand.run.count, uses);
    }
}

static void register_twin(struct node *node, void *argument)
{
    (void)argument;
    tl_region_id twin;
    assert_ok(pool_register(node->agent, &node->main, 0, POOL_SIZE - 1, 0, "twin", &twin));
}

/* A NIC reads through whichever region the holder knows at the lease's addresses. */
TEST(another_region_at_the_same_address_does_not_stand_in)
{
    connect_pair();
    DO(&them, register_twin);
    add_peer(child_metadata(&them));
    struct stub ticket =
        child_grant(&them, (struct terms){{0, MIB, 0, 1}, TL_LEASE_READ, TL_FOREVER});
    pool_allow_races(&us.main);
    tl_transfer *read = under(ticket, READ, (tl_run){0, MIB, 0, 1000000});
    post_until_moving(read);
    DO(&them, deregister_main);
    assert_ends(read, TL_ERR_STALE);
    assert_status(run(under(ticket, READ, (tl_run){0, MIB, 0, 1})), TL_ERR_STALE);
}

static void register_main_again(struct node *node, void *argument)
{
    deregister_main(node, argument);
    assert_ok(pool_register(node->agent, &node->main, 0, POOL_SIZE, 0, "main", &node->main.id));
}

static void describe_spare(struct node *node, void *metadata)
{
    *(struct blob *)metadata = agent_partial_metadata(node->agent, node->spare.id);
}

TEST(a_holder_needs_no_current_metadata_for_the_memory)
{
    connect_pair();
    DO(&them, register_main_again);
    struct stub ticket = child_grant(&them, whole_pool());
    uint8_t *expected = pool_pattern(&them.node.main);
    for (int knows_any = 1; knows_any >= 0; knows_any--) {
        refill_main(&us, NULL);
        assert_ok(run(under(ticket, READ, ALL)));
        assert_same_bytes(us.main.bytes, expected + GUARD, POOL_SIZE);
        struct blob partial = {0};
        CALL(&them, describe_spare, &partial);
        assert_ok(tl_peer_remove(peer));
        peer = add_peer(partial);
    }
    free(expected);
}

TEST(an_owner_that_was_frozen_past_the_expiry_serves_nothing)
{
    connect_pair();
    struct terms terms = whole_pool();
    terms.duration = 100 * MILLISECOND;
    struct stub ticket = child_grant(&them, terms);
    int64_t expires_at = child_lease_info(&them).expires_at;
    child_freeze(&them);
    tl_transfer *write = under(ticket, WRITE, (tl_run){0, 8, 0, 1});
    assert_ok(tl_transfer_post(write));
    assert_eventually(clock_now() > expires_at);
    child_thaw(&them);
    assert_fails(tl_transfer_wait(write, PATIENCE), TL_ERR_LEASE_ENDED, "has expired");
    DO(&them, check_main_untouched);
}

/* As a dishonest holder could. */
static struct stub forged(struct stub honest, uint32_t rights, uint64_t bytes, uint64_t grain)
{
    struct ticket ticket;
    assert_ok(ticket_decode(honest.bytes, sizeof honest.bytes, &ticket));
    ticket.rights = rights;
    ticket.bytes = bytes;
    ticket.grain = grain;
    ticket_encode(honest.bytes, &ticket);
    return honest;
}

TEST(a_forged_ticket_gains_no_right_and_no_byte)
{
    const uint32_t both = TL_LEASE_READ | TL_LEASE_WRITE;
    connect_pair();
    refill_main(&us, NULL);
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        uint32_t right = direction == READ ? TL_LEASE_READ : TL_LEASE_WRITE;
        struct terms terms = {{100, 10, 20, 10000}, both & ~right, TL_FOREVER};
        struct stub ticket = forged(child_grant(&them, terms), both, 100000, 10);
        assert_fails(run(under(ticket, direction, (tl_run){0, 8, 0, 1})), TL_ERR_DENIED, "allow");
        terms.rights = right;
        ticket = forged(child_grant(&them, terms), both, POOL_SIZE, POOL_SIZE);
        static const tl_run strays[] = {{100000, 1, 0, 1}, {99999, 2, 0, 1}, {0, 100000, 0, 1}};
        for (size_t i = 0; i < COUNT_OF(strays); i++)
            assert_fails(run(under(ticket, direction, strays[i])), TL_ERR_RANGE, "its lease");
    }
    assert_works(&us, peer);
    DO(&them, check_main_untouched);
    assert_pool_untouched(&us.main);
}

TEST(a_lease_only_region_is_hidden_and_refuses_its_key)
{
    connect_pair();
    struct blob before = child_metadata(&them);
    uint64_t old_key = htole64(them.node.main.id);
    DO(&them, make_main_lease_only);
    add_peer(child_metadata(&them));
    tl_region_info info;
    assert_status(tl_region_find(peer, "main", &info, sizeof info), TL_ERR_NOT_FOUND);
    assert_ok(tl_peer_remove(peer));
    uint64_t new_key = htole64(them.node.main.id);
    memcpy(memmem(before.bytes, before.size, &old_key, sizeof old_key), &new_key, sizeof new_key);
    forge_checksum(&before);
    peer = add_peer(before);
    for (uint64_t size = 8; size <= POOL_SIZE; size += POOL_SIZE - 8) {
        for (enum direction direction = READ; direction <= WRITE; direction++)
            assert_status(run(main_transfer(direction, 0, size)), TL_ERR_DENIED);
    }
    DO(&them, check_main_untouched);
    assert_pool_untouched(&us.main);
}

TEST(an_agent_uses_its_own_lease_only_memory_and_its_own_leases)
{
    connect_pair();
    make_main_lease_only(&us, NULL);
    tl_layout *main = layout_of(self, us.main.id, ALL), *spare = layout_of(self, us.spare.id, ALL);
    tl_layout *leased = redeem(self, grant(&us, whole_pool()), ALL);
    tl_layout *theirs = layout_of(peer, them.node.main.id, ALL);
    tl_layout *hops[][2] = {{main, spare}, {spare, leased}, {leased, spare}, {theirs, main}};
    for (size_t i = 0; i < 3; i++) {
        pool_fill(i == 1 ? &us.spare : &us.main, random_next());
        assert_ok(run(transfer_of(hops[i][0], hops[i][1])));
        assert_same_bytes(us.spare.bytes, us.main.bytes, POOL_SIZE);
    }
    assert_ok(run(transfer_of(hops[3][0], hops[3][1])));
    assert_lease_is(lease_info(lease), TL_LEASE_LIVE, 2);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(leased_blocks_are_read_and_written_end_to_end),
        CASE(a_late_transfer_changes_nothing_and_says_why),
        CASE(a_lease_ends_with_its_last_use),
        CASE(the_owner_may_close_as_soon_as_the_lease_is_used),
        CASE(the_owner_ends_a_lease_in_mid_transfer),
        CASE(a_lease_ends_while_its_holder_is_frozen),
        CASE(a_read_never_succeeds_with_bytes_read_after_the_end),
        CASE(another_region_at_the_same_address_does_not_stand_in),
        CASE(a_holder_needs_no_current_metadata_for_the_memory),
        CASE(an_owner_that_was_frozen_past_the_expiry_serves_nothing),
        CASE(a_forged_ticket_gains_no_right_and_no_byte),
        CASE(a_lease_only_region_is_hidden_and_refuses_its_key),
        CASE(an_agent_uses_its_own_lease_only_memory_and_its_own_leases),
    };
    return RUN_SUITE(tests, NULL);
}
