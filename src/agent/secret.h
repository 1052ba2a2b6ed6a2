/* The cluster's shared secret, kept only as a key inside the tls plugin. It never changes while the
 * agent lives. An agent that is given a secret and cannot use it does not start. */
#pragma once

#include <towline/plugin.h>

#define MIN_SECRET_LENGTH 16

struct secret {
    const tl_tls *tls;
    tl_tls_key *key; /* NULL without a secret */
};

/* Errors: TL_ERR_INVALID, TL_ERR_UNSUPPORTED. No message holds any of the text. */
tl_status secret_load(struct secret *secret, const char *text);
void secret_free(struct secret *secret);
