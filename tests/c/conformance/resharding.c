/* Strided arrays move byte for byte, and a group ends and notifies as one. */
#include "support/arrays.h"
#include "support/leases.h"

static tl_layout *array_in(tl_peer *owner, tl_region_id region, const struct array *array)
{
    return array_layout(array, layout_of(owner, region, array->blocks));
}

/* `far` is where each of the transfer's bytes is in their pool. */
static void assert_moves(enum direction direction, const struct array *ours, tl_layout *theirs,
                         const uint64_t *far)
{
    refill_main(&us, NULL);
    DO(&them, refill_main);
    uint8_t *here = pool_pattern(&us.main), *there = pool_pattern(&them.node.main);
    for (uint64_t i = 0, bytes = array_bytes(ours); i < bytes; i++) {
        uint8_t *near = here + GUARD + array_offset(ours, i), *other = there + GUARD + far[i];
        *(direction == READ ? near : other) = *(direction == READ ? other : near);
    }
    assert_ok(run(directed(direction, array_in(self, us.main.id, ours), theirs)));
    assert_same_bytes(us.main.bytes - GUARD, here, POOL_SIZE + 2 * GUARD);
    assert_child_holds(&them, there);
    free(here);
    free(there);
}

static uint64_t *offsets_of(const struct array *array)
{
    uint64_t bytes = array_bytes(array), *offsets = allocate(bytes * sizeof *offsets);
    for (uint64_t i = 0; i < bytes; i++)
        offsets[i] = array_offset(array, i);
    return offsets;
}

TEST(random_arrays_move_both_ways)
{
    connect_pair();
    for (int round = 0; round < ROUNDS(40, 10); round++) {
        struct array pair[2];
        random_arrays(pair);
        uint64_t *far = offsets_of(&pair[1]);
        assert_moves(round % 2, &pair[0], array_in(peer, them.node.main.id, &pair[1]), far);
        free(far);
    }
}

union leasing {
    struct array array;
    struct stub ticket;
};

static void lease_array(struct node *node, void *argument)
{
    union leasing *leasing = argument;
    struct terms terms = {.rights = TL_LEASE_READ | TL_LEASE_WRITE, .duration = TL_FOREVER};
    leasing->ticket =
        grant_blocks(array_in(tl_agent_self(node->agent), node->main.id, &leasing->array), terms);
}

/* The holder's array lies within the owner's, and their pieces do not line up. */
TEST(random_arrays_move_within_a_leased_array)
{
    connect_pair();
    for (int round = 0; round < ROUNDS(30, 8); round++) {
        struct array pair[2], leased[2];
        uint64_t extent;
        do {
            random_arrays(pair);
            random_arrays(leased);
            extent = pair[1].blocks.stride * pair[1].blocks.count;
        } while (extent > array_bytes(leased) || extent < array_bytes(leased) / 8);
        pair[1].blocks.start = random_below(array_bytes(leased) - extent + 1);
        union leasing leasing = {*leased};
        CALL(&them, lease_array, &leasing);
        uint64_t *far = offsets_of(&pair[1]);
        for (uint64_t i = 0, bytes = array_bytes(&pair[1]); i < bytes; i++)
            far[i] = array_offset(leased, far[i]);
        tl_layout *theirs = array_layout(&pair[1], redeem(peer, leasing.ticket, pair[1].blocks));
        assert_moves(round % 2, &pair[0], theirs, far);
        free(far);
    }
}

TEST(random_arrays_are_copied_within_the_agent)
{
    open_us("", POOL_SIZE);
    for (int round = 0; round < ROUNDS(20, 6); round++) {
        struct array pair[2];
        random_arrays(pair);
        pool_fill(&us.spare, random_next());
        uint8_t *expected = pool_pattern(&us.spare);
        for (uint64_t i = 0, bytes = array_bytes(pair); i < bytes; i++)
            expected[GUARD + array_offset(&pair[1], i)] = us.main.bytes[array_offset(pair, i)];
        assert_ok(run(
            transfer_of(array_in(self, us.main.id, pair), array_in(self, us.spare.id, pair + 1))));
        assert_same_bytes(us.spare.bytes - GUARD, expected, POOL_SIZE + 2 * GUARD);
        free(expected);
    }
}

/* ---- Groups ---- */

#define THIRD (POOL_SIZE / 3)

static tl_layout *third(tl_peer *owner, const struct pool *pool, uint64_t which)
{
    return layout_of(owner, pool->id, (tl_run){which * THIRD, THIRD, 0, 1});
}

static tl_transfer *group_of(tl_layout **sources, tl_layout **destinations, size_t count)
{
    tl_transfer *group;
    assert_ok(tl_transfer_create_group(sources, destinations, count, &group));
    assert_ok(tl_transfer_set_notification(keep_transfer(group), "landed", 6));
    return group;
}

