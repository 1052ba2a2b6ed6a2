#include "region/metadata.h"

#include "platform/bytes.h"
#include "platform/text.h"

#include <stdio.h>

#define MAGIC "TOWL"
#define MAGIC_SIZE 4
#define FORMAT_VERSION 2
#define FLAG_FULL 1
#define FLAG_ENCRYPTS 2

#define SIZE_OFFSET (MAGIC_SIZE + 2 + 2)
#define HEADER_SIZE (SIZE_OFFSET + 4)
#define CHECKSUM_SIZE 8
#define REGION_SIZE 35 /* at most, without its name */
#define LEAST_REGION_SIZE 11
/* More than everything but the addresses and the regions takes. */
#define FIXED_SIZE \
    (sizeof(struct contact) + sizeof(struct gaps) + (size_t)MAX_TRANSPORTS * TL_MAX_NAME)

static void write_name(uint8_t **next, const char *name)
{
    write_u8(next, strlen(name));
    write_bytes(next, name, strlen(name));
}

static void write_contact(uint8_t **next, const struct contact *contact)
{
    write_name(next, contact->name);
    write_bytes(next, &contact->identity, sizeof contact->identity);
    write_u64(next, (uint64_t)contact->started_at);
    write_u64(next, contact->place.host);
    write_u64(next, contact->place.network);
    write_u8(next, MAX_TRANSPORTS);
    for (size_t i = 0; i < MAX_TRANSPORTS; i++) {
        write_name(next, known_transports[i]->name);
        write_u16(next, contact->addresses[i].size);
        if (contact->addresses[i].size)
            write_bytes(next, contact->addresses[i].bytes, contact->addresses[i].size);
    }
}

/* How many bytes each region gives to these fields, which is what the largest needs. */
struct widths {
    uint8_t address, size, number;
};

static uint8_t width_of(uint64_t value)
{
    return (uint8_t)(value ? 8 - __builtin_clzll(value) / 8 : 0);
}

static tl_status encode(struct registry *registry, const struct contact *contact, bool is_full,
                        const struct region **regions, size_t count, void **result,
                        size_t *result_size)
{
    size_t capacity = FIXED_SIZE + contact_address_bytes(contact);
    uint64_t address_bits = 0, size_bits = 0;
    for (size_t i = 0; i < count; i++) {
        capacity += REGION_SIZE + strlen(regions[i]->name);
        address_bits |= regions[i]->address;
        size_bits |= regions[i]->size;
    }
    struct widths widths = {width_of(address_bits), width_of(size_bits),
                            width_of(registry->regions.last_number)};
    uint8_t *bytes = malloc(capacity), *next = bytes;
    if (!bytes)
        return FAIL_NO_MEMORY("metadata");
    write_bytes(&next, MAGIC, MAGIC_SIZE);
    write_u16(&next, FORMAT_VERSION);
    write_u16(&next, (is_full ? FLAG_FULL : 0) | (contact->encrypts ? FLAG_ENCRYPTS : 0));
    write_u32(&next, 0);
    write_contact(&next, contact);
    write_u64(&next, registry->snapshot);
    struct gaps gaps = is_full ? (struct gaps){0} : gaps_take_turn(&registry->gap_ends);
    write_u8(&next, gaps.count);
    for (size_t i = 0; i < gaps.count; i++) {
        write_u64(&next, gaps.at[i].first);
        write_u64(&next, gaps.at[i].last);
    }
    write_bytes(&next, &widths, sizeof widths);
    write_u32(&next, count);
    for (size_t i = 0; i < count; i++) {
        write_u64(&next, regions[i]->key);
        write_integer(&next, regions[i]->address, widths.address);
        write_integer(&next, regions[i]->size, widths.size);
        write_integer(&next, regions[i]->number, widths.number);
        write_u16(&next, regions[i]->flags);
        write_name(&next, regions[i]->name);
    }
    size_t size = (size_t)(next - bytes);
    write_u32(&(uint8_t *){bytes + SIZE_OFFSET}, size + CHECKSUM_SIZE);
    write_u64(&next, XXH3_64bits(bytes, size));
    *result = bytes;
    *result_size = size + CHECKSUM_SIZE;
    return TL_OK;
}

static size_t list_open_regions(const struct registry *registry, const struct region **regions)
{
    size_t count = 0;
    for (const struct region *at = registry->regions.by_key; at; at = at->by_key.next) {
        if (!(at->flags & TL_REGION_LEASE_ONLY) && !at->is_unlisted)
            regions[count++] = at;
    }
    return count;
}

tl_status metadata_export(struct registry *registry, const struct contact *contact, bool is_full,
                          const tl_region_id *ids, size_t count, void **result, size_t *size)
{
    tl_status status = context_enter(registry->context);
    if (status)
        return status;
    count = is_full ? region_table_count(&registry->regions) : count;
    const struct region **regions = malloc((count + 1) * sizeof(struct region *));
    if (!regions)
        status = FAIL_NO_MEMORY("metadata");
    else if (is_full)
        count = list_open_regions(registry, regions);
    for (size_t i = 0; i < count && !is_full && !status; i++) {
        if (!(regions[i] = region_by_key(&registry->regions, ids[i])))
            status = FAIL(TL_ERR_NOT_FOUND, "region %zu of those given is not registered", i);
        else if (regions[i]->flags & TL_REGION_LEASE_ONLY)
            status =
                FAIL(TL_ERR_DENIED, "region %zu of those given is lease-only; grant a lease", i);
    }
    if (!status)
        status = encode(registry, contact, is_full, regions, count, result, size);
    context_unlock(registry->context);
    free(regions);
    return status;
}

