/* A directory's options, from the caller and the environment, and the keys that follow from them.
 */
#pragma once

#include "discovery/directory/client.h"

enum setting { ENDPOINTS, NAMESPACE, LEASE, USER, PASSWORD, CA, CERTIFICATE, KEY, SETTINGS };

struct settings {
    char *texts[SETTINGS];
    struct client_setup client;
    char prefix[TL_MAX_NAME + 2]; /* the namespace, and a slash */
    int64_t lease;                /* whole seconds */
    int64_t beat; /* between renewals, and the most that an endpoint may stay silent */
};

/* Free the settings afterwards, whether or not this fails. */
tl_status settings_load(struct settings *settings, const tl_option *given, size_t count);
void settings_free(struct settings *settings);

const char *label_or_full(const char *label);

/* Checks the name and the label. No two pairs of them have the same key. */
tl_status settings_key(const struct settings *settings, const char *name, const char *label,
                       char key[KEY_SIZE]);
