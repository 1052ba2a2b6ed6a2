/* An Azure store's endpoint and credentials. Four sources may each describe an account. The
 * endpoint comes from the first source that has one, and so does the credential.
 */
#include "platform/util.h"
#include "settings.h"

#include <openssl/evp.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <strings.h>

enum { URL, NAME, KEY, SAS, PROTOCOL, SUFFIX, ACCOUNT_FIELDS };
enum { OPTIONS, OPTION_STRING, VARIABLE_STRING, VARIABLES, SOURCES };

struct settings {
    struct shared_settings shared;
    char *container, *connection_string;
    char *accounts[SOURCES][ACCOUNT_FIELDS];
};

#define FIELD(member) OPTION_FIELD(struct settings, member)

static const struct option_spec specs[] = {
    SHARED_OPTIONS,
    {"container", NULL, FIELD(container), OPTION_LINE},
    {"connection_string", NULL, FIELD(connection_string), OPTION_LINE},
    {"account_url", NULL, FIELD(accounts[OPTIONS][URL]), OPTION_LINE},
    {"account_name", NULL, FIELD(accounts[OPTIONS][NAME]), OPTION_LINE},
    {"account_key", NULL, FIELD(accounts[OPTIONS][KEY]), OPTION_LINE},
    {"sas_token", NULL, FIELD(accounts[OPTIONS][SAS]), OPTION_LINE},
};

static const struct option_table table = {specs, COUNT_OF(specs)};

size_t azure_decode_key(const char *text, uint8_t key[MAX_AZURE_KEY_TEXT])
{
    size_t length = strlen(text), padding = length - strcspn(text, "=");
    if (length > MAX_AZURE_KEY_TEXT || padding > 2 || !is_made_of(text, "+/="))
        return 0;
    int size = EVP_DecodeBlock(key, (const uint8_t *)text, (int)length);
    return size > 0 ? (size_t)size - padding : 0;
}

static tl_status read_connection_string(const char *text, const char *source, char **account)
{
    static const char *const fields[ACCOUNT_FIELDS] = {"BlobEndpoint",
                                                       "AccountName",
                                                       "AccountKey",
                                                       "SharedAccessSignature",
                                                       "DefaultEndpointsProtocol",
                                                       "EndpointSuffix"};
    if (!text)
        return TL_OK;
    if (strchr("\"'", *text))
        return FAIL(TL_ERR_INVALID, "%s begins with a quote; remove the quotes", source);
    char *copy = strdup(text), *rest = copy;
    tl_status status = copy ? TL_OK : FAIL_NO_MEMORY("an option");
    for (char *item; !status && (item = strsep(&rest, ";"));) {
        item += strspn(item, " ");
        const char *equals = strchr(item, '=');
        if (*item && !equals)
            status = FAIL(TL_ERR_INVALID, "%s is not of the form Name=value;Name=value", source);
        size_t length = strcspn(item, " =");
        for (size_t i = 0; i < ACCOUNT_FIELDS && equals; i++) {
            if (strlen(fields[i]) == length && !strncasecmp(item, fields[i], length))
                status = text_default(&account[i], equals + 1, source);
        }
    }
    if (copy)
        explicit_bzero(copy, strlen(text));
    free(copy);
    if (!status && !account[URL] && !account[NAME])
        return FAIL(TL_ERR_INVALID, "%s has neither AccountName nor BlobEndpoint", source);
    return status;
}

static tl_status read_environment(char *accounts[SOURCES][ACCOUNT_FIELDS])
{
    static const char *const variables[] = {"AZURE_STORAGE_SERVICE_ENDPOINT",
                                            "AZURE_STORAGE_ACCOUNT", "AZURE_STORAGE_KEY",
                                            "AZURE_STORAGE_SAS_TOKEN"};
    const char *source = "AZURE_STORAGE_CONNECTION_STRING";
    char *text = NULL;
    tl_status status = setting_from_environment(&text, source)
                           ?: read_connection_string(text, source, accounts[VARIABLE_STRING]);
    text_wipe(text);
    for (size_t i = 0; i <= SAS && !status; i++)
        status = setting_from_environment(&accounts[VARIABLES][i], variables[i]);
    return status;
}

static char **first_with(char *accounts[SOURCES][ACCOUNT_FIELDS], size_t one, size_t other)
{
    for (size_t i = 0; i < SOURCES; i++) {
        if (accounts[i][one] || accounts[i][other])
            return accounts[i];
    }
    return NULL;
}

static tl_status set_address(struct address *address, char **account)
{
    if (account[URL])
        return address_parse(address, "account_url", account[URL], &account[SAS]);
    if (!is_made_of(account[NAME], ""))
        return FAIL(TL_ERR_INVALID, "account_name may hold only letters and digits");
    struct string url = {0};
    string_add(&url, "%s://%s.blob.%s", account[PROTOCOL] ?: "https", account[NAME],
               account[SUFFIX] ?: "core.windows.net");
    tl_status status = url.is_broken
                           ? FAIL_NO_MEMORY("a URL")
                           : address_parse(address, "the account's address", url.data, NULL);
    string_free(&url);
    return status;
}

