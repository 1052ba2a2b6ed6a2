/* Which runtime a process takes, and what it says. Each case is a new process, which can load both
 * stand-ins; only the one that it poses as sees GPUs. */
#include "gpu/rig.h"
#include "memory/device/embedded.h"
#include "platform/libraries.h"

#include <dlfcn.h>
#include <limits.h>
#include <unistd.h>

#define CUDA_FOLDER STANDIN_FOLDER "/cuda"
#define HIP_FOLDER STANDIN_FOLDER "/hip"
#define BOTH_FOLDERS CUDA_FOLDER ":" HIP_FOLDER

static void run_as(const char *pose, const char *folders, child_fn *function)
{
    char pose_setting[64], path_setting[2 * PATH_MAX];
    snprintf(pose_setting, sizeof pose_setting, "GPU_STANDIN=%s", pose);
    snprintf(path_setting, sizeof path_setting, "LD_LIBRARY_PATH=%s", folders);
    child_spawn(&them, (const char *const[]){"env", pose_setting, path_setting, NULL});
    DO(&them, function);
    require(child_end(&them));
}

#define IN_CHILD(name) \
    static void name(struct node *node __attribute__((unused)), void *none __attribute__((unused)))

static tl_gpu_info assert_explains(const char *words)
{
    tl_gpu_info info;
    assert_ok(tl_gpu_describe(&info, sizeof info));
    assert_contains(info.explanation, words);
    return info;
}

static void assert_unusable(const char *words)
{
    tl_gpu_info info;
    assert_fails(tl_gpu_describe(&info, sizeof info), TL_ERR_UNSUPPORTED, words);
}

IN_CHILD(find_the_posed_runtime)
{
    assert_int_equal(device_claiming(4096), -1);
    require(!library_loaded("libcuda") && !library_loaded("libamdhip64"));
    tl_gpu_info info = assert_explains("first runtime that has GPUs");
    char pose[32];
    snprintf(pose, sizeof pose, "%s-%d.%d", info.runtime, info.major, info.minor);
    require(poses_as(pose) && info.count == STANDIN_GPUS);
    assert_int_equal(standin_count(STANDIN_CONTEXTS), 0);
}

TEST(with_nothing_loaded_the_runtime_that_has_gpus_is_taken)
{
    run_as("cuda-12.8", BOTH_FOLDERS, find_the_posed_runtime);
    run_as("hip-6.3", BOTH_FOLDERS, find_the_posed_runtime);
}

/* Its folder is on no path, and HIP's hiprtc has to be found beside it. */
IN_CHILD(load_as_torch_does)
{
    const char *path = poses_as("hip") ? HIP_FOLDER "/libamdhip64.so" : CUDA_FOLDER "/libcuda.so.1";
    require(dlopen(path, RTLD_NOW));
    assert_int_equal(device_claiming(4096), -1);
    assert_contains(assert_explains("had already loaded").explanation, path);
    assert_ok(device_prepare(1));
    assert_int_equal(standin_count(STANDIN_CONTEXTS), 1);
}

TEST(the_copy_that_the_process_has_loaded_is_taken)
{
    run_as("hip-7.1", CUDA_FOLDER, load_as_torch_does);
    run_as("cuda-13.0", HIP_FOLDER, load_as_torch_does);
}

IN_CHILD(claim_before_any_other_call)
{
    require(dlopen("libcuda.so.1", RTLD_NOW) && dlopen("libamdhip64.so", RTLD_NOW));
    assert_int_equal(device_claiming(standin_alloc(1, STANDIN_BLOCK, KIB, 0)), 1);
    assert_explains(poses_as("hip") ? "HIP, because" : "CUDA, because");
}

TEST(a_runtime_that_the_process_has_started_is_asked_about_addresses)
{
    run_as("cuda-13.0", BOTH_FOLDERS, claim_before_any_other_call);
    run_as("hip-6.3", BOTH_FOLDERS, claim_before_any_other_call);
}

IN_CHILD(try_each_setting)
{
    setenv("TOWLINE_GPU_RUNTIME", "rocm", 1);
    assert_fails(device_prepare(0), TL_ERR_INVALID, "'rocm'; make it cuda or hip");
    setenv("TOWLINE_GPU_RUNTIME", "cuda", 1);
    assert_unusable("under TOWLINE_GPU_RUNTIME. CUDA: its library loads, but sees no GPU.");
    setenv("TOWLINE_GPU_RUNTIME", " HiP\n", 1);
    assert_explains("HIP, because TOWLINE_GPU_RUNTIME says so");
}

TEST(the_setting_overrides)
{
    run_as("hip-7.1", BOTH_FOLDERS, try_each_setting);
}

