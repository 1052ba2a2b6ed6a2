/* An S3 store's settings. Each comes from its option, else from AWS's variable, else from the
 * profile. Nothing is looked up over a network.
 */
#include "aws_chain.h"
#include "s3.h"
#include "settings.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MAX_BUCKET 240

struct settings {
    struct shared_settings shared;
    char *bucket, *endpoint, *region, *access_key, *secret_key, *session_token, *profile;
    char *addressing, *checksum, *read_checksum;
    enum { HTTPS, HTTP } scheme;
};

#define FIELD(member) OPTION_FIELD(struct settings, member)

static const char *const schemes[] = {"https", "http", NULL};

static const struct option_spec specs[] = {
    SHARED_OPTIONS,
    {"bucket", NULL, FIELD(bucket), OPTION_LINE},
    {"endpoint", NULL, FIELD(endpoint), OPTION_LINE},
    {"scheme", NULL, FIELD(scheme), OPTION_CHOICE, .choices = schemes},
    {"region", NULL, FIELD(region), OPTION_LINE},
    {"access_key", NULL, FIELD(access_key), OPTION_LINE},
    {"secret_key", NULL, FIELD(secret_key), OPTION_LINE},
    {"session_token", NULL, FIELD(session_token), OPTION_LINE},
    {"profile", NULL, FIELD(profile), OPTION_LINE},
    {"addressing", NULL, FIELD(addressing), OPTION_LINE},
    {"checksum", NULL, FIELD(checksum), OPTION_LINE},
    {"read_checksum", NULL, FIELD(read_checksum), OPTION_LINE},
};

static const struct option_table table = {specs, COUNT_OF(specs)};

/* AWS's own setting says "when_supported" or "when_required", and no request requires one. */
static tl_status read_checksum_mode(const struct aws_profiles *profiles, const char *option,
                                    const char *given, const char *variable, const char *key,
                                    enum auto_switch *mode)
{
    if (given) {
        tl_status status = settings_parse_auto_switch(given, mode);
        return status ? FAIL(status, "%s: %s", option, tl_last_error()) : TL_OK;
    }
    char *text = NULL;
    tl_status status = aws_setting(profiles, variable, key, &text);
    *mode = text_matches(text, "when_required") ? SWITCH_OFF : SWITCH_AUTO;
    free(text);
    return status;
}

static tl_status set_checksums(struct store *store, const struct settings *settings,
                               const struct aws_profiles *profiles)
{
    enum auto_switch writes, reads;
    TRY(read_checksum_mode(profiles, "checksum", settings->checksum,
                           "AWS_REQUEST_CHECKSUM_CALCULATION", "request_checksum_calculation",
                           &writes));
    TRY(read_checksum_mode(profiles, "read_checksum", settings->read_checksum,
                           "AWS_RESPONSE_CHECKSUM_VALIDATION", "response_checksum_validation",
                           &reads));
    store->write_checksums = writes;
    store->read_checksums = reads;
    return TL_OK;
}

/* Splits "bucket/a/b". As in NIXL, slashes at either end and repeated ones count for nothing. */
static tl_status set_bucket(struct store *store, char *given)
{
    struct s3_bucket *bucket = store->bucket;
    if (!given)
        return FAIL(TL_ERR_INVALID, "an s3 store needs the option bucket");
    if (strlen(given) > MAX_BUCKET)
        return FAIL(TL_ERR_INVALID, "bucket has more than %d bytes", MAX_BUCKET);
    if (!strncmp(given, "arn:", 4)) {
        snprintf(store->name, sizeof store->name, "s3://%s", given);
        return text_default(&bucket->name, given, "bucket");
    }
    bool is_valid = !strstr(given, "://");
    char prefix[MAX_BUCKET + 1] = "";
    for (const char *segment; is_valid && (segment = strsep(&given, "/"));) {
        is_valid = strcmp(segment, ".") != 0 && strcmp(segment, "..") != 0;
        if (!bucket->name)
            TRY(text_default(&bucket->name, segment, "bucket"));
        else if (*segment)
            text_append(prefix, sizeof prefix, "/%s", segment);
    }
    if (!is_valid || !bucket->name || !is_made_of(bucket->name, "-_.:$"))
        return FAIL(TL_ERR_INVALID, "bucket must be a bare name, a name and a prefix as in "
                                    "kv/team, or an access point's ARN, without s3://");
    snprintf(store->name, sizeof store->name, "s3://%s%s", bucket->name, prefix);
    return *prefix ? text_default(&bucket->prefix, prefix + 1, "bucket") : TL_OK;
}

static tl_status set_endpoint(struct s3_bucket *bucket, const struct settings *settings)
{
    if (!settings->endpoint)
        return TL_OK;
    struct string given = {0}, normal = {0};
    struct address address = {0};
    if (!strstr(settings->endpoint, "://"))
        string_add(&given, "%s://", schemes[settings->scheme]);
    string_add(&given, "%s", settings->endpoint);
    tl_status status = address_parse(&address, "endpoint", string_text(&given), NULL);
    address_print(&address, &normal);
    if (!status)
        status = given.is_broken || normal.is_broken
                     ? FAIL_NO_MEMORY("a URL")
                     : text_default(&bucket->endpoint, normal.data, "endpoint");
    address_free(&address);
    string_free(&given);
    string_free(&normal);
    return status;
}

