/* Compiling the embedded kernels with hiprtc. AMD's GPUs have no portable code, so a binary built
 * today could not serve tomorrow's. */
#pragma once

#include "memory/device/embedded.h"

#include <towline/towline.h>

/* Uses the hiprtc that belongs to `hip_library`, of that major version. `architecture` is one such
 * as "gfx942", or NULL for the current device's. The code object is the caller's, to free().
 * Errors: TL_ERR_UNSUPPORTED, with the compiler's complaint. */
tl_status hip_compile(void *hip_library, int major, const struct embedded_file *sources,
                      const char *architecture, char **code);
