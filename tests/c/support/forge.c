#include "support/forge.h"

#include "core/metadata.h"
#include "platform/bytes.h"

struct contact contact_in(struct blob metadata)
{
    struct metadata parsed;
    assert_ok(metadata_parse(&parsed, metadata.bytes, metadata.size));
    struct contact contact = parsed.contact;
    metadata_free(&parsed);
    return contact;
}

void forge_checksum(struct blob *metadata)
{
    size_t covered = metadata->size - sizeof(uint64_t);
    uint8_t *next = metadata->bytes + covered;
    write_u64(&next, XXH3_64bits(metadata->bytes, covered));
}

static uint8_t *find(struct blob *metadata, const void *field, size_t size)
{
    uint8_t *found = memmem(metadata->bytes, metadata->size, field, size);
    require(found);
    return found;
}

struct blob forge_region(struct blob metadata, tl_region_info region)
{
    uint64_t key = htole64(region.id);
    uint8_t *next = find(&metadata, &key, sizeof key) + sizeof key;
    write_u64(&next, region.address);
    write_u64(&next, region.size);
    next += sizeof(uint64_t); /* its number */
    write_u16(&next, region.flags);
    forge_checksum(&metadata);
    return metadata;
}

struct blob forge_field(struct blob metadata, const void *field, size_t size)
{
    find(&metadata, field, size)[size - 1] ^= 1;
    forge_checksum(&metadata);
    return metadata;
}
