/* Which bytes are packed and which go directly, and the buffers of the packed path. The argument is
 * the library. Slow and failing registration are played by a double in front of the plugin's call.
 */
#include "rdma/observe.h"
#include "standin/control.h"

#define LARGE_POOL (24 * MIB)

static const char *library;

static const char *options(const char *more)
{
    static char text[200];
    snprintf(text, sizeof text, "transports=%s rdma_devices=%s log=warn %s", library,
             getenv("SOFT_ROCE_DEV") ?: "tcp", more);
    return text;
}

static void open_pinned_pair(const char *more, size_t pool_size)
{
    need_rdma_library(options(""));
    open_pair(options(more), options(more), pool_size);
    await_pinning(us.agent);
    DO(&them, await_pinning_in);
}

/* Moves fresh bytes between the same blocks of the two main pools, and checks all of the pool that
 * was written. Returns how many bytes went directly. */
static uint64_t move_runs(enum direction direction, const tl_run *runs, size_t count)
{
    refill_main(&us, NULL);
    DO(&them, refill_main);
    const struct pool *from = direction == READ ? &them.node.main : &us.main;
    uint8_t *source = pool_pattern(from);
    uint8_t *expected = pool_pattern(direction == READ ? &us.main : &them.node.main);
    for (const tl_run *run = runs; run < runs + count; run++) {
        for (uint64_t i = 0, at = GUARD + run->start; i < run->count; i++, at += run->stride)
            memcpy(expected + at, source + at, run->size);
    }
    tl_layout *ours, *theirs;
    assert_ok(tl_layout_create(self, us.main.id, runs, count, &ours));
    assert_ok(tl_layout_create(peer, them.node.main.id, runs, count, &theirs));
    tl_transfer *transfer = directed(direction, keep_layout(ours), keep_layout(theirs));
    assert_ok(run(transfer));
    if (direction == READ)
        assert_same_bytes(us.main.bytes - GUARD, expected, us.main.size + 2 * GUARD);
    else
        assert_child_holds(&them, expected);
    free(source);
    free(expected);
    assert_string_equal(transfer_info(transfer).transport, library);
    return transfer_info(transfer).bytes_direct;
}

static uint64_t move_run(enum direction direction, tl_run run)
{
    return move_runs(direction, &run, 1);
}

TEST(small_pieces_are_packed_and_large_ones_go_directly_within_one_transfer)
{
    open_pinned_pair("", LARGE_POOL);
    static const tl_run mixed[] = {{0, 100, 200, 5000},
                                   {MIB, 8 * MIB, 0, 1},
                                   {10 * MIB, 256, 512, 4000},
                                   {13 * MIB, 2 * MIB, 2 * MIB + 1, 5}};
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        assert_int_equal(move_run(direction, mixed[0]), 0);
        assert_int_equal(move_run(direction, mixed[1]), 8 * MIB);
        /* A batch in which the two kinds meet goes one way as a whole. */
        assert_in_range(move_runs(direction, mixed, COUNT_OF(mixed)), 10 * MIB,
                        18 * MIB + 256 * KIB);
    }
    assert_int_equal(rdma_fallbacks(), 0);
}

TEST(pieces_in_between_are_timed_on_both_paths)
{
    open_pinned_pair("", POOL_SIZE);
    tl_run blocks = {0, 16 * KIB, 20 * KIB, 100};
    for (int round = 0; round < 4; round++)
        assert_int_equal(move_run(READ, blocks), round % 2 ? 0 : blocks.size * blocks.count);
}

TEST(the_direct_path_can_be_turned_off_at_either_end)
{
    for (int is_ours = 0; is_ours < 2; is_ours++) {
        char ours[200];
        snprintf(ours, sizeof ours, "%s", options(is_ours ? "rdma_direct=off" : ""));
        need_rdma_library(ours);
        open_pair(ours, options(is_ours ? "" : "rdma_direct=off"), POOL_SIZE);
        await_pinning(us.agent);
        assert_int_equal(move_run(WRITE, (tl_run){0, POOL_SIZE, 0, 1}), 0);
        assert_int_equal(HASH_COUNT(us.agent->rdma.running->mrs) == 0, is_ours);
        start_over();
    }
}

