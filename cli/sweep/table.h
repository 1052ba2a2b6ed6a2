/* A sweep's results. The table has nixlbench's columns, in its order, for scripts that cut it up.
 */
#pragma once

#include "sweep/traffic.h"

struct outcome {
    struct step step;
    size_t rounds;
    struct traffic ours; /* rank 0's */
    int64_t longest;     /* of every initiator's duration */
};

void table_begin(struct report *report, enum format format, const struct sweep_options *options,
                 const tl_peer_info *target);
void table_add(struct report *report, const struct sweep_options *options,
               const struct outcome *outcome);
