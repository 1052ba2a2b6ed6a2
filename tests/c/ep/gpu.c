/* Groups on a GPU, whose kernels the stand-in emulates, against twins on the host. The host's
 * results are checked against numpy in tests/python/. */
#include "ep/rig.h"

#include "memory/device/embedded.h"
#include "support/fixture.h"

#define ALL 7u

static struct rank ranks[RANKS], twins[RANKS];
static const char *transport;
static bool is_mixed, has_fabric;

static void open_rank(int number, int64_t timeout)
{
    rank_open(ranks, number, !is_mixed || number != 1, transport, timeout);
    rank_open(twins, number, false, "shm", timeout);
}

static void on_both(unsigned members, void (*job)(struct rank *rank))
{
    on_ranks(ranks, members, job);
    on_ranks(twins, members, job);
}

static void open_all(unsigned members, int64_t timeout)
{
    tl_gpu_info runtime;
    standin_start();
    assert_ok(tl_gpu_describe(&runtime, sizeof runtime));
    if (!strcmp(runtime.runtime, "cuda") && !ep_cuda_images->name)
        skip_because("this build has no CUDA kernels");
    for (int number = 0; number < RANKS; number++)
        open_rank(number, timeout);
    connect_ranks(ranks, members);
    connect_ranks(twins, members);
}

static void close_all(void)
{
    on_both(ALL, rank_close);
    assert_int_equal(standin_count(STANDIN_DEVICE_BYTES), 0);
    assert_int_equal(standin_count(STANDIN_CHUNK_MAPPINGS), 0);
    assert_int_equal(standin_count(STANDIN_PINNED_BYTES), 0);
}

static void fill_both(unsigned members, uint64_t seed, int most_tokens)
{
    for (int number = 0; number < RANKS; number++) {
        if (members >> number & 1) {
            fill_inputs(&ranks[number], seed, most_tokens);
            fill_inputs(&twins[number], seed, most_tokens);
        }
    }
}

static void compare(unsigned members)
{
    for (int number = 0; number < RANKS; number++) {
        if (members >> number & 1)
            assert_same_outputs(&ranks[number], &twins[number]);
    }
}

static void run_and_compare(unsigned members, void (*job)(struct rank *rank), uint64_t seed)
{
    fill_both(members, seed, job == bulk_layer ? BULK_TOKENS : job == fp8_layers ? 6 : MOST_TOKENS);
    on_both(members, job);
    compare(members);
}

static void assert_route(bool is_mapped)
{
    tl_ep_rank_info info;
    assert_ok(tl_ep_describe_rank(ranks[0].ep, 2, &info, sizeof info));
    assert_string_equal(info.transport, is_mapped ? "mapped" : transport);
    require(standin_count(STANDIN_UNCACHED_ALLOCATIONS) ||
            !strstr(getenv("GPU_STANDIN") ?: "", "hip"));
}

TEST(every_call_gives_the_hosts_bytes)
{
    open_all(ALL, PATIENCE);
    run_and_compare(ALL, bf16_layer, 0);
    require(ranks[0].arrays->counts[0] && ranks[0].arrays->sums[1][0]);
    run_and_compare(ALL, fp8_layers, 1);
    run_and_compare(ALL, bulk_layer, 2);
    ranks[2].leaves_after_counting = twins[2].leaves_after_counting = true;
    fill_both(ALL, 3, 6);
    on_both(ALL, bulk_layer);
    compare(3);
    assert_int_equal(ranks[0].arrays->sources[ranks[0].arrays->ends[2] - 1], -1);
    close_all();
}

/* The application may hold the driver's lock for as long as a step waits. */
TEST(a_peer_is_reached_without_the_driver_whether_or_not_it_is_mapped)
{
    for (unsigned forbids = 0; forbids < 2; forbids++) {
        ranks_without_ipc = 4 * forbids; /* rank 2 can map rank 0's buffer, but not the reverse */
        open_all(5, PATIENCE);
        ranks_without_ipc = 0;
        assert_route(!forbids && (is_mixed || has_fabric));
        fill_both(5, 0, 6);
        standin_hold_work(true);
        for (int number = 0; number < RANKS; number += 2) {
            bf16_layer(&ranks[number]);
            run_barrier(&ranks[number]);
        }
        standin_block_until_idle();
        on_ranks(twins, 5, bf16_layer);
        compare(5);
        close_all();
    }
}

