/* A map tells a holder where a lease's blocks are, so that its NIC can read them. It has addresses
 * and no keys: the holder needs metadata for those regions too, and gains no right from it.
 * docs/protocol.md lays it out.
 */
#pragma once

#include "region/lease.h"

#define MAX_MAP_SIZE (4 * MIB)

/* Whether the lease's blocks can be told as a map, and all memory in that is still registered. */
bool lease_has_map(const tl_lease *lease);

/* Encodes the blocks of a lease that has a map, for the caller to free. NULL without memory. */
uint8_t *lease_map_encode(const tl_layout *blocks, size_t *size);

/* NULL if the map is malformed, or lies outside the regions that are known of the owner. Called
 * without the lock. */
tl_layout *lease_map_decode(tl_peer *owner, const uint8_t *bytes, size_t size);
