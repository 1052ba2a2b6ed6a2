/* Blocks that were named by address belong to no region in particular. When the region that was
 * picked for them goes, another that covers them takes its place. That one must have been known
 * when the layout was made, because memory registered later at the same address holds other data.
 */
#pragma once

#include "layout/layout.h"
#include "region/region_table.h"

/* Gives new keys to the runs whose regions have gone, in place and so for every layout that shares
 * them. `regions` are the layout's owner's. Returns how many runs changed. */
size_t layout_rebind(const struct region_table *regions, const tl_layout *layout);

/* Gives new keys to pieces of the layout whose regions have gone. False if one has no substitute.
 */
bool pieces_rebind(const struct region_table *regions, struct pieces *pieces,
                   const tl_layout *layout, int gpu);