static tl_status set_addressing(struct s3_bucket *bucket, struct settings *settings,
                                const struct aws_profiles *profiles)
{
    static const char *const addressings[] = {"path", "virtual", "auto", NULL};
    uint64_t index;
    TRY(aws_setting(profiles, NULL, "s3.addressing_style", &settings->addressing));
    if (text_to_choice(settings->addressing ?: "auto", addressings, &index))
        return FAIL(TL_ERR_INVALID, "addressing: %s", tl_last_error());
    bucket->addressing = (enum addressing)index;
    bucket->uses_arn_region = true;
    TRY(aws_switch(profiles, "AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint", &bucket->uses_fips));
    TRY(aws_switch(profiles, NULL, "s3.use_dualstack_endpoint", &bucket->uses_dual_stack));
    TRY(aws_switch(profiles, "AWS_USE_DUALSTACK_ENDPOINT", "use_dualstack_endpoint",
                   &bucket->uses_dual_stack));
    TRY(aws_switch(profiles, NULL, "s3.use_accelerate_endpoint", &bucket->uses_acceleration));
    TRY(aws_switch(profiles, "AWS_S3_USE_ARN_REGION", "s3_use_arn_region",
                   &bucket->uses_arn_region));
    return aws_switch(profiles, "AWS_S3_DISABLE_EXPRESS_SESSION_AUTH",
                      "s3_disable_express_session_auth", &bucket->skips_sessions);
}

static tl_status set_route(struct store *store, struct settings *settings,
                           const struct aws_profiles *profiles)
{
    TRY(aws_setting(profiles, "AWS_REGION", NULL, &settings->region));
    TRY(aws_setting(profiles, "AWS_DEFAULT_REGION", "region", &settings->region));
    store->may_move = !settings->region || !strcmp(settings->region, "aws-global");
    TRY(text_default(&settings->region, "us-east-1", "region"));
    if (!is_made_of(settings->region, "-_.") || strlen(settings->region) > 63)
        return FAIL(TL_ERR_INVALID, "region is not a name such as us-east-1");
    if (!settings->endpoint)
        TRY(aws_configured_endpoint(profiles, "s3", &settings->endpoint));
    /* Another server's operator may have chosen capitals, and signatures tell them apart. */
    if (!settings->endpoint)
        text_lower(settings->region);
    TRY(set_endpoint(store->bucket, settings));
    TRY(set_addressing(store->bucket, settings, profiles));
    return s3_find_route(store->bucket, settings->region, &store->first_route);
}

/* Leaves the store's credentials unset if they have to come from AWS's chain. */
static tl_status set_given_credential(struct store *store, const struct settings *settings)
{
    if (!settings->access_key != !settings->secret_key ||
        (settings->session_token && !settings->access_key))
        return FAIL(TL_ERR_INVALID, "give both access_key and secret_key, or neither and no "
                                    "session_token");
    if (store->anonymous == SWITCH_ON)
        return store_go_unsigned(store);
    struct credential *keys = NULL;
    if (settings->access_key)
        TRY(credential_new(settings->access_key, settings->secret_key, settings->session_token,
                           "an option", &keys));
    else if (!settings->profile)
        TRY(aws_environment_keys(&keys));
    return keys ? credentials_open(NULL, keys, &store->network, &store->credentials) : TL_OK;
}

static bool has_region_and_endpoint(const struct settings *settings)
{
    return (settings->region || secure_getenv("AWS_REGION") ||
            secure_getenv("AWS_DEFAULT_REGION")) &&
           (settings->endpoint || secure_getenv("AWS_ENDPOINT_URL_S3") ||
            secure_getenv("AWS_ENDPOINT_URL"));
}

static tl_status configure(struct store *store, struct settings *settings,
                           struct aws_profiles *profiles)
{
    if (!(store->bucket = calloc(1, sizeof *store->bucket)))
        return FAIL_NO_MEMORY("a store");
    TRY(set_bucket(store, settings->bucket));
    tl_status unread = aws_profiles_load(profiles, settings->profile);
    char why_unread[TL_MAX_MESSAGE + 1];
    snprintf(why_unread, sizeof why_unread, "%s", tl_last_error());
    TRY(aws_setting(profiles, "AWS_CA_BUNDLE", "ca_bundle", &settings->shared.ca_bundle));
    TRY(settings_apply_shared(store, &settings->shared));
    TRY(set_given_credential(store, settings));
    /* Containers often cannot read a home, and need nothing from it if they were given keys. */
    if (unread &&
        !(store->credentials && (unread == TL_ERR_DENIED || has_region_and_endpoint(settings))))
        return FAIL(unread, "%s", why_unread);
    TRY(set_route(store, settings, profiles));
    TRY(set_checksums(store, settings, profiles));
    if (!store->credentials) {
        const char *region =
            strcmp(settings->region, "aws-global") ? settings->region : "us-east-1";
        TRY(aws_chain_open(profiles, settings->profile, region, store));
    }
    bool has_sessions = store->first_route.has_sessions && store->anonymous != SWITCH_ON;
    store->may_move &= !has_sessions;
    return has_sessions ? s3_use_sessions(store) : TL_OK;
}

tl_status s3_configure(struct store *store, const tl_option *options, size_t count)
{
    struct settings settings = {0};
    struct aws_profiles profiles = {0};
    tl_status status = option_table_parse(&table, options, count, &settings)
                           ?: configure(store, &settings, &profiles);
    aws_profiles_free(&profiles);
    option_table_free(&table, &settings);
    return status;
}
