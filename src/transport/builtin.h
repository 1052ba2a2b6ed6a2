/* The transports that are part of the library. */
#pragma once

#include <towline/plugin.h>

extern const tl_transport shm_transport;
extern const tl_transport tcp_transport;
