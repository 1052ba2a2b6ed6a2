/* Copying between scattered blocks, with the widest instructions that the processor has. */
#pragma once

#include <towline/plugin.h>

/* Copies up to `limit` bytes, consumes them from both vectors, and returns how many. A `bulk`
 * destination is written around the caches; either way the stores are ordered before any that
 * follow the call. A range may be copied onto itself, but must not overlap otherwise. If either
 * vector is file-backed, copy_guarded() does the copy. */
size_t copy_vector(tl_vector *to, tl_vector *from, size_t limit);

/* Brings the bytes into this core's cache, for a system call that is about to copy them. */
void copy_warm(const tl_vector *vector);

struct copy_kernel {
    const char *name;
    bool (*is_supported)(void);
    /* Both vectors hold at least `bytes`. */
    void (*copy)(tl_vector *to, tl_vector *from, size_t bytes);
};

/* Best first. The last kernel is portable, and an entry without a name ends the list. */
extern const struct copy_kernel copy_kernels[];

const struct copy_kernel *copy_kernel_in_use(void);
