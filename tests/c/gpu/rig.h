/* What the tests of the GPU layer share. Each runs under the stand-in that its environment names.
 */
#pragma once

#include "memory/device/device.h"
#include "standin/control.h"
#include "support/fixture.h"

static inline bool poses_as(const char *prefix)
{
    return strncmp(getenv("GPU_STANDIN") ?: "cuda-13.0", prefix, strlen(prefix)) == 0;
}

static inline bool shares_chunks(void)
{
    return poses_as("cuda") || poses_as("hip-7.14");
}

static inline uint64_t alloc_pattern(int gpu, enum standin_kind kind, size_t size,
                                     size_t chunk_size, uint64_t seed)
{
    uint64_t address = standin_alloc(gpu, kind, size, chunk_size);
    fill_pattern(standin_back_door(address), size, seed);
    return address;
}

/* Copies a range with one call of device_queue_copy(), and waits for it. */
static inline void copy_on(int gpu, uint64_t to, uint64_t from, size_t size)
{
    struct device_queue *queue;
    struct device_event *event;
    struct segment *list;
    size_t count = howmany(size, SEGMENT_BYTES);
    assert_ok(device_queue_open(gpu, 100, &queue));
    assert_ok(device_event_open(gpu, &event));
    assert_ok(device_alloc_pinned(gpu, count * sizeof *list, (void **)&list));
    for (size_t i = 0, at = 0; i < count; i++, at += SEGMENT_BYTES)
        list[i] = (struct segment){to + at, from + at, (unsigned)MIN(size - at, SEGMENT_BYTES)};
    assert_ok(device_queue_copy(queue, list, count));
    assert_ok(device_event_record(event, device_queue_stream(queue)));
    assert_ok(device_event_wait(event));
    device_free_pinned(gpu, list);
    device_event_close(event);
    device_queue_close(queue);
}

/* Every test also shows that the layer leaves nothing behind, in the driver or on the thread. */
static inline int check_nothing_is_left(void **state)
{
    for (int fault = 0; fault < STANDIN_FAULTS; fault++)
        standin_inject(fault, false);
    standin_hold_work(false);
    for (int counter = STANDIN_IPC_MAPPINGS; counter <= STANDIN_CUFILE_HANDLES; counter++) {
        /* Events on that version keep a few pages for good. */
        bool is_kept = counter == STANDIN_PINNED_BYTES && poses_as("hip-7.1") && !shares_chunks();
        if (standin_count(counter) && !is_kept)
            fail_at(HERE, "counter %d ended at %lld", counter, (long long)standin_count(counter));
    }
    require(standin_thread_is_clean());
    return clean_up(state);
}

#define GPU_CASE(test) cmocka_unit_test_teardown(test, check_nothing_is_left)
#define RUN_GPU_SUITE(tests) (standin_start(), RUN_SUITE(tests, "shm"))
