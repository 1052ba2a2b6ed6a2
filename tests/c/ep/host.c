/* What only C can test of groups on the host. tests/python/ has their results and membership. */
#include "ep/rig.h"

#include "ep/cpu/arithmetic.h"
#include "ep/link.h"

#define ALL 7u

static struct rank ranks[RANKS], twins[RANKS];

static void open_all(struct rank *all, const char *transport)
{
    for (int number = 0; number < RANKS; number++)
        rank_open(all, number, false, transport, PATIENCE);
    connect_ranks(all, ALL);
}

TEST(every_set_of_instructions_gives_the_same_bits)
{
    enum { CHANNELS = 1 << 16, COUNT = 5 };
    static uint16_t rows[COUNT][CHANNELS + 1];
    static struct {
        char codes[2][CHANNELS], sums[2 * CHANNELS];
        uint32_t scales[2][CHANNELS / 128];
    } first, other;
    const char *from[COUNT] = {0};
    float weights[COUNT];
    for (int row = 0; row < COUNT; row++) {
        fill_pattern(rows[row], sizeof *rows, (uint64_t)row);
        for (int channel = 0; channel < CHANNELS / 2; channel++) /* close enough to interact */
            rows[row][channel] = (rows[row][channel] & 0x8fff) | 0x3000;
        from[row] = row == 1 ? NULL : (char *)(rows[row] + 1);
        weights[row] = (float)random_below(1 << 24) / 3;
    }
    for (const struct arithmetic *kind = arithmetics; kind->name; kind++) {
        if (!kind->is_supported())
            continue;
        for (int rounds = 0; rounds < 2; rounds++)
            kind->quantise(other.codes[rounds], other.scales[rounds], from[0], CHANNELS, rounds);
        kind->add_rows(other.sums, from, weights, COUNT, 2 * CHANNELS - 16);
        if (kind == arithmetic_in_use())
            first = other;
        assert_same_bytes(&other, &first, sizeof first);
    }
}

TEST(a_sum_is_rounded_once_for_each_term)
{
    /* The second term falls just short of a tie between two floats, where a double lands on it. */
    const uint16_t one[8] = {0x3f80}, factor[8] = {0x3f97};
    const union {
        uint32_t bits[2];
        float values[2];
    } weights = {{0x3f817fff, 0x335901b2}};
    for (const struct arithmetic *kind = arithmetics; kind->name; kind++) {
        uint16_t sums[8];
        if (!kind->is_supported())
            continue;
        kind->add_rows((char *)sums, (const char *[]){(char *)one, (char *)factor}, weights.values,
                       2, sizeof sums);
        assert_int_equal(sums[0], 0x3f81);
    }
}

static void assert_twins_agree(void)
{
    void (*const jobs[])(struct rank *) = {bf16_layer, fp8_layers, bulk_layer};
    for (uint64_t seed = 0; seed < ROUNDS(12, 6); seed++) {
        for (int number = 0; number < RANKS; number++) {
            fill_inputs(&ranks[number], seed, seed % 3 == 2 ? BULK_TOKENS : MOST_TOKENS);
            fill_inputs(&twins[number], seed, seed % 3 == 2 ? BULK_TOKENS : MOST_TOKENS);
        }
        on_ranks(ranks, ALL, jobs[seed % 3]);
        on_ranks(twins, ALL, jobs[seed % 3]);
        for (int number = 0; number < RANKS; number++)
            assert_same_outputs(&ranks[number], &twins[number]);
    }
}

static void close_twins(void)
{
    on_ranks(ranks, ALL, rank_close);
    on_ranks(twins, ALL, rank_close);
}

TEST(mapped_ranks_and_ranks_over_tcp_agree)
{
    open_all(ranks, "shm");
    open_all(twins, "tcp");
    assert_twins_agree();
    close_twins();
}

/* The second size makes more blocks than there are rows. */
TEST(any_number_of_threads_gives_the_same_bits)
{
    for (int round = 0; round < 2; round++) {
        threads_of_ranks = 1;
        open_all(ranks, "shm");
        threads_of_ranks = 3 + round;
        open_all(twins, round ? "shm" : "tcp");
        threads_of_ranks = 0;
        for (int number = 0; number < RANKS; number++)
            twins[number].ep->pool.thread_work = round ? 64 : 32 * KIB;
        assert_twins_agree();
        for (int number = 0; number < RANKS; number++) {
            assert_int_equal(ranks[number].ep->pool.started, 0);
            assert_int_equal(twins[number].ep->pool.started, 2 + round);
        }
        close_twins();
    }
}

