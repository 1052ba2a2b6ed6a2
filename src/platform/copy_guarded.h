/* Copying to or from a mapping of a file. A page that the file cannot back, because it was
 * truncated or its disk is full, would raise SIGBUS; a copy by the kernel returns an error instead.
 */
#pragma once

#include <towline/plugin.h>

/* Moves `bytes`, which both vectors hold, and consumes them from both. If a page fails, it sets
 * `has_faulted` in each vector that is file-backed, and zeroes the rest of a destination in
 * ordinary memory. */
void copy_guarded(tl_vector *to, tl_vector *from, size_t bytes);

/* Whether this process can load from that page, or also store to it. It faults the page in. */
bool page_is_usable(const void *address, bool for_writing);
