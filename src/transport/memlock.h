/* Room under RLIMIT_MEMLOCK for the buffers that an RDMA library pins for itself.
 *
 * The libraries pin those on first use. If that fails, UCX logs errors without end and libfabric
 * may crash, so a worker must not open without the room. Half of the limit is left for regions.
 */
#pragma once

#include "platform/error.h"
#include "platform/pages.h"
#include "platform/util.h"

#include <stdatomic.h>
#include <sys/resource.h>
#include <towline/rdma.h>

/* Adds `size` to `*reserved`, the plugin's total for its workers, unless that is too much. */
static inline tl_status memlock_reserve(atomic_size_t *reserved, const tl_nic *nic, size_t size)
{
    if (!size)
        return TL_OK;
    size_t needed = 2 * (atomic_fetch_add(reserved, size) + size);
    if (pages_may_lock(needed))
        return TL_OK;
    *reserved -= size;
    struct rlimit limit = {0};
    getrlimit(RLIMIT_MEMLOCK, &limit);
    return FAIL(TL_ERR_UNSUPPORTED,
                "using %s needs %zu MiB of locked memory, and `ulimit -l` is %zu KiB; make it "
                "unlimited (in Docker, --ulimit memlock=-1), or grant CAP_IPC_LOCK",
                nic->name, needed / MIB, (size_t)limit.rlim_cur / KIB);
}
