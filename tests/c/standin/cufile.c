/* libcufile.so.0, in its compatibility mode: any regular file will do, at any alignment. */
#include "memory/cuda/cufile_calls.h"
#include "model.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#define CUFILE_CUDA_ERROR 5011
#define CUFILE_BAD_POINTER 5012
#define CUFILE_POINTER_RANGE 5014

/* NOLINTBEGIN(bugprone-macro-parentheses) */
#define DECLARE(name, symbol, result, parameters) \
    __attribute__((visibility("default"))) result symbol parameters;
/* NOLINTEND(bugprone-macro-parentheses) */
CUFILE_CALLS(DECLARE)

struct cufile_result cuFileDriverOpen(void)
{
    return (struct cufile_result){model_has_fault(STANDIN_FAIL_CUFILE) ? CUFILE_NO_KERNEL_DRIVER
                                                                       : 0};
}

struct cufile_result cuFileHandleRegister(void **file, struct cufile_description *description)
{
    struct stat status;
    if (model_has_fault(STANDIN_FAIL_CUFILE))
        return (struct cufile_result){CUFILE_FILE_UNSUPPORTED};
    if (description->type != CUFILE_BY_DESCRIPTOR || description->operations ||
        fstat(description->file.fd, &status) || !S_ISREG(status.st_mode))
        return (struct cufile_result){CUFILE_BAD_FILE_TYPE};
    *file = memcpy(model_allocate(sizeof(int)), &description->file.fd, sizeof(int));
    model_tally(STANDIN_CUFILE_HANDLES, 1);
    return (struct cufile_result){0};
}

void cuFileHandleDeregister(void *file)
{
    free(file);
    model_tally(STANDIN_CUFILE_HANDLES, -1);
}

/* The real one takes any alignment on an O_DIRECT descriptor, so this opens the file afresh. */
static ssize_t move(int fd, bool writes, uint64_t address, size_t size, off_t offset)
{
    struct span span;
    if (model_admit())
        return -CUFILE_CUDA_ERROR;
    if (!model_find_span(address, &span) || span.gpu != model_current_gpu())
        return -CUFILE_BAD_POINTER;
    if (size > span.address + span.size - address)
        return -CUFILE_POINTER_RANGE;
    model_tally(writes ? STANDIN_CUFILE_WRITES : STANDIN_CUFILE_READS, 1);
    if (model_has_fault(STANDIN_FAIL_CUFILE)) {
        errno = EIO;
        return -1;
    }
    char path[32], *bytes = span.back_door + (address - span.address);
    snprintf(path, sizeof path, "/proc/self/fd/%d", fd);
    int cached = open(path, (fcntl(fd, F_GETFL) & O_ACCMODE) | O_CLOEXEC);
    if (cached < 0)
        return -1;
    ssize_t moved =
        writes ? pwrite(cached, bytes, size, offset) : pread(cached, bytes, size, offset);
    close(cached);
    return moved;
}

ssize_t cuFileRead(void *file, void *buffer, size_t size, off_t file_offset, off_t buffer_offset)
{
    return move(*(int *)file, false, (uintptr_t)buffer + (size_t)buffer_offset, size, file_offset);
}

ssize_t cuFileWrite(void *file, const void *buffer, size_t size, off_t file_offset,
                    off_t buffer_offset)
{
    return move(*(int *)file, true, (uintptr_t)buffer + (size_t)buffer_offset, size, file_offset);
}
