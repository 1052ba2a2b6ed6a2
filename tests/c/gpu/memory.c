/* Telling what is at an address, and allocating. */
#include "gpu/rig.h"

#include <errno.h>
#include <sys/wait.h>
#include <unistd.h>

TEST(the_stand_in_keeps_the_host_out_of_device_memory)
{
    uint64_t address = standin_alloc(0, STANDIN_BLOCK, KIB, 0);
    int ends[2];
    require(pipe(ends) == 0);
    require(write(ends[1], (void *)(uintptr_t)address, 1) == -1 && errno == EFAULT);
    standin_expose(true);
    *(char *)(uintptr_t)address = 7;
    assert_int_equal(*(char *)standin_back_door(address), 7);
    standin_expose(false);
    require(write(ends[1], (void *)(uintptr_t)address, 1) == -1 && errno == EFAULT);
    close(ends[0]);
    close(ends[1]);
    standin_free(address);
}

TEST(each_kind_of_memory_is_usable_and_says_if_it_cannot_be_shared)
{
    const char *no_handle = "HIP gives it no IPC handle";
    const struct {
        enum standin_kind kind;
        const char *reason;
    } kinds[] = {{STANDIN_BLOCK},
                 {STANDIN_CHUNKS, shares_chunks() ? NULL : "need ROCm 7.14"},
                 {STANDIN_PRIVATE_CHUNKS, shares_chunks() ? "POSIX file descriptor" : no_handle},
                 {STANDIN_POOLED, poses_as("cuda") ? "stream-ordered pool" : no_handle},
                 {STANDIN_MANAGED, "managed memory"}};
    for (size_t i = 0; i < COUNT_OF(kinds); i++) {
        int gpu = (int)i % STANDIN_GPUS;
        uint64_t address = alloc_pattern(gpu, kinds[i].kind, MIB, 64 * KIB, i);
        struct device_range range;
        struct device_offer offer;
        assert_ok(device_inspect(address + 100, MIB - 100, &range));
        assert_int_equal(range.gpu, gpu);
        if (kinds[i].reason) {
            assert_contains(range.unshareable, kinds[i].reason);
            assert_fails(device_export(address, MIB, false, &offer), TL_ERR_UNSUPPORTED,
                         kinds[i].reason);
        } else {
            assert_null(range.unshareable);
        }
        assert_int_equal(device_claiming(address + 5), kinds[i].kind == STANDIN_MANAGED ? -1 : gpu);
        copy_on(gpu, address + MIB / 2, address, MIB / 2);
        assert_same_bytes(standin_back_door(address + MIB / 2), standin_back_door(address),
                          MIB / 2);
        standin_free(address);
    }
}

TEST(a_synchronous_fill_has_landed_when_it_returns)
{
    if (!poses_as("cuda"))
        skip_because("only CUDA has such a flag");
    for (enum standin_kind kind = STANDIN_BLOCK; kind <= STANDIN_CHUNKS; kind++) {
        uint64_t address = standin_alloc(0, kind, MIB, 0);
        struct device_range range;
        assert_ok(device_inspect(address + 8, 8, &range));
        standin_fill(address + 8, 7, 8);
        assert_int_equal(*(uint8_t *)standin_back_door(address + 8), 7);
        standin_free(address);
    }
}

TEST(host_memory_is_not_taken_for_a_gpus)
{
    void *pinned;
    struct device_range range;
    assert_ok(device_alloc_pinned(0, KIB, &pinned));
    const uint64_t addresses[] = {0, 8, (uintptr_t)&range, (uintptr_t)pinned, UINT64_MAX};
    for (size_t i = 0; i < COUNT_OF(addresses); i++) {
        assert_fails(device_inspect(addresses[i], 1, &range), TL_ERR_INVALID, "as host memory");
        assert_int_equal(device_claiming(addresses[i]), -1);
    }
    device_free_pinned(0, pinned);
}

TEST(a_range_must_be_allocated_to_its_end)
{
    struct device_range range;
    for (enum standin_kind kind = STANDIN_BLOCK; kind <= STANDIN_CHUNKS; kind++) {
        uint64_t address = standin_alloc(1, kind, MIB, 256 * KIB);
        assert_ok(device_inspect(address + MIB - 1, 1, &range));
        assert_fails(device_inspect(address + 1, MIB, &range), TL_ERR_RANGE, "nothing allocated");
        assert_fails(device_inspect(address, UINT64_MAX, &range), TL_ERR_RANGE, "last address");
        standin_free(address);
        assert_status(device_inspect(address, 1, &range), TL_ERR_INVALID);
    }
}

