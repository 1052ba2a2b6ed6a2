/* uthash and utlist, set up for a library: running out of memory must not end the process. */
#pragma once

#define XXH_INLINE_ALL
/* Load by memcpy. Its other ways break aliasing rules, and may hash a key before it is set. */
#define XXH_FORCE_MEMORY_ACCESS 0
#include <xxhash.h>

#define HASH_NONFATAL_OOM 1
#define HASH_FUNCTION(key, size, hash) ((hash) = (unsigned)XXH3_64bits(key, size))
#include <uthash.h>
#include <utlist.h>

/* Whether the HASH_ADD just before it found the memory that it needed. */
#define HASH_ADDED(item, handle) ((item)->handle.tbl != NULL)
