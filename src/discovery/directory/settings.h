/* A directory's options, and the etcd keys that follow from them. */
#pragma once

#include "discovery/directory/client.h"

struct settings {
    char *endpoints, *user, *password, *ca, *certificate, *key; /* NULL when unset */
    struct client_setup client;
    char prefix[TL_MAX_NAME + 2]; /* the namespace, and a slash */
    int64_t lease;                /* whole seconds */
    int64_t beat; /* between renewals, and the most that an endpoint may stay silent */
};

/* Free the settings afterwards, whether or not this fails. */
tl_status settings_load(struct settings *settings, const tl_option *given, size_t count);
void settings_free(struct settings *settings);

/* TL_FULL_LABEL for a NULL or empty label. */
const char *label_or_full(const char *label);

/* Checks an agent's name and a label, and makes their key, which no other pair has. */
tl_status settings_key(const struct settings *settings, const char *name, const char *label,
                       char key[KEY_SIZE]);
