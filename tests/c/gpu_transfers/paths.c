/* Which way GPU memory moves, what that costs in launches, and what is said when it is the slow
 * way.
 */
#include "gpu_transfers/rig.h"

static int64_t copies_here(void)
{
    return standin_count(STANDIN_LAUNCHES) + standin_count(STANDIN_BATCH_COPIES);
}

static void count_copies(struct node *node, void *count)
{
    (void)node;
    *(int64_t *)count = copies_here();
}

static int64_t copies_there(void)
{
    int64_t count = 0;
    CALL(&them, count_copies, &count);
    return count;
}

TEST(launches_follow_batches_and_not_blocks)
{
    enum { PAGES = 112000 };
    const tl_run pages = {0, 16, 24, PAGES};
    for (int staged = 0; staged < 2; staged++) {
        choose_setup(staged ? "gpu_tcp" : "gpu_ipc");
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            open_pair("", "", POOL_SIZE);
            int64_t before = copies_here();
            assert_ok(run(directed(direction, layout_of(self, us.main.id, pages),
                                   layout_of(peer, them.node.main.id, pages))));
            /* Mapped, only the destination's GPU works. */
            int64_t each = staged ? PAGES / 512 + 1 : PAGES / 16384 + 1;
            assert_int_equal(copies_here() - before, staged || direction == READ ? each : 0);
            assert_int_equal(copies_there(), staged || direction == WRITE ? each : 0);
            start_over();
        }
    }
}

TEST(a_transfer_takes_a_small_share_of_the_gpu_unless_told_otherwise)
{
    const tl_run pages = {0, 4 * KIB, 8 * KIB, POOL_SIZE / (8 * KIB)};
    for (int is_whole = 0; is_whole < 2; is_whole++) {
        open_pair(is_whole ? "gpu_share=100%" : "", "", POOL_SIZE);
        int64_t launches = standin_count(STANDIN_LAUNCHES);
        assert_ok(run(directed(READ, layout_of(self, us.main.id, pages),
                               layout_of(peer, them.node.main.id, pages))));
        if (standin_count(STANDIN_LAUNCHES) == launches)
            skip_because("this build has no kernel for the driver, so it makes batched copies");
        int64_t grid = standin_count(STANDIN_LAST_GRID);
        require(is_whole ? grid == STANDIN_MULTIPROCESSORS : grid <= STANDIN_MULTIPROCESSORS / 10);
        move_main_and_compare(READ, POOL_SIZE);
        assert_int_equal(standin_count(STANDIN_LAUNCHES) - launches, 1 + is_whole);
        start_over();
    }
}

static int64_t count_made(void)
{
    return standin_count(STANDIN_STREAMS) + standin_count(STANDIN_EVENTS) +
           standin_count(STANDIN_PINNED_BYTES);
}

/* Making any of them can wait for a kernel that waits for the transfer. */
TEST(streams_events_and_buffers_exist_before_the_first_transfer_and_serve_all_peers)
{
    open_pair("", "", POOL_SIZE);
    open_child(&bystander, "bystander", "", POOL_SIZE);
    tl_peer *other = add_peer(child_metadata(&bystander));
    int64_t before = count_made();
    assert_works(&us, peer);
    assert_works(&us, other);
    move_main_and_compare(READ, POOL_SIZE);
    assert_int_equal(count_made(), before);
}

static void copy_there_and_back(const struct pool *host, bool mapped)
{
    const tl_run pages = {0, 1000, 1500, POOL_SIZE / 1500}, all = {0, 1000 * pages.count, 0, 1};
    refill_main(&us, NULL);
    tl_transfer *there =
        transfer_of(layout_of(self, us.main.id, pages), layout_of(self, host->id, all));
    tl_transfer *back =
        transfer_of(layout_of(self, host->id, all), layout_of(self, us.spare.id, pages));
    assert_ok(run(there));
    assert_ok(run(back));
    assert_int_equal(transfer_info(there).bytes_mapped, mapped ? all.size : 0);
    assert_int_equal(transfer_info(back).bytes_mapped, mapped ? all.size : 0);
    for (size_t i = 0; i < pages.count; i++) {
        assert_same_bytes(host->bytes + i * 1000, us.main.bytes + i * 1500, 1000);
        assert_same_bytes(us.spare.bytes + i * 1500, us.main.bytes + i * 1500, 1000);
    }
}

