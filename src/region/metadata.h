/* The metadata format; docs/protocol.md lays it out. */
#pragma once

#include "region/gaps.h"
#include "region/region_table.h"
#include "wire/contact.h"

struct metadata {
    struct contact contact;
    bool is_full;
    uint64_t snapshot;
    struct gaps gaps;
    struct region **regions; /* whoever takes one sets its entry to NULL */
    size_t region_count;
};

/* Checks everything. Free the result afterwards, whether or not this fails. */
tl_status metadata_parse(struct metadata *metadata, const uint8_t *bytes, size_t size);
void metadata_free(struct metadata *metadata);
