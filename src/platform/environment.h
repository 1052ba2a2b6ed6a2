/* Settings for a library that reads them only from the environment, and for that long alone.
 *
 * Unlike setenv(), swapping the whole environment is safe beside threads that read it.
 */
#pragma once

#include <towline/towline.h>

struct overlay {
    char **before, **during;
    size_t settings;
};

/* "NAME=value", up to a NULL; they beat their namesakes. Waits for any other overlay to end. */
tl_status overlay_begin(struct overlay *overlay, const char *const *settings);
void overlay_end(const struct overlay *overlay);
