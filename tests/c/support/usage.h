/* What a process holds, for finding leaks. */
#pragma once

#include "support/child.h"

struct usage {
    size_t descriptors, shared_mappings, heap;
};

/* Each is of the child, or of this process if that is NULL. */
struct usage usage_of(struct child *child);
void assert_back_at(struct child *child, struct usage baseline);