static tl_peer *open_bystander(void)
{
    open_child(&bystander, "bystander", "", POOL_SIZE);
    return add_peer(child_metadata(&bystander));
}

static void check_on_notification(struct node *node, void *source)
{
    uint8_t *expected = pool_pattern(source);
    assert_notified(node->agent, "us", "landed");
    agent_info(node->agent);
    assert_same_bytes(node->main.bytes, expected + GUARD, 2 * THIRD);
    free(expected);
}

static void assert_child_holds_ours_when_notified(void)
{
    struct pool source = us.main;
    CALL(&them, check_on_notification, &source);
}

TEST(a_group_notifies_each_peer_once_after_all_of_its_parts)
{
    connect_pair();
    tl_peer *other = open_bystander();
    tl_layout *sources[] = {third(self, &us.main, 0), third(other, &bystander.node.main, 0),
                            third(self, &us.main, 2), third(self, &us.main, 1)};
    tl_layout *destinations[] = {third(peer, &them.node.main, 0), third(self, &us.spare, 0),
                                 third(self, &us.spare, 2), third(peer, &them.node.main, 1)};
    tl_transfer *group = group_of(sources, destinations, COUNT_OF(sources));
    for (int round = 0; round < 3; round++) {
        refill_main(&us, NULL);
        DO(&bystander, refill_main);
        child_freeze(&bystander);
        assert_ok(tl_transfer_post(group));
        assert_eventually(transfer_info(group).bytes_done >= 3 * THIRD);
        if (!setup->is_direct) { /* a frozen peer's NIC goes on serving */
            assert_status(tl_transfer_post(group), TL_ERR_BUSY);
            assert_int_equal(agent_info(us.agent).live_transfers, 1);
            assert_child_not_notified();
        }
        child_thaw(&bystander);
        assert_child_holds_ours_when_notified();
        assert_ends(group, TL_OK);
        assert_child_notified(&bystander, "us", "landed");
        uint8_t *expected = pool_pattern(&bystander.node.main);
        assert_same_bytes(us.spare.bytes, expected + GUARD, THIRD);
        assert_same_bytes(us.spare.bytes + 2 * THIRD, us.main.bytes + 2 * THIRD, THIRD);
        assert_int_equal(transfer_info(group).bytes_done, 4 * THIRD);
        free(expected);
    }
    assert_child_not_notified();
    assert_int_equal(child_info(&bystander).notifications_waiting, 0);
}

enum mishap { REFUSED, KILLED, CANCELLED, LATE, CLOSED, MISHAPS };

TEST(a_group_fails_whole_and_notifies_nobody)
{
    static const tl_status outcomes[] = {TL_ERR_STALE, TL_ERR_DISCONNECTED, TL_ERR_CANCELLED,
                                         TL_ERR_DEADLINE, TL_ERR_CLOSED};
    for (enum mishap mishap = REFUSED; mishap < MISHAPS; mishap++) {
        connect_pair();
        tl_peer *other = open_bystander();
        assert_works(&us, other);
        pool_allow_races(&us.main);
        pool_allow_races(&us.spare);
        tl_run endless = {0, THIRD, 0, 1000000};
        tl_layout *sources[] = {third(peer, &them.node.main, 2),
                                layout_of(peer, them.node.main.id, endless),
                                layout_of(other, bystander.node.main.id, endless)};
        tl_layout *destinations[] = {third(self, &us.main, 2), layout_of(self, us.main.id, endless),
                                     layout_of(self, us.spare.id, endless)};
        tl_transfer *group = group_of(sources, destinations, COUNT_OF(sources));
        if (mishap == REFUSED)
            DO(&bystander, deregister_main);
        if (mishap == LATE)
            assert_ok(tl_transfer_set_deadline(group, 20 * MILLISECOND));
        if (mishap == REFUSED || mishap == LATE)
            assert_ok(tl_transfer_post(group));
        else
            post_until_moving(group);
        if (mishap == KILLED)
            child_kill(&bystander);
        else if (mishap == CANCELLED)
            tl_transfer_cancel(group);
        else if (mishap == CLOSED)
            tl_agent_close(us.agent);
        tl_status status = tl_transfer_wait(group, PATIENCE);
        assert_contains(tl_last_error(), mishap == REFUSED  ? "in part 2"
                                         : mishap == KILLED ? "in part 2, the read from 'bystander'"
                                                            : "the group");
        require(status == outcomes[mishap] || (mishap == KILLED && status == TL_ERR_UNREACHABLE));
        refill_main(&us, NULL);
        if (mishap != CLOSED) {
            assert_child_not_notified();
            assert_int_equal(agent_info(us.agent).live_transfers, 0);
        }
        assert_pool_untouched(&us.main);
        start_over();
    }
}

