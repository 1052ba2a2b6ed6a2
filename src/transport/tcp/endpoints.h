/* Where a TCP agent listens, what it advertises, and which of a peer's addresses to dial. */
#pragma once

#include "platform/address.h"

/* Listens on each address, at the first port of the range that is free on all of them, and sets
 * their ports. Drops the addresses that this host lacks, as long as another remains; that includes
 * an IPv6 address that the kernel still checks for duplicates. On failure no socket is left open.
 * Errors: TL_ERR_UNSUPPORTED if no address remains, TL_ERR_SYSTEM. */
tl_status endpoints_listen(struct address_list *local, struct port_range ports,
                           tl_listener *listener);
void endpoints_close(tl_listener *listener);

tl_status tcp_listen(const tl_site *site, tl_listener *listener);
tl_status tcp_find_routes(const tl_site *site, const tl_remote *remote, tl_route **routes,
                          size_t *count);

/* interfaces.c */

/* Lists the addresses that the option `interfaces` chooses, likeliest first: loopback, then NICs,
 * then bridges and interfaces without a carrier. `is_all` says whether the option chooses all. */
tl_status interfaces_list(const char *chosen, struct address_list *local, bool *is_all);

/* Names the interface of each route that leaves by an allowed one, and sorts the routes, likeliest
 * first. Sends nothing. Errors: TL_ERR_NO_MEMORY, and TL_ERR_SYSTEM for want of a descriptor. */
tl_status routes_name_interfaces(const char *allowed, tl_route *routes, size_t count);
