/* Success means that every byte is in place, and that nothing else has changed. */
#include "support/fixture.h"

#define MAX_BLOCKS 3000

/* What both main pools should hold, guards included. */
static struct {
    uint8_t *ours, *theirs;
} model;

static void open_modelled_pair(void)
{
    open_pair("", "", POOL_SIZE);
    model.ours = pool_pattern(&us.main);
    model.theirs = pool_pattern(&them.node.main);
}

static void model_move(enum direction direction, uint64_t ours, uint64_t theirs, uint64_t size)
{
    uint8_t *near = model.ours + GUARD + ours, *far = model.theirs + GUARD + theirs;
    memcpy(direction == READ ? near : far, direction == READ ? far : near, size);
}

static void assert_pools_match_model(void)
{
    assert_same_bytes(us.main.bytes - GUARD, model.ours, POOL_SIZE + 2 * GUARD);
    assert_child_holds(&them, model.theirs);
}

static void finish_model(void)
{
    assert_pools_match_model();
    free(model.ours);
    free(model.theirs);
}

/* Gives each size a place of its own in a pool, in random order and with random gaps. */
static void scatter(const uint64_t *sizes, size_t count, tl_run *runs)
{
    uint32_t order[MAX_BLOCKS];
    random_order(order, count);
    uint64_t slack = POOL_SIZE, offset = 0;
    for (size_t i = 0; i < count; i++)
        slack -= sizes[i];
    for (size_t i = 0; i < count; i++) {
        offset += random_below(4) ? random_below(slack / count + 1) : 0;
        runs[order[i]] = (tl_run){offset, sizes[order[i]], 0, 1};
        offset += sizes[order[i]];
    }
}

static tl_layout *layout_of_runs(tl_peer *owner, const tl_run *runs, size_t count)
{
    tl_layout *layout;
    assert_ok(tl_layout_create(owner, region_named(owner, "main"), runs, count, &layout));
    return keep_layout(layout);
}

static void move_scattered(enum direction direction, const uint64_t *sizes, size_t count)
{
    static tl_run ours[MAX_BLOCKS], theirs[MAX_BLOCKS];
    scatter(sizes, count, ours);
    scatter(sizes, count, theirs);
    tl_transfer *transfer =
        directed(direction, layout_of_runs(self, ours, count), layout_of_runs(peer, theirs, count));
    assert_ok(run(transfer));
    uint64_t bytes = 0;
    for (size_t i = 0; i < count; bytes += sizes[i++])
        model_move(direction, ours[i].start, theirs[i].start, sizes[i]);
    tl_transfer_info info = transfer_info(transfer);
    assert_int_equal(info.bytes, bytes);
    assert_int_equal(info.bytes_done, bytes);
    assert_string_equal(info.transport, setup->transport);
    assert_pools_match_model();
}

TEST(scattered_blocks_of_odd_sizes_arrive)
{
    static const uint64_t block_sizes[] = {1, 7, 63, 65, 511, 1000, 4097, 16385, 70001, 1100003};
    static uint64_t sizes[MAX_BLOCKS];
    open_modelled_pair();
    for (size_t i = 0; i < COUNT_OF(block_sizes); i++) {
        size_t count = MIN(MAX_BLOCKS, POOL_SIZE * 3 / 4 / block_sizes[i]);
        for (size_t block = 0; block < count; block++)
            sizes[block] = block_sizes[i];
        for (enum direction direction = READ; direction <= WRITE; direction++)
            move_scattered(direction, sizes, count);
    }
    finish_model();
}

TEST(blocks_of_mixed_sizes_arrive_and_empty_ones_are_passed_over)
{
    static uint64_t sizes[MAX_BLOCKS];
    open_modelled_pair();
    for (unsigned bits = 2; bits <= 20; bits += 3) {
        size_t count = 0;
        for (uint64_t total = 0; count < MAX_BLOCKS && total < POOL_SIZE / 2; count++) {
            sizes[count] = random_below(3) ? random_below(1U << random_below(bits + 1)) : 0;
            total += sizes[count];
        }
        for (enum direction direction = READ; direction <= WRITE; direction++)
            move_scattered(direction, sizes, count);
    }
    finish_model();
}

