/* Element types. dtypes.c is also compiled into the safetensors plugin. */
#pragma once

#include <stdbool.h>
#include <towline/weights.h>

/* The type that safetensors calls so, or 0. */
tl_dtype dtype_from_safetensors(const char *name);

static inline bool dtype_is_castable(tl_dtype dtype)
{
    return dtype >= TL_DTYPE_FLOAT32 && dtype <= TL_DTYPE_FLOAT16;
}
