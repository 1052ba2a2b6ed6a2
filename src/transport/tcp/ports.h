/* Addresses as people type them, for a listener and for a caller. A host name may block, and gives
 * TL_ERR_UNREACHABLE if it does not resolve. */
#pragma once

#include "platform/address.h"

/* Binds one port number on each address that the text stands for; of a range, the first that is
 * free. On failure, none is left open. */
tl_status ports_open(const char *text, const char *interfaces, tl_listener *ports, uint16_t *port);
void ports_close(tl_listener *ports);

/* Adds where to call; the text needs a host and a port. */
tl_status ports_resolve(const char *text, struct address_list *addresses);