TEST(every_way_gives_the_same_bits)
{
    open_all(ranks, "shm");
    open_all(twins, "shm");
    for (int number = 0; number < RANKS; number++)
        twins[number].ep->tuner.classes[0].best =
            STRATEGY_STREAMS_MESSAGES | STRATEGY_CACHES_OUTPUT | STRATEGY_ONE_THREAD;
    assert_twins_agree();
    close_twins();
}

/* Each choice that is not the quickest way's costs a fifth more, and some calls lose the core. */
static void tune(struct tuner *tuner, uint64_t size, unsigned quickest, unsigned calls)
{
    unsigned others = 0;
    for (unsigned call = 0; call < calls; call++) {
        tuner_begin_call(tuner, call >> (quickest % 2) & 1, size);
        int64_t time = (5 + __builtin_popcount(tuner->strategy ^ quickest)) * MILLISECOND;
        if (tuner->is_timed)
            tuner_add(tuner, size, time * (1 + tuner->is_combine) * (call % 5 ? 1 : 10));
        others += tuner->strategy != quickest;
    }
    assert_int_equal(tuner->strategy, quickest);
    require(others < 32);
}

TEST(the_tuner_follows_the_quickest_way_for_each_size)
{
    struct tuner tuner = {0};
    for (unsigned period = 0; period < 24; period++) {
        tune(&tuner, MIB, period * 5 % 8, TUNER_PERIOD / 4);
        tune(&tuner, 16 * MIB, period * 3 % 8, TUNER_PERIOD / 4);
        tune(&tuner, 64 * KIB, 0, TUNER_PERIOD / 4);
        tune(&tuner, MIB, period * 5 % 8, TUNER_PERIOD / 4);
    }
}

struct tally {
    atomic_uint inside;
    unsigned runs[64];
};

static void meet_another_thread(const void *argument, unsigned block, unsigned blocks)
{
    struct tally *tally = (struct tally *)argument;
    require(blocks <= COUNT_OF(tally->runs));
    tally->inside++;
    tally->runs[block]++;
    assert_eventually(tally->inside >= 2);
}

TEST(a_pool_runs_each_block_once_on_several_threads)
{
    static struct ep_pool pool;
    cpu_set_t cores;
    system_cores(&cores);
    pool_init(&pool, &cores);
    for (unsigned round = 0; round < 300; round++) {
        struct tally tally = {0};
        pool_run(
            &pool,
            &(struct pool_job){meet_another_thread, &tally, (2 + round % 7) * pool.thread_work},
            2 + round % 4);
        for (unsigned block = 0; block < COUNT_OF(tally.runs); block++)
            assert_int_equal(tally.runs[block], block < pool.shares * pool.share_blocks);
    }
    pool_destroy(&pool);
}

static void pose_on(struct rank *rank, uint64_t host, int first_core, int cores)
{
    rank->ep->host = host;
    rank->ep->core_count = (unsigned)cores;
    CPU_ZERO(&rank->ep->cores);
    for (int core = first_core; core < first_core + cores; core++)
        CPU_SET(core, &rank->ep->cores);
}

TEST(ranks_divide_only_the_cores_that_they_share)
{
    static const struct {
        int host, first_core, cores;
        unsigned threads;
    } cases[][RANKS] = {
        {{1, 0, 12, 4}, {1, 0, 12, 4}, {1, 0, 12, 4}}, {{1, 0, 2, 1}, {1, 0, 2, 1}, {1, 0, 2, 1}},
        {{1, 0, 6, 3}, {1, 0, 6, 3}, {1, 6, 6, 6}},    {{1, 0, 6, 6}, {2, 0, 6, 6}, {3, 0, 200, 8}},
        {{0, 0, 6, 2}, {2, 0, 6, 3}, {3, 0, 6, 3}},
    };
    for (size_t i = 0; i < COUNT_OF(cases); i++) {
        for (int number = 0; number < RANKS; number++) {
            rank_open(ranks, number, false, i % 2 ? "tcp" : "shm", PATIENCE);
            pose_on(&ranks[number], (uint64_t)cases[i][number].host, cases[i][number].first_core,
                    cases[i][number].cores);
        }
        connect_ranks(ranks, ALL);
        for (int number = 0; number < RANKS; number++)
            assert_int_equal(ep_threads(ranks[number].ep), cases[i][number].threads);
        for (int peer = 1; peer < RANKS; peer++)
            assert_ok(tl_ep_disconnect(ranks[0].ep, peer, NULL));
        assert_int_equal(ep_threads(ranks[0].ep), MIN(cases[i][0].cores, 8));
        on_ranks(ranks, ALL, rank_close);
    }
}

