/* An S3 store's endpoint and credentials. A credential comes whole from one source: the options,
 * the environment or a profile. Nothing is looked up over a network.
 */
#include "platform/util.h"
#include "settings.h"

#include <stdio.h>
#include <string.h>

enum addressing { ADDRESSING_PATH, ADDRESSING_VIRTUAL, ADDRESSING_AUTO };

struct settings {
    struct shared_settings shared;
    char *bucket, *endpoint, *region, *access_key, *secret_key, *session_token, *profile;
    enum addressing addressing;
};

#define FIELD(member) OPTION_FIELD(struct settings, member)

static const char *const addressings[] = {"path", "virtual", NULL};

static const struct option_spec specs[] = {
    SHARED_OPTIONS,
    {"bucket", NULL, FIELD(bucket), OPTION_LINE},
    {"endpoint", NULL, FIELD(endpoint), OPTION_LINE},
    {"region", NULL, FIELD(region), OPTION_LINE},
    {"access_key", NULL, FIELD(access_key), OPTION_LINE},
    {"secret_key", NULL, FIELD(secret_key), OPTION_LINE},
    {"session_token", NULL, FIELD(session_token), OPTION_LINE},
    {"profile", NULL, FIELD(profile), OPTION_LINE},
    {"addressing", NULL, FIELD(addressing), OPTION_CHOICE, .choices = addressings},
};

static const struct option_table table = {specs, COUNT_OF(specs)};

static tl_status read_environment(struct settings *settings)
{
    const struct {
        const char *name;
        char **value;
        bool is_credential;
    } variables[] = {
        {"AWS_ACCESS_KEY_ID", &settings->access_key, true},
        {"AWS_SECRET_ACCESS_KEY", &settings->secret_key, true},
        {"AWS_SESSION_TOKEN", &settings->session_token, true},
        {"AWS_PROFILE", &settings->profile},
        {"AWS_REGION", &settings->region},
        {"AWS_DEFAULT_REGION", &settings->region},
        {"AWS_ENDPOINT_URL_S3", &settings->endpoint},
        {"AWS_ENDPOINT_URL", &settings->endpoint},
        {"AWS_CA_BUNDLE", &settings->shared.ca_bundle},
    };
    bool has_credential = settings->access_key || settings->profile;
    tl_status status = TL_OK;
    for (size_t i = 0; i < COUNT_OF(variables) && !status; i++) {
        if (!has_credential || !variables[i].is_credential)
            status = setting_from_environment(variables[i].value, variables[i].name);
    }
    if (!status && !settings->access_key != !settings->secret_key)
        return FAIL(TL_ERR_INVALID, "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    return status;
}

static tl_status read_profile(struct settings *settings)
{
    if (settings->access_key && settings->region && settings->endpoint)
        return TL_OK;
    const char *name = settings->profile ?: "default";
    char *fields[PROFILE_FIELDS] = {0};
    bool is_found = false;
    tl_status status = profile_read(name, fields, &is_found);
    if (!settings->region)
        settings->region = text_take(&fields[PROFILE_REGION]);
    if (!settings->endpoint)
        settings->endpoint = text_take(&fields[PROFILE_S3_ENDPOINT]);
    if (!settings->endpoint)
        settings->endpoint = text_take(&fields[PROFILE_ENDPOINT]);
    bool needs_credential = !status && !settings->access_key;
    if (settings->access_key && status == TL_ERR_DENIED) {
        status = TL_OK; /* containers often cannot read a home, and no credential is needed */
    } else if (needs_credential && fields[PROFILE_ACCESS_KEY] && fields[PROFILE_SECRET_KEY]) {
        text_wipe(settings->session_token);
        settings->access_key = text_take(&fields[PROFILE_ACCESS_KEY]);
        settings->secret_key = text_take(&fields[PROFILE_SECRET_KEY]);
        settings->session_token = text_take(&fields[PROFILE_SESSION_TOKEN]);
    } else if (needs_credential) {
        status = FAIL(TL_ERR_INVALID,
                      "no credentials: the profile '%s' %s; give access_key and secret_key, or set "
                      "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY",
                      name,
                      is_found ? "lacks aws_access_key_id or aws_secret_access_key"
                               : "is not in the shared credentials file");
    }
    settings_free(fields, PROFILE_FIELDS);
    return status;
}

static tl_status set_region(struct store *store, struct settings *settings)
{
    tl_status status = text_default(&settings->region, "us-east-1", "region");
    if (status)
        return status;
    if (!is_made_of(settings->region, "-_.") || strlen(settings->region) > 63)
        return FAIL(TL_ERR_INVALID, "region is not a name such as us-east-1");
    store->region = text_take(&settings->region);
    /* Another server's operator may have chosen capitals, and signatures tell them apart. */
    if (!settings->endpoint)
        text_lower(store->region);
    return TL_OK;
}

static tl_status set_address(struct store *store, struct settings *settings)
{
    const char *bucket = settings->bucket;
    /* A wildcard certificate covers one label, so a bucket with dots cannot be part of the host. */
    bool is_virtual =
        !settings->endpoint && !bucket[strspn(bucket, "abcdefghijklmnopqrstuvwxyz0123456789-")];
    if (settings->addressing != ADDRESSING_AUTO)
        is_virtual = settings->addressing == ADDRESSING_VIRTUAL;
    if (is_virtual)
        string_add(&store->host, "%s.", bucket);
    store->bucket_in_host = store->host.length;

    char usual[128];
    snprintf(usual, sizeof usual, "https://s3.%s.amazonaws.com%s", store->region,
             strncmp(store->region, "cn-", 3) ? "" : ".cn");
    tl_status status = settings_apply_url(store, "endpoint",
                                          settings->endpoint ? settings->endpoint : usual, NULL);
    const char *host = string_text(&store->host) + store->bucket_in_host;
    bool is_address = *host == '[' || !host[strspn(host, "0123456789.:")];
    if (!is_virtual)
        string_add(&store->path, "/%s", bucket);
    else if (!status && is_address)
        return FAIL(TL_ERR_INVALID, "addressing: virtual needs an endpoint with a host name");
    return status;
}

static tl_status configure(struct store *store, struct settings *settings)
{
    const char *bucket = settings->bucket;
    if (!bucket)
        return FAIL(TL_ERR_INVALID, "an s3 store needs the option bucket");
    if (!is_made_of(bucket, "-_.") || *bucket == '.' || strlen(bucket) > 240)
        return FAIL(TL_ERR_INVALID, "bucket must be a bare name, without s3:// or a path");
    snprintf(store->name, sizeof store->name, "s3://%s", bucket);
    if (!settings->access_key != !settings->secret_key ||
        (settings->session_token && !settings->access_key))
        return FAIL(TL_ERR_INVALID, "give both access_key and secret_key, or neither and no "
                                    "session_token");
    tl_status status;
    if ((status = read_environment(settings)) ||
        (status = settings_apply_shared(store, &settings->shared)) ||
        (status = read_profile(settings)) || (status = set_region(store, settings)))
        return status;
    store->identity = text_take(&settings->access_key);
    store->secret = text_take(&settings->secret_key);
    store->token = text_take(&settings->session_token);
    return set_address(store, settings);
}

tl_status s3_configure(struct store *store, const tl_option *options, size_t count)
{
    struct settings settings = {.addressing = ADDRESSING_AUTO};
    tl_status status =
        option_table_parse(&table, options, count, &settings) ?: configure(store, &settings);
    option_table_free(&table, &settings);
    return status;
}
