/* Many threads use one agent at once, in every way, and one may close it under the others. */
#include "support/fixture.h"

#include <pthread.h>
#include <stdatomic.h>

#define WORKERS 6
#define SHARE (POOL_SIZE / 2 + 1001) /* of each pool, per worker; large enough for every stream */

struct worker {
    pthread_t thread;
    unsigned number;
    int rounds;
    tl_region_id region;
    tl_queue *queue;
};

static struct blob their_metadata;
static atomic_bool closing;
static atomic_uint rounds_done, notifications_sent;

/* False once the agent is closed. Nothing else may fail. */
#define went_well(call) check_well(__LINE__, #call, call)

static bool check_well(int line, const char *call, tl_status status)
{
    bool was_cut_off = closing && (status == TL_ERR_CLOSED || status == TL_ERR_OUTCOME_UNKNOWN);
    if (status != TL_OK && !was_cut_off)
        check_status(__FILE__, line, call, status, TL_OK, NULL);
    return status == TL_OK;
}

static tl_status await(struct worker *worker, tl_transfer *transfer)
{
    size_t index;
    uint64_t tag;
    switch (random_below(4)) {
    case 0:
        assert_eventually(tl_transfer_wait(transfer, 0) != TL_PENDING);
        break;
    case 1:
        assert_ok(tl_transfer_wait_any(&transfer, 1, PATIENCE, &index));
        break;
    case 2:
        assert_ok(tl_queue_watch(worker->queue, transfer, worker->number));
        require(is_readable(tl_queue_fd(worker->queue), PATIENCE));
        assert_ok(tl_queue_take(worker->queue, &tag));
        break;
    default:
        return tl_transfer_wait(transfer, PATIENCE);
    }
    return tl_transfer_wait(transfer, 0);
}

static bool move(struct worker *worker, tl_layout *source, tl_layout *destination)
{
    tl_transfer *transfer;
    assert_ok(tl_transfer_create(source, destination, &transfer));
    bool open = true, notifies = random_below(3) == 0;
    if (random_below(4) == 0) {
        open = went_well(tl_transfer_post(transfer));
        pause_for((int64_t)random_below(100 * MICROSECOND));
        tl_transfer_cancel(transfer);
    }
    open = open && (!notifies || went_well(tl_transfer_set_notification(transfer, "", 0))) &&
           went_well(tl_transfer_post(transfer)) && went_well(await(worker, transfer));
    notifications_sent += open && notifies;
    tl_transfer_release(transfer);
    return open;
}

/* Registers its share, writes it to the peer, reads it back, and checks it. */
static bool round_trip(struct worker *worker)
{
    uint64_t offset = (uint64_t)worker->number * SHARE,
             size = 1 + random_below(random_below(10) ? 40000 : SHARE);
    uint8_t *sent = us.main.bytes + offset, *returned = us.spare.bytes + offset;
    fill_pattern(sent, size, random_next());
    tl_peer *refreshed = NULL;
    tl_layout *source = NULL, *remote = NULL, *destination = NULL;
    tl_run share = {offset, size, 0, 1};
    bool open =
        went_well(tl_peer_add(us.agent, their_metadata.bytes, their_metadata.size, &refreshed)) &&
        went_well(pool_register(us.agent, &us.main, offset, size, 0, NULL, &worker->region)) &&
        went_well(tl_layout_create(self, worker->region, &(tl_run){0, size, 0, 1}, 1, &source)) &&
        went_well(tl_layout_create(refreshed, them.node.main.id, &share, 1, &remote)) &&
        went_well(tl_layout_create(self, us.spare.id, &share, 1, &destination)) &&
        move(worker, source, remote) && went_well(tl_deregister(us.agent, worker->region)) &&
        move(worker, remote, destination);
    if (open)
        assert_same_bytes(returned, sent, size);
    tl_layout_release(source);
    tl_layout_release(remote);
    tl_layout_release(destination);
    tl_peer_release(refreshed);
    return open;
}

static void *work(void *argument)
{
    struct worker *worker = argument;
    random_seed(worker->number + 1000 * (uint64_t)rounds_done);
    for (int round = 0; round < worker->rounds && round_trip(worker); round++)
        rounds_done++;
    return NULL;
}

