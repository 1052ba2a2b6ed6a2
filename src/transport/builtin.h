/* The transports that are part of the library, and the names of the RDMA plugins. */
#pragma once

#include <towline/plugin.h>

#define MAX_TRANSPORTS 2
#define RDMA_LIBRARIES 2

extern const tl_transport shm_transport;
extern const tl_transport tcp_transport;

extern const tl_transport *const known_transports[MAX_TRANSPORTS]; /* fastest first */
extern const char *const rdma_names[RDMA_LIBRARIES];
