#include "wire/ticket.h"

#include "platform/bytes.h"
#include "platform/containers.h"
#include "platform/error.h"

#define MAGIC "TWLT"
#define MAGIC_SIZE 4
#define FORMAT_VERSION 1
#define CHECKED_SIZE (TL_TICKET_SIZE - sizeof(uint64_t))

void ticket_encode(uint8_t bytes[TL_TICKET_SIZE], const struct ticket *ticket)
{
    uint8_t *next = bytes;
    write_bytes(&next, MAGIC, MAGIC_SIZE);
    write_u32(&next, FORMAT_VERSION);
    write_bytes(&next, ticket->owner, sizeof ticket->owner);
    write_u64(&next, ticket->key);
    write_u64(&next, ticket->bytes);
    write_u64(&next, ticket->grain);
    write_u32(&next, ticket->rights);
    write_u32(&next, ticket->flags);
    write_u64(&next, XXH3_64bits(bytes, CHECKED_SIZE));
}

tl_status ticket_decode(const uint8_t *bytes, size_t size, struct ticket *ticket)
{
    if (size != TL_TICKET_SIZE || memcmp(bytes, MAGIC, MAGIC_SIZE) != 0)
        return FAIL(TL_ERR_METADATA, "these %zu bytes are not a lease's ticket, which has %d", size,
                    TL_TICKET_SIZE);
    struct reader reader = {.next = bytes + MAGIC_SIZE, .left = size - MAGIC_SIZE};
    uint32_t version = read_u32(&reader);
    read_bytes(&reader, ticket->owner, sizeof ticket->owner);
    ticket->key = read_u64(&reader);
    ticket->bytes = read_u64(&reader);
    ticket->grain = read_u64(&reader);
    ticket->rights = read_u32(&reader);
    ticket->flags = read_u32(&reader);
    if (read_u64(&reader) != XXH3_64bits(bytes, CHECKED_SIZE))
        return FAIL(TL_ERR_METADATA, "the ticket is damaged: its checksum does not match");
    if (version != FORMAT_VERSION)
        return FAIL(TL_ERR_METADATA,
                    "the ticket has format %u and this Towline reads format %d; run the same "
                    "version on both ends",
                    version, FORMAT_VERSION);
    if (!ticket->key || !ticket->grain || ticket->bytes > INT64_MAX ||
        ticket->flags & ~(uint32_t)(TL_REGION_SHAREABLE | TL_REGION_FABRIC | TL_REGION_LEASE_ONLY |
                                    TL_REGION_ON_ANY_GPU))
        return FAIL(TL_ERR_METADATA, "the ticket is malformed");
    return TL_OK;
}