/* A cancelled read may still be reading there when the next write lands. */
static void allow_races(struct node *node, void *argument)
{
    (void)argument;
    pool_allow_races(&node->main);
}

static void start_workers(struct worker *workers, int rounds)
{
    DO(&them, allow_races);
    their_metadata = child_metadata(&them);
    closing = false;
    notifications_sent = 0;
    for (unsigned i = 0; i < WORKERS; i++) {
        workers[i] = (struct worker){.number = i, .rounds = rounds};
        assert_ok(tl_queue_create(us.agent, &workers[i].queue));
        require(pthread_create(&workers[i].thread, NULL, work, &workers[i]) == 0);
    }
}

static void join_workers(struct worker *workers)
{
    for (unsigned i = 0; i < WORKERS; i++) {
        pthread_join(workers[i].thread, NULL);
        tl_queue_release(workers[i].queue);
    }
}

TEST(threads_share_one_agent)
{
    struct worker workers[WORKERS];
    open_pair("", "", WORKERS * SHARE);
    start_workers(workers, ROUNDS(300, 60));
    join_workers(workers);
    assert_int_equal(child_info(&them).notifications_waiting, notifications_sent);
    assert_int_equal(agent_info(us.agent).live_transfers, 0);
    assert_int_equal(agent_info(us.agent).regions, 2);
    assert_guards_untouched(&us.spare);
    DO(&them, check_guards);
}

static void *wait_for_notifications_then_close(void *argument)
{
    (void)argument;
    tl_notification *taken;
    size_t count;
    assert_status(tl_notification_take(us.agent, TL_FOREVER, &taken, 1, &count), TL_ERR_CLOSED);
    tl_agent_close(us.agent);
    return NULL;
}

TEST(closing_under_traffic_stops_every_thread)
{
    open_child(&them, "them", "", WORKERS * SHARE);
    for (int round = 0; round < ROUNDS(8, 3); round++) {
        struct worker workers[WORKERS];
        pthread_t listener;
        open_us("", WORKERS * SHARE);
        require(pthread_create(&listener, NULL, wait_for_notifications_then_close, NULL) == 0);
        unsigned enough = rounds_done + 1 + (unsigned)random_below(60);
        start_workers(workers, INT32_MAX);
        assert_eventually(rounds_done >= enough);
        closing = true;
        tl_agent_close(us.agent);
        join_workers(workers);
        pthread_join(listener, NULL);
        assert_guards_untouched(&us.spare);
        node_close(&us);
    }
}

static void exchange_with(struct node *node, void *argument)
{
    const struct blob *metadata = argument;
    tl_peer *other;
    assert_ok(tl_peer_add(node->agent, metadata->bytes, metadata->size, &other));
    tl_peer *here = tl_agent_self(node->agent);
    tl_region_id theirs = region_named(other, "spare");
    size_t half = node->main.size / 2;
    tl_transfer *write = transfer_between(here, node->main.id, 0, other, theirs, 0, half),
                *read = transfer_between(other, theirs, half, here, node->main.id, half, half);
    for (int round = 0; round < ROUNDS(20, 4); round++) {
        assert_ok(tl_transfer_post(write));
        assert_ok(run(read));
        assert_ends(write, TL_OK);
    }
    tl_transfer_release(write);
    tl_transfer_release(read);
    tl_peer_release(other);
}

TEST(two_agents_read_and_write_each_other_at_once)
{
    open_pair("", "", 8 * MIB);
    struct blob ours = agent_metadata(us.agent), theirs = child_metadata(&them);
    uint8_t *their_main = pool_pattern(&them.node.main),
            *their_spare = pool_pattern(&them.node.spare);
    child_begin(&them, exchange_with, &ours, sizeof ours);
    exchange_with(&us, &theirs);
    child_finish(&them, &ours, sizeof ours);
    assert_int_equal(agent_info(us.agent).live_transfers, 0);
    assert_same_bytes(us.spare.bytes, their_main + GUARD, 4 * MIB);
    assert_same_bytes(us.main.bytes + 4 * MIB, their_spare + GUARD + 4 * MIB, 4 * MIB);
    free(their_main);
    free(their_spare);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(threads_share_one_agent),
        CASE(closing_under_traffic_stops_every_thread),
        CASE(two_agents_read_and_write_each_other_at_once),
    };
    return RUN_SUITE(tests, NULL);
}
