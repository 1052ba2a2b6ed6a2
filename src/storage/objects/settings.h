/* Where S3 and Azure get their settings. A text is trimmed, and is NULL if absent or blank. */
#pragma once

#include "platform/option_table.h"
#include "service.h"

/* The first member of each service's settings. */
struct shared_settings {
    char *ca_bundle, *part_size, *proxy;
    unsigned connections;
    enum auto_switch anonymous;
};

#define SHARED_FIELD(member) OPTION_FIELD(struct shared_settings, member)
#define CA_BUNDLE_OPTION {"ca_bundle", NULL, SHARED_FIELD(ca_bundle), OPTION_LINE}
#define CONNECTIONS_OPTION \
    {"connections", NULL, SHARED_FIELD(connections), OPTION_INTEGER, 1, 256, .fallback = "16"}
#define PART_SIZE_OPTION \
    {"part_size", NULL, SHARED_FIELD(part_size), OPTION_LINE, .fallback = "8MiB"}
#define PROXY_OPTION {"proxy", NULL, SHARED_FIELD(proxy), OPTION_LINE}
#define ANONYMOUS_OPTION \
    {"anonymous", NULL, SHARED_FIELD(anonymous), .parse = settings_parse_auto_switch}
#define SHARED_OPTIONS \
    ANONYMOUS_OPTION, CA_BUNDLE_OPTION, CONNECTIONS_OPTION, PART_SIZE_OPTION, PROXY_OPTION

/* "auto", or a switch, into an enum auto_switch. */
tl_status settings_parse_auto_switch(const char *text, void *field);

/* As text_default(), from a variable. A setuid program ignores the variable. */
tl_status setting_from_environment(char **value, const char *variable);
void settings_free(char **values, size_t count);

tl_status settings_apply_shared(struct store *store, const struct shared_settings *settings);
