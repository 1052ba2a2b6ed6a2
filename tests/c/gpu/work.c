/* Queues, copies, adds and events. */
#include "gpu/rig.h"

#include <pthread.h>

#define GPU 1
#define BLOCKS 1000
#define BLOCK ((size_t)512)

static struct device_queue *queue;
static struct device_event *event;
static struct segment *list;
static uint64_t source, destination;

/* The list reverses the blocks, so no two of its segments merge. */
static int open_all(void **state)
{
    (void)state;
    source = alloc_pattern(GPU, STANDIN_BLOCK, BLOCKS * BLOCK, 0, 1);
    destination = standin_alloc(GPU, STANDIN_BLOCK, BLOCKS * BLOCK, 0);
    assert_ok(device_queue_open(GPU, 25, &queue));
    assert_ok(device_event_open(GPU, &event));
    assert_ok(device_alloc_pinned(GPU, BLOCKS * sizeof *list, (void **)&list));
    for (size_t i = 0; i < BLOCKS; i++)
        list[i] =
            (struct segment){destination + i * BLOCK, source + (BLOCKS - 1 - i) * BLOCK, BLOCK};
    return 0;
}

static int close_all(void **state)
{
    device_free_pinned(GPU, list);
    device_event_close(event);
    device_queue_close(queue);
    standin_free(source);
    standin_free(destination);
    return check_nothing_is_left(state);
}

static tl_status finish(void)
{
    return device_event_record(event, device_queue_stream(queue)) ?: device_event_wait(event);
}

static void assert_list_was_copied(size_t count)
{
    for (size_t i = 0; i < count; i++)
        assert_same_bytes(standin_back_door(list[i].to), standin_back_door(list[i].from), BLOCK);
}

static bool uses_kernel(void)
{
    tl_gpu_info info;
    assert_ok(tl_gpu_describe(&info, sizeof info));
    return strstr(info.explanation, "by the gather kernel") != NULL;
}

TEST(a_list_is_one_call_of_the_kind_that_the_explanation_names)
{
    enum standin_counter calls = uses_kernel() ? STANDIN_LAUNCHES : STANDIN_BATCH_COPIES;
    int64_t before = standin_count(calls);
    assert_ok(device_queue_copy(queue, list, 3));
    assert_ok(device_queue_copy(queue, list, BLOCKS));
    assert_ok(finish());
    assert_list_was_copied(BLOCKS);
    assert_int_equal(standin_count(calls) - before, 2);
}

TEST(the_share_caps_the_grid)
{
    if (!uses_kernel())
        skip_because("a batched copy has no grid");
    assert_ok(device_queue_copy(queue, list, BLOCKS));
    assert_int_equal(standin_count(STANDIN_LAST_GRID), STANDIN_MULTIPROCESSORS / 4);
    assert_ok(device_queue_copy(queue, list, 2));
    assert_int_equal(standin_count(STANDIN_LAST_GRID), 2);
    assert_ok(finish());
    device_queue_close(queue);
    assert_ok(device_queue_open(GPU, 1, &queue));
    assert_ok(device_queue_copy(queue, list, BLOCKS));
    assert_int_equal(standin_count(STANDIN_LAST_GRID), 1);
    assert_ok(finish());
}

TEST(a_batched_copy_merges_neighbours_of_one_region)
{
    if (uses_kernel())
        skip_because("the kernel takes segments as they are");
    for (size_t i = 0; i < 10; i++)
        list[i] = (struct segment){destination + i * BLOCK, source + (i + (i >= 3)) * BLOCK, BLOCK,
                                   .from_region = i >= 8};
    int64_t before = standin_count(STANDIN_SEGMENTS);
    assert_ok(device_queue_copy(queue, list, 10));
    assert_ok(finish());
    assert_list_was_copied(10);
    assert_int_equal(standin_count(STANDIN_SEGMENTS) - before, 3);
}

TEST(long_stretches_go_to_the_copy_engines_unless_the_share_is_whole)
{
    enum { LONG = 2 * MIB / SEGMENT_BYTES, SHORT = 3, COUNT = 2 * (SHORT + LONG) };
    if (!uses_kernel())
        skip_because("everything goes to the engines");
    const size_t size = (size_t)COUNT * SEGMENT_BYTES;
    for (unsigned share = 25; share <= 100; share += 75) {
        uint64_t from = alloc_pattern(GPU, STANDIN_BLOCK, size, 0, share);
        uint64_t to = standin_alloc(GPU, STANDIN_BLOCK, size, 0);
        for (size_t i = 0; i < COUNT; i++) { /* four stretches, each a region */
            size_t region = i / (SHORT + LONG) * 2 + (i % (SHORT + LONG) >= SHORT);
            list[i] = (struct segment){to + i * SEGMENT_BYTES, from + i * SEGMENT_BYTES,
                                       SEGMENT_BYTES, (unsigned short)region};
        }
        device_queue_close(queue);
        assert_ok(device_queue_open(GPU, share, &queue));
        int64_t before = standin_count(STANDIN_SEGMENTS);
        assert_ok(device_queue_copy(queue, list, COUNT));
        assert_ok(finish());
        assert_int_equal(standin_count(STANDIN_SEGMENTS) - before,
                         share < 100 ? 2 * (SHORT + 1) : COUNT);
        assert_same_bytes(standin_back_door(to), standin_back_door(from), size);
        standin_free(from);
        standin_free(to);
    }
}

