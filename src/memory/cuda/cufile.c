/* GPUDirect Storage. Buffers are not registered with cuFile: that would pin a whole cache into the
 * GPU's small PCIe window, and cuFile passes others through device buffers of its own. */
#include "memory/cuda/cufile_calls.h"
#include "memory/device/runtime.h"
#include "platform/libraries.h"
#include "platform/util.h"

#include <errno.h>

static struct cufile_calls cufile;
static pthread_mutex_t starting = PTHREAD_MUTEX_INITIALIZER;
static atomic_bool is_started;

static tl_status check(struct cufile_result result, const char *call)
{
    const char *meaning;
    switch (result.error) {
    case 0:
        return TL_OK;
    case CUFILE_NO_KERNEL_DRIVER:
        meaning = "load the nvidia-fs module, or set allow_compat_mode in cufile.json";
        break;
    case CUFILE_FILE_UNSUPPORTED:
    case CUFILE_BAD_FILE_TYPE:
        meaning = "GPUDirect Storage does not reach this file or its file system";
        break;
    case CUFILE_BAD_OPEN_FLAGS:
    case CUFILE_NOT_DIRECT:
        meaning = "open the file with O_DIRECT, and without O_APPEND or O_NONBLOCK";
        break;
    default:
        meaning = "cufile.log says more";
    }
    return FAIL(TL_ERR_UNSUPPORTED, "%s failed with error %d: %s", call, result.error, meaning);
}

static tl_status start(void)
{
    const char *problem, *const names[] = {"libcufile.so.0", "/usr/local/cuda/lib64/libcufile.so.0",
                                           NULL};
    void *library = library_loaded("libcufile") ?: library_load(names, &problem);
    if (!library)
        return FAIL(TL_ERR_UNSUPPORTED, "GPUDirect Storage needs NVIDIA's cuFile library (%s)",
                    problem);
#define BIND(name, symbol, ...)                        \
    if (!library_bind(library, #symbol, &cufile.name)) \
        return FAIL(TL_ERR_UNSUPPORTED, "%s lacks " #symbol, library_path(library));
    CUFILE_CALLS(BIND)
    tl_status status = runtime_relax();
    if (status)
        return status;
    status = check(cufile.start(), "cuFileDriverOpen");
    runtime_unrelax();
    is_started = !status;
    return status;
}

tl_status device_files_prepare(void)
{
    tl_status status = runtime_open();
    if (status)
        return FAIL(TL_ERR_UNSUPPORTED, "GPUDirect Storage needs CUDA: %s", tl_last_error());
    if (driver.runtime != &cuda_runtime)
        return FAIL(TL_ERR_UNSUPPORTED, "GPUDirect Storage needs CUDA, and this process uses %s",
                    driver.runtime->title);
    if (is_started)
        return TL_OK;
    pthread_mutex_lock(&starting);
    status = is_started ? TL_OK : start();
    pthread_mutex_unlock(&starting);
    return status;
}

tl_status device_file_open(int fd, void **file)
{
    tl_status status = device_files_prepare() ?: runtime_relax();
    if (status)
        return status;
    struct cufile_description description = {.type = CUFILE_BY_DESCRIPTOR, .file.fd = fd};
    status = check(cufile.add_file(file, &description), "cuFileHandleRegister");
    runtime_unrelax();
    return status;
}

void device_file_close(void *file)
{
    /* A CUDA driver that has shut down refuses to relax, and cuFile has gone before it. */
    if (file && runtime_open() == TL_OK && runtime_relax() == TL_OK) {
        cufile.remove_file(file);
        runtime_unrelax();
    }
}

/* cuFile refuses a buffer that runs past the end of its allocation, as one over chunks does. */
static int64_t move_within_allocation(void *file, bool writes, uint64_t address, size_t *size,
                                      uint64_t offset)
{
    uint64_t base;
    size_t extent;
    if (DRIVER_QUIETLY(find_allocation, &base, &extent, address))
        return -EFAULT;
    *size = MIN(*size, base + extent - address);
    void *buffer = (void *)(uintptr_t)address;
    errno = 0;
    ssize_t moved = writes ? cufile.write_file(file, buffer, *size, (off_t)offset, 0)
                           : cufile.read_file(file, buffer, *size, (off_t)offset, 0);
    if (moved == -1)
        return errno ? -errno : -EIO;
    return moved <= -CUFILE_FIRST_ERROR ? -EIO : moved;
}

int64_t device_file_move(void *file, bool writes, int gpu, uint64_t address, size_t size,
                         uint64_t offset)
{
    if (gpu_enter(gpu))
        return -ENODEV;
    size_t done = 0;
    int64_t moved = 0;
    for (size_t part = 0; done < size && moved == (int64_t)part;) {
        part = size - done;
        if ((moved = move_within_allocation(file, writes, address + done, &part, offset + done)) >
            0)
            done += (size_t)moved;
    }
    gpu_leave(TL_OK);
    return done ? (int64_t)done : moved;
}
