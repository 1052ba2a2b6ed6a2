/* Buffers that take up memory only while they are in use. */
#pragma once

#include <stddef.h>

/* Zeroed whole pages, for free(). NULL without memory. */
void *pages_allocate(size_t size);

/* Gives them back to the system. Afterwards they are all zeros, or all as they were. */
void pages_forget(void *pages, size_t size);
