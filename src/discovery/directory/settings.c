#include "discovery/directory/settings.h"

#include "platform/text.h"
#include "platform/util.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>
#include <towline/directory.h>
#include <unistd.h>

#define LEAST_LEASE (2 * SECOND) /* etcd's own */
#define MOST_LEASE (3600 * SECOND)
#define MOST_SILENCE (5 * SECOND)

static const struct {
    const char *name, *variable, *usual;
} known[SETTINGS] = {
    [ENDPOINTS] = {"endpoints", "TOWLINE_ETCD_ENDPOINTS"},
    [NAMESPACE] = {"namespace", "TOWLINE_ETCD_NAMESPACE", "/towline/agents"},
    [LEASE] = {"lease", "TOWLINE_ETCD_LEASE", "10s"},
    [USER] = {"user", "TOWLINE_ETCD_USER"},
    [PASSWORD] = {"password", "TOWLINE_ETCD_PASSWORD"},
    [CA] = {"ca", "TOWLINE_ETCD_CA"},
    [CERTIFICATE] = {"certificate", "TOWLINE_ETCD_CERTIFICATE"},
    [KEY] = {"key", "TOWLINE_ETCD_KEY"},
};

static tl_status set_namespace(struct settings *settings, const char *text)
{
    size_t length = strlen(text);
    if (!text_is_name(text, length))
        return FAIL(TL_ERR_INVALID, "it is at most %d bytes, with no control characters",
                    TL_MAX_NAME);
    while (length && text[length - 1] == '/')
        length--;
    snprintf(settings->prefix, sizeof settings->prefix, "%.*s/", (int)length, text);
    return TL_OK;
}

static tl_status set_lease(struct settings *settings, const char *text)
{
    tl_status status = text_to_duration(text, &settings->lease);
    if (status)
        return status;
    if (settings->lease < LEAST_LEASE || settings->lease > MOST_LEASE)
        return FAIL(TL_ERR_INVALID, "'%s' is not from 2s to 60m", text);
    settings->lease = (settings->lease + SECOND - 1) / SECOND * SECOND;
    settings->beat = MIN(settings->lease / 4, MOST_SILENCE);
    return TL_OK;
}

/* Absolute, so that it survives a change of directory; links stay, because rotation swaps them. */
static tl_status set_path(char **text)
{
    if (strstr(*text, "-----BEGIN"))
        return FAIL(TL_ERR_INVALID, "give the path of a file, not what is in it");
    if (access(*text, R_OK))
        return FAIL(TL_ERR_INVALID, "cannot read '%s': %m", *text);
    if (**text == '/')
        return TL_OK;
    char *here = realpath(".", NULL), *path;
    bool is_made = here && asprintf(&path, "%s/%s", here, *text) >= 0;
    free(here);
    if (!is_made)
        return FAIL_NO_MEMORY("a path");
    free(*text);
    *text = path;
    return TL_OK;
}

static tl_status apply(struct settings *settings, enum setting which, const char *given)
{
    char **text = &settings->texts[which];
    if (!(*text = text_trimmed(given ? given : getenv(known[which].variable))))
        return FAIL_NO_MEMORY("an option");
    const char *value = **text ? *text : known[which].usual;
    tl_status status = TL_OK;
    if (which == NAMESPACE)
        status = set_namespace(settings, value);
    else if (which == LEASE)
        status = set_lease(settings, value);
    else if (which >= CA && value)
        status = set_path(text);
    if (status)
        error_set("%s: %s", given ? known[which].name : known[which].variable, tl_last_error());
    return status;
}

static tl_status set_up_client(struct settings *settings)
{
    char **texts = settings->texts, *colon = strchr(texts[USER], ':');
    settings->client =
        (struct client_setup){texts[ENDPOINTS],   texts[USER], texts[PASSWORD], texts[CA],
                              texts[CERTIFICATE], texts[KEY],  settings->beat};
    if (colon && !*texts[PASSWORD]) { /* as etcdctl takes them */
        char *password = strdup(colon + 1);
        if (!password)
            return FAIL_NO_MEMORY("an option");
        explicit_bzero(colon, strlen(colon));
        free(texts[PASSWORD]);
        settings->client.password = texts[PASSWORD] = password;
    }
    if (!*texts[USER] != !*texts[PASSWORD])
        return FAIL(TL_ERR_INVALID, "etcd's user and password go together; one is missing");
    if (*texts[KEY] && !*texts[CERTIFICATE])
        return FAIL(TL_ERR_INVALID, "the key for etcd needs its certificate");
    return TL_OK;
}

tl_status settings_load(struct settings *settings, const tl_option *given, size_t count)
{
    *settings = (struct settings){0};
    const char *values[SETTINGS] = {0};
    for (size_t i = 0; i < count; i++) {
        const char *name = given[i].name ? given[i].name : "";
        char names[128] = "";
        size_t index = 0;
        for (; index < SETTINGS && strcasecmp(name, known[index].name) != 0; index++)
            text_append(names, sizeof names, "%s%s", index ? ", " : "", known[index].name);
        if (index == SETTINGS)
            return FAIL(TL_ERR_INVALID, "a directory has no option '%s'; there are %s", name,
                        names);
        char *trimmed = text_trimmed(given[i].value);
        if (!trimmed)
            return FAIL_NO_MEMORY("an option");
        if (*trimmed) /* an empty one must not drop what the environment gives, such as TLS */
            values[index] = given[i].value;
        explicit_bzero(trimmed, strlen(trimmed));
        free(trimmed);
    }
    tl_status status = TL_OK;
    for (enum setting which = 0; which < SETTINGS && !status; which++)
        status = apply(settings, which, values[which]);
    return status ? status : set_up_client(settings);
}

void settings_free(struct settings *settings)
{
    if (settings->texts[PASSWORD])
        explicit_bzero(settings->texts[PASSWORD], strlen(settings->texts[PASSWORD]));
    for (size_t i = 0; i < SETTINGS; i++)
        free(settings->texts[i]);
}

const char *label_or_full(const char *label)
{
    return label && *label ? label : TL_FULL_LABEL;
}

static char *add_escaped(char *next, const char *part)
{
    for (; *part; part++)
        next += sprintf(next, strchr("/%", *part) ? "%%%02X" : "%c", *part);
    return next;
}

tl_status settings_key(const struct settings *settings, const char *name, const char *label,
                       char key[KEY_SIZE])
{
    _Static_assert(sizeof settings->prefix + 2 * (3 * TL_MAX_NAME + 1) <= KEY_SIZE, "room");
    label = label_or_full(label);
    if (!text_is_name(name, strlen(name)) || !text_is_name(label, strlen(label)))
        return FAIL(TL_ERR_INVALID,
                    "a name or a label is 1 to %d bytes, with no control characters", TL_MAX_NAME);
    add_escaped(stpcpy(add_escaped(stpcpy(key, settings->prefix), name), "/"), label);
    return TL_OK;
}
