/* Where S3 and Azure get their settings. A text is trimmed, and is NULL if absent or blank. */
#pragma once

#include "platform/option_table.h"
#include "service.h"

/* The first member of each service's settings. */
struct shared_settings {
    char *ca_bundle, *part_size;
    unsigned connections;
};

#define SHARED_FIELD(member) OPTION_FIELD(struct shared_settings, member)
#define CA_BUNDLE_OPTION {"ca_bundle", NULL, SHARED_FIELD(ca_bundle), OPTION_LINE}
#define CONNECTIONS_OPTION \
    {"connections", NULL, SHARED_FIELD(connections), OPTION_INTEGER, 1, 256, .fallback = "16"}
#define PART_SIZE_OPTION \
    {"part_size", NULL, SHARED_FIELD(part_size), OPTION_LINE, .fallback = "8MiB"}
#define SHARED_OPTIONS CA_BUNDLE_OPTION, CONNECTIONS_OPTION, PART_SIZE_OPTION

/* As text_default(), from a variable. A setuid program ignores the variable. */
tl_status setting_from_environment(char **value, const char *variable);
void settings_free(char **values, size_t count);

tl_status settings_apply_shared(struct store *store, const struct shared_settings *settings);

/* Sets the store's scheme, host and path. A query is refused unless `query` is there to take it. */
tl_status settings_apply_url(struct store *store, const char *option, const char *text,
                             char **query);

/* The fields of a profile in AWS's shared credentials and config files. */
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
