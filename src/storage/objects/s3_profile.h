/* One profile of AWS's shared credentials and config files. */
#pragma once

#include "platform/error.h"

#include <stdbool.h>

enum {
    PROFILE_ACCESS_KEY,
    PROFILE_SECRET_KEY,
    PROFILE_SESSION_TOKEN,
    PROFILE_REGION,
    PROFILE_ENDPOINT,
    PROFILE_S3_ENDPOINT,
    PROFILE_SERVICES,
    PROFILE_FIELDS
};

/* Fills `fields`, even if it fails. A missing file or profile is no error, and a file that cannot
 * be read is TL_ERR_DENIED. */
tl_status profile_read(const char *name, char *fields[PROFILE_FIELDS], bool *is_found);
