/* What a lease's holder is told; docs/protocol.md lays it out. Like metadata, it is advice, for
 * early errors and for splitting requests. Only the owner's lease decides an access. */
#pragma once

#include <towline/plugin.h>

struct ticket {
    uint8_t owner[TL_INCARNATION_SIZE];
    uint64_t key, bytes;
    uint64_t grain; /* the owner's memory is contiguous between multiples of this */
    uint32_t rights;
    uint32_t flags; /* as a region's */
};

void ticket_encode(uint8_t bytes[TL_TICKET_SIZE], const struct ticket *ticket);

/* Checks everything but the owner. */
tl_status ticket_decode(const uint8_t *bytes, size_t size, struct ticket *ticket);
