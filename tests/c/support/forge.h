/* Edits to metadata that keep its checksum right, as a dishonest peer could make them. */
#pragma once

#include "support/node.h"
#include "wire/contact.h"

/* The contact's addresses last for seven more calls. */
struct contact contact_in(struct blob metadata);

void forge_checksum(struct blob *metadata);
struct blob forge_region(struct blob metadata, tl_region_info region);

/* Flips a bit of the field that holds these bytes. */
struct blob forge_field(struct blob metadata, const void *field, size_t size);
