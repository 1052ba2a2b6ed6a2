#include "abi.hpp"
#include "memory/cuda/cufile_calls.h"

#include <cufile.h>

#define CALL(name, symbol, ...) SAME_CALL(decltype(cufile_calls::name), decltype(&symbol))
CUFILE_CALLS(CALL)

SAME_FIELD(cufile_result, error, CUfileError_t, err);
SAME_FIELD(cufile_description, type, CUfileDescr_t, type);
SAME_FIELD(cufile_description, file, CUfileDescr_t, handle);
SAME_FIELD(cufile_description, operations, CUfileDescr_t, fs_ops);

SAME_VALUE(CUFILE_FIRST_ERROR, CUFILEOP_BASE_ERR);
SAME_VALUE(CUFILE_NO_KERNEL_DRIVER, CU_FILE_DRIVER_NOT_INITIALIZED);
SAME_VALUE(CUFILE_FILE_UNSUPPORTED, CU_FILE_IO_NOT_SUPPORTED);
SAME_VALUE(CUFILE_BAD_FILE_TYPE, CU_FILE_INVALID_FILE_TYPE);
SAME_VALUE(CUFILE_BAD_OPEN_FLAGS, CU_FILE_INVALID_FILE_OPEN_FLAG);
SAME_VALUE(CUFILE_NOT_DIRECT, CU_FILE_DIO_NOT_SET);
SAME_VALUE(CUFILE_BY_DESCRIPTOR, CU_FILE_HANDLE_TYPE_OPAQUE_FD);
