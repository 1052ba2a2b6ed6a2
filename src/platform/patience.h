/* A caller's way to interrupt a call that blocks. */
#pragma once

#include "platform/util.h"

#include <stdbool.h>
#include <towline/towline.h>

#define INTERRUPT_INTERVAL (50 * MILLISECOND) /* as towline.h promises */

/* Both functions accept a NULL `patience`. */

static inline bool patience_is_interrupted(const tl_patience *patience)
{
    return patience && patience->is_interrupted && patience->is_interrupted(patience->argument);
}

/* How much of a wait may pass before patience_is_interrupted() is due again. */
static inline int64_t patience_slice(const tl_patience *patience, int64_t left)
{
    return patience && patience->is_interrupted ? MIN(left, INTERRUPT_INTERVAL) : left;
}
