/* Files or objects, in the place of a target's pool. */
#pragma once

#include "runner/plan.h"
#include "runner/pool.h"

#define MAX_STORE_OPTIONS 16
#define MAX_FILES 1024

struct store_spec {
    const char *name; /* as the report shows it */
    const char *kind;
    tl_option options[MAX_STORE_OPTIONS];
    size_t option_count;
    const char *directory;  /* for nameless files; NULL for objects */
    const char *file_names; /* a list to use in place of nameless files, or NULL */
    uint64_t file_count;
    bool is_direct;
    bool may_overwrite; /* named files that hold data */
};

struct bench_store {
    struct store_spec spec;
    struct pool pool;
    bool holds_user_data; /* the files are only read, and are neither filled nor checked */
    int fds[MAX_FILES];
    size_t fd_count;
};

/* Opens the store of `store->spec`, with its files if it has any, of `file_size` bytes each. They
 * are first filled with `contents`, unless that is NULL. */
tl_status bench_store_open(struct bench_store *store, tl_agent *agent, const struct plan *plan,
                           uint64_t file_size, const char *contents);

/* In an object store, replaces the items with `count` objects of `size` bytes; a write replaces a
 * whole object, so each size needs this. `group` is a folder below the fixed prefix, or NULL. */
tl_status bench_store_register_objects(struct bench_store *store, const char *group, uint64_t size,
                                       size_t count);

/* The agent must have been closed. */
void bench_store_close(struct bench_store *store);
