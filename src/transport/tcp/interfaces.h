/* Which of this host's interfaces lead to a peer's addresses. */
#pragma once

#include <ifaddrs.h>
#include <towline/plugin.h>

/* `wanted` is an interface's name, one of its addresses, or "all". */
bool interface_matches(const struct ifaddrs *entry, const char *wanted);

/* Names the interface of each route that leaves by one of the allowed ones, and moves those
 * routes to the front. It sends nothing. False if that has to wait for a free descriptor. */
bool routes_name_interfaces(const char *allowed, tl_route *routes, size_t count);
