#include "agent/secret.h"

#include "platform/error.h"
#include "platform/loader.h"

#include <string.h>

tl_status secret_load(struct secret *secret, const char *text)
{
    if (strlen(text) < MIN_SECRET_LENGTH)
        return FAIL(TL_ERR_INVALID,
                    "a secret needs at least %d bytes, or it could be guessed; make one with "
                    "`openssl rand -hex 32`",
                    MIN_SECRET_LENGTH);
    const tl_plugin *plugin;
    tl_status status = plugin_load("tls", sizeof(tl_tls), &plugin);
    if (status)
        return status;
    secret->tls = (const tl_tls *)plugin;
    return plugin_result(plugin, secret->tls->key_create(text, &secret->key));
}

void secret_free(struct secret *secret)
{
    if (secret->key)
        secret->tls->key_release(secret->key);
}
