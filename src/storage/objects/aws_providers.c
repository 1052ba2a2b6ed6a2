/* Fetches a chain's credential with aws-c-auth's providers. Each fetch makes its providers anew, so
 * that no thread or descriptor stays between renewals. */
#include "aws_chain.h"
#include "aws_library.h"
#include "aws_transport.h"
#include "s3.h"

#include <aws/common/uri.h>
#include <aws/sdkutils/aws_profile.h>
#include <string.h>
#include <unistd.h>

static tl_status from_file(const struct aws_chain *chain, struct credential **credential)
{
    struct aws_profiles profiles = {0};
    string_add(&profiles.paths[chain->file], "%s", chain->path);
    tl_status status = aws_profiles_read(&profiles, chain->file)
                           ?: aws_profile_keys(&profiles, chain->profile, chain->file, credential);
    aws_profiles_free(&profiles);
    return status;
}

static struct aws_credentials_provider *new_web_identity(const struct aws_chain *chain,
                                                         struct aws_transport *transport)
{
    struct aws_credentials_provider_sts_web_identity_options options = {
        .bootstrap = &transport->bootstrap,
        .tls_ctx = &transport->tls,
        .function_table = &aws_transport_functions,
        .region = cursor_of(chain->region),
        .role_arn = cursor_of(chain->web_role.arn),
        .role_session_name = cursor_of(chain->web_role.session_name),
        .token_file_path = cursor_of(chain->path)};
    return aws_credentials_provider_new_sts_web_identity(aws_default_allocator(), &options);
}

static struct aws_credentials_provider *new_sso(const struct aws_chain *chain,
                                                struct aws_transport *transport)
{
    struct aws_credentials_provider_sso_options options = {
        .bootstrap = &transport->bootstrap,
        .tls_ctx = &transport->tls,
        .function_table = &aws_transport_functions,
        .profile_name_override = cursor_of(string_text(&chain->sso_profile)),
        .config_file_cached = chain->profiles};
    return aws_credentials_provider_new_sso(aws_default_allocator(), &options);
}

static struct aws_credentials_provider *new_container(const struct aws_chain *chain,
                                                      struct aws_transport *transport)
{
    struct aws_uri uri;
    struct aws_byte_cursor url = cursor_of(chain->container_url);
    if (aws_uri_init_parse(&uri, aws_default_allocator(), &url))
        return NULL;
    struct aws_credentials_provider_ecs_options options = {
        .bootstrap = &transport->bootstrap,
        .tls_ctx = chain->issuer.address.is_secure ? &transport->tls : NULL,
        .function_table = &aws_transport_functions,
        .host = uri.host_name,
        .path_and_query = uri.path_and_query.len ? uri.path_and_query : cursor_of("/"),
        .auth_token_file_path = cursor_of(chain->path),
        .auth_token = cursor_of(chain->container_token)};
    struct aws_credentials_provider *provider =
        aws_credentials_provider_new_ecs(aws_default_allocator(), &options);
    aws_uri_clean_up(&uri);
    return provider;
}

static struct aws_credentials_provider *new_instance(const struct aws_chain *chain,
                                                     struct aws_transport *transport)
{
    struct aws_credentials_provider_imds_options options = {
        .bootstrap = &transport->bootstrap,
        .function_table = &aws_transport_functions,
        .ec2_metadata_v1_disabled = chain->needs_imds_v2,
        .imds_endpoint = cursor_of("http://unused")}; /* the transport has the address */
    return aws_credentials_provider_new_imds(aws_default_allocator(), &options);
}

static struct aws_credentials_provider *new_origin(const struct aws_chain *chain,
                                                   struct aws_transport *transport)
{
    switch (chain->origin) {
    case AWS_FROM_WEB_IDENTITY:
        return new_web_identity(chain, transport);
    case AWS_FROM_SSO:
        return new_sso(chain, transport);
    case AWS_FROM_CONTAINER:
        return new_container(chain, transport);
    default:
        return new_instance(chain, transport);
    }
}

