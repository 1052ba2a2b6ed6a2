/* Any value may be a secret or hold one, so only numbers and file names are quoted in errors. */
#include "settings.h"

#include "platform/text.h"
#include "platform/util.h"

#include <curl/curl.h>
#include <limits.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#define DEFAULT_CONNECTIONS 16
#define MOST_CONNECTIONS 256
#define DEFAULT_PART_SIZE (8 * MIB)

tl_status setting_default(char **value, const char *text, const char *source)
{
    if (*value || !text)
        return TL_OK;
    char *trimmed = text_trimmed(text);
    if (!trimmed)
        return FAIL_NO_MEMORY("an option");
    for (const char *at = trimmed; *at; at++) {
        if ((unsigned char)*at < ' ' || *at == '\x7f') {
            secret_free(trimmed);
            return FAIL(TL_ERR_INVALID, "%s holds a line break or another control character",
                        source);
        }
    }
    if (*trimmed)
        *value = trimmed;
    else
        free(trimmed);
    return TL_OK;
}

tl_status setting_from_environment(char **value, const char *variable)
{
    return setting_default(value, secure_getenv(variable), variable);
}

char *setting_take(char **value)
{
    char *taken = *value;
    *value = NULL;
    return taken;
}

static tl_status find_name(const char *const *names, size_t count, const char *given, size_t *index)
{
    char *name = text_trimmed(given);
    if (!name)
        return FAIL_NO_MEMORY("an option");
    for (*index = 0; *index < count && strcasecmp(name, names[*index]) != 0;)
        ++*index;
    free(name);
    if (*index < count)
        return TL_OK;
    char known[256] = "";
    for (size_t i = 0; i < count; i++)
        text_append(known, sizeof known, "%s%s", i ? ", " : "", names[i]);
    return FAIL(TL_ERR_INVALID, "there is no option '%s'; choose from %s", given ? given : "",
                known);
}

tl_status settings_read(const char *const *names, char **values, size_t count,
                        const tl_option *options, size_t option_count)
{
    tl_status status = TL_OK;
    /* Backwards, so that the last of two wins, as it does for an agent. */
    for (size_t i = option_count, index; i-- && !status;) {
        status = find_name(names, count, options[i].name, &index);
        if (!status)
            status = setting_default(&values[index], options[i].value, names[index]);
    }
    return status;
}

void settings_free(char **values, size_t count)
{
    for (size_t i = 0; i < count; i++)
        secret_free(values[i]);
}

/* Each new connection reads it. By then the working directory may have changed, and so may a link's
 * target, as when Kubernetes renews a mounted secret. */
static tl_status set_ca_bundle(struct store *store, const char *path)
{
    char directory[PATH_MAX] = "";
    if (access(path, R_OK) != 0 || (*path != '/' && !getcwd(directory, sizeof directory)))
        return FAIL(TL_ERR_INVALID, "ca_bundle: cannot read '%s': %m", path);
    string_add(&store->ca_bundle, "%s%s%s", directory, *directory ? "/" : "", path);
    return store->ca_bundle.is_broken ? FAIL_NO_MEMORY("a path") : TL_OK;
}

tl_status settings_apply_shared(struct store *store, char **values)
{
    uint64_t connections = DEFAULT_CONNECTIONS;
    if (values[CONNECTIONS] &&
        text_to_integer(values[CONNECTIONS], 1, MOST_CONNECTIONS, &connections))
        return FAIL(TL_ERR_INVALID, "connections: %s", tl_last_error());
    store->connections = (unsigned)connections;

    const struct service *service = store->service;
    store->part_size = DEFAULT_PART_SIZE;
    if (values[PART_SIZE] && text_to_bytes(values[PART_SIZE], &store->part_size))
        return FAIL(TL_ERR_INVALID, "part_size: %s", tl_last_error());
    if (store->part_size < service->least_part_size || store->part_size > service->most_part_size)
        return FAIL(TL_ERR_INVALID, "part_size: '%s' is not from %zu MiB to %zu MiB",
                    values[PART_SIZE], (size_t)(service->least_part_size / MIB),
                    (size_t)(service->most_part_size / MIB));
    return values[CA_BUNDLE] ? set_ca_bundle(store, values[CA_BUNDLE]) : TL_OK;
}

bool host_is_address(const char *host)
{
    return *host == '[' || !host[strspn(host, "0123456789.:")];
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
    for (const char *at = parts[HOST]; *at; at++)
        string_add(&store->host, "%c", *at >= 'A' && *at <= 'Z' ? *at - 'A' + 'a' : *at);
    if (parts[PORT])
        string_add(&store->host, ":%s", parts[PORT]);
    for (size_t length = strlen(parts[PATH]); length && parts[PATH][length - 1] == '/';)
        parts[PATH][--length] = '\0';
    string_add_escaped(&store->path, parts[PATH], "/%");
    return query ? setting_default(query, parts[QUERY], option) : TL_OK;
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
