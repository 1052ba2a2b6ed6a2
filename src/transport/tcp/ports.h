/* Addresses as people type them, for a listener and for a caller. A host name may block. */
#pragma once

#include "platform/address.h"

/* Binds one port number on each address that the text stands for. On failure, none is left open. */
tl_status ports_open(const char *text, const char *interfaces, tl_listener *ports, uint16_t *port);
void ports_close(tl_listener *ports);

/* Where to call; the text needs a host and a port. */
tl_status ports_resolve(const char *text, union ip_address addresses[TL_MAX_ROUTES], size_t *count);
