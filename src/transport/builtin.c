#include "transport/builtin.h"

const tl_transport *const known_transports[MAX_TRANSPORTS] = {&shm_transport, &tcp_transport};
const char *const rdma_names[RDMA_LIBRARIES] = {"ucx", "libfabric"};