static void count_operations(struct node *node, void *count)
{
    struct totals totals;
    assert_ok(agent_totals(node->agent, &totals));
    *(uint64_t *)count += totals.rdma.operations;
}

TEST(one_operation_carries_many_small_pieces)
{
    open_pinned_pair("streams=1", LARGE_POOL);
    tl_run rows = {0, 256, 288, LARGE_POOL / 288};
    for (enum direction direction = READ; direction <= WRITE; direction++)
        move_run(direction, rows);
    uint64_t operations = 0;
    count_operations(&us, &operations);
    CALL(&them, count_operations, &operations);
    assert_in_range(operations, 1, 2 * rows.size * rows.count / (256 * KIB));
    char *text;
    assert_ok(tl_metrics_text(us.agent, 0, &text));
    assert_contains(text, "towline_rdma_operations_total{agent=\"us\"} ");
    free(text);
}

/* ---- Registration that is slow, or fails ---- */

static const tl_rdma *real_table;
static tl_rdma table_double;
static atomic_bool regions_wait, fakes_gpudirect;
static _Atomic uint64_t refused_from = UINT64_MAX;

static tl_status register_as_told(void *worker, const tl_rdma_memory *memory, tl_rdma_blob *key,
                                  void **registration)
{
    while (regions_wait && memory->size > BUFFER_SIZE)
        usleep(1000);
    tl_rdma_memory on_host = *memory;
    on_host.place = TL_RDMA_HOST;
    if (fakes_gpudirect && memory->size == BUFFER_SIZE)
        memory = &on_host;
    return memory->size >= refused_from
               ? TL_ERR_UNSUPPORTED
               : real_table->register_memory(worker, memory, key, registration);
}

static const char *refusal(void)
{
    return "Cannot allocate memory";
}

static bool no_worker_is_claimed(void *workers)
{
    return !((struct workers *)workers)->at->is_claimed;
}

struct obstacle {
    bool regions_wait;
    uint64_t refused_from;
    bool fakes_gpudirect; /* for slots alone */
};

/* Registers the main pool again, behind the double. */
static void obstruct(struct node *node, void *argument)
{
    const struct obstacle *obstacle = argument;
    struct workers *workers = workers_of(node->agent->rdma.running);
    deregister_main(node, NULL);
    context_lock(&node->agent->context);
    while (!progress_sleep(&node->agent->context.progress, no_worker_is_claimed, workers,
                           clock_now() + MILLISECOND))
        continue;
    real_table = workers->backend.table;
    table_double = *real_table;
    table_double.register_memory = register_as_told;
    table_double.plugin.last_error = refusal;
    workers->backend.table = &table_double;
    context_unlock(&node->agent->context);
    regions_wait = obstacle->regions_wait;
    refused_from = obstacle->refused_from;
    if ((fakes_gpudirect = obstacle->fakes_gpudirect))
        standin_expose(true);
    assert_ok(
        pool_register(node->agent, &node->main, 0, node->main.size, 0, "main", &node->main.id));
}

static void let_regions_pin(struct node *node, void *argument)
{
    regions_wait = false;
    await_pinning(node->agent);
}

static void open_obstructed_pair(bool is_ours, struct obstacle obstacle)
{
    open_pinned_pair("", LARGE_POOL);
    if (is_ours)
        obstruct(&us, &obstacle);
    else
        CALL(&them, obstruct, &obstacle);
    peer = add_peer(child_metadata(&them));
}

TEST(a_region_is_packed_until_it_is_pinned_and_holds_up_nothing)
{
    tl_run whole = {0, LARGE_POOL, 0, 1};
    for (int is_ours = 0; is_ours < 2; is_ours++) {
        open_obstructed_pair(is_ours, (struct obstacle){true, UINT64_MAX});
        assert_int_equal(move_run(READ, whole), 0);
        assert_uses(library, "");
        if (is_ours)
            let_regions_pin(&us, NULL);
        else
            DO(&them, let_regions_pin);
        for (int trip = 0; trip < 2;
             trip++) /* the news comes between these answers at the latest */
            assert_ok(run(main_transfer(WRITE, 0, 0)));
        assert_int_equal(move_run(WRITE, whole), LARGE_POOL);
        assert_int_equal(rdma_fallbacks(), 0);
        start_over();
    }
}