IN_CHILD(find_no_gpu)
{
    assert_unusable("CUDA: its library loads, but sees no GPU. HIP: its library loads");
    struct device_range range;
    assert_fails(device_inspect(4096, 1, &range), TL_ERR_UNSUPPORTED, "no GPU runtime");
    assert_fails(device_files_prepare(), TL_ERR_UNSUPPORTED, "needs CUDA");
}

IN_CHILD(find_old_hip)
{
    assert_unusable("is HIP 5.7; Towline needs ROCm 6");
}

TEST(without_a_usable_runtime_the_error_says_what_is_wrong_with_each)
{
    run_as("none", BOTH_FOLDERS, find_no_gpu);
    run_as("hip-5.7", BOTH_FOLDERS, find_old_hip);
}

IN_CHILD(find_no_driver)
{
    assert_unusable("CUDA: NVIDIA's driver is missing (libcuda.so.1: ");
    assert_unusable(" HIP: ");
}

TEST(without_a_driver_the_error_names_the_library)
{
    if (access("/dev/kfd", F_OK) == 0 || dlopen("libcuda.so.1", RTLD_LAZY))
        skip_because("this machine has a GPU driver");
    run_as("none", "", find_no_driver);
}

IN_CHILD(foresee_how_blocks_are_copied)
{
    const char *expected = "the gather kernel, from nvcc";
    if (!cuda_images->name)
        expected =
            "batched copy, which is slower for small ones, because Towline was built without";
    else if (poses_as("cuda-12") && strncmp(cuda_images->name, "12", 2) != 0)
        expected = "build Towline with nvcc 12.9";
    assert_explains(expected);
    assert_ok(device_prepare(0));
    assert_explains(expected);
}

IN_CHILD(go_without_the_kernel)
{
    standin_inject(STANDIN_HIDE_KERNELS, true);
    if (poses_as("hip")) {
        assert_fails(device_prepare(0), TL_ERR_UNSUPPORTED, "error: unknown target");
    } else if (poses_as("cuda-12.4")) {
        assert_fails(device_prepare(0), TL_ERR_UNSUPPORTED, "older than CUDA 12.8");
    } else {
        uint64_t address = alloc_pattern(0, STANDIN_BLOCK, 2 * KIB, 0, 1);
        copy_on(0, address + KIB, address, KIB);
        assert_same_bytes(standin_back_door(address + KIB), standin_back_door(address), KIB);
        assert_int_equal(standin_count(STANDIN_BATCH_COPIES), 1);
        assert_explains("batched copy");
    }
    require(standin_thread_is_clean());
}

TEST(a_missing_kernel_is_a_reported_fallback_or_a_clear_error)
{
    run_as("cuda-12.8", BOTH_FOLDERS, foresee_how_blocks_are_copied);
    run_as("cuda-13.0", BOTH_FOLDERS, foresee_how_blocks_are_copied);
    const char *const poses[] = {"cuda-12.4", "cuda-12.8", "cuda-13.0", "hip-7.1"};
    for (size_t i = 0; i < COUNT_OF(poses); i++)
        run_as(poses[i], BOTH_FOLDERS, go_without_the_kernel);
}

static struct device_event *left_event;
static void *left_pinned;

static void close_late(void)
{
    if (poses_as("cuda"))
        standin_inject(STANDIN_SHUT_DOWN, true);
    require(device_event_wait(left_event) < 0);
    device_event_close(left_event);
    device_free_pinned(0, left_pinned);
    require(standin_count(STANDIN_EVENTS) == 1);
}

IN_CHILD(leave_things_to_an_exit_handler)
{
    atexit(close_late);
    assert_ok(device_event_open(0, &left_event));
    assert_ok(device_alloc_pinned(0, KIB, &left_pinned));
}

TEST(closing_after_the_runtime_has_shut_down_is_harmless)
{
    run_as("cuda-13.0", BOTH_FOLDERS, leave_things_to_an_exit_handler);
    run_as("hip-7.1", BOTH_FOLDERS, leave_things_to_an_exit_handler);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        CASE(with_nothing_loaded_the_runtime_that_has_gpus_is_taken),
        CASE(the_copy_that_the_process_has_loaded_is_taken),
        CASE(a_runtime_that_the_process_has_started_is_asked_about_addresses),
        CASE(the_setting_overrides),
        CASE(without_a_usable_runtime_the_error_says_what_is_wrong_with_each),
        CASE(without_a_driver_the_error_names_the_library),
        CASE(a_missing_kernel_is_a_reported_fallback_or_a_clear_error),
        CASE(closing_after_the_runtime_has_shut_down_is_harmless),
    };
    return RUN_SUITE(tests, "shm");
}
