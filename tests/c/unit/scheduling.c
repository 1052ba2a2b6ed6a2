/* Whose bytes go next, on which loop, and how many cores there are, on made-up machines. */
#include "loop/balance.h"
#include "transfer/executor.h"

#include "platform/cores.h"
#include "support/fixture.h"
#include "support/network.h"

#include <limits.h>

static void join(tl_transfer *transfer, uint64_t bytes, tl_transfer **queue)
{
    transfer->info.bytes = transfer->bytes_unsent = transfer->bytes_at_cursors = bytes;
    transfer->phase = PHASE_MOVING;
    transfer_enqueue(transfer, queue, bytes);
}

static uint64_t serve(tl_transfer *transfer)
{
    uint64_t bytes = MIN(transfer->bytes_unsent, 256 * KIB);
    transfer_issued(transfer, bytes, bytes == transfer->bytes_unsent);
    return bytes;
}

TEST(a_wait_follows_a_transfers_own_size_and_equal_ones_keep_their_order)
{
    static tl_transfer huge[100], small;
    tl_transfer *queue = NULL;
    for (size_t i = 0; i < COUNT_OF(huge); i++)
        join(&huge[i], GIB, &queue);
    for (uint64_t bytes = 1; bytes <= 64 * MIB; bytes *= 2) {
        uint64_t served = 0;
        for (join(&small, bytes, &queue); small.queue;)
            served += serve(queue);
        require(served <= 2 * bytes + 256 * KIB);
    }
    require(huge[0].bytes_unsent < GIB && huge[1].bytes_unsent == GIB);
}

TEST(a_queue_holds_exactly_those_that_joined_and_have_not_left)
{
    static tl_transfer all[40];
    tl_transfer *queue = NULL, *at;
    for (int step = 0; step < 20000; step++) {
        tl_transfer *transfer = &all[random_below(COUNT_OF(all))];
        if (random_below(3) == 0)
            join(transfer, 1 + random_below(1ULL << (10 + random_below(14))), &queue);
        else if (random_below(3) == 0)
            transfer_dequeue(transfer);
        else if (queue)
            serve(queue);
        size_t listed, joined = 0;
        DL_COUNT(queue, at, listed);
        for (size_t i = 0; i < COUNT_OF(all); i++)
            joined += all[i].queue != NULL;
        assert_int_equal(listed, joined);
    }
}

/* Lanes that each want so much of a core all start on the first loop. Gives how many are used. */
static unsigned loops_used(unsigned lanes, unsigned demand, unsigned loops)
{
    unsigned places[64] = {0}, counts[MAX_LOOPS] = {lanes}, moves = 0, used = 0;
    for (int check = 0; check < 20; check++) {
        unsigned loads[MAX_LOOPS], shares[MAX_LOOPS];
        for (unsigned i = 0; i < loops; i++) {
            loads[i] = MIN(counts[i] * demand, 1000);
            shares[i] = loads[i] / MAX(counts[i], 1);
        }
        moves = 0;
        for (unsigned *place = places; place < places + lanes; place++) {
            unsigned load = shares[*place], to = balance_choose(loads, loops, *place, load);
            loads[*place] -= load;
            loads[to] += load;
            counts[*place]--;
            counts[to]++;
            moves += to != *place;
            *place = to;
        }
    }
    assert_int_equal(moves, 0);
    for (unsigned i = 0; i < loops; i++)
        used += counts[i] > 0;
    return used;
}

TEST(lanes_spread_over_as_many_loops_as_they_need_and_then_stay)
{
    assert_int_equal(loops_used(1, 1000, 8), 1);
    assert_int_equal(loops_used(8, 50, 8), 1);
    assert_int_equal(loops_used(4, 1000, 8), 4);
    assert_int_equal(loops_used(8, 1000, 8), 8);
    assert_int_equal(loops_used(64, 1000, 16), 16);
    assert_int_equal(loops_used(8, 1000, 1), 1);
    require(loops_used(16, 100, 16) >= 3);
}

static unsigned quota_after(const char *listing, const char *script)
{
    char root[] = "/tmp/towline-cgroup-XXXXXX";
    require(mkdtemp(root));
    run_in(NULL,
           "cd %s && mkdir -p proc/self sys/fs/cgroup && printf '%s' > proc/self/cgroup && "
           "cd sys/fs/cgroup && %s",
           root, listing, script);
    unsigned cores = cores_in_quota(root);
    run_in(NULL, "rm -r %s", root);
    return cores;
}

TEST(the_tightest_quota_of_either_version_counts)
{
    assert_int_equal(quota_after("0::/\\n", "echo max 100000 > cpu.max"), UINT_MAX);
    assert_int_equal(quota_after("0::/not/mounted\\n", "echo 50000 100000 > cpu.max"), 1);
    assert_int_equal(quota_after("0::/pod/main\\n",
                                 "mkdir -p pod/main && echo 250000 100000 > pod/cpu.max && "
                                 "echo 800000 100000 > pod/main/cpu.max"),
                     3);
    assert_int_equal(
        quota_after("5:cpuset:/\\n4:cpu,cpuacct:/job\\n",
                    "mkdir -p cpu,cpuacct/job && cd cpu,cpuacct && "
                    "echo -1 > cpu.cfs_quota_us && echo 4000 > job/cpu.cfs_quota_us && "
                    "echo 1000 > job/cpu.cfs_period_us"),
        4);
}

TEST(cores_are_listed_singly_and_in_ranges)
{
    cpu_set_t cores;
    assert_ok(cores_from_text(" 0-0, 0 ", &cores));
    require(CPU_COUNT(&cores) == 1 && CPU_ISSET(0, &cores));
    static const char *const wrong[] = {"99999", "0-", "-1", "1-0", "all", ","};
    for (size_t i = 0; i < COUNT_OF(wrong); i++)
        assert_status(cores_from_text(wrong[i], &cores), TL_ERR_INVALID);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(a_wait_follows_a_transfers_own_size_and_equal_ones_keep_their_order),
        CASE(a_queue_holds_exactly_those_that_joined_and_have_not_left),
        CASE(lanes_spread_over_as_many_loops_as_they_need_and_then_stay),
        CASE(the_tightest_quota_of_either_version_counts),
        CASE(cores_are_listed_singly_and_in_ranges),
    };
    return RUN_SUITE(tests, "shm");
}
