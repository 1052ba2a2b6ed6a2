/* Where a TCP agent listens, what it advertises, and which of a peer's addresses to dial. */
#pragma once

#include "platform/address.h"

#include <ifaddrs.h>

struct endpoints {
    union ip_address addresses[TL_MAX_ROUTES];
    size_t count;
};

/* Ignores an address that the list has already, or has no room for. */
void endpoints_add(struct endpoints *list, const union ip_address *address);
/* Listens on each address, and drops those that this host lacks, as long as another remains. That
 * includes an IPv6 address that the kernel still checks for duplicates. Errors: TL_ERR_UNSUPPORTED
 * if none remains, TL_ERR_SYSTEM. */
tl_status endpoints_listen(struct endpoints *local, uint16_t port, tl_listener *listener);

tl_status tcp_listen(const tl_site *site, tl_listener *listener);
tl_status tcp_find_routes(const tl_site *site, const tl_remote *remote, tl_route *routes,
                          size_t *count);

/* interfaces.c */

/* `wanted` is an interface's name, one of its addresses, or "all". */
bool interface_matches(const struct ifaddrs *entry, const char *wanted);

/* Names the interface of each route that leaves by one of the allowed ones, and moves those
 * routes to the front. It sends nothing. False if that has to wait for a free descriptor. */
bool routes_name_interfaces(const char *allowed, tl_route *routes, size_t count);
