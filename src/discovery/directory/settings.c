#include "discovery/directory/settings.h"

#include "platform/option_table.h"
#include "platform/text.h"
#include "platform/util.h"

#include <stdio.h>
#include <string.h>
#include <towline/directory.h>

#define LEAST_LEASE (2 * SECOND) /* etcd's own */
#define MOST_LEASE (3600 * SECOND)
#define MOST_SILENCE (5 * SECOND)

static tl_status parse_namespace(const char *text, void *prefix)
{
    size_t length = strlen(text);
    if (!text_is_name(text, length))
        return FAIL(TL_ERR_INVALID, "it is at most %d bytes, with no control characters",
                    TL_MAX_NAME);
    while (length && text[length - 1] == '/')
        length--;
    sprintf(prefix, "%.*s/", (int)length, text);
    return TL_OK;
}

static tl_status parse_lease(const char *text, void *field)
{
    int64_t lease;
    tl_status status = text_to_duration(text, &lease);
    if (status)
        return status;
    if (lease < LEAST_LEASE || lease > MOST_LEASE)
        return FAIL(TL_ERR_INVALID, "'%s' is not from 2s to 60m", text);
    *(int64_t *)field = (lease + SECOND - 1) / SECOND * SECOND;
    return TL_OK;
}

#define FIELD(member) OPTION_FIELD(struct settings, member)

static const struct option_spec specs[] = {
    {"endpoints", "TOWLINE_ETCD_ENDPOINTS", FIELD(endpoints), OPTION_TEXT},
    {"namespace", "TOWLINE_ETCD_NAMESPACE", FIELD(prefix), .parse = parse_namespace,
     .fallback = "/towline/agents"},
    {"lease", "TOWLINE_ETCD_LEASE", FIELD(lease), .parse = parse_lease, .fallback = "10s"},
    {"user", "TOWLINE_ETCD_USER", FIELD(user), OPTION_TEXT},
    {"password", "TOWLINE_ETCD_PASSWORD", FIELD(password), OPTION_TEXT},
    {"ca", "TOWLINE_ETCD_CA", FIELD(ca), OPTION_PATH},
    {"certificate", "TOWLINE_ETCD_CERTIFICATE", FIELD(certificate), OPTION_PATH},
    {"key", "TOWLINE_ETCD_KEY", FIELD(key), OPTION_PATH},
};

static const struct option_table table = {specs, COUNT_OF(specs)};

tl_status settings_load(struct settings *settings, const tl_option *given, size_t count)
{
    *settings = (struct settings){0};
    tl_status status = option_table_parse(&table, given, count, settings);
    if (status)
        return status;
    char *colon = settings->user ? strchr(settings->user, ':') : NULL;
    if (colon && !settings->password) { /* "user:password", as etcdctl takes them */
        if (!(settings->password = strdup(colon + 1)))
            return FAIL_NO_MEMORY("an option");
        explicit_bzero(colon, strlen(colon));
    }
    settings->beat = MIN(settings->lease / 4, MOST_SILENCE);
    struct client_setup *client = &settings->client;
    *client = (struct client_setup){settings->endpoints ?: "",
                                    settings->user ?: "",
                                    settings->password ?: "",
                                    settings->ca ?: "",
                                    settings->certificate ?: "",
                                    settings->key ?: "",
                                    settings->beat};
    if (!*client->user != !*client->password)
        return FAIL(TL_ERR_INVALID, "etcd's user and password go together; one is missing");
    if (settings->key && !settings->certificate)
        return FAIL(TL_ERR_INVALID, "the key for etcd needs its certificate");
    return TL_OK;
}

void settings_free(struct settings *settings)
{
    option_table_free(&table, settings);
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