static tl_status add_remedy(const struct aws_chain *chain, tl_status status)
{
    if (chain->origin == AWS_FROM_INSTANCE && !chain->role_count)
        return FAIL(TL_ERR_DENIED, NO_AWS_CREDENTIALS " (%s)", tl_last_error());
    if (status != TL_ERR_DENIED)
        return status;
    if (chain->origin == AWS_FROM_SSO)
        return FAIL(status, "%s; run `aws sso login --profile %s`", tl_last_error(),
                    chain->profile);
    if (chain->origin == AWS_FROM_WEB_IDENTITY)
        return FAIL(status, "%s; check that the role %s trusts the token in '%s'", tl_last_error(),
                    chain->web_role.arn, chain->path);
    return status;
}

static tl_status from_origin(const struct aws_chain *chain, struct fetch *fetch,
                             struct credential **credential)
{
    if (chain->origin == AWS_FROM_PROCESS)
        return aws_process_fetch(chain, fetch, credential);
    if (chain->origin == AWS_FROM_FILE) {
        tl_status status = from_file(chain, credential);
        if (!status || !chain->role_count) /* a role can still be assumed with the first keys */
            return status;
    }
    if (chain->keys) {
        *credential = credential_retain(chain->keys);
        return TL_OK;
    }
    if (chain->path && access(chain->path, R_OK))
        return FAIL(TL_ERR_DENIED, "cannot read the token in '%s': %m", chain->path);
    const struct issuer *issuer =
        chain->origin == AWS_FROM_WEB_IDENTITY ? &chain->sts : &chain->issuer;
    struct aws_transport transport;
    TRY(aws_transport_open(&transport, fetch, issuer, NULL));
    tl_status status = aws_transport_run(&transport, new_origin(chain, &transport), credential);
    aws_transport_close(&transport);
    return status ? add_remedy(chain, status) : TL_OK;
}

/* The provider's own source is anonymous, because the transport has to sign: only that knows the
 * host and the server's time. */
static struct aws_credentials_provider *new_role(const struct aws_role *role,
                                                 struct aws_transport *transport)
{
    struct aws_allocator *allocator = aws_default_allocator();
    struct aws_byte_buf any_region = aws_byte_buf_from_c_str("[default]\nregion = unused");
    struct aws_credentials_provider_sts_options options = {
        .bootstrap = &transport->bootstrap,
        .tls_ctx = &transport->tls,
        .function_table = &aws_transport_functions,
        .creds_provider = aws_credentials_provider_new_anonymous(allocator, NULL),
        .profile_collection_cached =
            aws_profile_collection_new_from_buffer(allocator, &any_region, AWS_PST_CONFIG),
        .profile_name_override = cursor_of("default"),
        .role_arn = cursor_of(role->arn),
        .session_name = cursor_of(role->session_name),
        .external_id = cursor_of(role->external_id),
        .duration_seconds = (uint16_t)role->seconds};
    struct aws_credentials_provider *provider =
        aws_credentials_provider_new_sts(allocator, &options);
    aws_credentials_provider_release(options.creds_provider);
    aws_profile_collection_release(options.profile_collection_cached);
    return provider;
}

static tl_status assume_role(const struct aws_chain *chain, const struct aws_role *role,
                             struct fetch *fetch, const struct credential *source,
                             struct credential **credential)
{
    struct aws_signing signing = {source, "sts", chain->region};
    struct aws_transport transport;
    TRY(aws_transport_open(&transport, fetch, &chain->sts, &signing));
    tl_status status = aws_transport_run(&transport, new_role(role, &transport), credential);
    /* The provider takes the expiry to be what it asked for, and by this machine's clock. */
    if (!status)
        (*credential)->expiry = s3_read_expiration(transport.reply.body.data)
                                    ?: (*credential)->expiry + fetch->clock_offset;
    aws_transport_close(&transport);
    return status ? FAIL(status, "cannot assume the role %s: %s", role->arn, tl_last_error())
                  : TL_OK;
}

tl_status aws_chain_fetch(struct credential_source *source, struct fetch *fetch,
                          struct credential **credential)
{
    struct aws_chain *chain = CONTAINER_OF(source, struct aws_chain, source);
    tl_status status = from_origin(chain, fetch, credential);
    bool is_last_resort = chain->origin == AWS_FROM_INSTANCE && !chain->role_count;
    if (status && is_last_resort && chain->may_go_unsigned)
        return credential_new(NULL, NULL, NULL, "", credential);
    chain->may_go_unsigned = false;
    for (size_t i = chain->role_count; i-- && !status;) {
        struct credential *previous = *credential;
        status = assume_role(chain, &chain->roles[i], fetch, previous, credential);
        credential_release(previous);
    }
    return status;
}
