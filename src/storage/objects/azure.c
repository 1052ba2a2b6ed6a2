/* Signing for Azure Blob Storage, and writing block blobs.
 *
 * A block's id holds its draft's, so a commit never takes in another writer's blocks. Azure has no
 * call that drops uncommitted blocks: they stay unseen until the next commit, or for a week.
 */
#include "http.h"

#include <inttypes.h>
#include <openssl/evp.h>
#include <stdio.h>
#include <string.h>

#define API_VERSION "2021-12-02"
#define BLOCK_ID_BYTES 48

/* Not strftime(), whose names follow the program's locale. */
static void format_date(time_t moment, char *date, size_t capacity)
{
    static const char days[] = "SunMonTueWedThuFriSat";
    static const char months[] = "JanFebMarAprMayJunJulAugSepOctNovDec";
    struct tm now;
    gmtime_r(&moment, &now);
    snprintf(date, capacity, "%.3s, %02d %.3s %d %02d:%02d:%02d GMT", &days[3 * now.tm_wday],
             now.tm_mday, &months[3 * now.tm_mon], now.tm_year + 1900, now.tm_hour, now.tm_min,
             now.tm_sec);
}

static bool add_shared_key(const struct request *request, const char *path, const char *date,
                           struct curl_slist **headers)
{
    const struct credential *account = request->credential;
    struct string text = {0};
    /* The empty lines stand for standard headers that are never sent, and for a length of 0. */
    string_add(&text, "%s\n\n\n", request->method);
    if (request_body_size(request))
        string_add(&text, "%" PRIu64, request_body_size(request));
    string_add(&text, "\n\n\n\n\n%s\n\n\n%s\n", request->if_match, request->range);
    if (request->header.name)
        string_add(&text, "%s:%s\n", request->header.name, request->header.value);
    string_add(&text, "x-ms-date:%s\nx-ms-version:" API_VERSION "\n/%s%s", date, account->identity,
               path);
    for (size_t i = 0; i < COUNT_OF(request->query) && request->query[i].name; i++)
        string_add(&text, "\n%s:%s", request->query[i].name, request->query[i].value);

    uint8_t key[MAX_AZURE_KEY_TEXT], digest[DIGEST_SIZE], signature[BASE64_SIZE(DIGEST_SIZE)];
    bool is_done =
        !text.is_broken &&
        hmac_sha256(key, azure_decode_key(account->secret, key), text.data, digest) &&
        EVP_EncodeBlock(signature, digest, sizeof digest) &&
        http_add_header(headers, "Authorization: SharedKey %s:%s", account->identity, signature);
    explicit_bzero(key, sizeof key);
    string_free(&text);
    return is_done;
}

static bool sign(const struct request *request, const char *path, struct string *query,
                 struct curl_slist **headers)
{
    char date[64];
    format_date(time(NULL) + request->clock_offset, date, sizeof date);
    const struct field *own = &request->header;
    if ((own->name && !http_add_header(headers, "%s: %s", own->name, own->value)) ||
        !http_add_header(headers, "x-ms-date: %s", date) ||
        !http_add_header(headers, "x-ms-version: " API_VERSION))
        return false;
    const struct credential *credential = request->credential;
    if (credential->secret)
        return add_shared_key(request, path, date, headers);
    if (credential->token && credential->is_bearer)
        return http_add_header(headers, "Authorization: Bearer %s", credential->token);
    if (credential->token) {
        string_add(query, "%s", query->length ? "&" : "");
        string_add_escaped(query, credential->token, "%&=");
    }
    return true;
}

static tl_status check_key(const struct store *store, const char *key)
{
    char last = key[strlen(key) - 1];
    if (*key == '/' || last == '/' || last == '.' || strchr(key, '\\') || strstr(key, "//") ||
        strstr(key, "./"))
        return FAIL_OBJECT(TL_ERR_INVALID, store, key,
                           "Azure may take this name for another: it has a backslash, or a "
                           "segment that is empty or ends in a dot");
    return TL_OK;
}

static void name_block(const struct draft *draft, uint64_t index,
                       char id[BASE64_SIZE(BLOCK_ID_BYTES)])
{
    char plain[BLOCK_ID_BYTES + 1];
    snprintf(plain, sizeof plain, "%s%016" PRIx64, draft->id, index);
    EVP_EncodeBlock((uint8_t *)id, (const uint8_t *)plain, BLOCK_ID_BYTES);
}

static tl_status put_part(struct worker *worker, tl_job *job, struct draft *draft, uint64_t index,
                          const tl_extent *extent)
{
    char id[BASE64_SIZE(BLOCK_ID_BYTES)];
    name_block(draft, index, id);
    struct request request = {.method = "PUT",
                              .key = draft->object->key,
                              .query = {{"blockid", id}, {"comp", "block"}},
                              .upload = extent};
    return request_run(worker, job, &request);
}

static tl_status commit(struct worker *worker, tl_job *job, struct draft *draft)
{
    struct string list = {0};
    string_add(&list, "<?xml version=\"1.0\" encoding=\"utf-8\"?><BlockList>");
    for (uint64_t i = 0; i < draft->part_count; i++) {
        char id[BASE64_SIZE(BLOCK_ID_BYTES)];
        name_block(draft, i, id);
        /* "Latest" also finds a block that an attempt whose answer was lost has committed. */
        string_add(&list, "<Latest>%s</Latest>", id);
    }
    string_add(&list, "</BlockList>");
    struct request request = {.method = "PUT",
                              .key = draft->object->key,
                              .query = {{"comp", "blocklist"}},
                              .xml = list.data,
                              .publishes = draft};
    tl_status status =
        list.is_broken ? FAIL_NO_MEMORY("a list of blocks") : request_run(worker, job, &request);
    string_free(&list);
    return status;
}

const struct service azure_service = {
    .kind = "azure",
    .missing_object_code = "BlobNotFound",
    .put_header = {"x-ms-blob-type", "BlockBlob"},
    .min_part_size = MIB,
    .max_part_size = 4000 * MIB,
    .most_parts = 50000,
    .configure = azure_configure,
    .check_key = check_key,
    .sign = sign,
    .put_part = put_part,
    .commit = commit,
};