TEST(pinned_memory_is_copied_to_in_place_for_as_long_as_it_is_pinned)
{
    struct pool host;
    open_us("", POOL_SIZE);
    pool_map(&host, POOL_SIZE, (struct placement){HOST});
    standin_pin(host.bytes, POOL_SIZE);
    assert_ok(pool_register(us.agent, &host, 0, POOL_SIZE, 0, NULL, &host.id));
    int64_t before = copies_here();
    copy_there_and_back(&host, true);
    assert_int_equal(copies_here() - before, 2);
    standin_pin(host.bytes, 0);
    copy_there_and_back(&host, false);
    standin_pin(host.bytes, POOL_SIZE / 2);
    copy_there_and_back(&host, false);
    standin_inject(STANDIN_HIDE_PINNED_BASE, true);
    copy_there_and_back(&host, false);
    standin_pin(host.bytes, 0);
    start_over();
    assert_guards_untouched(&host);
    pool_unmap(&host);
}

TEST(memory_that_cannot_be_exported_is_staged_and_the_peer_says_why)
{
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        choose_setup("gpu_staged");
        open_pair("", "", POOL_SIZE);
        move_main_and_compare(direction, 0);
        assert_contains(peer_info(peer).explanation, "GPU memory is staged through the host: ");
        start_over();
        choose_setup("gpu_ipc");
        open_pair("gpu_ipc=off", "gpu_ipc=off", POOL_SIZE);
        move_main_and_compare(direction, 0);
        assert_contains(peer_info(peer).explanation, "TOWLINE_GPU_IPC");
        start_over();
    }
}

TEST(a_mapping_that_fails_falls_back_with_the_drivers_reason)
{
    for (int in_chunks = 0; in_chunks < 2; in_chunks++) {
        choose_setup(in_chunks ? "gpu_vmm" : "gpu_ipc");
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            open_pair("", "", POOL_SIZE);
            standin_inject(STANDIN_FAIL_IMPORTS, true);
            CALL(&them, inject_there, &(enum standin_fault){STANDIN_FAIL_IMPORTS});
            for (int again = 0; again < 2; again++)
                move_main_and_compare(direction, 0);
            assert_contains(peer_info(peer).explanation, in_chunks ? "Import" : "IpcOpenMemHandle");
            assert_ok(tl_deregister(us.agent, us.main.id));
            DO(&them, deregister_main);
            start_over();
        }
    }
}

TEST(a_failing_gpu_fails_the_transfer_and_the_next_one_works)
{
    static const enum standin_fault faults[] = {STANDIN_FAIL_LAUNCHES, STANDIN_FAIL_WORK};
    for (int staged = 0; staged < 2; staged++) {
        choose_setup(staged ? "gpu_tcp" : "gpu_ipc");
        connect_pair();
        for (size_t i = 0; i < COUNT_OF(faults); i++) {
            for (int direction = READ; direction <= (staged ? WRITE : READ); direction++) {
                tl_transfer *transfer = main_transfer(direction, 0, 100000);
                assert_ok(tl_transfer_set_notification(transfer, "landed", 6));
                standin_inject(faults[i], true);
                assert_fails(run(transfer), TL_ERR_SYSTEM, "a GPU failed: ");
                standin_inject(faults[i], false);
                assert_works(&us, peer);
            }
        }
        CALL(&them, inject_there, &(enum standin_fault){STANDIN_FAIL_LAUNCHES});
        assert_fails(run(main_transfer(WRITE, 0, POOL_SIZE)), TL_ERR_SYSTEM, "a GPU failed: ");
        assert_child_not_notified();
        start_over();
    }
}