/* Changes words of its header, and of what follows: counts, and the first row's record. */
static void damage_message(const struct rank *sender, int receiver)
{
    tl_u32 *words = (tl_u32 *)sender->ep->context.pairs[receiver].outgoing;
    for (uint64_t count = 1 + random_below(3); count--;) {
        size_t index = EP_PARAMS + random_below(44 - EP_PARAMS);
        words[index] = random_below(2) ? (tl_u32)random_next() : (tl_u32)random_below(120);
    }
}

static tl_status send_half(struct rank *rank, uint64_t round)
{
    tl_ep_dispatch_args dispatch = dispatch_args(rank, round / 2 % 4);
    tl_ep_combine_args combine = combine_args(rank);
    dispatch.flags = combine.flags = TL_EP_SEND_ONLY;
    return round % 2 ? tl_ep_combine(rank->ep, &combine, sizeof combine, NULL)
                     : tl_ep_dispatch(rank->ep, &dispatch, sizeof dispatch, NULL);
}

TEST(a_damaged_message_reaches_nothing_outside_the_outputs)
{
    open_all(ranks, "shm");
    size_t refusals = 0;
    for (int number = 0; number < RANKS; number++)
        fill_inputs(&ranks[number], 0, 8);
    /* Alone in their allocations, where a sanitizer guards them. */
    tl_ep_dispatch_args guarded = dispatch_args(&ranks[0], TL_EP_BF16);
    guarded.rows = allocate((size_t)EXPERTS * ROWS * HIDDEN * 2);
    guarded.handle.sources = allocate((size_t)EXPERTS * ROWS * 4);
    guarded.flags = TL_EP_SEND_ONLY;
    for (uint64_t round = 0; round < 2000; round++) {
        for (int number = 0; number < RANKS; number++)
            assert_ok(number || round % 8
                          ? send_half(&ranks[number], round)
                          : tl_ep_dispatch(ranks[0].ep, &guarded, sizeof guarded, NULL));
        damage_message(&ranks[1], 0);
        for (int number = 0; number < RANKS; number++) {
            tl_status status = tl_ep_receive(ranks[number].ep, NULL);
            require(!status || status == TL_ERR_PROTOCOL || status == TL_ERR_INVALID);
            refusals += status == TL_ERR_PROTOCOL;
        }
    }
    require(refusals);
    on_ranks(ranks, ALL, bf16_layer);
    on_ranks(ranks, ALL, rank_close);
    free(guarded.rows);
    free(guarded.handle.sources);
}

TEST(stray_notifications_change_nothing)
{
    open_all(ranks, "tcp");
    struct ep_link *link = connected_link(ranks[1].ep, 0);
    for (int round = 0; round < 500; round++) {
        uint8_t bytes[128];
        fill_pattern(bytes, sizeof bytes, (uint64_t)round);
        struct ep_control control = {(uint32_t)random_below(6), (uint32_t)random_below(RANKS + 1),
                                     random_next(), link->remote_buffer_id, random_next()};
        memcpy(bytes, &control, sizeof control);
        assert_ok(tl_notify(link->peer, bytes, random_below(sizeof bytes), NULL));
    }
    on_ranks(ranks, ALL, run_barrier);
    assert_int_equal(state_of(&ranks[0], 1), TL_EP_ACTIVE);
    assert_ok(tl_ep_disconnect(ranks[0].ep, 1, NULL));
    assert_ok(tl_ep_disconnect(ranks[1].ep, 0, NULL));
    connect_ranks(ranks, ALL);
    on_ranks(ranks, ALL, run_barrier);
    on_ranks(ranks, ALL, rank_close);
}

TEST(what_a_peer_writes_over_a_buffer_header_is_never_followed)
{
    open_all(ranks, "tcp");
    for (int peer = 1; peer < RANKS; peer++)
        memset(connected_link(ranks[0].ep, peer)->buffer, 0x5a, BUFFER_HEADER_SIZE);
    assert_ok(tl_ep_disconnect(ranks[0].ep, 1, NULL));
    assert_ok(tl_ep_disconnect(ranks[2].ep, 1, NULL));
    on_ranks(ranks, 5, run_barrier);
    assert_int_equal(state_of(&ranks[0], 2), TL_EP_ACTIVE);
    on_ranks(ranks, ALL, rank_close);
}

