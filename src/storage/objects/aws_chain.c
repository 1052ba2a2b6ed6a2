/* Chooses where an S3 store's credentials come from. Nothing here runs a program or uses a network.
 * A source that is set up wrongly is an error, and never a reason to sign as somebody else. */
#include "aws_chain.h"

#include "aws_syntax.h"
#include "s3.h"
#include "settings.h"

#include <aws/sdkutils/aws_profile.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define CONTAINER_URL "http://169.254.170.2"
#define INSTANCE_URL "http://169.254.169.254"
#define INSTANCE_IPV6_URL "http://[fd00:ec2::254]"
/* A container whose hop limit is too low never hears the answer to a request for a token. */
#define INSTANCE_TIMEOUT (2 * SECOND)

static bool has_key(const struct aws_profiles *profiles, const char *name, const char *key)
{
    return aws_profile_find(profiles, name, key) < AWS_FILES;
}

tl_status aws_environment_keys(struct credential **keys)
{
    char *values[3] = {0};
    tl_status status = setting_from_environment(&values[0], "AWS_ACCESS_KEY_ID")
                           ?: setting_from_environment(&values[1], "AWS_SECRET_ACCESS_KEY")
                           ?: setting_from_environment(&values[2], "AWS_SESSION_TOKEN")
                           ?: setting_from_environment(&values[2], "AWS_SECURITY_TOKEN");
    if (!status && !values[0] != !values[1])
        status = FAIL(TL_ERR_INVALID, "set both AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY");
    if (!status && values[0])
        status = credential_new(values[0], values[1], values[2], "the environment", keys);
    settings_free(values, COUNT_OF(values));
    return status;
}

/* `label` begins the host's name at AWS. */
static tl_status locate(struct issuer *issuer, const struct aws_profiles *profiles,
                        const char *service, const char *label, const char *region)
{
    char *url = NULL;
    struct string usual = {0};
    tl_status status = aws_configured_endpoint(profiles, service, &url);
    if (!status && !url) {
        string_add(&usual, "%s.", label);
        status = s3_add_regional_domain(region, &usual);
    }
    if (!status)
        status = address_parse(&issuer->address, issuer->name, url ?: string_text(&usual), NULL);
    string_free(&usual);
    text_wipe(url);
    return status;
}

static tl_status locate_sts(struct aws_chain *chain, const struct aws_profiles *profiles)
{
    bool uses_fips = false;
    TRY(aws_switch(profiles, "AWS_USE_FIPS_ENDPOINT", "use_fips_endpoint", &uses_fips));
    /* GovCloud's usual endpoints are its FIPS ones. */
    uses_fips &= strncmp(chain->region, "us-gov-", 7) != 0;
    chain->sts.name = "STS";
    return locate(&chain->sts, profiles, "sts", uses_fips ? "sts-fips" : "sts", chain->region);
}

static tl_status read_role(struct aws_role *role, const struct aws_profiles *profiles,
                           const char *name)
{
    char session_name[64], *seconds = NULL;
    snprintf(session_name, sizeof session_name, "towline-%d-%lld", getpid(), (long long)time(NULL));
    TRY(aws_profile_get(profiles, name, "role_arn", &role->arn));
    TRY(aws_profile_get(profiles, name, "role_session_name", &role->session_name));
    TRY(text_default(&role->session_name, session_name, "role_session_name"));
    TRY(aws_profile_get(profiles, name, "external_id", &role->external_id));
    TRY(aws_profile_get(profiles, name, "duration_seconds", &seconds));
    tl_status status = text_to_integer(seconds ?: "3600", 900, 43200, &role->seconds);
    free(seconds);
    return status ? FAIL(status, "duration_seconds: %s", tl_last_error()) : TL_OK;
}

/* Makes the path absolute, since the program may change its directory before a renewal. */
static tl_status keep_path(struct aws_chain *chain, const char *what, const char *path)
{
    tl_status status = text_to_path(path, &chain->path);
    return status ? FAIL(status, "%s: %s", what, tl_last_error()) : TL_OK;
}

