/* The metadata format; docs/protocol.md lays it out. */
#pragma once

#include "region/gaps.h"
#include "region/registry.h"
#include "wire/contact.h"

struct metadata {
    struct contact contact;
    bool is_full;
    uint64_t snapshot;
    struct gaps gaps;
    struct region **regions; /* whoever takes one sets its entry to NULL */
    size_t region_count;
};

/* Encodes all regions that peers may know of, or else those with the given ids. Takes the lock. */
tl_status metadata_export(struct registry *registry, const struct contact *contact, bool is_full,
                          const tl_region_id *ids, size_t count, void **metadata, size_t *size);

/* Checks everything. The contact's addresses point into `bytes`. Free the result afterwards,
 * whether or not this fails. */
tl_status metadata_parse(struct metadata *metadata, const uint8_t *bytes, size_t size);
void metadata_free(struct metadata *metadata);
