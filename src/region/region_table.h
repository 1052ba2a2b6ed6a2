/* One owner's regions, found by key, by name or by address: the agent's own, or what its metadata
 * has said of a peer's. Regions may overlap. */
#pragma once

#include "platform/containers.h"

#include <towline/plugin.h>

struct region {
    uint64_t key, address, size;
    uint32_t flags;
    uint64_t number; /* in the order in which its table got it, from 1 */

    /* A peer's region. */
    uint64_t serial; /* its number in its owner's table */
    uint64_t seen;   /* the newest snapshot that listed it */
    bool is_gone;    /* the owner has said so */

    bool is_unlisted;             /* the agent's own region: a service's, in no full metadata */
    bool is_file_backed;          /* the agent's own region: a page of it may raise SIGBUS */
    bool is_swappable;            /* the agent's own GPU memory: its pages may be replaced */
    bool is_divided;              /* the agent's own GPU memory: see `struct device_range` */
    bool was_exposed;             /* the agent's own region: a peer may read it one-sidedly */
    bool rkey_was_wanted;         /* the agent's own region: peers keep the answer until told */
    int64_t expose_retry_at;      /* the agent's own region: after it could not be exposed */
    struct shareable *allocation; /* the agent's own region: set if it is the allocator's */
    tl_loan loan;                 /* its id is 0 unless it can be lent */
    struct region *prev_gap, *next_gap; /* the agent's own region: see gaps.h */
    const char *unshareable; /* the agent's own GPU memory: why it cannot be lent, if it cannot */

    struct item *item; /* a store's region */
    const char *label;

    UT_hash_handle by_key, by_name;
    /* An interval tree, kept balanced as a treap. */
    struct region *left, *right;
    uint64_t subtree_end;
    uint64_t priority;
    char name[]; /* "" if it has none */
};

struct region_table {
    struct region *by_key; /* iterates in order of insertion */
    struct region *by_name, *by_address;
    uint64_t last_number;
    uint64_t seed; /* secret, so that no peer can unbalance the tree */
};

#define REGION_TEXT_SIZE (TL_MAX_NAME + 64)

tl_status region_random_keys(uint64_t *keys, size_t count);

/* NULL without memory. The name need not be terminated. */
struct region *region_new(uint64_t key, uint64_t address, uint64_t size, uint32_t flags,
                          const char *name, size_t name_length);

/* For messages; never shows the key. `region` may be NULL. Returns `text`. */
const char *region_format(const struct region *region, char text[REGION_TEXT_SIZE]);

static inline bool region_covers(const struct region *region, uint64_t address, uint64_t size)
{
    uint64_t offset = address - region->address;
    return offset <= region->size && size <= region->size - offset;
}

/* Neither the key nor the name may be there yet. False without memory. */
bool region_table_add(struct region_table *table, struct region *region);
void region_table_remove(struct region_table *table, struct region *region);
void region_table_free(struct region_table *table);

size_t region_table_count(const struct region_table *table);
struct region *region_by_key(const struct region_table *table, uint64_t key);
/* region_by_key(), for one of a list of keys. A list that spans many regions often names them in
 * the order of their registration, so the one after `previous`, which may be NULL, is tried first.
 */
static inline struct region *region_after(const struct region_table *table,
                                          const struct region *previous, uint64_t key)
{
    struct region *next = previous ? previous->by_key.next : NULL;
    return next && next->key == key ? next : region_by_key(table, key);
}

struct region *region_by_name(const struct region_table *table, const char *name);

/* Of the regions that cover the range, the one most likely to stay registered for as long as the
 * range is wanted: one not known to be gone, then the most recently seen, then a writable one, then
 * the tightest. */
struct region *region_by_range(const struct region_table *table, uint64_t address, uint64_t size);

/* Like region_by_range(), among the live regions that are on that GPU, or on the host for -1, and
 * whose number is at most `last_number`. */
struct region *region_substitute(const struct region_table *table, uint64_t address, uint64_t size,
                                 int gpu, uint64_t last_number);

/* Of such regions that hold the byte at `address`, the one that ends last. */
struct region *region_reaching_from(const struct region_table *table, uint64_t address, int gpu,
                                    uint64_t last_number);
