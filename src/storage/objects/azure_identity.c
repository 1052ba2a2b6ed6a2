/* Bearer tokens from Microsoft Entra ID, for a client secret, a workload identity or a managed
 * identity. The variables, their order and the requests are those of Microsoft's azure-identity. */
#include "issuer.h"
#include "settings.h"

#include <stdlib.h>
#include <string.h>

#define RESOURCE "https%3A%2F%2Fstorage.azure.com"
#define AUTHORITY "https://login.microsoftonline.com"
#define INSTANCE_URL "http://169.254.169.254"
#define MAX_TOKEN_FILE (64 * KIB)

/* A service on the host that gives tokens for its managed identity. */
struct managed_service {
    const char *url_variable, *secret_variable;
    const char *header; /* carries the secret, or "true" */
    const char *path, *version, *client_parameter;
};

static const struct managed_service managed_services[] = {
    /* App Service and Container Apps */
    {"IDENTITY_ENDPOINT", "IDENTITY_HEADER", "X-IDENTITY-HEADER", "", "2019-08-01", "client_id"},
    /* Azure Machine Learning */
    {"MSI_ENDPOINT", "MSI_SECRET", "secret", "", "2017-09-01", "clientid"},
    /* Virtual machines and their pods; the last resort */
    {"AZURE_POD_IDENTITY_AUTHORITY_HOST", NULL, "Metadata", "/metadata/identity/oauth2/token",
     "2018-02-01", "client_id"},
};

struct identity {
    struct credential_source source;
    struct issuer issuer;
    const struct managed_service *managed; /* or NULL */
    char *client, *tenant;
    char *secret;     /* the client's, or the managed service's */
    char *token_file; /* of a workload identity */
    bool is_guess;    /* no variable names an identity */
};

static tl_status read_token(const struct identity *identity, const struct fetch *fetch,
                            const char *json, struct credential **credential)
{
    struct string token = {0}, moment = {0}, life = {0};
    json_find(json, "access_token", &token);
    json_find(json, "expires_on", &moment);
    json_find(json, "expires_in", &life);
    tl_status status = token.length && !token.is_broken
                           ? credential_new(NULL, NULL, token.data, "a token", credential)
                           : FAIL(TL_ERR_DENIED, "the answer of %s at %s holds no token",
                                  identity->issuer.name, identity->issuer.address.host.data);
    if (!status) {
        /* A managed service's expires_in may be that of when it cached the token. */
        uint64_t expiry, seconds;
        if (text_to_integer(string_text(&life), 1, INT32_MAX, &seconds))
            seconds = 3600;
        if (text_to_integer(string_text(&moment), 1, INT64_MAX, &expiry))
            expiry = (uint64_t)(time(NULL) + fetch->clock_offset) + seconds;
        (*credential)->expiry = (time_t)expiry;
        (*credential)->is_bearer = true;
    }
    string_free(&token);
    string_free(&moment);
    string_free(&life);
    return status;
}

static void add_parameter(struct string *form, const char *name, const char *value)
{
    string_add(form, "&%s=", name);
    string_add_escaped(form, value, "");
}

/* Kubernetes replaces the token in the file before it expires, so each fetch reads it. */
static tl_status add_assertion(const struct identity *identity, struct string *form)
{
    struct string text = {0};
    char *token = NULL;
    tl_status status = string_add_file(&text, identity->token_file, MAX_TOKEN_FILE)
                           ?: text_default(&token, text.data, identity->token_file);
    if (status == TL_ERR_NOT_FOUND)
        status = TL_ERR_DENIED;
    add_parameter(form, "client_assertion_type",
                  "urn:ietf:params:oauth:client-assertion-type:jwt-bearer");
    add_parameter(form, "client_assertion", token ?: "");
    string_free(&text);
    text_wipe(token);
    return status;
}

static tl_status fetch_token(struct credential_source *source, struct fetch *fetch,
                             struct credential **credential)
{
    const struct identity *identity = CONTAINER_OF(source, struct identity, source);
    const struct managed_service *managed = identity->managed;
    struct string target = {0}, form = {0};
    struct issuer_request request = {
        "POST", .headers = {{"Content-Type", "application/x-www-form-urlencoded"}}};
    tl_status status = TL_OK;
    if (managed) {
        request = (struct issuer_request){
            "GET", .headers = {{managed->header, identity->secret ?: "true"}}};
        string_add(&target, "%s?api-version=%s&resource=%s", managed->path, managed->version,
                   RESOURCE);
        if (identity->client)
            add_parameter(&target, managed->client_parameter, identity->client);
    } else {
        string_add(&target, "/%s/oauth2/v2.0/token", identity->tenant);
        string_add(&form, "grant_type=client_credentials&scope=%s%%2F.default", RESOURCE);
        add_parameter(&form, "client_id", identity->client);
        if (identity->secret)
            add_parameter(&form, "client_secret", identity->secret);
        else
            status = add_assertion(identity, &form);
    }
    request.target = target.data;
    request.body = form.data;
    struct issuer_reply reply = {0};
    if (!status && (target.is_broken || form.is_broken))
        status = FAIL_NO_MEMORY("a request");
    if (!status)
        status = issuer_ask(&identity->issuer, fetch, &request, &reply)
                     ?: read_token(identity, fetch, string_text(&reply.body), credential);
    string_free(&reply.body);
    string_free(&target);
    string_free(&form);
    if (status && identity->is_guess)
        return FAIL(TL_ERR_DENIED, NO_AZURE_CREDENTIALS " (%s)", tl_last_error());
    if (status == TL_ERR_DENIED && reply.status)
        return FAIL(status, "%s; check AZURE_CLIENT_ID and that identity's set-up",
                    tl_last_error());
    return status;
}

