/* Registering memory, and telling peers about it. */
#include "support/fixture.h"

struct registration {
    uint64_t offset, size; /* in the main pool */
    uint32_t flags;
    char name[16];
    tl_region_id id;
    struct blob partial;
};

static void register_part(struct node *node, void *argument)
{
    struct registration *part = argument;
    assert_ok(pool_register(node->agent, &node->main, part->offset, part->size, part->flags,
                            part->name, &part->id));
    part->partial = agent_partial_metadata(node->agent, part->id);
}

static struct registration they_register(const char *name, uint64_t offset, uint64_t size,
                                         uint32_t flags)
{
    struct registration part = {offset, size, flags};
    snprintf(part.name, sizeof part.name, "%s", name);
    CALL(&them, register_part, &part);
    return part;
}

static void deregister_by_id(struct node *node, void *id)
{
    assert_ok(tl_deregister(node->agent, *(tl_region_id *)id));
    assert_status(tl_deregister(node->agent, *(tl_region_id *)id), TL_ERR_NOT_FOUND);
}

static tl_transfer *read_of(const struct registration *part)
{
    return keep_transfer(transfer_between(peer, part->id, 0, self, us.main.id, 0, part->size));
}

static void assert_readable(const struct registration *part)
{
    pool_fill(&us.main, random_next());
    assert_ok(run(read_of(part)));
    uint8_t *theirs = pool_pattern(&them.node.main);
    assert_same_bytes(us.main.bytes, theirs + GUARD + part->offset, part->size);
    free(theirs);
}

static bool knows(const char *name)
{
    tl_region_info info;
    return tl_region_find(peer, name, &info, sizeof info) == TL_OK;
}

TEST(overlapping_equal_and_empty_regions_end_in_any_order)
{
    enum { COUNT = 5 };
    skip_on(UCX_ON_TCP, "UCX checks no key over TCP");
    open_pair("", "", 128 * KIB);
    for (int round = 0; round < 6; round++) {
        struct registration parts[COUNT] = {
            they_register("", 1, 50000, 0),     they_register("", 1, 50000, 0),
            they_register("", 30001, 70000, 0), they_register("", 40000, 3, TL_REGION_READ_ONLY),
            they_register("", 40000, 0, 0),
        };
        add_peer(child_metadata(&them));
        uint32_t order[COUNT];
        random_order(order, COUNT);
        for (size_t gone = 0; gone < COUNT; gone++) {
            for (size_t i = gone; i < COUNT; i++)
                assert_readable(&parts[order[i]]);
            struct registration *part = &parts[order[gone]];
            CALL(&them, deregister_by_id, &part->id);
            if (part->size)
                assert_status(run(read_of(part)), TL_ERR_STALE);
        }
        assert_int_equal(child_info(&them).regions, 2);
    }
}

TEST(one_transfer_spans_many_regions)
{
    /* More regions than a link can have on loan at once. */
    enum { COUNT = 700, SIZE = 2001 };
    open_pair("", "", POOL_SIZE);
    assert_ok(tl_deregister(us.agent, us.main.id));
    for (size_t i = 0; i < COUNT; i++)
        assert_ok(pool_register(us.agent, &us.main, i * SIZE, SIZE, 0, NULL, &us.main.id));
    tl_layout *ours = layout_of(self, TL_BY_ADDRESS, (tl_run){us.main.address, SIZE, SIZE, COUNT});
    tl_layout *theirs =
        layout_of(peer, TL_BY_ADDRESS, (tl_run){them.node.main.address, SIZE, SIZE, COUNT});
    uint8_t *expected = pool_pattern(&them.node.main);
    memcpy(expected + GUARD, us.main.bytes, (size_t)COUNT * SIZE);
    for (int round = 0; round < 4; round++) {
        assert_ok(run(transfer_of(ours, theirs)));
        assert_child_holds(&them, expected);
    }
    pool_fill(&us.main, random_next());
    assert_ok(run(transfer_of(theirs, ours)));
    assert_same_bytes(us.main.bytes, expected + GUARD, (size_t)COUNT * SIZE);
    free(expected);
}

TEST(a_read_only_region_can_be_read_and_not_written)
{
    open_pair("", "", POOL_SIZE);
    struct registration weights = they_register("weights", 9, MIB, TL_REGION_READ_ONLY);
    add_peer(weights.partial);
    assert_readable(&weights);
    tl_run all = {0, MIB, 0, 1};
    tl_transfer *refused;
    assert_fails(tl_transfer_create(layout_of(self, us.main.id, all),
                                    layout_of(peer, weights.id, all), &refused),
                 TL_ERR_DENIED, "read-only");
    tl_region_info info;
    assert_ok(tl_region_find(peer, "weights", &info, sizeof info));
    assert_int_equal(info.flags, TL_REGION_READ_ONLY | pool_reported_flags(&them.node.main));
    assert_int_equal(info.address, them.node.main.address + 9);
    assert_int_equal(info.size, MIB);
}

