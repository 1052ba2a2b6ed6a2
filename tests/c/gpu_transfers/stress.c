/* Seeded round trips between every kind of memory on one link, amid cancels, deregistrations,
 * freezes and kills. Each has its own slice of every pool, and a success must hold its bytes. */
#include "standin/control.h"
#include "support/fixture.h"

enum { POOLS = 4, TRIPS = 12, SLICE = 3 << 19 };

static const struct placement places[POOLS] = {
    {HOST}, {GPU_BLOCK, 0}, {GPU_CHUNKS, 1}, {GPU_PRIVATE, 0}};

/* Each process has its own. */
static struct pool *pools;

static struct trip {
    tl_transfer *transfer;
    size_t offset, size, block, near, far;
    uint64_t seed;
    enum { IDLE, GOING, RETURNING } leg;
    bool may_fail;
} trips[TRIPS];

static tl_region_id far_ids[POOLS];
static size_t round_trips;

static void open_pools(struct node *node, void *ids)
{
    pools = allocate(POOLS * sizeof *pools);
    for (size_t i = 0; i < POOLS; i++) {
        pool_map(&pools[i], (size_t)TRIPS * SLICE, places[i]);
        assert_ok(pool_register(node->agent, &pools[i], 0, pools[i].size, 0, NULL, &pools[i].id));
        if (ids)
            ((tl_region_id *)ids)[i] = pools[i].id;
    }
}

static void close_pools(struct node *node, void *unused)
{
    (void)unused;
    tl_agent_close(node->agent);
    for (size_t i = 0; i < POOLS; i++) {
        assert_guards_untouched(&pools[i]);
        pool_unmap(&pools[i]);
    }
    free(pools);
}

/* Takes the pool's number, and gives its new id. */
static void register_again(struct node *node, void *argument)
{
    struct pool *pool = &pools[*(uint64_t *)argument];
    assert_ok(tl_deregister(node->agent, pool->id));
    assert_ok(pool_register(node->agent, pool, 0, pool->size, 0, NULL, &pool->id));
    *(uint64_t *)argument = pool->id;
}

static void load_metadata(void)
{
    struct blob metadata = child_metadata(&them);
    tl_peer *again;
    assert_ok(tl_peer_add(us.agent, metadata.bytes, metadata.size, &again));
    require(again == peer);
    tl_peer_release(again);
}

static void meet(void)
{
    CALL(&them, open_pools, &far_ids);
    peer = add_peer(child_metadata(&them));
}

static void post_leg(struct trip *trip, enum direction direction)
{
    size_t stride = trip->block + trip->seed % 2;
    tl_run here = {trip->offset, trip->size, 0, 1};
    tl_run there = {trip->offset, trip->block, stride, trip->size / trip->block};
    tl_layout *ours, *theirs;
    assert_ok(tl_layout_create(self, pools[trip->near].id, &here, 1, &ours));
    assert_ok(tl_layout_create(peer, far_ids[trip->far], &there, 1, &theirs));
    assert_ok(direction == WRITE ? tl_transfer_create(ours, theirs, &trip->transfer)
                                 : tl_transfer_create(theirs, ours, &trip->transfer));
    tl_layout_release(ours);
    tl_layout_release(theirs);
    trip->may_fail = false;
    trip->leg = direction == WRITE ? GOING : RETURNING;
    assert_ok(random_below(4) ? tl_transfer_post(trip->transfer)
                              : tl_transfer_post_after(trip->transfer, 0, NULL));
}

static void set_out(struct trip *trip)
{
    size_t block = 8 + random_below((uint64_t)8 << random_below(14));
    size_t most = MIN(SLICE / (block + 1), 40000) >> random_below(8);
    *trip = (struct trip){.offset = (size_t)(trip - trips) * SLICE,
                          .size = block * MAX(most, 1),
                          .block = block,
                          .near = random_below(POOLS),
                          .far = random_below(POOLS),
                          .seed = random_next()};
    fill_pattern(pools[trip->near].bytes + trip->offset, trip->size, trip->seed);
    post_leg(trip, WRITE);
}

static void abandon(struct trip *trip)
{
    tl_transfer_release(trip->transfer);
    *trip = (struct trip){.leg = IDLE};
}

static void advance(struct trip *trip, int64_t patience)
{
    static uint8_t expected[SLICE];
    tl_status status = tl_transfer_wait(trip->transfer, patience);
    if (status == TL_PENDING && !patience)
        return;
    if (!trip->may_fail || status != TL_ERR_STALE)
        assert_ok(status);
    if (!status && trip->leg == GOING) {
        tl_transfer_release(trip->transfer);
        trip->near = random_below(POOLS);
        memset(pools[trip->near].bytes + trip->offset, 0, trip->size);
        post_leg(trip, READ);
        return;
    }
    if (!status) {
        fill_pattern(expected, trip->size, trip->seed);
        assert_same_bytes(pools[trip->near].bytes + trip->offset, expected, trip->size);
        round_trips++;
    }
    abandon(trip);
}

static void step(int64_t patience)
{
    struct trip *trip = &trips[random_below(TRIPS)];
    if (trip->leg == IDLE)
        set_out(trip);
    else if (random_below(8))
        advance(trip, patience);
    else
        abandon(trip);
}

static void deregister_one(bool is_ours)
{
    uint64_t number = random_below(POOLS), id = number;
    for (struct trip *trip = trips; trip < trips + TRIPS; trip++)
        trip->may_fail |= (is_ours ? trip->near : trip->far) == number;
    if (is_ours) {
        register_again(&us, &id);
        return;
    }
    CALL(&them, register_again, &id);
    far_ids[number] = id;
    load_metadata();
}

static void kill_and_replace(const char *options)
{
    child_kill(&them);
    for (struct trip *trip = trips; trip < trips + TRIPS; trip++) {
        require(trip->leg == IDLE || tl_transfer_wait(trip->transfer, PATIENCE) != TL_PENDING);
        abandon(trip);
    }
    open_child(&them, "them", options, POOL_SIZE);
    meet();
}

static void disturb(const char *options)
{
    uint64_t draw = random_below(1000);
    if (draw < 30) {
        deregister_one(draw % 2);
    } else if (draw < 40) {
        child_freeze(&them);
        for (int i = 0; i < TRIPS; i++)
            step(0);
        child_thaw(&them);
    } else if (draw < 42) {
        kill_and_replace(options);
    }
}

TEST(every_success_holds_its_bytes_and_nothing_else_fails)
{
    static const char *const links[] = {"streams=1", "streams=2", "transports=tcp streams=2"};
    const char *seed = getenv("STRESS_SEED");
    if (seed)
        random_seed(strtoull(seed, NULL, 10));
    for (size_t link = 0; link < COUNT_OF(links); link++) {
        round_trips = 0;
        open_pair(links[link], links[link], POOL_SIZE);
        open_pools(&us, NULL);
        meet();
        for (int i = 0; i < ROUNDS(3000, 1000); i++) {
            step(random_below(4) ? 0 : PATIENCE);
            disturb(links[link]);
        }
        for (struct trip *trip = trips; trip < trips + TRIPS; trip++) {
            while (trip->leg != IDLE)
                advance(trip, PATIENCE);
        }
        require(round_trips > 0);
        DO(&them, close_pools);
        close_pools(&us, NULL);
        start_over();
        assert_int_equal(standin_count(STANDIN_PINNED_BYTES), 0);
        assert_int_equal(standin_count(STANDIN_EVENTS), 0);
    }
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {CASE(every_success_holds_its_bytes_and_nothing_else_fails)};
    return RUN_SUITE(tests, "gpu_ipc");
}
