/* Copying to or from a mapping of a file. A page that the file cannot back, because it was
 * truncated or its disk is full, would raise SIGBUS; when the kernel does the copy, it gives an
 * error instead. */
#pragma once

#include <towline/plugin.h>

/* Moves `bytes`, which both vectors hold, and consumes them from both. If a page fails, it sets
 * `has_faulted` in each vector that is file-backed, and fills the rest of a destination that is not
 * with zeros. */
void copy_guarded(tl_vector *to, tl_vector *from, size_t bytes);

/* Whether this process can load from that page, or also store to it. It faults the page in. */
bool page_is_usable(const void *address, bool for_writing);
