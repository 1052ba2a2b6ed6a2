/* GPUDirect Storage. */
#include "gpu/rig.h"

#include <errno.h>
#include <sys/mman.h>
#include <unistd.h>

#define SIZE (300 * KIB)
#define CHUNK (64 * KIB)

TEST(only_cuda_has_it_and_a_failure_to_start_is_not_final)
{
    standin_inject(STANDIN_FAIL_CUFILE, true);
    assert_fails(device_files_prepare(), TL_ERR_UNSUPPORTED,
                 poses_as("hip") ? "this process uses HIP" : "nvidia-fs");
    standin_inject(STANDIN_FAIL_CUFILE, false);
    assert_status(device_files_prepare(), poses_as("hip") ? TL_ERR_UNSUPPORTED : TL_OK);
}

TEST(bytes_move_between_a_file_and_many_chunks_as_with_pread_and_pwrite)
{
    if (poses_as("hip"))
        skip_because("HIP has no cuFile");
    uint64_t from = alloc_pattern(1, STANDIN_CHUNKS, SIZE, CHUNK, 1);
    uint64_t to = standin_alloc(1, STANDIN_CHUNKS, 2 * SIZE, CHUNK);
    int fd = memfd_create("file", MFD_CLOEXEC);
    void *file;
    assert_ok(device_file_open(fd, &file));
    assert_int_equal(device_file_move(file, true, 1, from, SIZE, 7), SIZE);
    assert_int_equal(lseek(fd, 0, SEEK_END), SIZE + 7);
    assert_int_equal(device_file_move(file, false, 1, to + 3, SIZE + CHUNK, 7), SIZE);
    assert_same_bytes(standin_back_door(to + 3), standin_back_door(from), SIZE);
    assert_int_equal(device_file_move(file, false, 1, to, SIZE, SIZE + 7), 0);

    assert_int_equal(device_file_move(file, false, 1, (uintptr_t)&fd, 1, 0), -EFAULT);
    assert_int_equal(device_file_move(file, false, 0, to, 1, 0), -EIO);
    assert_int_equal(device_file_move(file, false, 2, to, 1, 0), -ENODEV);
    standin_inject(STANDIN_FAIL_CUFILE, true);
    assert_int_equal(device_file_move(file, true, 1, from, SIZE, 0), -EIO);
    device_file_close(file);
    assert_fails(device_file_open(fd, &file), TL_ERR_UNSUPPORTED, "does not reach this file");
    close(fd);
    standin_free(from);
    standin_free(to);
}

int main(int argc, char **argv)
{
    const struct CMUnitTest tests[] = {
        GPU_CASE(only_cuda_has_it_and_a_failure_to_start_is_not_final),
        GPU_CASE(bytes_move_between_a_file_and_many_chunks_as_with_pread_and_pwrite),
    };
    return RUN_GPU_SUITE(tests);
}
