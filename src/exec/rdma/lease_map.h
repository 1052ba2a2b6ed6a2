/* A map tells a holder where a lease's blocks are, so that its NIC can read them. It has addresses
 * and no keys: the holder needs metadata for those regions too, and gains no right from it.
 * docs/protocol.md lays it out.
 */
#pragma once

#include "layout/layout.h"

#define MAX_MAP_SIZE (4 * MIB)

/* Whether the blocks have a map, and all memory in it is still registered. With the lock. */
bool lease_map_holds(const tl_layout *blocks);

/* For blocks whose map holds. Free it. NULL without memory. */
uint8_t *lease_map_encode(const tl_layout *blocks, size_t *size);

/* Without the lock. NULL if it is malformed, or outside the regions that are known of the owner. */
tl_layout *lease_map_decode(tl_peer *owner, const uint8_t *bytes, size_t size);