static void drop_rank_2(struct rank *rank)
{
    assert_ok(tl_ep_disconnect(rank->ep, 2, rank->stream));
}

TEST(another_domain_gets_copies_and_a_buffer_that_another_host_has_mapped_is_not_used_again)
{
    if (!has_fabric)
        skip_because("this set-up has no fabric handles");
    standin_inject(STANDIN_OTHER_DOMAIN, true);
    open_all(5, PATIENCE);
    standin_inject(STANDIN_OTHER_DOMAIN, false);
    assert_route(false);
    run_and_compare(5, run_barrier, 0);
    close_all();

    open_all(5, PATIENCE);
    int64_t created = standin_count(STANDIN_CHUNKS_CREATED);
    tl_agent_close(ranks[2].agent);
    assert_eventually(state_of(&ranks[0], 2) == TL_EP_DEAD);
    on_ranks(ranks, 1, drop_rank_2);
    connect_ranks(ranks, 3);
    assert_int_equal(standin_count(STANDIN_CHUNKS_CREATED), created + 1);
    on_both(ALL, rank_close);
}

TEST(a_rank_that_closes_first_leaks_no_buffer_that_another_host_has_mapped)
{
    if (!has_fabric)
        skip_because("this set-up has no fabric handles");
    open_all(5, PATIENCE);
    assert_route(true);
    on_ranks(ranks, 1, rank_close);
    on_ranks(ranks, ALL & ~1u, rank_close);
    on_ranks(twins, ALL, rank_close);
    assert_int_equal(standin_count(STANDIN_CHUNK_MAPPINGS), 0);
}

static void capture_layer(struct rank *rank)
{
    if (!rank->stream)
        return;
    standin_stream_capture(rank->stream, true);
    bf16_layer(rank);
    run_barrier(rank); /* an odd number of calls */
    standin_stream_capture(rank->stream, false);
}

static void replay_layer(struct rank *rank)
{
    if (rank->stream) {
        standin_stream_replay(rank->stream);
    } else {
        bf16_layer(rank);
        run_barrier(rank);
    }
}

static void drop_rank_1(struct rank *rank)
{
    assert_ok(tl_ep_disconnect(rank->ep, 1, rank->stream));
}

TEST(a_graph_stays_valid_while_ranks_join_die_and_are_replaced)
{
    open_all(5, PATIENCE);
    fill_both(ALL, 3, 6);
    on_ranks(ranks, ALL, capture_layer);
    for (int phase = 0; phase < 4; phase++) {
        if (phase == 2) { /* without a goodbye */
            tl_agent_close(ranks[1].agent);
            tl_agent_close(twins[1].agent);
        } else if (phase == 3) {
            assert_int_equal(state_of(&ranks[0], 1), TL_EP_DEAD);
            on_both(5, drop_rank_1);
            on_both(2, rank_close);
            open_rank(1, PATIENCE);
            fill_both(2, 3, 6);
            on_ranks(ranks, 2, capture_layer);
        }
        unsigned members = phase % 2 ? ALL : 5;
        connect_ranks(ranks, members);
        connect_ranks(twins, members);
        fill_both(members, 3, 6);
        on_both(members, replay_layer);
        compare(members);
        assert_int_equal(ranks[0].arrays->mask[1], members != ALL);
    }
    on_both(ALL, rank_close);
}

TEST(a_silent_rank_is_masked_and_rejoins_once_both_unmask)
{
    open_all(5, ROUNDS(2, 4) * SECOND);
    on_ranks(ranks, 1, run_barrier);
    assert_int_equal(state_of(&ranks[0], 2), TL_EP_TIMED_OUT);
    on_ranks(ranks, 4, run_barrier);
    on_ranks(ranks, 4, run_barrier);
    assert_int_equal(state_of(&ranks[2], 0), TL_EP_GAVE_UP);
    on_ranks(ranks, 5, unmask_all);
    run_and_compare(5, bf16_layer, 4);
    close_all();
}

static void replay_dispatch(struct rank *rank)
{
    tl_ep_dispatch_args args = dispatch_args(rank, TL_EP_BF16);
    standin_stream_capture(rank->stream, true);
    assert_ok(tl_ep_dispatch(rank->ep, &args, sizeof args, rank->stream));
    standin_stream_capture(rank->stream, false);
    standin_stream_replay(rank->stream);
}