TEST(a_single_range_of_any_small_size_arrives)
{
    open_modelled_pair();
    for (uint64_t size = 0, offset = 0; size < 40000; offset += size + 1, size += size / 8 + 1) {
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            uint64_t start = offset + direction * POOL_SIZE / 2;
            assert_ok(run(main_transfer(direction, start, size)));
            model_move(direction, start, start, size);
        }
    }
    finish_model();
}

TEST(transfers_without_bytes_succeed_and_change_nothing)
{
    open_modelled_pair();
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        move_scattered(direction, (uint64_t[]){0, 0, 0}, 3);
        move_scattered(direction, NULL, 0);
        assert_ok(run(main_transfer(direction, POOL_SIZE, 0)));
    }
    finish_model();
}

TEST(blocks_gather_into_one_range_and_scatter_from_it)
{
    const tl_run blocks = {.start = 5, .size = 777, .stride = 1500, .count = 2000};
    const tl_run range = {.start = 100001, .size = blocks.size * blocks.count, .count = 1};
    open_modelled_pair();
    for (int range_is_ours = 0; range_is_ours < 2; range_is_ours++) {
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            tl_run ours = range_is_ours ? range : blocks, theirs = range_is_ours ? blocks : range;
            ours.start += direction;
            assert_ok(run(directed(direction, layout_of(self, us.main.id, ours),
                                   layout_of(peer, them.node.main.id, theirs))));
            for (uint64_t i = 0; i < blocks.count; i++)
                model_move(direction, ours.start + i * MAX(ours.stride, blocks.size),
                           theirs.start + i * MAX(theirs.stride, blocks.size), blocks.size);
            assert_pools_match_model();
        }
    }
    finish_model();
}

TEST(index_arrays_pick_the_blocks)
{
    enum { SIZE = 2048, BLOCKS = POOL_SIZE / SIZE, PICKED = 1000 };
    const tl_run all = {0, SIZE, SIZE, BLOCKS};
    open_modelled_pair();
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        uint32_t our_picks[BLOCKS], their_picks[BLOCKS];
        random_order(our_picks, BLOCKS);
        random_order(their_picks, BLOCKS);
        tl_layout *ours, *theirs;
        assert_ok(tl_layout_select(layout_of(self, us.main.id, all), our_picks, PICKED, TL_UINT32,
                                   &ours));
        assert_ok(tl_layout_select(layout_of(peer, them.node.main.id, all), their_picks, PICKED,
                                   TL_UINT32, &theirs));
        assert_ok(run(directed(direction, keep_layout(ours), keep_layout(theirs))));
        for (size_t i = 0; i < PICKED; i++)
            model_move(direction, (uint64_t)our_picks[i] * SIZE, (uint64_t)their_picks[i] * SIZE,
                       SIZE);
    }
    finish_model();
}

TEST(many_transfers_at_once_do_not_mix)
{
    enum { COUNT = 600 };
    static uint64_t sizes[COUNT];
    static tl_run ours[COUNT], theirs[COUNT];
    tl_transfer *transfers[COUNT];
    open_modelled_pair();
    for (size_t i = 0; i < COUNT; i++)
        sizes[i] = i == COUNT / 2 ? MIB + 1 : random_below(i % 20 ? 2000 : 60000);
    scatter(sizes, COUNT, ours);
    scatter(sizes, COUNT, theirs);
    for (size_t i = 0; i < COUNT; i++) {
        enum direction direction = random_below(2) ? READ : WRITE;
        transfers[i] = directed(direction, layout_of(self, us.main.id, ours[i]),
                                layout_of(peer, them.node.main.id, theirs[i]));
        assert_ok(tl_transfer_post(transfers[i]));
        model_move(direction, ours[i].start, theirs[i].start, sizes[i]);
    }
    for (size_t i = 0; i < COUNT; i++)
        assert_ends(transfers[i], TL_OK);
    assert_int_equal(agent_info(us.agent).live_transfers, 0);
    finish_model();
}

TEST(a_repost_moves_the_current_bytes)
{
    open_pair("", "", POOL_SIZE);
    tl_transfer *read = main_transfer(READ, 0, POOL_SIZE);
    for (int round = 0; round < 4; round++) {
        DO(&them, refill_main);
        assert_ok(run(read));
        uint8_t *expected = pool_pattern(&them.node.main);
        assert_same_bytes(us.main.bytes, expected + GUARD, POOL_SIZE);
        free(expected);
    }
    assert_guards_untouched(&us.main);
}

