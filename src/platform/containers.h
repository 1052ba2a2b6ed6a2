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

/* Adds a zeroed item whose key `field` is `value`, and gives it; or NULL without memory. */
#define HASH_ADD_NEW(head, field, value)                           \
    __extension__({                                                \
        __typeof__(head) new_ = calloc(1, sizeof *(head));         \
        if (new_) {                                                \
            new_->field = (value);                                 \
            HASH_ADD(hh, head, field, sizeof new_->field, new_);   \
        }                                                          \
        !new_ || HASH_ADDED(new_, hh) ? new_ : (free(new_), NULL); \
    })

/* Empties the table, and calls `destroy` on each item. */
#define HASH_DESTROY_ALL(handle, head, destroy) \
    do {                                        \
        __typeof__(head) item_ = (head), next_; \
        HASH_CLEAR(handle, head);               \
        for (; item_; item_ = next_) {          \
            next_ = item_->handle.next;         \
            destroy(item_);                     \
        }                                       \
    } while (0)
