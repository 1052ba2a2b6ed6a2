/* Checks that memory is mapped, with the rights that it needs. Without these checks, a wrong
 * address would be found by a peer's transfer, as a crash. */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

/* Checks every page of each range, without touching any. `is_file_backed` gets, for each range,
 * whether a page of it may later fail with SIGBUS; where /proc cannot tell, that is assumed.
 * Errors: TL_ERR_RANGE if a range is not mapped, TL_ERR_DENIED if it lacks the rights. */
tl_status mappings_check(const uint64_t *addresses, const uint64_t *sizes, size_t count,
                         bool for_writing, bool *is_file_backed);

/* Whether a sample of the range's pages is in memory, and mapped by no other process. */
bool mappings_look_resident_and_private(uint64_t address, uint64_t size);
