/* Checks that memory is there to be used. Without them, a wrong address would be found by a peer's
 * transfer, as a crash. */
#pragma once

#include <stdbool.h>
#include <towline/towline.h>

/* Errors: TL_ERR_RANGE if a range is not mapped, TL_ERR_DENIED if it lacks the rights. */
tl_status mappings_check(const uint64_t *addresses, const uint64_t *sizes, size_t count,
                         bool for_writing);
