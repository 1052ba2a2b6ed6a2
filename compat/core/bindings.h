/* What the ids of one storage backend stand for. The caller holds that backend's lock. */
#pragma once

#include "core.h"
#include "platform/containers.h"

#define ANY_SIZE ((int64_t)1 << 62) /* of a file's item, and of a range whose length is 0 */

struct id;

/* One of the store's regions. An object has one for each size that it is written at. */
struct item {
    uint64_t size;
    tl_region_id region;
    UT_hash_handle hh;
};

struct range {
    struct span {
        uint64_t start, length;
    } span;
    struct binding *binding;
    size_t times;
    size_t pending; /* of those, how many a call is still adding, or has claimed to remove */
    UT_hash_handle hh;
};

/* A file or an object under an id. It lasts as long as it has a range. */
struct binding {
    struct binding *prev, *next; /* of the same id; the one that was registered last is last */
    struct id *id;
    struct range *ranges;
    struct item *items;
    /* The ranges by their starts, each with the farthest end so far; NULL after a change. */
    struct reach {
        uint64_t start, end;
    } *index;
    uint64_t list_end; /* for the list that is being prepared */
    UT_hash_handle hh;
    char name[];
};

/* Counts one more registration, as pending. NULL without memory. */
struct range *bindings_add(struct id **ids, const nx_desc *desc, const char *name);

/* Makes one registration of the range pending: under that name, or else under the oldest. */
struct range *bindings_claim(struct id *ids, const nx_desc *desc, const char *name);

/* Removes a pending registration. A binding that has none left goes to the front of `unbound`. */
void bindings_drop(struct id **ids, struct range *range, struct binding **unbound);

struct binding *bindings_of(struct id *ids, uint64_t number);
void bindings_free(struct id **ids);

/* Whether the bytes lie within one range. */
bool binding_covers(struct binding *binding, uint64_t start, uint64_t end);

/* 0 if it has none of that size. */
tl_region_id binding_item(const struct binding *binding, uint64_t size);
bool binding_add_item(struct binding *binding, uint64_t size, tl_region_id region);
void binding_free(struct binding *binding);