TEST(memory_that_cannot_be_pinned_gives_one_warning_and_loses_nothing)
{
    /* The second refuses the pools' buffers too, which leaves only messages. */
    static const uint64_t limits[] = {BUFFER_SIZE + 1, BUFFER_SIZE};
    capture_log();
    for (size_t round = 0; round < 2 * COUNT_OF(limits); round++) {
        open_obstructed_pair(round % 2, (struct obstacle){false, limits[round / 2]});
        await_pinning(us.agent);
        DO(&them, await_pinning_in);
        for (enum direction direction = READ; direction <= WRITE; direction++)
            assert_int_equal(move_run(direction, (tl_run){0, 5 * MIB, 0, 1}), 0);
        assert_uses(library, round % 2 ? "our region" : "the peer's region");
        assert_int_equal(rdma_fallbacks(), 1);
        start_over();
        assert_int_equal(times_logged("Cannot allocate memory; raise `ulimit -l`"), round + 1);
    }
}

/* ---- The pools ---- */

static struct buffer_pool *our_pool(bool is_sending)
{
    struct streams *streams = &us.agent->rdma.running->streams;
    return is_sending ? streams->sending : streams->receiving;
}

static unsigned buffers_in_use(bool is_sending)
{
    context_lock(&us.agent->context);
    unsigned count = our_pool(is_sending)->count - our_pool(is_sending)->spare_count;
    context_unlock(&us.agent->context);
    return count;
}

TEST(an_idle_peer_holds_no_buffer)
{
    open_pinned_pair("rdma_direct=off", LARGE_POOL);
    for (enum direction direction = READ; direction <= WRITE; direction++)
        move_run(direction, (tl_run){0, LARGE_POOL, 0, 1});
    assert_int_equal(buffers_in_use(true) + buffers_in_use(false), 0);
    require(our_pool(true)->count && our_pool(false)->count);
}

TEST(a_frozen_peer_that_holds_every_buffer_stops_no_other)
{
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        open_pinned_pair("rdma_direct=off", POOL_SIZE);
        open_child(&bystander, "bystander", options(""), POOL_SIZE);
        context_lock(&us.agent->context);
        our_pool(true)->limit = our_pool(false)->limit = 1;
        context_unlock(&us.agent->context);
        pool_allow_races(&us.main);
        tl_transfer *stuck = endless_transfer(direction);
        post_until_moving(stuck);
        child_freeze(&them);
        tl_peer *other = add_peer(child_metadata(&bystander));
        uint8_t *expected = pool_pattern(&bystander.node.main);
        tl_run half = {0, MIB, 0, 1}, other_half = {MIB, MIB, 0, 1};
        struct pool bounce;
        pool_map(&bounce, MIB, (struct placement){HOST});
        assert_ok(pool_register(us.agent, &bounce, 0, MIB, 0, NULL, &bounce.id));
        tl_layout *ours = layout_of(self, bounce.id, half);
        assert_ok(run(transfer_of(layout_of(other, bystander.node.main.id, half), ours)));
        assert_ok(run(transfer_of(ours, layout_of(other, bystander.node.main.id, other_half))));
        memcpy(expected + GUARD + MIB, expected + GUARD, MIB);
        assert_child_holds(&bystander, expected);
        free(expected);
        child_thaw(&them);
        start_over();
        pool_unmap(&bounce);
    }
}

/* ---- GPU memory ---- */

struct slot_use {
    uint64_t operations;
    unsigned on_gpu, on_host;
};

static void count_slots(struct node *node, void *argument)
{
    struct slot_use *use = argument;
    struct streams *streams = &node->agent->rdma.running->streams;
    count_operations(node, &use->operations);
    context_lock(&node->agent->context);
    for (const struct buffer *at = streams->gpu_pools->spare; at; at = at->next)
        ++*(at->is_on_gpu ? &use->on_gpu : &use->on_host);
    context_unlock(&node->agent->context);
}

static void stop_using_host_buffers(struct node *node, void *argument)
{
    struct streams *streams = &node->agent->rdma.running->streams;
    context_lock(&node->agent->context);
    streams->sending->limit = streams->receiving->limit = 0;
    context_unlock(&node->agent->context);
}

