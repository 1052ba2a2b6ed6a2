#pragma once

#include <stddef.h>

/* Sets the TOWLINE_* variables that UCX's stand for under `nixl`, so that the doctor tests what an
 * engine's agents would do. Appends each to `applied`, as NAME=value. */
void apply_ucx_variables(char *applied, size_t size);
