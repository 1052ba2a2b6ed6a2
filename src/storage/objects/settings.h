/* A store's options. A value is trimmed, and is NULL where it is missing or empty. */
#pragma once

#include "service.h"

/* Each service's list of names begins with these. */
enum { CA_BUNDLE, CONNECTIONS, PART_SIZE, SHARED_SETTINGS };
#define SHARED_SETTING_NAMES "ca_bundle", "connections", "part_size"

/* Fills `values`, which begin as NULLs, in the order of `names`. */
tl_status settings_read(const char *const *names, char **values, size_t count,
                        const tl_option *options, size_t option_count);
void settings_free(char **values, size_t count);

/* These two leave a value that is already there. `source` names the text in an error. */
tl_status setting_default(char **value, const char *text, const char *source);
tl_status setting_from_environment(char **value, const char *variable);

char *setting_take(char **value);

tl_status settings_apply_shared(struct store *store, char **values);

/* Sets the store's scheme, host and path. A query is refused unless `query` is there to take it. */
tl_status settings_apply_url(struct store *store, const char *option, const char *text,
                             char **query);

bool host_is_address(const char *host);