TEST(chunks_that_their_gpu_cannot_reach_are_refused)
{
    if (!shares_chunks())
        skip_because("this version of HIP cannot be asked about chunks");
    struct device_range range;
    uint64_t address = standin_alloc(0, STANDIN_CLOSED_CHUNKS, MIB, 0);
    assert_fails(device_inspect(address, MIB, &range), TL_ERR_DENIED, "MemSetAccess");
    standin_free(address);
}

TEST(a_wrong_gpu_number_is_refused)
{
    uint64_t address;
    void *pinned;
    struct device_queue *queue;
    struct device_event *event;
    assert_fails(device_prepare(2), TL_ERR_INVALID, "no GPU 2");
    assert_fails(device_alloc(-1, KIB, &address), TL_ERR_INVALID, "no GPU -1");
    assert_fails(device_alloc_pinned(2, KIB, &pinned), TL_ERR_INVALID, "no GPU 2");
    assert_fails(device_queue_open(INT32_MAX, 100, &queue), TL_ERR_INVALID, "no GPU");
    assert_fails(device_event_open(2, &event), TL_ERR_INVALID, "no GPU 2");
}

TEST(an_upload_has_landed_when_it_returns_and_pinned_memory_is_aligned)
{
    uint8_t bytes[1000], *pinned;
    uint64_t address;
    fill_pattern(bytes, sizeof bytes, 1);
    assert_ok(device_alloc(1, sizeof bytes, &address));
    assert_ok(device_upload(1, address, bytes, sizeof bytes));
    assert_same_bytes(standin_back_door(address), bytes, sizeof bytes);
    assert_ok(device_alloc_pinned(0, sizeof bytes, (void **)&pinned));
    assert_int_equal((uintptr_t)pinned % (size_t)getpagesize(), 0);
    copy_on(1, (uintptr_t)pinned, address, sizeof bytes);
    assert_same_bytes(pinned, bytes, sizeof bytes);
    device_free_pinned(0, pinned);
    device_free(1, address);
}

TEST(running_out_of_memory_says_so)
{
    uint64_t address;
    void *pinned;
    assert_status(device_alloc_pinned(0, SIZE_MAX, &pinned), TL_ERR_NO_MEMORY);
    standin_inject(STANDIN_FAIL_ALLOCATIONS, true);
    assert_fails(device_alloc(1, KIB, &address), TL_ERR_NO_MEMORY, "1024 bytes on GPU 1");
    assert_fails(device_alloc_pinned(1, KIB, &pinned), TL_ERR_NO_MEMORY, "OUT_OF_MEMORY");
}

TEST(a_forked_child_is_refused)
{
    uint64_t address;
    assert_ok(device_alloc(0, KIB, &address));
    pid_t pid = fork();
    if (pid == 0) {
        device_free(0, address);
        _exit(device_prepare(0) != TL_ERR_UNSUPPORTED || !strstr(tl_last_error(), "forked") ||
              device_claiming(address) != -1);
    }
    int status;
    require(waitpid(pid, &status, 0) == pid && status == 0);
    device_free(0, address);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        GPU_CASE(the_stand_in_keeps_the_host_out_of_device_memory),
        GPU_CASE(a_synchronous_fill_has_landed_when_it_returns),
        GPU_CASE(each_kind_of_memory_is_usable_and_says_if_it_cannot_be_shared),
        GPU_CASE(host_memory_is_not_taken_for_a_gpus),
        GPU_CASE(a_range_must_be_allocated_to_its_end),
        GPU_CASE(chunks_that_their_gpu_cannot_reach_are_refused),
        GPU_CASE(a_wrong_gpu_number_is_refused),
        GPU_CASE(an_upload_has_landed_when_it_returns_and_pinned_memory_is_aligned),
        GPU_CASE(running_out_of_memory_says_so),
        GPU_CASE(a_forked_child_is_refused),
    };
    return RUN_GPU_SUITE(tests);
}