TEST(one_layout_spans_the_host_and_several_gpus)
{
    enum { BLOCK = 3000, COUNT = 300, POOLS = 3, BYTES = BLOCK * COUNT };
    static const struct placement places[POOLS] = {{HOST}, {GPU_BLOCK, 1}, {GPU_CHUNKS, 0}};
    open_pair("", "", POOL_SIZE);
    struct pool pools[POOLS];
    tl_layout *parts[POOLS];
    for (size_t i = 0; i < POOLS; i++) {
        pool_map(&pools[i], BYTES, places[i]);
        assert_ok(pool_register(us.agent, &pools[i], 0, BYTES, 0, NULL, &pools[i].id));
        parts[i] = layout_of(self, pools[i].id, (tl_run){0, BLOCK, BLOCK, COUNT});
    }
    uint8_t *theirs = pool_pattern(&them.node.main);
    for (size_t first = 0; first < 2; first++) {
        size_t blocks = (POOLS - first) * COUNT;
        uint32_t order[POOLS * COUNT];
        random_order(order, blocks);
        tl_layout *joined, *ours;
        assert_ok(tl_layout_join(parts + first, POOLS - first, &joined));
        assert_ok(tl_layout_select(keep_layout(joined), order, blocks, TL_UINT32, &ours));
        tl_run range = {0, blocks * BLOCK, 0, 1};
        tl_transfer *read =
            transfer_of(layout_of(peer, them.node.main.id, range), keep_layout(ours));
        assert_ok(run(read));
        assert_int_equal(transfer_info(read).bytes_mapped, first ? range.size : 0);
        for (size_t i = 0; i < blocks; i++)
            assert_same_bytes(pools[first + order[i] / COUNT].bytes +
                                  order[i] % COUNT * (size_t)BLOCK,
                              theirs + GUARD + i * BLOCK, BLOCK);
        assert_ok(run(transfer_of(ours, layout_of(peer, them.node.spare.id, range))));
        assert_ok(run(transfer_of(layout_of(peer, them.node.spare.id, range),
                                  layout_of(self, us.main.id, range))));
        assert_same_bytes(us.main.bytes, theirs + GUARD, range.size);
    }
    start_over();
    for (size_t i = 0; i < POOLS; i++) {
        assert_guards_untouched(&pools[i]);
        pool_unmap(&pools[i]);
    }
    free(theirs);
}

TEST(an_agent_copies_between_any_two_kinds_of_its_memory)
{
    static const struct placement places[] = {{HOST}, {GPU_BLOCK, 1}, {GPU_CHUNKS, 0}};
    for (size_t i = 0; i < COUNT_OF(places); i++) {
        struct pool other;
        open_us("", POOL_SIZE);
        pool_map(&other, POOL_SIZE, places[i]);
        assert_ok(pool_register(us.agent, &other, 0, POOL_SIZE, 0, NULL, &other.id));
        tl_transfer *there = transfer_between(self, us.main.id, 0, self, other.id, 0, POOL_SIZE);
        tl_transfer *back = transfer_between(self, other.id, 0, self, us.spare.id, 0, POOL_SIZE);
        assert_ok(run(keep_transfer(there)));
        assert_ok(run(keep_transfer(back)));
        assert_int_equal(transfer_info(back).bytes_mapped, i ? POOL_SIZE : 0);
        assert_int_equal(tl_transfer_gpu(there), 0);
        assert_int_equal(tl_transfer_gpu(back), i == 1);
        assert_same_bytes(us.spare.bytes, us.main.bytes, POOL_SIZE);
        start_over();
        pool_unmap(&other);
    }
}

TEST(registering_names_what_is_wrong)
{
    open_us("", POOL_SIZE);
    tl_region_id id;
    void *on_gpu = (void *)us.main.address;
    assert_fails(tl_register(us.agent, on_gpu, 8, 0, NULL, &id), TL_ERR_INVALID, "it is on GPU 0");
    assert_fails(tl_register(us.agent, &id, 8, TL_REGION_ON_GPU(0), NULL, &id), TL_ERR_INVALID,
                 "host memory");
    assert_fails(tl_register(us.agent, on_gpu, 8, TL_REGION_ON_GPU(1), NULL, &id), TL_ERR_INVALID,
                 "for GPU 1: it is on GPU 0");
    assert_fails(tl_register(us.agent, on_gpu, 8, TL_REGION_ON_GPU(7), NULL, &id), TL_ERR_INVALID,
                 "no GPU 7");
    assert_status(tl_register(us.agent, on_gpu, 8, TL_REGION_ON_GPU(300), NULL, &id),
                  TL_ERR_INVALID);
    assert_status(tl_register(us.agent, on_gpu, GIB, TL_REGION_ON_GPU(0), NULL, &id), TL_ERR_RANGE);
    assert_int_equal(agent_info(us.agent).regions, 2);
    assert_ok(tl_register(us.agent, on_gpu, 8, TL_REGION_ON_ANY_GPU, "found", &id));
    tl_region_info info;
    assert_ok(tl_region_find(self, "found", &info, sizeof info));
    assert_int_equal(TL_REGION_GPU(info.flags), 0);
    require(standin_thread_is_clean());
}