TEST(a_refresh_keeps_the_link_and_unrelated_handles)
{
    connect_pair();
    struct registration old = they_register("old", 0, 100000, 0);
    assert_ptr_equal(add_peer(child_metadata(&them)), peer);
    tl_transfer *read_old = read_of(&old), *unrelated = endless_transfer(READ);
    post_until_moving(unrelated);

    CALL(&them, deregister_by_id, &old.id);
    struct registration fresh = they_register("fresh", 5, 100000, 0);
    assert_ptr_equal(add_peer(child_metadata(&them)), peer);
    require(knows("fresh") && !knows("old"));
    assert_int_equal(peer_info(peer).state, TL_PEER_CONNECTED);
    assert_status(tl_transfer_wait(unrelated, 0), TL_PENDING);
    tl_transfer_cancel(unrelated);
    assert_readable(&fresh);
    assert_status(run(read_old), TL_ERR_STALE);
}

TEST(partial_metadata_shows_only_its_regions_and_adds_up)
{
    open_child(&them, "them", "", 128 * KIB);
    open_us("", 128 * KIB);
    struct registration first = they_register("first", 0, 30000, 0),
                        second = they_register("second", 50000, 30000, 0);
    peer = add_peer(first.partial);
    require(knows("first") && !knows("second") && !knows("main"));
    assert_readable(&first);
    assert_ptr_equal(add_peer(second.partial), peer);
    assert_readable(&first);
    assert_readable(&second);
    tl_region_info infos[1];
    size_t count;
    assert_ok(tl_region_list(peer, infos, sizeof *infos, COUNT_OF(infos), &count));
    assert_int_equal(count, 2);
}

TEST(metadata_in_any_order_gives_the_newest_view)
{
    enum { COUNT = 5 };
    struct blob history[COUNT];
    open_pair("", "", 128 * KIB);
    struct registration gone = they_register("gone", 0, 10, 0),
                        old = they_register("renewed", 0, 20000, 0);
    history[0] = child_metadata(&them);
    history[1] = gone.partial;
    CALL(&them, deregister_by_id, &gone.id);
    history[2] = child_metadata(&them);
    CALL(&them, deregister_by_id, &old.id);
    struct registration renewed = they_register("renewed", 777, 30000, 0),
                        late = they_register("late", 1, 1, 0);
    history[3] = renewed.partial;
    history[4] = late.partial;
    for (int round = 0; round < 100; round++) {
        assert_ok(tl_peer_remove(peer));
        uint32_t order[COUNT];
        random_order(order, COUNT);
        for (size_t i = 0; i < COUNT; i++)
            peer = add_peer(history[order[i]]);
        require(knows("main") && knows("late") && !knows("gone"));
        assert_int_equal(region_named(peer, "renewed"), renewed.id);
    }
    assert_readable(&renewed);
}

TEST(a_larger_region_at_a_reused_address_is_a_new_region)
{
    open_pair("", "", POOL_SIZE);
    struct registration small = they_register("buffer", 0, 4 * KIB, 0);
    add_peer(small.partial);
    assert_readable(&small);
    tl_transfer *through_old_key = read_of(&small);
    CALL(&them, deregister_by_id, &small.id);
    struct registration large = they_register("buffer", 0, MIB, 0);
    add_peer(large.partial);
    assert_readable(&large);
    assert_status(run(through_old_key), TL_ERR_STALE);
    tl_run by_address = {them.node.main.address, 4 * KIB, 0, 1};
    assert_ok(run(transfer_of(layout_of(peer, TL_BY_ADDRESS, by_address),
                              layout_of(self, us.main.id, (tl_run){0, 4 * KIB, 0, 1}))));
}

