/* Finding UCX or libfabric, and starting its plugin on the copy that was found.
 *
 * The host's copy is the one that the process has loaded; else the one in TOWLINE_RDMA_LIBRARY_DIR,
 * if that is set; else the conda environment's; else the system's. Those share their sonames, so
 * only one of them is ever loaded. The wheel's UCX has names of its own, and replaces a host's copy
 * that is missing, too old or less able, unless TOWLINE_RDMA_LIBRARY_DIR is set.
 */
#pragma once

#include "platform/nics.h"

/* Loads the plugin called `name` and a copy of its library that is to drive `nics`, once for the
 * process. `*path` names that copy, and stays valid. Errors: TL_ERR_UNSUPPORTED, with what was
 * tried and the remedy. */
tl_status rdma_library_start(const char *name, const struct nics *nics, const tl_rdma **table,
                             const char **path);
