/* Where a TCP agent listens, what it advertises, and which of a peer's addresses to dial. */
#pragma once

#include <towline/plugin.h>

tl_status tcp_listen(const tl_site *site, tl_listener *listener);
tl_status tcp_find_routes(const tl_site *site, const tl_remote *remote, tl_route *routes,
                          size_t *count);