static tl_status choose_application(struct identity *identity)
{
    TRY(setting_from_environment(&identity->tenant, "AZURE_TENANT_ID"));
    if (!identity->client || !identity->tenant || !is_made_of(identity->tenant, "-."))
        return FAIL(TL_ERR_INVALID,
                    "%s needs AZURE_CLIENT_ID, and a tenant's id in AZURE_TENANT_ID",
                    identity->secret ? "AZURE_CLIENT_SECRET" : "AZURE_FEDERATED_TOKEN_FILE");
    const char *variable = "AZURE_AUTHORITY_HOST";
    struct address *address = &identity->issuer.address;
    char *url = NULL;
    tl_status status = setting_from_environment(&url, variable)
                           ?: address_parse(address, variable, url ?: AUTHORITY, NULL);
    free(url);
    if (!status && !address->is_secure && !address_is_loopback(address))
        return FAIL(TL_ERR_INVALID, "%s must begin with https://, since it gets a secret",
                    variable);
    identity->issuer.name = "Microsoft Entra ID";
    return status;
}

static tl_status choose_managed_service(struct identity *identity)
{
    const struct managed_service *service = managed_services;
    char *url = NULL;
    tl_status status;
    while (!(status = setting_from_environment(&url, service->url_variable)) && !url &&
           service->secret_variable)
        service++;
    if (!status && service->secret_variable)
        status = setting_from_environment(&identity->secret, service->secret_variable);
    if (!status && service->secret_variable && !identity->secret)
        status = FAIL(TL_ERR_UNSUPPORTED,
                      "%s is set without %s, as on Azure Arc or in Cloud Shell, whose identities "
                      "Towline cannot use; give account_key or sas_token",
                      service->url_variable, service->secret_variable);
    identity->managed = service;
    identity->is_guess = !url;
    identity->issuer = (struct issuer){"the managed identity's service", .is_local = true};
    if (!status)
        status = address_parse(&identity->issuer.address, service->url_variable,
                               url ?: INSTANCE_URL, NULL);
    free(url);
    return status;
}

enum kind { ENVIRONMENT, WORKLOAD, MANAGED, ANY };

static tl_status read_allowed_kind(enum kind *kind)
{
    static const char *const names[] = {"EnvironmentCredential", "WorkloadIdentityCredential",
                                        "ManagedIdentityCredential", "prod", NULL};
    const char *given = secure_getenv("AZURE_TOKEN_CREDENTIALS");
    uint64_t index = ANY;
    if (!text_matches(given, "") && text_to_choice(given, names, &index))
        return FAIL(TL_ERR_UNSUPPORTED, "AZURE_TOKEN_CREDENTIALS: %s", tl_last_error());
    *kind = (enum kind)index;
    return TL_OK;
}

static tl_status choose(struct identity *identity)
{
    const char *variable = "AZURE_FEDERATED_TOKEN_FILE";
    enum kind kind = ANY;
    TRY(read_allowed_kind(&kind));
    TRY(setting_from_environment(&identity->client, "AZURE_CLIENT_ID"));
    if (kind == ANY || kind == ENVIRONMENT) {
        TRY(setting_from_environment(&identity->secret, "AZURE_CLIENT_SECRET"));
        if (identity->secret)
            return choose_application(identity);
        if (!text_matches(secure_getenv("AZURE_CLIENT_CERTIFICATE_PATH"), ""))
            return FAIL(TL_ERR_UNSUPPORTED,
                        "Towline cannot sign in with AZURE_CLIENT_CERTIFICATE_PATH; "
                        "use a client secret, or a workload or managed identity");
    }
    bool has_file = !text_matches(secure_getenv(variable), "");
    if (kind == MANAGED || (kind == ANY && !has_file))
        return choose_managed_service(identity);
    if (kind == ENVIRONMENT || !has_file)
        return FAIL(TL_ERR_INVALID, "the identity in AZURE_TOKEN_CREDENTIALS needs %s",
                    kind == WORKLOAD ? variable : "AZURE_CLIENT_SECRET");
    char *path = NULL;
    tl_status status =
        setting_from_environment(&path, variable) ?: text_to_path(path, &identity->token_file);
    free(path);
    return status ? FAIL(status, "%s: %s", variable, tl_last_error())
                  : choose_application(identity);
}

static void identity_free(struct credential_source *source)
{
    struct identity *identity = CONTAINER_OF(source, struct identity, source);
    address_free(&identity->issuer.address);
    free(identity->client);
    free(identity->tenant);
    text_wipe(identity->secret);
    free(identity->token_file);
    free(identity);
}

tl_status azure_use_identity(struct store *store)
{
    struct identity *identity = calloc(1, sizeof *identity);
    if (!identity)
        return FAIL_NO_MEMORY("a credential");
    tl_status status = choose(identity);
    identity->source =
        (struct credential_source){fetch_token, identity_free, identity->issuer.name};
    /* Whoever reads a bearer token can use it on every account that the identity may. */
    const struct address *account = &store->first_route.address;
    if (!status && !account->is_secure && (identity->is_guess || !address_is_loopback(account)))
        status = FAIL(TL_ERR_INVALID, NO_AZURE_CREDENTIALS ", with an account_url that has https");
    if (!status)
        return credentials_open(&identity->source, NULL, &store->network, &store->credentials);
    identity_free(&identity->source);
    return status;
}
