/* What Towline uses of cuFile. See device/driver.h. */
#pragma once

#include <sys/types.h>

enum {
    CUFILE_FIRST_ERROR = 5000,
    CUFILE_NO_KERNEL_DRIVER = 5001,
    CUFILE_FILE_UNSUPPORTED = 5008,
    CUFILE_BAD_FILE_TYPE = 5018,
    CUFILE_BAD_OPEN_FLAGS = 5019,
    CUFILE_NOT_DIRECT = 5020,
    CUFILE_BY_DESCRIPTOR = 1,
};

struct cufile_result {
    int error, cuda_error;
};

struct cufile_description {
    int type;
    union {
        int fd;
        void *handle;
    } file;
    const void *operations;
};

/* X(our name, cuFile's name, result, parameters) */
/* clang-format off */
#define CUFILE_CALLS(X)                                                                            \
    X(start, cuFileDriverOpen, struct cufile_result, (void))                                       \
    X(add_file, cuFileHandleRegister, struct cufile_result,                                        \
      (void **file, struct cufile_description *description))                                       \
    X(remove_file, cuFileHandleDeregister, void, (void *file))                                     \
    X(read_file, cuFileRead, ssize_t,                                                              \
      (void *file, void *buffer, size_t size, off_t file_offset, off_t buffer_offset))             \
    X(write_file, cuFileWrite, ssize_t,                                                            \
      (void *file, const void *buffer, size_t size, off_t file_offset, off_t buffer_offset))
/* clang-format on */

/* NOLINTNEXTLINE(bugprone-macro-parentheses) */
#define CUFILE_POINTER(name, symbol, result, parameters) result(*name) parameters;

struct cufile_calls {
    CUFILE_CALLS(CUFILE_POINTER)
};
