/* Temporary environment variables, for settings that a library takes in no other way.
 *
 * Unlike setenv(), swapping the whole environment is safe beside threads that read it.
 */
#pragma once

#include <towline/towline.h>

struct overlay {
    char **before, **during;
    size_t settings;
};

/* Adds "NAME=value" entries, up to a NULL, which hide variables of those names until overlay_end().
 * Waits for any other overlay to end. */
tl_status overlay_begin(struct overlay *overlay, const char *const *settings);
void overlay_end(const struct overlay *overlay);