TEST(kernels_pack_into_slots_on_the_gpu_or_else_in_pinned_memory)
{
    if (!getenv("GPU_STANDIN"))
        skip_because("it needs the stand-in for CUDA, which UCX would try to use");
    for (int has_gpudirect = 0; has_gpudirect < 2; has_gpudirect++) {
        struct config ours = config_for("us", options("log=error"), POOL_SIZE),
                      theirs = config_for("them", options("log=error"), POOL_SIZE);
        ours.placement = (struct placement){GPU_BLOCK, 0};
        theirs.placement = (struct placement){GPU_BLOCK, 1};
        child_spawn(&them, NULL);
        child_open(&them, &theirs);
        node_open(&us, &ours);
        self = tl_agent_self(us.agent);
        struct obstacle obstacle = {false, UINT64_MAX, has_gpudirect};
        obstruct(&us, &obstacle);
        CALL(&them, obstruct, &obstacle);
        stop_using_host_buffers(&us, NULL); /* so that every operation is a slot's */
        DO(&them, stop_using_host_buffers);
        peer = add_peer(child_metadata(&them));
        for (enum direction direction = READ; direction <= WRITE; direction++) {
            struct slot_use before = {0}, use = {0};
            CALL(&them, count_operations, &before.operations);
            for (int64_t until = clock_now() + PATIENCE; use.operations <= before.operations;) {
                require(clock_now() < until); /* the first slots are made beside the traffic */
                move_run(direction, (tl_run){0, 576, 640, POOL_SIZE / 640});
                use.operations = 0;
                CALL(&them, count_operations, &use.operations);
            }
            CALL(&them, count_slots, &use);
            count_slots(&us, &use);
            require(has_gpudirect ? use.on_gpu && !use.on_host : use.on_host && !use.on_gpu);
        }
        start_over();
    }
    standin_expose(fakes_gpudirect = false);
}

TEST(fabric_handles_come_before_rdma_and_swappable_memory_is_never_pinned)
{
    if (!getenv("GPU_STANDIN"))
        skip_because("it needs the stand-in for CUDA, which UCX would try to use");
    struct config ours = config_for("us", options("rdma_direct=on"), POOL_SIZE),
                  theirs = config_for("them", options("rdma_direct=on"), POOL_SIZE);
    ours.placement = (struct placement){GPU_CHUNKS, 0};
    theirs.placement = (struct placement){GPU_FABRIC, 1};
    child_spawn(&them, NULL);
    child_open(&them, &theirs);
    node_open(&us, &ours);
    self = tl_agent_self(us.agent);
    peer = add_peer(child_metadata(&them));
    for (enum direction direction = READ; direction <= WRITE; direction++) {
        tl_transfer *transfer = main_transfer(direction, 0, POOL_SIZE);
        assert_ok(run(transfer));
        assert_int_equal(transfer_info(transfer).bytes_mapped, direction == READ ? POOL_SIZE : 0);
        assert_int_equal(transfer_info(transfer).bytes_direct, 0);
    }
    context_lock(&us.agent->context);
    bool has_pinned = us.agent->rdma.running->mrs;
    context_unlock(&us.agent->context);
    require(!has_pinned);
}

int main(int argc, char **argv)
{
    serve_if_child(argc, argv);
    require(argc >= 2);
    library = argv[1];
    argv[1] = argv[0];
    argv++, argc--;
    const struct CMUnitTest tests[] = {
        CASE(small_pieces_are_packed_and_large_ones_go_directly_within_one_transfer),
        CASE(pieces_in_between_are_timed_on_both_paths),
        CASE(the_direct_path_can_be_turned_off_at_either_end),
        CASE(one_operation_carries_many_small_pieces),
        CASE(a_region_is_packed_until_it_is_pinned_and_holds_up_nothing),
        CASE(memory_that_cannot_be_pinned_gives_one_warning_and_loses_nothing),
        CASE(an_idle_peer_holds_no_buffer),
        CASE(a_frozen_peer_that_holds_every_buffer_stops_no_other),
        CASE(kernels_pack_into_slots_on_the_gpu_or_else_in_pinned_memory),
        CASE(fabric_handles_come_before_rdma_and_swappable_memory_is_never_pinned),
    };
    return RUN_SUITE(tests, "tcp");
}