static bool is_azures_host(const char *host)
{
    return strstr(host, ".blob.core.") || strstr(host, ".blob.storage.");
}

/* Azure's portal hands out URLs that end in the container. Adding the container again would make it
 * part of every blob's name. */
static tl_status add_container(struct address *address, const char *container)
{
    if (!is_azures_host(string_text(&address->host)) || !address->path.length)
        string_add(&address->path, "/%s", container);
    else if (strcmp(address->path.data + 1, container) != 0)
        return FAIL(TL_ERR_INVALID, "account_url names another container than '%s', or a blob",
                    container);
    return TL_OK;
}

/* An emulator has the account in its path, and Azure at the start of its host. */
static tl_status find_account_name(const struct address *address, const char *given, char **name)
{
    const char *host = string_text(&address->host), *path = string_text(&address->path);
    if (given)
        *name = strdup(given);
    else if (*path && !is_azures_host(host))
        *name = strndup(path + 1, strcspn(path + 1, "/"));
    else if (strstr(host, ".blob."))
        *name = strndup(host, strcspn(host, ".-"));
    else
        return FAIL(TL_ERR_INVALID, "account_key needs account_name");
    if (!*name)
        return FAIL_NO_MEMORY("an option");
    text_lower(*name);
    return TL_OK;
}

static tl_status read_credential(const struct address *address, char **account, const char *given,
                                 struct credential **credential)
{
    if (!account[KEY]) {
        const char *token = account[SAS] + (*account[SAS] == '?');
        if (strncmp(token, "sig=", 4) != 0 && !strstr(token, "&sig="))
            return FAIL(TL_ERR_INVALID,
                        "sas_token has no sig=; give the whole query, with plain &");
        return credential_new(NULL, NULL, token, "sas_token", credential);
    }
    uint8_t key[MAX_AZURE_KEY_TEXT];
    size_t size = azure_decode_key(account[KEY], key);
    explicit_bzero(key, sizeof key);
    if (!size)
        return FAIL(TL_ERR_INVALID, "account_key is not base64");
    char *name = NULL;
    tl_status status = find_account_name(address, given ?: account[NAME], &name);
    if (!status && !*name)
        status = FAIL(TL_ERR_INVALID, "account_key needs account_name");
    if (!status)
        status = credential_new(name, NULL, NULL, "account_name", credential);
    if (!status)
        (*credential)->secret = text_take(&account[KEY]);
    free(name);
    return status;
}

static tl_status set_credentials(struct store *store, char **account, const char *name)
{
    if (store->anonymous == SWITCH_ON || (store->anonymous == SWITCH_AUTO && !account))
        return store_go_unsigned(store);
    if (!account)
        return azure_use_identity(store);
    struct credential *credential;
    TRY(read_credential(&store->first_route.address, account, name, &credential));
    return credentials_open(NULL, credential, &store->network, &store->credentials);
}

static tl_status configure(struct store *store, struct settings *settings)
{
    char *container = settings->container, *(*accounts)[ACCOUNT_FIELDS] = settings->accounts;
    if (!container)
        return FAIL(TL_ERR_INVALID, "an azure store needs the option container");
    if (!is_made_of(container + (*container == '$'), "-") || strlen(container) > 63)
        return FAIL(TL_ERR_INVALID, "container must be a bare name of letters, digits and hyphens");
    snprintf(store->name, sizeof store->name, "azure://%s", container);

    tl_status status = settings_apply_shared(store, &settings->shared);
    if (!status)
        status = read_connection_string(settings->connection_string, "connection_string",
                                        accounts[OPTION_STRING]);
    if (!status && (!first_with(accounts, URL, NAME) || !first_with(accounts, KEY, SAS)))
        status = read_environment(accounts);
    if (status)
        return status;

    char **place = first_with(accounts, URL, NAME);
    if (!place)
        return FAIL(TL_ERR_INVALID, "give account_url, account_name or connection_string");
    struct address *address = &store->first_route.address;
    TRY(set_address(address, place));
    /* A misspelt field must not make the store sign as the machine. */
    char **signer = first_with(accounts, KEY, SAS);
    if (!signer && store->anonymous == SWITCH_OFF &&
        (settings->connection_string || place == accounts[VARIABLE_STRING]))
        return FAIL(TL_ERR_INVALID,
                    "the connection string has neither AccountKey nor SharedAccessSignature; for "
                    "an identity, give account_url in its place");
    TRY(set_credentials(store, signer, place[NAME]));
    return add_container(address, container);
}

tl_status azure_configure(struct store *store, const tl_option *options, size_t count)
{
    struct settings settings = {0};
    tl_status status =
        option_table_parse(&table, options, count, &settings) ?: configure(store, &settings);
    option_table_free(&table, &settings);
    for (size_t i = 0; i < SOURCES; i++)
        settings_free(settings.accounts[i], ACCOUNT_FIELDS);
    return status;
}
