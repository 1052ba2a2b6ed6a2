/* Finding UCX or libfabric, and starting its plugin on the copy that was found.
 *
 * A process that has the library already keeps that one copy, as it was set up. Otherwise the
 * library is looked for in TOWLINE_RDMA_LIBRARY_DIR alone, or in the conda environment and then the
 * system.
 */
#pragma once

#include "platform/nics.h"

/* Loads the plugin called `name` and a copy of its library that is to drive `nics`, once for the
 * process. `*path` names that copy, and stays valid. Errors: TL_ERR_UNSUPPORTED, with what was
 * tried and the remedy. */
tl_status rdma_library_start(const char *name, const struct nics *nics, const tl_rdma **table,
                             const char **path);