/* Rank 0 has dropped the layer, while rank 2 goes on to combine, and only then to the next. */
static void part_ways(struct rank *rank)
{
    tl_ep_dispatch_args dispatch = dispatch_args(rank, TL_EP_BF16);
    tl_ep_combine_args combine = combine_args(rank);
    if (rank->number == 2) {
        assert_fails(tl_ep_combine(rank->ep, &combine, sizeof combine, rank->stream),
                     TL_ERR_DISCONNECTED, "rank 1 (it has left)");
        rank_settle(rank);
        tl_ep_check(rank->ep); /* that rank 0 dropped the call, unless the combine said that too */
    }
    memset(rank->arrays->totals, 0, sizeof rank->arrays->totals);
    dispatch.flags = TL_EP_SEND_ONLY;
    assert_ok(tl_ep_dispatch(rank->ep, &dispatch, sizeof dispatch, rank->stream));
    assert_ok(tl_ep_receive(rank->ep, rank->stream));
    assert_ok(tl_ep_combine(rank->ep, &combine, sizeof combine, rank->stream));
    assert_ok(tl_ep_write_mask(rank->ep, rank->arrays->mask, rank->stream));
}

TEST(the_call_after_a_loss_reports_it_and_the_ranks_stay_in_step)
{
    ranks_that_report_losses = ALL;
    open_all(ALL, PATIENCE);
    ranks_that_report_losses = 0;
    fill_both(5, 3, 6);
    on_both(2, rank_close);
    on_ranks(twins, 5, drop_rank_1);
    on_ranks(ranks, 5, replay_dispatch);
    assert_ok(tl_ep_check_misuse(ranks[0].ep));
    assert_fails(tl_ep_check(ranks[0].ep), TL_ERR_DISCONNECTED, "rank 1 (it has left)");
    on_ranks(ranks, 5, part_ways);
    on_ranks(twins, 5, bf16_layer);
    compare(5);
    on_both(5, rank_close);
}

TEST(an_expert_that_does_not_exist_is_reported_and_passed_over)
{
    open_all(1, PATIENCE);
    fill_both(1, 6, 6);
    ranks[0].arrays->experts[2][1] = RANKS * EXPERTS;
    twins[0].arrays->experts[2][1] = -1;
    on_both(1, bf16_layer);
    assert_fails(tl_ep_check(ranks[0].ep), TL_ERR_RANGE, "token 2 picks expert 9");
    ranks[0].arrays->experts[2][1] = -1;
    compare(1);
    tl_ep_dispatch_args args = dispatch_args(&ranks[0], TL_EP_BF16);
    args.tokens = *ranks[0].arrays->tokens + 1;
    assert_fails(tl_ep_dispatch(ranks[0].ep, &args, sizeof args, ranks[0].stream), TL_ERR_INVALID,
                 "aligned to 16");
    close_all();
}

/* The arguments are `mixed`, `fabric` or a transport, and a pattern that picks tests. */
int main(int argc, char **argv)
{
    require(argc > 1);
    is_mixed = !strcmp(argv[1], "mixed");
    has_fabric = !strcmp(argv[1], "fabric");
    transport = is_mixed ? "shm" : has_fabric ? "tcp" : argv[1];
    standin_inject(STANDIN_HAS_IMEX, has_fabric);
    if (!strcmp(transport, "libfabric")) {
        setenv("TOWLINE_RDMA_DEVICES", "tcp", 1);
        need_rdma_library("transports=libfabric");
    }
    if (argc > 2)
        cmocka_set_test_filter(argv[2]);
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_call_gives_the_hosts_bytes),
        cmocka_unit_test(a_peer_is_reached_without_the_driver_whether_or_not_it_is_mapped),
        cmocka_unit_test(a_silent_rank_is_masked_and_rejoins_once_both_unmask),
        cmocka_unit_test(the_call_after_a_loss_reports_it_and_the_ranks_stay_in_step),
        cmocka_unit_test(an_expert_that_does_not_exist_is_reported_and_passed_over),
        cmocka_unit_test(a_graph_stays_valid_while_ranks_join_die_and_are_replaced),
        cmocka_unit_test(a_rank_that_closes_first_leaks_no_buffer_that_another_host_has_mapped),
        cmocka_unit_test(
            another_domain_gets_copies_and_a_buffer_that_another_host_has_mapped_is_not_used_again),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