/* The name may be empty. */
static bool read_name(struct reader *reader, char name[TL_MAX_NAME + 1])
{
    size_t length = read_u8(reader);
    read_bytes(reader, name, length);
    name[length] = '\0';
    return !reader->overrun && (!length || text_is_name(name, length));
}

/* Transports that this build does not know are passed over. */
static bool read_contact(struct reader *reader, struct contact *contact)
{
    if (!read_name(reader, contact->name) || !*contact->name)
        return false;
    read_bytes(reader, &contact->identity, sizeof contact->identity);
    contact->started_at = (int64_t)read_u64(reader);
    contact->place.host = read_u64(reader);
    contact->place.network = read_u64(reader);
    for (size_t left = read_u8(reader); left; left--) {
        char name[TL_MAX_NAME + 1];
        if (!read_name(reader, name))
            return false;
        size_t size = read_u16(reader);
        const uint8_t *address = read_span(reader, size);
        if (!address || size > TL_MAX_ADDRESS)
            return false;
        for (size_t i = 0; i < MAX_TRANSPORTS; i++) {
            if (!strcmp(name, known_transports[i]->name)) {
                contact->addresses[i].size = size;
                contact->addresses[i].bytes = address;
            }
        }
    }
    return true;
}

static tl_status malformed(const char *part)
{
    return FAIL(TL_ERR_METADATA, "the metadata is malformed in %s", part);
}

static tl_status read_regions(struct reader *reader, struct metadata *metadata)
{
    struct widths widths;
    read_bytes(reader, &widths, sizeof widths);
    if (widths.address > 8 || widths.size > 8 || widths.number > 8)
        return malformed("the widths of its regions' fields");
    size_t count = read_u32(reader);
    if (count > TL_MAX_REGIONS || count > reader->left / LEAST_REGION_SIZE)
        return malformed("its number of regions");
    metadata->regions = calloc(count + 1, sizeof(struct region *));
    if (!metadata->regions)
        return FAIL_NO_MEMORY("a peer's regions");
    metadata->region_count = count;
    for (size_t i = 0; i < count; i++) {
        uint64_t key = read_u64(reader), address = read_integer(reader, widths.address);
        uint64_t size = read_integer(reader, widths.size);
        uint64_t serial = read_integer(reader, widths.number);
        uint32_t flags = read_u16(reader);
        char name[TL_MAX_NAME + 1];
        if (!read_name(reader, name) || !key || size > UINT64_MAX - address)
            return malformed("a region");
        metadata->regions[i] = region_new(key, address, size, flags, name, strlen(name));
        if (!metadata->regions[i])
            return FAIL_NO_MEMORY("a peer's regions");
        metadata->regions[i]->serial = serial;
        metadata->regions[i]->seen = metadata->snapshot;
    }
    return reader->left || reader->overrun ? malformed("its length") : TL_OK;
}

tl_status metadata_parse(struct metadata *metadata, const uint8_t *bytes, size_t size)
{
    memset(metadata, 0, sizeof *metadata);
    if (size > TL_MAX_METADATA)
        return FAIL(TL_ERR_LIMIT, "metadata has at most %d MiB, and this has %zu bytes",
                    TL_MAX_METADATA >> 20, size);
    if (size < MAGIC_SIZE || memcmp(bytes, MAGIC, MAGIC_SIZE) != 0)
        return FAIL(TL_ERR_METADATA,
                    "these %zu bytes are not Towline metadata; both ends must run Towline", size);
    if (size < HEADER_SIZE + CHECKSUM_SIZE)
        return FAIL(TL_ERR_METADATA, "the metadata is cut short, at %zu bytes", size);
    struct reader reader = {.next = bytes + MAGIC_SIZE, .left = size - MAGIC_SIZE - CHECKSUM_SIZE};
    unsigned version = read_u16(&reader);
    unsigned flags = read_u16(&reader);
    metadata->is_full = flags & FLAG_FULL;
    metadata->contact.encrypts = flags & FLAG_ENCRYPTS;
    size_t stated_size = read_u32(&reader);
    if (version != FORMAT_VERSION)
        return FAIL(TL_ERR_METADATA,
                    "the metadata has format %u and this Towline reads format %d; run the same "
                    "version on both ends",
                    version, FORMAT_VERSION);
    if (stated_size != size)
        return FAIL(TL_ERR_METADATA, "the metadata is %s: it has %zu bytes and should have %zu",
                    size < stated_size ? "cut short" : "too long", size, stated_size);
    struct reader trailer = {.next = bytes + size - CHECKSUM_SIZE, .left = CHECKSUM_SIZE};
    if (read_u64(&trailer) != XXH3_64bits(bytes, size - CHECKSUM_SIZE))
        return FAIL(TL_ERR_METADATA, "the metadata is damaged: its checksum does not match");
    if (!read_contact(&reader, &metadata->contact))
        return malformed("the agent's name or addresses");
    metadata->snapshot = read_u64(&reader);
    if ((metadata->gaps.count = read_u8(&reader)) > MAX_GAPS)
        return malformed("its number of gaps");
    for (size_t i = 0; i < metadata->gaps.count; i++) {
        metadata->gaps.at[i].first = read_u64(&reader);
        metadata->gaps.at[i].last = read_u64(&reader);
    }
    return read_regions(&reader, metadata);
}

void metadata_free(struct metadata *metadata)
{
    for (size_t i = 0; i < metadata->region_count; i++)
        free(metadata->regions[i]);
    free(metadata->regions);
}