/* Rank 0 says that it is ready, and looks again only once rank 1 has greeted it for a twin. */
static atomic_bool is_held, is_greeted_again;

static int hold_rank_0(void *unused)
{
    (void)unused;
    is_held = ranks[0].ep->links[1]->has_sent_ready;
    assert_eventually(!is_held || is_greeted_again);
    return 0;
}

static int hold_rank_1(void *unused)
{
    (void)unused;
    const struct ep_link *link = ranks[1].ep->links[0];
    assert_eventually(!link->peer || link->has_sent_ready || is_held);
    return 0;
}

static int has_greeted_rank_0(void *unused)
{
    (void)unused;
    tl_ep *ep = ranks[0].ep;
    struct ep_control control = {0};
    ep_poll_notifications(ep, 0);
    pthread_mutex_lock(&ep->link_lock);
    if (ep->hellos[1])
        memcpy(&control, ep->hellos[1]->message, sizeof control);
    pthread_mutex_unlock(&ep->link_lock);
    return is_greeted_again = control.from_buffer == twins[1].ep->links[0]->buffer_id;
}

static tl_status connect_to(struct rank *rank, struct rank *other, int (*look)(void *argument))
{
    tl_peer *peer = peer_of(rank, other);
    tl_status status =
        tl_ep_connect(rank->ep, &other->number, &peer, 1, &(tl_patience){PATIENCE, look});
    tl_peer_release(peer);
    return status;
}

static void connect_in_turn(struct rank *rank)
{
    assert_ok(connect_to(rank, &ranks[!rank->number], rank->number ? hold_rank_1 : hold_rank_0));
    if (rank->number && is_held)
        assert_int_equal(connect_to(&twins[1], ranks, has_greeted_rank_0), TL_ERR_CANCELLED);
}

TEST(a_peer_that_has_met_us_is_not_swapped_for_its_next_group)
{
    rank_open(ranks, 0, false, "tcp", PATIENCE);
    rank_open(ranks, 1, false, "tcp", PATIENCE);
    rank_open(twins, 1, false, "tcp", PATIENCE);
    on_ranks(ranks, 3, connect_in_turn);
    require(connected_link(ranks[0].ep, 1)->remote_buffer_id ==
            connected_link(ranks[1].ep, 0)->buffer_id);
    on_ranks(ranks, 3, rank_close);
    rank_close(&twins[1]);
}

static void wait_or_close(struct rank *rank)
{
    if (rank->number == 0) {
        tl_status status = tl_ep_barrier(rank->ep, NULL);
        require(status == TL_ERR_CANCELLED || status == TL_ERR_CLOSED);
    } else {
        pause_for(20 * MILLISECOND);
        tl_ep_close(rank->all[0].ep);
    }
}

TEST(closing_ends_another_threads_wait)
{
    open_all(ranks, "shm");
    on_ranks(ranks, 3, wait_or_close);
    assert_fails(tl_ep_barrier(ranks[0].ep, NULL), TL_ERR_CLOSED, "group is closed");
    assert_eventually(state_of(&ranks[2], 0) == TL_EP_LEFT);
    on_ranks(ranks, ALL, rank_close);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_set_of_instructions_gives_the_same_bits),
        cmocka_unit_test(a_sum_is_rounded_once_for_each_term),
        cmocka_unit_test(mapped_ranks_and_ranks_over_tcp_agree),
        cmocka_unit_test(any_number_of_threads_gives_the_same_bits),
        cmocka_unit_test(every_way_gives_the_same_bits),
        cmocka_unit_test(the_tuner_follows_the_quickest_way_for_each_size),
        cmocka_unit_test(a_pool_runs_each_block_once_on_several_threads),
        cmocka_unit_test(ranks_divide_only_the_cores_that_they_share),
        cmocka_unit_test(a_damaged_message_reaches_nothing_outside_the_outputs),
        cmocka_unit_test(stray_notifications_change_nothing),
        cmocka_unit_test(what_a_peer_writes_over_a_buffer_header_is_never_followed),
        cmocka_unit_test(a_peer_that_has_met_us_is_not_swapped_for_its_next_group),
        cmocka_unit_test(closing_ends_another_threads_wait),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