TEST(a_group_that_fails_after_notifying_a_peer_says_so)
{
    skip_on(ON_VERBS, "a frozen peer's NIC goes on serving");
    static const enum mishap mishaps[] = {KILLED, CANCELLED, CLOSED};
    for (size_t i = 0; i < COUNT_OF(mishaps); i++) {
        enum mishap mishap = mishaps[i];
        connect_pair();
        tl_peer *other = open_bystander();
        tl_layout *sources[] = {third(self, &us.main, 0), third(self, &us.main, 1)};
        tl_layout *destinations[] = {third(peer, &them.node.main, 0),
                                     third(other, &bystander.node.main, 1)};
        tl_transfer *group = group_of(sources, destinations, COUNT_OF(sources));
        child_freeze(&bystander);
        assert_ok(tl_transfer_post(group));
        assert_eventually(transfer_info(group).bytes_done >= THIRD);
        child_freeze(&them);
        child_thaw(&bystander);
        assert_child_notified(&bystander, "us", "landed");
        if (mishap == KILLED)
            child_kill(&them);
        else if (mishap == CANCELLED)
            tl_transfer_cancel(group);
        else
            tl_agent_close(us.agent);
        assert_fails(tl_transfer_wait(group, PATIENCE),
                     mishap == CANCELLED ? TL_ERR_CANCELLED : TL_ERR_OUTCOME_UNKNOWN,
                     "outcome unknown");
        require(!strstr(strstr(tl_last_error(), "unknown") + 1, "unknown"));
        if (mishap != KILLED)
            child_thaw(&them);
        start_over();
    }
}

TEST(a_group_that_is_refused_has_no_effect_and_a_detached_one_runs_on)
{
    connect_pair();
    tl_peer *other = open_bystander();
    tl_layout *sources[] = {third(self, &us.main, 0), third(self, &us.main, 1)};
    tl_layout *destinations[] = {third(peer, &them.node.main, 0),
                                 third(other, &bystander.node.main, 1)};
    tl_transfer *group = group_of(sources, destinations, 2);
    assert_ok(tl_peer_remove(other));
    assert_fails(tl_transfer_post(group), TL_ERR_NOT_FOUND, "'bystander' was removed");
    assert_child_not_notified();
    DO(&them, check_main_untouched);

    destinations[1] = third(peer, &them.node.main, 1);
    assert_ok(tl_transfer_create_group(sources, destinations, 2, &group));
    assert_ok(tl_transfer_set_notification(group, "landed", 6));
    assert_ok(tl_transfer_post(group));
    tl_transfer_detach(group);
    assert_child_holds_ours_when_notified();
    assert_eventually(!agent_info(us.agent).live_transfers);
}

/* A matrix of odd sides in each of two blocks, taken by rows or by columns. */
static struct array matrix_of(uint64_t size, uint64_t rows, uint64_t columns, bool by_columns)
{
    uint64_t bytes = size * rows * columns;
    struct array_axis across = {columns, (int64_t)(size * (by_columns ? rows : 1))};
    struct array_axis down = {rows, (int64_t)(size * (by_columns ? 1 : columns))};
    return (struct array){{random_below(64), bytes, bytes + 3, 2}, 0, size, 2, {down, across}};
}

TEST(transposes_of_each_element_size_move_both_ways)
{
    static const uint64_t sizes[] = {1, 2, 3, 4, 8, 16, 40};
    connect_pair();
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        uint64_t rows = i % 2 ? 3 + random_below(12) : 65 + random_below(200); /* long, or not */
        uint64_t columns =
            (IS_ON_GPU(setup->ours) || setup->is_direct ? 4 : 300) * KIB / sizes[i] / rows + 1;
        uint64_t sides = 1 + i % 3;
        struct array ours = matrix_of(sizes[i], rows, columns, sides & 1);
        struct array theirs = matrix_of(sizes[i], rows, columns, sides & 2);
        uint64_t *far = offsets_of(&theirs);
        for (enum direction direction = READ; direction <= WRITE; direction++)
            assert_moves(direction, &ours, array_in(peer, them.node.main.id, &theirs), far);
        free(far);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(random_arrays_move_both_ways),
        CASE(transposes_of_each_element_size_move_both_ways),
        CASE(random_arrays_move_within_a_leased_array),
        CASE(random_arrays_are_copied_within_the_agent),
        CASE(a_group_notifies_each_peer_once_after_all_of_its_parts),
        CASE(a_group_fails_whole_and_notifies_nobody),
        CASE(a_group_that_fails_after_notifying_a_peer_says_so),
        CASE(a_group_that_is_refused_has_no_effect_and_a_detached_one_runs_on),
    };
    return RUN_SUITE(tests, NULL);
}
