/* Asking a copy of UCX which devices it has drivers for. */
#pragma once

#include <towline/rdma.h>

tl_rdma_survey ucx_survey(void *library, const tl_nic *nics, size_t count);
