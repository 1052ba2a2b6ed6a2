/* Signature Version 4. The path is signed as it is sent: S3 neither normalises it nor escapes it
 * twice. An object's bytes are not hashed, as that would take a second pass over them.
 */
#include "http.h"

#include <openssl/crypto.h>
#include <stdio.h>
#include <string.h>

#define ALGORITHM "AWS4-HMAC-SHA256"

static bool sign_text(const struct store *store, const char *day, const char *text,
                      char signature[HEX_SIZE(DIGEST_SIZE)])
{
    struct string secret = {0};
    uint8_t key[DIGEST_SIZE] = {0};
    string_add(&secret, "AWS4%s", store->secret);
    bool is_done = !secret.is_broken && hmac_sha256(secret.data, secret.length, day, key);
    const char *steps[] = {store->region, "s3", "aws4_request", text};
    for (size_t i = 0; i < COUNT_OF(steps); i++)
        is_done = is_done && hmac_sha256(key, sizeof key, steps[i], key);
    hex_encode(key, sizeof key, signature);
    OPENSSL_cleanse(key, sizeof key);
    string_free(&secret);
    return is_done;
}

bool s3_sign(const struct store *store, const struct request *request, const char *path,
             struct string *query, struct curl_slist **headers)
{
    char moment[32], day[16], payload[HEX_SIZE(DIGEST_SIZE)] = "UNSIGNED-PAYLOAD";
    struct tm now;
    gmtime_r(&(time_t){time(NULL)}, &now);
    strftime(moment, sizeof moment, "%Y%m%dT%H%M%SZ", &now);
    strftime(day, sizeof day, "%Y%m%d", &now);
    bool is_done = request->upload || sha256_hex(request->xml ? request->xml : "", payload);

    const struct field sorted[] = {{"x-amz-content-sha256", payload},
                                   {"x-amz-date", moment},
                                   request->header,
                                   {"x-amz-security-token", store->token}};
    struct string canonical = {0}, names = {0}, text = {0};
    string_add(&canonical, "%s\n%s\n%s\nhost:%s\n", request->method, path, string_text(query),
               string_text(&store->host));
    string_add(&names, "host");
    for (const struct field *field = sorted; field < sorted + COUNT_OF(sorted); field++) {
        if (!field->value)
            continue;
        string_add(&canonical, "%s:%s\n", field->name, field->value);
        string_add(&names, ";%s", field->name);
        is_done = is_done && http_add_header(headers, "%s: %s", field->name, field->value);
    }
    string_add(&canonical, "\n%s\n%s", string_text(&names), payload);

    char scope[128], hash[HEX_SIZE(DIGEST_SIZE)], signature[HEX_SIZE(DIGEST_SIZE)];
    snprintf(scope, sizeof scope, "%s/%s/s3/aws4_request", day, store->region);
    is_done = sha256_hex(string_text(&canonical), hash) && is_done;
    string_add(&text, ALGORITHM "\n%s\n%s\n%s", moment, scope, hash);
    is_done = is_done && !canonical.is_broken && !names.is_broken && !text.is_broken &&
              sign_text(store, day, text.data, signature) &&
              http_add_header(headers,
                              "Authorization: " ALGORITHM
                              " Credential=%s/%s, SignedHeaders=%s, Signature=%s",
                              store->identity, scope, names.data, signature);
    string_free(&canonical);
    string_free(&names);
    string_free(&text);
    return is_done;
}