TEST(a_transfer_reports_its_path_and_times)
{
    open_pair("", "", POOL_SIZE);
    assert_int_equal(peer_info(peer).state, TL_PEER_IDLE);
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        tl_transfer *transfer = main_transfer(direction, 0, POOL_SIZE);
        assert_status(transfer_info(transfer).status, TL_ERR_INVALID);
        int64_t before = clock_now();
        assert_ok(run(transfer));
        tl_transfer_info info = transfer_info(transfer);
        assert_ok(info.status);
        assert_int_equal(info.bytes_mapped, setup->maps ? POOL_SIZE : 0);
        require(info.posted_at >= before && info.post_duration > 0 && info.duration > 0);
        require(info.posted_at + info.duration <= clock_now());
    }
    tl_peer_info info = peer_info(peer);
    assert_int_equal(info.state, TL_PEER_CONNECTED);
    assert_string_equal(info.transport, setup->transport);
    if (strcmp(setup->transport, "shm") != 0)
        assert_contains(info.explanation, "shm: left out of `transports`");
}

TEST(an_agent_copies_within_itself)
{
    const tl_run from = {3, 1001, 1500, 2000}, to = {77, 1001, 1400, 2000};
    open_us("", POOL_SIZE);
    uint8_t *expected = pool_pattern(&us.spare);
    for (uint64_t i = 0; i < from.count; i++)
        memcpy(expected + GUARD + to.start + i * to.stride,
               us.main.bytes + from.start + i * from.stride, from.size);
    tl_transfer *copy =
        transfer_of(layout_of(self, us.main.id, from), layout_of(self, us.spare.id, to));
    assert_ok(tl_transfer_set_notification(copy, "copied", 6));
    assert_ok(run(copy));
    assert_notified(us.agent, "us", "copied");
    assert_string_equal(transfer_info(copy).transport, "self");
    assert_same_bytes(us.spare.bytes - GUARD, expected, POOL_SIZE + 2 * GUARD);
    assert_pool_untouched(&us.main);
    assert_ptr_equal(add_peer(agent_metadata(us.agent)), self);
    free(expected);
}

TEST(thirteen_million_blocks_go_in_one_request)
{
    /* Rows of single bytes with gaps between them, so that no two blocks merge. */
    enum { ROW = 1000000, ROWS = ROUNDS(13, 2) };
    skip_on(ANY_RDMA, "emulated RDMA takes minutes for so many operations");
    skip_if_mappings_are_unlisted(); /* each block would be probed */
    open_pair("", "", (size_t)ROW * ROWS);
    tl_run rows[ROWS];
    for (size_t i = 0; i < ROWS; i++)
        rows[i] = (tl_run){.start = i, .size = 1, .stride = ROWS, .count = ROW};
    tl_layout *range = layout_of(self, us.main.id, (tl_run){0, us.main.size, 0, 1});
    tl_layout *blocks = layout_of_runs(peer, rows, ROWS);
    assert_int_equal(tl_layout_blocks(blocks), ROW * ROWS);
    assert_ok(run(transfer_of(blocks, range)));
    uint8_t *theirs = pool_pattern(&them.node.main);
    for (size_t i = 0; i < us.main.size; i++)
        require(us.main.bytes[i] == theirs[GUARD + i % ROW * ROWS + i / ROW]);
    free(theirs);
    assert_guards_untouched(&us.main);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(scattered_blocks_of_odd_sizes_arrive),
        CASE(blocks_of_mixed_sizes_arrive_and_empty_ones_are_passed_over),
        CASE(a_single_range_of_any_small_size_arrives),
        CASE(transfers_without_bytes_succeed_and_change_nothing),
        CASE(blocks_gather_into_one_range_and_scatter_from_it),
        CASE(index_arrays_pick_the_blocks),
        CASE(many_transfers_at_once_do_not_mix),
        CASE(a_repost_moves_the_current_bytes),
        CASE(a_transfer_reports_its_path_and_times),
        CASE(an_agent_copies_within_itself),
        CASE(thirteen_million_blocks_go_in_one_request),
    };
    return RUN_SUITE(tests, NULL);
}