TEST(an_address_is_served_while_any_region_that_covered_it_lives)
{
    enum { OFFSET = 4096, SIZE = 40000 };
    for (int round = 0; round < 4; round++) {
        bool parts_go = round % 2, refreshes = round / 2;
        open_pair("", "", MIB);
        struct registration theirs = {OFFSET, SIZE}, ours = theirs;
        CALL(&them, register_part, &theirs);
        register_part(&us, &ours);
        add_peer(child_metadata(&them));
        tl_layout *near =
            layout_of(self, TL_BY_ADDRESS, (tl_run){us.main.address + OFFSET, SIZE, 0, 1});
        tl_run there = {them.node.main.address + OFFSET, SIZE, 0, 1};
        tl_layout *far = layout_of(peer, TL_BY_ADDRESS, there);
        CALL(&them, deregister_by_id, parts_go ? &theirs.id : &them.node.main.id);
        deregister_by_id(&us, parts_go ? &ours.id : &us.main.id);
        if (refreshes)
            add_peer(child_metadata(&them));
        assert_ok(run(transfer_of(far, near)));
        uint8_t *expected = pool_pattern(&them.node.main);
        assert_same_bytes(us.main.bytes + OFFSET, expected + GUARD + OFFSET, SIZE);
        free(expected);
        assert_ok(run(transfer_of(near, layout_of(peer, TL_BY_ADDRESS, there))));

        /* Memory that is registered afterwards may hold anything. */
        CALL(&them, deregister_by_id, parts_go ? &them.node.main.id : &theirs.id);
        CALL(&them, register_part, &theirs);
        add_peer(child_metadata(&them));
        if (!setup->is_direct || setup->rdma != UCX_ON_TCP) /* which does not check keys */
            assert_status(run(transfer_of(far, near)), TL_ERR_STALE);
        start_over();
    }
}

static void renew_part(struct node *node, void *argument)
{
    struct registration *part = argument;
    deregister_by_id(node, &part->id);
    part->offset = random_below(2) * random_below(1000);
    register_part(node, part);
}

TEST(regions_that_came_in_partial_metadata_are_forgotten_once_they_have_gone)
{
    open_pair("", "", 4 * KIB);
    struct registration parts[3] = {{0, 100}, {0, 100}, {0, 100}};
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        CALL(&them, register_part, &parts[i]);
    /* Each region that stays leaves a gap behind it, and these are more than metadata holds. */
    for (int round = 0; round < 2000; round++) {
        struct registration *part = &parts[random_below(COUNT_OF(parts))];
        struct registration staying = {0, 100};
        if (round % 25 == 0 && round < 1000)
            CALL(&them, register_part, &staying);
        CALL(&them, renew_part, part);
        add_peer(part->partial);
        size_t count;
        assert_ok(tl_region_list(peer, NULL, 0, 0, &count));
        require(count < 30);
    }
    for (size_t i = 0; i < COUNT_OF(parts); i++)
        layout_of(peer, parts[i].id, (tl_run){0, 100, 0, 1});
    assert_works(&us, peer);
}

TEST(blocks_are_served_by_several_regions_when_the_one_that_held_them_all_has_gone)
{
    enum { HALF = 64 * KIB, BLOCK = 8 * KIB, START = HALF - 2 * BLOCK, SIZE = 4 * BLOCK };
    open_pair("", "", 2 * HALF);
    struct registration parts[] = {{0, HALF}, {HALF, HALF}, {START, SIZE}}, theirs;
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        theirs = parts[i];
        CALL(&them, register_part, &theirs);
        register_part(&us, &parts[i]);
    }
    add_peer(child_metadata(&them));
    tl_layout *near =
        layout_of(self, TL_BY_ADDRESS, (tl_run){us.main.address + START, BLOCK, BLOCK, 4});
    tl_layout *far =
        layout_of(peer, TL_BY_ADDRESS, (tl_run){them.node.main.address + START, BLOCK, BLOCK, 4});
    CALL(&them, deregister_by_id, &theirs.id);
    CALL(&them, deregister_by_id, &them.node.main.id);
    deregister_by_id(&us, &parts[2].id);
    deregister_by_id(&us, &us.main.id);
    assert_ok(run(transfer_of(far, near)));
    uint8_t *expected = pool_pattern(&them.node.main);
    assert_same_bytes(us.main.bytes + START, expected + GUARD + START, SIZE);
    free(expected);
    assert_ok(run(transfer_of(near, far)));
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(overlapping_equal_and_empty_regions_end_in_any_order),
        CASE(one_transfer_spans_many_regions),
        CASE(a_read_only_region_can_be_read_and_not_written),
        CASE(a_refresh_keeps_the_link_and_unrelated_handles),
        CASE(partial_metadata_shows_only_its_regions_and_adds_up),
        CASE(metadata_in_any_order_gives_the_newest_view),
        CASE(a_larger_region_at_a_reused_address_is_a_new_region),
        CASE(an_address_is_served_while_any_region_that_covered_it_lives),
        CASE(blocks_are_served_by_several_regions_when_the_one_that_held_them_all_has_gone),
        CASE(regions_that_came_in_partial_metadata_are_forgotten_once_they_have_gone),
    };
    return RUN_SUITE(tests, NULL);
}
