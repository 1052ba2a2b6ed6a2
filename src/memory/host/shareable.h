/* The allocations made by tl_memory_alloc(). They belong to the process, not to an agent. */
#pragma once

#include <towline/plugin.h>

struct shareable;

/* If the range lies in one allocation, keeps that alive and fills in all of `loan` but its id. The
 * descriptor is -1 if the allocation has none. */
struct shareable *shareable_hold(uint64_t address, uint64_t size, tl_loan *loan);

void shareable_drop(struct shareable *allocation);
