/* The options that S3 and Azure share. A text is trimmed, and is NULL if absent or blank. */
#pragma once

#include "platform/option_table.h"
#include "service.h"

/* The first member of each service's settings. */
struct shared_settings {
    char *ca_bundle, *part_size;
    unsigned connections;
};

#define SHARED_FIELD(member) OPTION_FIELD(struct shared_settings, member)
#define SHARED_OPTIONS                                                                     \
    {"ca_bundle", NULL, SHARED_FIELD(ca_bundle), OPTION_LINE}, {"connections",             \
                                                                NULL,                      \
                                                                SHARED_FIELD(connections), \
                                                                OPTION_INTEGER,            \
                                                                1,                         \
                                                                256,                       \
                                                                .fallback = "16"},         \
        {"part_size", NULL, SHARED_FIELD(part_size), OPTION_LINE, .fallback = "8MiB"}

/* As text_default(), from a variable. A setuid program ignores the variable. */
tl_status setting_from_environment(char **value, const char *variable);
void settings_free(char **values, size_t count);

tl_status settings_apply_shared(struct store *store, const struct shared_settings *settings);

/* Sets the store's scheme, host and path. A query is refused unless `query` is there to take it. */
tl_status settings_apply_url(struct store *store, const char *option, const char *text,
                             char **query);

bool host_is_address(const char *host);