static tl_status choose_container(struct aws_chain *chain)
{
    char *relative = NULL, *token_file = NULL, *query = NULL;
    struct string url = {0};
    tl_status status =
        setting_from_environment(&relative, "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI");
    if (relative) /* the slash keeps the variable from changing the host */
        string_add(&url, CONTAINER_URL "/%s", relative + (*relative == '/'));
    const char *variable = "AWS_CONTAINER_CREDENTIALS_FULL_URI";
    status = status ?: text_default(&chain->container_url, url.data, variable)
                    ?: setting_from_environment(&chain->container_url, variable);
    if (!status && chain->container_url) {
        chain->origin = AWS_FROM_CONTAINER;
        chain->issuer = (struct issuer){"the container's credential service", .is_local = true};
        status = address_parse(&chain->issuer.address, variable, chain->container_url, &query);
        string_free(&chain->issuer.address.path); /* the provider has the path and the query */
        variable = "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE";
        status = status ?: setting_from_environment(&token_file, variable)
                        ?: token_file ? keep_path(chain, variable, token_file)
                                      : setting_from_environment(&chain->container_token,
                                                                 "AWS_CONTAINER_AUTHORIZATION_TOKEN");
    }
    free(relative);
    free(token_file);
    text_wipe(query);
    string_free(&url);
    return status;
}

static tl_status choose_instance(struct aws_chain *chain, const struct aws_profiles *profiles)
{
    bool is_disabled = false;
    TRY(aws_switch(profiles, "AWS_EC2_METADATA_DISABLED", NULL, &is_disabled));
    if (is_disabled)
        return TL_OK;
    chain->origin = AWS_FROM_INSTANCE;
    chain->issuer = (struct issuer){"the instance's metadata service", .is_local = true,
                                    .timeout = INSTANCE_TIMEOUT};
    TRY(aws_switch(profiles, "AWS_EC2_METADATA_V1_DISABLED", "ec2_metadata_v1_disabled",
                   &chain->needs_imds_v2));
    const char *variable = "AWS_EC2_METADATA_SERVICE_ENDPOINT";
    char *url = NULL, *mode = NULL;
    tl_status status = aws_setting(profiles, variable, "ec2_metadata_service_endpoint", &url)
                           ?: aws_setting(profiles, "AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE",
                                          "ec2_metadata_service_endpoint_mode", &mode);
    const char *usual = text_matches(mode, "ipv6") ? INSTANCE_IPV6_URL : INSTANCE_URL;
    if (!status)
        status = address_parse(&chain->issuer.address, variable, url ?: usual, NULL);
    free(url);
    free(mode);
    return status;
}

/* Leaves the origin unset if nothing names a token's file. */
static tl_status choose_web_identity(struct aws_chain *chain, const struct aws_profiles *profiles,
                                     const char *name, bool uses_environment)
{
    struct aws_role *role = &chain->web_role;
    char *file = NULL;
    tl_status status = TL_OK;
    if (uses_environment)
        status = setting_from_environment(&file, "AWS_WEB_IDENTITY_TOKEN_FILE");
    if (!status)
        status = aws_profile_get(profiles, name, "web_identity_token_file", &file);
    if (!status && file && uses_environment)
        status = setting_from_environment(&role->arn, "AWS_ROLE_ARN")
                     ?: setting_from_environment(&role->session_name, "AWS_ROLE_SESSION_NAME");
    if (!status && file) {
        chain->origin = AWS_FROM_WEB_IDENTITY;
        status =
            keep_path(chain, "the web identity's token", file) ?: read_role(role, profiles, name);
    }
    if (!status && file && !role->arn)
        status =
            FAIL(TL_ERR_INVALID, "a web identity needs AWS_ROLE_ARN, or role_arn in a profile");
    free(file);
    return status;
}

static tl_status choose_sso(struct aws_chain *chain, const struct aws_profiles *profiles,
                            const char *name)
{
    chain->origin = AWS_FROM_SSO;
    chain->issuer.name = "IAM Identity Center";
    if (aws_profile_find(profiles, name, "sso_account_id") != AWS_CONFIG_FILE ||
        aws_profile_find(profiles, name, "sso_role_name") != AWS_CONFIG_FILE)
        return FAIL(TL_ERR_INVALID,
                    "the profile '%s' needs sso_account_id and sso_role_name in AWS's config file",
                    name);
    chain->profiles = aws_profile_collection_acquire(profiles->files[AWS_CONFIG_FILE]);
    string_add_escaped(&chain->sso_profile, name, "");
    if (chain->sso_profile.is_broken)
        return FAIL_NO_MEMORY("a credential");
    char *region = NULL;
    tl_status status = aws_profile_sso_region(profiles, name, &region);
    if (!status)
        status = region ? locate(&chain->issuer, profiles, "sso", "portal.sso", region)
                        : FAIL(TL_ERR_INVALID, "the profile '%s' has no sso_region", name);
    free(region);
    return status;
}

