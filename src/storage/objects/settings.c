/* Any value may be a secret or hold one, so only numbers and file names are quoted in errors. */
#include "settings.h"

#include "platform/text.h"
#include "platform/util.h"

#include <curl/curl.h>
#include <stdlib.h>
#include <string.h>

tl_status setting_from_environment(char **value, const char *variable)
{
    return text_default(value, secure_getenv(variable), variable);
}

void settings_free(char **values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        text_wipe(values[i]);
}

tl_status settings_apply_shared(struct store *store, const struct shared_settings *settings)
{
    const struct service *service = store->service;
    store->connections = settings->connections;
    if (text_to_bytes(settings->part_size, &store->part_size))
        return FAIL(TL_ERR_INVALID, "part_size: %s", tl_last_error());
    if (store->part_size < service->min_part_size || store->part_size > service->max_part_size)
        return FAIL(TL_ERR_INVALID, "part_size: '%s' is not from %zu MiB to %zu MiB",
                    settings->part_size, (size_t)(service->min_part_size / MIB),
                    (size_t)(service->max_part_size / MIB));
    tl_status status =
        settings->ca_bundle ? text_to_path(settings->ca_bundle, &store->ca_bundle) : TL_OK;
    return status ? FAIL(status, "ca_bundle: %s", tl_last_error()) : TL_OK;
}

enum { SCHEME, USER, HOST, PORT, PATH, QUERY, FRAGMENT, URL_PARTS };

static tl_status apply_url_parts(struct store *store, const char *option, char **parts,
                                 char **query)
{
    if (!parts[SCHEME] || !parts[HOST] || !parts[PATH] || parts[FRAGMENT] ||
        (strcmp(parts[SCHEME], "http") != 0 && strcmp(parts[SCHEME], "https") != 0))
        return FAIL(TL_ERR_INVALID, "%s is not a URL such as https://host or http://host:9000",
                    option);
    if (parts[USER] || (parts[QUERY] && *parts[QUERY] && !query))
        return FAIL(TL_ERR_INVALID, "%s may hold no user name, password or query", option);
    store->is_secure = !strcmp(parts[SCHEME], "https");
    text_lower(parts[HOST]);
    string_add(&store->host, "%s", parts[HOST]);
    if (parts[PORT])
        string_add(&store->host, ":%s", parts[PORT]);
    for (size_t length = strlen(parts[PATH]); length && parts[PATH][length - 1] == '/';)
        parts[PATH][--length] = '\0';
    string_add_escaped(&store->path, parts[PATH], "/%");
    return query ? text_default(query, parts[QUERY], option) : TL_OK;
}

tl_status settings_apply_url(struct store *store, const char *option, const char *text,
                             char **query)
{
    static const CURLUPart wanted[URL_PARTS] = {CURLUPART_SCHEME,  CURLUPART_USER, CURLUPART_HOST,
                                                CURLUPART_PORT,    CURLUPART_PATH, CURLUPART_QUERY,
                                                CURLUPART_FRAGMENT};
    CURLU *url = curl_url();
    if (!url)
        return FAIL_NO_MEMORY("a URL");
    char *parts[URL_PARTS] = {0};
    if (!curl_url_set(url, CURLUPART_URL, text, CURLU_DEFAULT_SCHEME)) {
        for (size_t i = 0; i < URL_PARTS; i++)
            curl_url_get(url, wanted[i], &parts[i], CURLU_NO_DEFAULT_PORT);
    }
    tl_status status = apply_url_parts(store, option, parts, query);
    for (size_t i = 0; i < URL_PARTS; i++)
        curl_free(parts[i]);
    curl_url_cleanup(url);
    return status;
}
