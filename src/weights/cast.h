/* Casts among fp32, bf16 and fp16, to nearest and ties to even. The bits are those of torch on x86,
 * NaNs included, on every processor. */
#pragma once

#include <towline/weights.h>

/* Casts `count` elements, of any alignment. */
typedef void cast_fn(void *restrict to, const void *restrict from, size_t count);

/* The types differ, and are castable. */
cast_fn *cast_between(tl_dtype to, tl_dtype from);