static tl_status choose_file(struct aws_chain *chain, const struct aws_profiles *profiles,
                             const char *name, enum aws_file file)
{
    chain->origin = AWS_FROM_FILE;
    chain->file = file;
    TRY(aws_profile_keys(profiles, name, file, &chain->keys));
    return keep_path(chain, "AWS's profiles", string_text(&profiles->paths[file]));
}

static tl_status refuse_interactive(const char *name, const char *key)
{
    return FAIL(TL_ERR_INVALID,
                "the profile '%s' has %s, which only AWS's CLI can serve; use a profile with "
                "`credential_process = aws configure export-credentials --profile %s`",
                name, key, name);
}

/* For a profile that assumes no role with another's credentials. The origin may stay unset. */
static tl_status choose_in_profile(struct aws_chain *chain, const struct aws_profiles *profiles,
                                   const char *name, bool uses_environment)
{
    TRY(text_default(&chain->profile, name, "profile"));
    enum aws_file keys = aws_profile_find(profiles, name, "aws_access_key_id");
    TRY(choose_web_identity(chain, profiles, name, uses_environment));
    if (chain->origin)
        return TL_OK;
    if (has_key(profiles, name, "role_arn") && !(chain->role_count && keys < AWS_FILES))
        return FAIL(TL_ERR_INVALID,
                    "the profile '%s' has role_arn, but no source_profile, credential_source or "
                    "web_identity_token_file",
                    name);
    if (has_key(profiles, name, "sso_account_id") || has_key(profiles, name, "sso_role_name"))
        return choose_sso(chain, profiles, name);
    if (keys == AWS_CREDENTIALS_FILE)
        return choose_file(chain, profiles, name, keys);
    if (has_key(profiles, name, "login_session"))
        return refuse_interactive(name, "login_session");
    if (has_key(profiles, name, COMMAND_KEY)) {
        chain->origin = AWS_FROM_PROCESS;
        return aws_process_prepare(chain, profiles);
    }
    /* A secret key alone is a mistake, which aws_profile_keys() names. */
    keys = MIN(keys, aws_profile_find(profiles, name, "aws_secret_access_key"));
    return keys < AWS_FILES ? choose_file(chain, profiles, name, keys) : TL_OK;
}

static tl_status choose_credential_source(struct aws_chain *chain,
                                          const struct aws_profiles *profiles, const char *name)
{
    static const char *const sources[] = {"Environment", "EcsContainer", "Ec2InstanceMetadata",
                                          NULL};
    char *text = NULL;
    uint64_t index = 0;
    TRY(aws_profile_get(profiles, name, "credential_source", &text));
    tl_status status = text_to_choice(text, sources, &index);
    free(text);
    if (status)
        return FAIL(status, "credential_source: %s", tl_last_error());
    TRY(index == 0   ? aws_environment_keys(&chain->keys)
        : index == 1 ? choose_container(chain)
                     : choose_instance(chain, profiles));
    if (chain->keys)
        chain->origin = AWS_FROM_KEYS;
    if (!chain->origin)
        return FAIL(TL_ERR_INVALID,
                    "no credentials: the profile '%s' has credential_source = %s, which is not "
                    "set up or is turned off",
                    name, sources[index]);
    return TL_OK;
}

/* A source profile's own keys end the chain, so a profile may be its own source. */
static bool assumes_role(const struct aws_chain *chain, const struct aws_profiles *profiles,
                         const char *name)
{
    return has_key(profiles, name, "role_arn") &&
           !has_key(profiles, name, "web_identity_token_file") &&
           (has_key(profiles, name, "source_profile") ||
            has_key(profiles, name, "credential_source")) &&
           !(chain->role_count && has_key(profiles, name, "aws_access_key_id"));
}

