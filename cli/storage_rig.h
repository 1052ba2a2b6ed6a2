/* An agent, a store, and timed and checked rounds between them. A round writes random blocks from
 * one pool, reads them back into another, and compares every byte. */
#pragma once

#include "partner.h"

#define MAX_STORE_OPTIONS 16

struct storage_target {
    const char *name; /* as the report shows it */
    const char *kind;
    tl_option options[MAX_STORE_OPTIONS];
    size_t option_count;
    const char *directory; /* for files; objects go under a fixed prefix */
    bool is_direct;
};

struct storage_rig {
    const struct storage_target *target;
    struct side side; /* its pool is the destination */
    struct pool source;
    tl_region_id source_region;
    tl_peer *store;
    int fd; /* one nameless file as large as a pool; -1 for objects */
    tl_region_id file;
};

struct storage_times {
    int64_t write, read;
};

/* A nameless file in the target's directory. Close it, unless it is -1, even if this fails. */
tl_status storage_make_file(const struct storage_target *target, int *fd);

/* Numbered objects below the fixed prefix and `folder`, which is empty or ends in a slash. */
tl_status storage_register_objects(tl_peer *store, const char *folder, uint64_t size,
                                   tl_region_id *ids, size_t count);

/* Close it afterwards, even if this fails. */
tl_status storage_rig_open(struct storage_rig *rig, const struct storage_target *target,
                           uint64_t pool_size);
void storage_rig_close(struct storage_rig *rig);

/* Blocks of the file, or one object for each block. */
tl_status storage_rig_round(struct storage_rig *rig, const struct shape *shape, uint64_t seed,
                            struct storage_times *times);

/* The same blocks of the file, with one pwrite() or pread() each. */
tl_status storage_rig_plain_round(struct storage_rig *rig, const struct shape *shape, uint64_t seed,
                                  struct storage_times *times);