static void register_for_the_wrong_gpu(struct node *node, void *unused)
{
    (void)unused;
    tl_region_id id;
    int64_t contexts = standin_count(STANDIN_CONTEXTS);
    assert_status(
        tl_register(node->agent, (void *)node->main.address, 8, TL_REGION_ON_GPU(1), NULL, &id),
        TL_ERR_INVALID);
    assert_int_equal(standin_count(STANDIN_CONTEXTS), contexts);
}

/* A context takes hundreds of megabytes from whoever does use that GPU. */
TEST(a_wrong_number_makes_no_context_on_that_gpu)
{
    open_pair("", "", POOL_SIZE);
    DO(&them, register_for_the_wrong_gpu);
}

TEST(closing_gives_everything_back_to_the_driver)
{
    static const enum standin_counter held[] = {STANDIN_IPC_MAPPINGS,  STANDIN_CHUNK_MAPPINGS,
                                                STANDIN_CHUNK_HANDLES, STANDIN_RESERVATIONS,
                                                STANDIN_PINNED_BYTES,  STANDIN_EVENTS};
    for (int in_chunks = 0; in_chunks < 2; in_chunks++) {
        choose_setup(in_chunks ? "gpu_vmm" : "gpu_ipc");
        connect_pair();
        int64_t streams = standin_count(STANDIN_STREAMS);
        post_until_moving(endless_transfer(READ));
        start_over();
        for (size_t i = 0; i < COUNT_OF(held); i++)
            assert_int_equal(standin_count(held[i]), 0);
        require(standin_count(STANDIN_STREAMS) < streams);
    }
}

TEST(a_long_copy_crosses_the_allocations_of_one_region)
{
    open_pair("", "", POOL_SIZE);
    uint64_t address = standin_alloc(0, STANDIN_ADJACENT_BLOCKS, POOL_SIZE, 768 * KIB);
    tl_region_id id;
    assert_ok(tl_register(us.agent, (void *)address, POOL_SIZE, TL_REGION_ON_GPU(0), NULL, &id));
    const tl_run most = {100, POOL_SIZE - 100, 0, 1};
    tl_layout *divided = layout_of(self, id, most);
    for (int is_local = 0; is_local < 2; is_local++) {
        const struct pool *pool = is_local ? &us.main : &them.node.main;
        tl_layout *whole = layout_of(is_local ? self : peer, pool->id, most);
        uint8_t *expected = pool_pattern(pool);
        assert_ok(run(transfer_of(whole, divided)));
        assert_same_bytes(standin_back_door(address + 100), expected + GUARD + 100, most.size);
        assert_ok(run(transfer_of(divided, whole)));
        free(expected);
    }
    assert_pool_untouched(&us.main);
    DO(&them, check_main_untouched);
    start_over();
    standin_free(address);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(launches_follow_batches_and_not_blocks),
        CASE(a_transfer_takes_a_small_share_of_the_gpu_unless_told_otherwise),
        CASE(streams_events_and_buffers_exist_before_the_first_transfer_and_serve_all_peers),
        CASE(pinned_memory_is_copied_to_in_place_for_as_long_as_it_is_pinned),
        CASE(memory_that_cannot_be_exported_is_staged_and_the_peer_says_why),
        CASE(a_mapping_that_fails_falls_back_with_the_drivers_reason),
        CASE(a_failing_gpu_fails_the_transfer_and_the_next_one_works),
        CASE(one_layout_spans_the_host_and_several_gpus),
        CASE(an_agent_copies_between_any_two_kinds_of_its_memory),
        CASE(registering_names_what_is_wrong),
        CASE(a_wrong_number_makes_no_context_on_that_gpu),
        CASE(closing_gives_everything_back_to_the_driver),
        CASE(a_long_copy_crosses_the_allocations_of_one_region),
    };
    return RUN_SUITE(tests, "gpu_ipc");
}
