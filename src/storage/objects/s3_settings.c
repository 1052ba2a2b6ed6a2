/* Where a bucket is, and who asks. A credential comes whole from one source: the options, the
 * environment or a profile. Nothing is looked up over a network.
 */
#include "s3_profile.h"
#include "settings.h"

#include <stdio.h>
#include <string.h>
#include <strings.h>

enum {
    BUCKET = SHARED_SETTINGS,
    ENDPOINT,
    REGION,
    ACCESS_KEY,
    SECRET_KEY,
    SESSION_TOKEN,
    PROFILE,
    ADDRESSING,
    SETTINGS
};

static const char *const names[SETTINGS] = {
    SHARED_SETTING_NAMES, "bucket",        "endpoint", "region",    "access_key",
    "secret_key",         "session_token", "profile",  "addressing"};

static tl_status read_environment(char **values)
{
    static const struct {
        const char *name;
        size_t setting;
        bool is_credential;
    } variables[] = {
        {"AWS_ACCESS_KEY_ID", ACCESS_KEY, true},
        {"AWS_SECRET_ACCESS_KEY", SECRET_KEY, true},
        {"AWS_SESSION_TOKEN", SESSION_TOKEN, true},
        {"AWS_PROFILE", PROFILE},
        {"AWS_REGION", REGION},
        {"AWS_DEFAULT_REGION", REGION},
        {"AWS_ENDPOINT_URL_S3", ENDPOINT},
        {"AWS_ENDPOINT_URL", ENDPOINT},
        {"AWS_CA_BUNDLE", CA_BUNDLE},
        {0},
    };
    bool has_credential = values[ACCESS_KEY] || values[PROFILE];
    tl_status status = TL_OK;
    for (size_t i = 0; variables[i].name && !status; i++) {
        if (!has_credential || !variables[i].is_credential)
            status = setting_from_environment(&values[variables[i].setting], variables[i].name);
    }
    if (!status && !values[ACCESS_KEY] != !values[SECRET_KEY])
        return FAIL(TL_ERR_INVALID, "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    return status;
}

static tl_status read_profile(char **values)
{
    if (values[ACCESS_KEY] && values[REGION] && values[ENDPOINT])
        return TL_OK;
    const char *name = values[PROFILE] ? values[PROFILE] : "default";
    char *fields[PROFILE_FIELDS] = {0};
    bool is_found = false;
    tl_status status = profile_read(name, fields, &is_found);
    if (!values[REGION])
        values[REGION] = setting_take(&fields[PROFILE_REGION]);
    if (!values[ENDPOINT])
        values[ENDPOINT] = setting_take(&fields[PROFILE_S3_ENDPOINT]);
    if (!values[ENDPOINT])
        values[ENDPOINT] = setting_take(&fields[PROFILE_ENDPOINT]);
    bool needs_credential = !status && !values[ACCESS_KEY];
    if (values[ACCESS_KEY] && status == TL_ERR_DENIED) {
        status = TL_OK; /* containers often cannot read a home, and no credential is needed */
    } else if (needs_credential && fields[PROFILE_ACCESS_KEY] && fields[PROFILE_SECRET_KEY]) {
        secret_free(values[SESSION_TOKEN]);
        values[ACCESS_KEY] = setting_take(&fields[PROFILE_ACCESS_KEY]);
        values[SECRET_KEY] = setting_take(&fields[PROFILE_SECRET_KEY]);
        values[SESSION_TOKEN] = setting_take(&fields[PROFILE_SESSION_TOKEN]);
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

static tl_status set_region(struct store *store, char **values)
{
    tl_status status = setting_default(&values[REGION], "us-east-1", "region");
    if (status)
        return status;
    if (!is_made_of(values[REGION], "-_.") || strlen(values[REGION]) > 63)
        return FAIL(TL_ERR_INVALID, "region is not a name such as us-east-1");
    store->region = setting_take(&values[REGION]);
    /* Another server's operator may have chosen capitals, and signatures tell them apart. */
    for (char *at = store->region; *at && !values[ENDPOINT]; at++)
        *at = (char)(*at >= 'A' && *at <= 'Z' ? *at - 'A' + 'a' : *at);
    return TL_OK;
}

static tl_status set_address(struct store *store, char **values)
{
    const char *bucket = values[BUCKET], *addressing = values[ADDRESSING];
    /* A wildcard certificate covers one label, so a bucket with dots cannot be part of the host. */
    bool is_virtual =
        !values[ENDPOINT] && !bucket[strspn(bucket, "abcdefghijklmnopqrstuvwxyz0123456789-")];
    if (addressing) {
        is_virtual = !strcasecmp(addressing, "virtual");
        if (!is_virtual && strcasecmp(addressing, "path") != 0)
            return FAIL(TL_ERR_INVALID, "addressing: '%s' is not path or virtual", addressing);
    }
    if (is_virtual)
        string_add(&store->host, "%s.", bucket);
    store->bucket_in_host = store->host.length;

    char usual[128];
    snprintf(usual, sizeof usual, "https://s3.%s.amazonaws.com%s", store->region,
             strncmp(store->region, "cn-", 3) ? "" : ".cn");
    tl_status status =
        settings_apply_url(store, "endpoint", values[ENDPOINT] ? values[ENDPOINT] : usual, NULL);
    if (!is_virtual)
        string_add(&store->path, "/%s", bucket);
    else if (!status && host_is_address(string_text(&store->host) + store->bucket_in_host))
        return FAIL(TL_ERR_INVALID, "addressing: virtual needs an endpoint with a host name");
    return status;
}

static tl_status configure(struct store *store, char **values)
{
    const char *bucket = values[BUCKET];
    if (!bucket)
        return FAIL(TL_ERR_INVALID, "an s3 store needs the option bucket");
    if (!is_made_of(bucket, "-_.") || *bucket == '.' || strlen(bucket) > 240)
        return FAIL(TL_ERR_INVALID, "bucket must be a bare name, without s3:// or a path");
    snprintf(store->name, sizeof store->name, "s3://%s", bucket);
    if (!values[ACCESS_KEY] != !values[SECRET_KEY] ||
        (values[SESSION_TOKEN] && !values[ACCESS_KEY]))
        return FAIL(TL_ERR_INVALID, "give both access_key and secret_key, or neither and no "
                                    "session_token");
    tl_status status;
    if ((status = read_environment(values)) || (status = settings_apply_shared(store, values)) ||
        (status = read_profile(values)) || (status = set_region(store, values)))
        return status;
    store->identity = setting_take(&values[ACCESS_KEY]);
    store->secret = setting_take(&values[SECRET_KEY]);
    store->token = setting_take(&values[SESSION_TOKEN]);
    return set_address(store, values);
}

tl_status s3_configure(struct store *store, const tl_option *options, size_t count)
{
    char *values[SETTINGS] = {0};
    tl_status status = settings_read(names, values, SETTINGS, options, count);
    if (!status)
        status = configure(store, values);
    settings_free(values, SETTINGS);
    return status;
}
