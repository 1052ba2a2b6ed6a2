#include "weights/dtypes.h"

#include "platform/util.h"

static const struct {
    const char *name, *in_safetensors;
    size_t size;
} dtypes[] = {
    [TL_DTYPE_FLOAT32] = {"float32", "F32", 4},
    [TL_DTYPE_BFLOAT16] = {"bfloat16", "BF16", 2},
    [TL_DTYPE_FLOAT16] = {"float16", "F16", 2},
    [TL_DTYPE_FLOAT64] = {"float64", "F64", 8},
    [TL_DTYPE_FLOAT8_E4M3FN] = {"float8_e4m3fn", "F8_E4M3", 1},
    [TL_DTYPE_FLOAT8_E4M3FNUZ] = {"float8_e4m3fnuz", "F8_E4M3FNUZ", 1},
    [TL_DTYPE_FLOAT8_E5M2] = {"float8_e5m2", "F8_E5M2", 1},
    [TL_DTYPE_FLOAT8_E5M2FNUZ] = {"float8_e5m2fnuz", "F8_E5M2FNUZ", 1},
    [TL_DTYPE_FLOAT8_E8M0FNU] = {"float8_e8m0fnu", "F8_E8M0", 1},
    [TL_DTYPE_FLOAT4_E2M1FN_X2] = {"float4_e2m1fn_x2", "F4", 1},
    [TL_DTYPE_BOOL] = {"bool", "BOOL", 1},
    [TL_DTYPE_INT8] = {"int8", "I8", 1},
    [TL_DTYPE_INT16] = {"int16", "I16", 2},
    [TL_DTYPE_INT32] = {"int32", "I32", 4},
    [TL_DTYPE_INT64] = {"int64", "I64", 8},
    [TL_DTYPE_UINT8] = {"uint8", "U8", 1},
    [TL_DTYPE_UINT16] = {"uint16", "U16", 2},
    [TL_DTYPE_UINT32] = {"uint32", "U32", 4},
    [TL_DTYPE_UINT64] = {"uint64", "U64", 8},
    [TL_DTYPE_COMPLEX64] = {"complex64", "C64", 8},
    [TL_DTYPE_COMPLEX128] = {"complex128", NULL, 16},
};

const char *tl_dtype_name(tl_dtype dtype)
{
    return (size_t)dtype < COUNT_OF(dtypes) ? dtypes[dtype].name : NULL;
}

size_t tl_dtype_size(tl_dtype dtype)
{
    return (size_t)dtype < COUNT_OF(dtypes) ? dtypes[dtype].size : 0;
}

tl_dtype dtype_from_safetensors(const char *name)
{
    for (size_t i = 0; i < COUNT_OF(dtypes); i++) {
        if (dtypes[i].in_safetensors && !strcmp(dtypes[i].in_safetensors, name))
            return (tl_dtype)i;
    }
    return 0;
}
