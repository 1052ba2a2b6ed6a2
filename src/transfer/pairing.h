/* Questions about two layouts as the sides of one transfer. */
#pragma once

#include "layout/layout.h"

/* Whether the source can be moved to the destination: sizes, rights, and overlap. */
tl_status pairing_check(const tl_layout *source, const tl_layout *destination);
tl_status pairing_check_writable(const tl_layout *destination);

/* The number of pieces after merging blocks that are neighbours on both sides. */
uint64_t pairing_segments(const tl_layout *source, const tl_layout *destination);