/* Follows source_profile from the chosen profile, and leaves the last one's name in `name`. */
static tl_status follow_roles(struct aws_chain *chain, const struct aws_profiles *profiles,
                              char **name)
{
    while (assumes_role(chain, profiles, *name)) {
        if (chain->role_count == MAX_ROLES)
            return FAIL(TL_ERR_INVALID, "source_profile leads in a circle from the profile '%s'",
                        profiles->name);
        if (has_key(profiles, *name, "source_profile") &&
            has_key(profiles, *name, "credential_source"))
            return FAIL(TL_ERR_INVALID,
                        "the profile '%s' has both source_profile and credential_source", *name);
        if (has_key(profiles, *name, "mfa_serial"))
            return refuse_interactive(*name, "mfa_serial");
        TRY(read_role(&chain->roles[chain->role_count++], profiles, *name));
        char *next = NULL;
        TRY(aws_profile_get(profiles, *name, "source_profile", &next));
        if (!next)
            return choose_credential_source(chain, profiles, *name);
        free(*name);
        *name = next;
    }
    return TL_OK;
}

static tl_status choose_origin(struct aws_chain *chain, const struct aws_profiles *profiles,
                               bool has_own_profile)
{
    if (profiles->is_named && !aws_profile_exists(profiles, profiles->name))
        return FAIL(TL_ERR_INVALID, "no credentials: the profile '%s' is in neither '%s' nor '%s'",
                    profiles->name, string_text(&profiles->paths[AWS_CREDENTIALS_FILE]),
                    string_text(&profiles->paths[AWS_CONFIG_FILE]));
    char *name = NULL;
    tl_status status =
        text_default(&name, profiles->name, "profile") ?: follow_roles(chain, profiles, &name);
    if (!status && !chain->origin)
        status = choose_in_profile(chain, profiles, name, !has_own_profile && !chain->role_count);
    if (!status && !chain->origin && chain->role_count)
        status = FAIL(TL_ERR_INVALID, "no credentials: the source_profile '%s' has none", name);
    free(name);
    if (!status && !chain->origin)
        status = choose_container(chain);
    if (!status && !chain->origin)
        status = choose_instance(chain, profiles);
    if (!status && (chain->role_count || chain->origin == AWS_FROM_WEB_IDENTITY))
        status = locate_sts(chain, profiles);
    return status;
}

static void role_free(struct aws_role *role)
{
    free(role->arn);
    free(role->session_name);
    text_wipe(role->external_id);
}

static void chain_free(struct credential_source *source)
{
    struct aws_chain *chain = CONTAINER_OF(source, struct aws_chain, source);
    credential_release(chain->keys);
    aws_profile_collection_release(chain->profiles);
    string_free(&chain->sso_profile);
    string_free(&chain->command);
    free(chain->profile);
    free(chain->path);
    text_wipe(chain->container_url);
    text_wipe(chain->container_token);
    role_free(&chain->web_role);
    for (size_t i = 0; i < chain->role_count; i++)
        role_free(&chain->roles[i]);
    address_free(&chain->issuer.address);
    address_free(&chain->sts.address);
    free(chain->region);
    free(chain);
}

static const char *name_source(const struct aws_chain *chain)
{
    if (chain->origin == AWS_FROM_PROCESS)
        return chain->role_count ? "credential_process and STS" : "credential_process";
    return chain->sts.name ?: chain->issuer.name ?: chain->path;
}

tl_status aws_chain_open(const struct aws_profiles *profiles, bool has_own_profile,
                         const char *region, struct store *store)
{
    struct aws_chain *chain = calloc(1, sizeof *chain);
    if (!chain)
        return FAIL_NO_MEMORY("a credential");
    chain->source = (struct credential_source){aws_chain_fetch, chain_free};
    tl_status status = text_default(&chain->region, region, "region")
                           ?: choose_origin(chain, profiles, has_own_profile);
    if (status || !chain->origin) {
        chain_free(&chain->source);
        if (!status && store->anonymous == SWITCH_AUTO)
            return store_go_unsigned(store);
        return status ?: FAIL(TL_ERR_INVALID, NO_AWS_CREDENTIALS);
    }
    chain->source.name = name_source(chain);
    chain->may_go_unsigned = store->anonymous == SWITCH_AUTO;
    bool is_plain_file = chain->origin == AWS_FROM_FILE && !chain->role_count;
    if (is_plain_file)
        chain->source.file = chain->path;
    return credentials_open(&chain->source, is_plain_file ? credential_retain(chain->keys) : NULL,
                            &store->network, &store->credentials);
}
