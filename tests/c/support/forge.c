#include "support/forge.h"

#include "platform/bytes.h"
#include "region/metadata.h"

struct contact contact_in(struct blob metadata)
{
    struct metadata parsed;
    assert_ok(metadata_parse(&parsed, metadata.bytes, metadata.size));
    struct contact contact = parsed.contact;
    static uint8_t kept[8][sizeof metadata.bytes];
    static atomic_uint turn;
    contact_keep_addresses(&contact, kept[turn++ % COUNT_OF(kept)]);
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
    struct metadata parsed;
    assert_ok(metadata_parse(&parsed, metadata.bytes, metadata.size));
    /* The list is written again with its fields at their widest, so that any value fits. */
    uint64_t first_key = htole64(parsed.regions[0]->key);
    uint8_t *next = find(&metadata, &first_key, sizeof first_key) - sizeof(uint32_t) - 3;
    write_bytes(&next, (uint8_t[]){8, 8, 8}, 3);
    write_u32(&next, parsed.region_count);
    for (size_t i = 0; i < parsed.region_count; i++) {
        const struct region *listed = parsed.regions[i];
        bool is_forged = listed->key == region.id;
        write_u64(&next, listed->key);
        write_u64(&next, is_forged ? region.address : listed->address);
        write_u64(&next, is_forged ? region.size : listed->size);
        write_u64(&next, listed->serial);
        write_u16(&next, is_forged ? region.flags : listed->flags);
        write_u8(&next, strlen(listed->name));
        write_bytes(&next, listed->name, strlen(listed->name));
    }
    metadata_free(&parsed);
    metadata.size = (size_t)(next - metadata.bytes) + sizeof(uint64_t);
    write_u32(&(uint8_t *){metadata.bytes + 8}, metadata.size);
    forge_checksum(&metadata);
    return metadata;
}

struct blob forge_field(struct blob metadata, const void *field, size_t size)
{
    find(&metadata, field, size)[size - 1] ^= 1;
    forge_checksum(&metadata);
    return metadata;
}