TEST(an_event_is_pending_until_the_work_before_it_has_ended)
{
    uint64_t *word;
    assert_ok(device_alloc_pinned(0, sizeof *word, (void **)&word));
    *word = UINT32_MAX;
    assert_ok(device_event_query(event));
    standin_hold_work(true);
    assert_ok(device_queue_copy(queue, list, BLOCKS));
    assert_ok(device_queue_add(queue, (uintptr_t)word, 2));
    assert_ok(device_event_record(event, device_queue_stream(queue)));
    assert_status(device_event_query(event), TL_PENDING);
    require(standin_thread_is_clean() && *word == UINT32_MAX);
    standin_hold_work(false);
    assert_eventually(device_event_query(event) == TL_OK);
    assert_list_was_copied(BLOCKS);
    assert_int_equal(*word, (uint64_t)UINT32_MAX + 2);
    device_free_pinned(0, word);
}

TEST(an_event_follows_an_applications_stream_of_its_own_gpu)
{
    void *streams[] = {standin_stream_open(GPU), NULL}, *foreign = standin_stream_open(0);
    for (size_t i = 0; i < COUNT_OF(streams); i++) {
        standin_stream_hold(streams[i], true);
        assert_ok(device_event_record(event, streams[i]));
        assert_status(device_event_query(event), TL_PENDING);
        standin_stream_close(streams[i]);
        assert_ok(device_event_query(event));
    }
    assert_fails(device_event_record(event, foreign), TL_ERR_INVALID, "not a stream of GPU 1");
    standin_stream_close(foreign);
}

TEST(a_capture_refuses_an_event_and_hinders_nothing_else)
{
    void *stream = standin_stream_open(GPU);
    standin_stream_capture(stream, true);
    assert_fails(device_event_record(event, stream), TL_ERR_INVALID, "being captured");
    struct device_range range;
    assert_ok(device_inspect(source, BLOCK, &range));
    copy_on(GPU, list->to, list->from, BLOCK);
    assert_list_was_copied(1);
    assert_ok(device_event_record(event, device_queue_stream(queue)));
    assert_eventually(device_event_query(event) == TL_OK);
    assert_int_equal(standin_count(STANDIN_RUINED_CAPTURES), 0);
    standin_stream_capture(stream, false);
    standin_stream_close(stream);
}

TEST(failures_name_the_call_or_the_gpu)
{
    standin_inject(STANDIN_FAIL_LAUNCHES, true);
    assert_fails(device_queue_copy(queue, list, 1), TL_ERR_SYSTEM,
                 uses_kernel() ? "LaunchKernel failed" : "cuMemcpyBatchAsync failed");
    assert_fails(device_queue_add(queue, destination, 1), TL_ERR_SYSTEM, "(719)");
    standin_inject(STANDIN_FAIL_LAUNCHES, false);
    standin_inject(STANDIN_FAIL_WORK, true);
    assert_ok(device_queue_copy(queue, list, 1));
    assert_fails(finish(), TL_ERR_SYSTEM, "work on GPU 1 failed");
    assert_fails(device_event_query(event), TL_ERR_SYSTEM, "(700)");
}

static void *copy_a_block(void *argument)
{
    const struct segment *segment = argument;
    for (int round = 0; round < 20; round++)
        copy_on(GPU, segment->to, segment->from, segment->size);
    require(standin_thread_is_clean());
    return NULL;
}

TEST(threads_need_no_context_of_their_own)
{
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        require(pthread_create(&threads[i], NULL, copy_a_block, &list[i]) == 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    assert_list_was_copied(COUNT_OF(threads));
}

#define WORK_CASE(test) cmocka_unit_test_setup_teardown(test, open_all, close_all)

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        WORK_CASE(a_list_is_one_call_of_the_kind_that_the_explanation_names),
        WORK_CASE(the_share_caps_the_grid),
        WORK_CASE(a_batched_copy_merges_neighbours_of_one_region),
        WORK_CASE(long_stretches_go_to_the_copy_engines_unless_the_share_is_whole),
        WORK_CASE(an_event_is_pending_until_the_work_before_it_has_ended),
        WORK_CASE(an_event_follows_an_applications_stream_of_its_own_gpu),
        WORK_CASE(a_capture_refuses_an_event_and_hinders_nothing_else),
        WORK_CASE(failures_name_the_call_or_the_gpu),
        WORK_CASE(threads_need_no_context_of_their_own),
    };
    return RUN_GPU_SUITE(tests);
}
