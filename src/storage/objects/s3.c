/* Signing for S3, and writing objects. A multipart upload whose id is known is either completed or
 * aborted. */
#include "http.h"

#include <inttypes.h>
#include <openssl/crypto.h>
#include <stdio.h>
#include <string.h>

#define ALGORITHM "AWS4-HMAC-SHA256"
/* How long a cancelled upload may hold its worker, to learn its id and then to abort it. */
#define BEGIN_GRACE (3 * SECOND)
#define ABORT_TIME (5 * SECOND)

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

/* Signature Version 4. The path is signed as it is sent: S3 neither normalises it nor escapes it
 * twice. An object's bytes are not hashed, as that would take a second pass over them.
 */
static bool sign(const struct store *store, const struct request *request, const char *path,
                 struct string *query, struct curl_slist **headers)
{
    char moment[32], day[16], payload[HEX_SIZE(DIGEST_SIZE)] = "UNSIGNED-PAYLOAD";
    struct tm now;
    gmtime_r(&(time_t){time(NULL)}, &now);
    strftime(moment, sizeof moment, "%Y%m%dT%H%M%SZ", &now);
    strftime(day, sizeof day, "%Y%m%d", &now);
    bool is_done = request->upload || sha256_hex(request->xml ?: "", payload);

    const struct field sorted[] = {{"x-amz-content-sha256", payload},
                                   {"x-amz-date", moment},
                                   request->header,
                                   {"x-amz-security-token", store->token}};
    struct string canonical = {0};
    char names[256] = "host", scope[128], text[256];
    string_add(&canonical, "%s\n%s\n%s\nhost:%s\n", request->method, path, string_text(query),
               string_text(&store->host));
    for (const struct field *field = sorted; field < sorted + COUNT_OF(sorted); field++) {
        if (!field->value)
            continue;
        string_add(&canonical, "%s:%s\n", field->name, field->value);
        text_append(names, sizeof names, ";%s", field->name);
        is_done = is_done && http_add_header(headers, "%s: %s", field->name, field->value);
    }
    string_add(&canonical, "\n%s\n%s", names, payload);

    char hash[HEX_SIZE(DIGEST_SIZE)], signature[HEX_SIZE(DIGEST_SIZE)];
    snprintf(scope, sizeof scope, "%s/%s/s3/aws4_request", day, store->region);
    is_done = sha256_hex(string_text(&canonical), hash) && is_done;
    snprintf(text, sizeof text, ALGORITHM "\n%s\n%s\n%s", moment, scope, hash);
    is_done = is_done && !canonical.is_broken && sign_text(store, day, text, signature) &&
              http_add_header(headers,
                              "Authorization: " ALGORITHM
                              " Credential=%s/%s, SignedHeaders=%s, Signature=%s",
                              store->identity, scope, names, signature);
    string_free(&canonical);
    return is_done;
}

static tl_status begin(struct worker *worker, tl_job *job, struct draft *draft)
{
    struct request request = {.method = "POST",
                              .key = draft->object->key,
                              .query = {{"uploads", ""}},
                              .header = {"x-amz-meta-towline-draft", draft->id},
                              .xml = "",
                              .result = "UploadId",
                              .grace = BEGIN_GRACE};
    tl_status status = request_run(worker, job, &request);
    if (!status)
        xml_find(worker->reply.text, "UploadId", draft->upload_id, sizeof draft->upload_id);
    if (!status && !*draft->upload_id)
        return FAIL_OBJECT(TL_ERR_IO, worker->store, request.key,
                           "the server gave no usable upload id");
    return status;
}

static tl_status put_part(struct worker *worker, tl_job *job, struct draft *draft, uint64_t index,
                          const tl_extent *extent)
{
    char number[24];
    snprintf(number, sizeof number, "%" PRIu64, index + 1);
    struct request request = {.method = "PUT",
                              .key = draft->object->key,
                              .query = {{"partNumber", number}, {"uploadId", draft->upload_id}},
                              .upload = extent};
    tl_status status = request_run(worker, job, &request);
    if (status || request.attempts > 1)
        draft->has_stray_part = true;
    if (status)
        return status;
    if (!*worker->reply.tag)
        return FAIL_OBJECT(TL_ERR_IO, worker->store, request.key,
                           "the server gave no usable ETag for part %s", number);
    draft->part_tags[index] = strdup(worker->reply.tag);
    return draft->part_tags[index] ? TL_OK : FAIL_NO_MEMORY("a part's tag");
}

/* An upload is gone both once it is complete and once someone has aborted it. The object's ETag
 * cannot tell which, as encryption changes it, so the object carries the id of its draft. */
static tl_status confirm_commit(struct worker *worker, tl_job *job, const struct draft *draft)
{
    struct request request = {.method = "HEAD", .key = draft->object->key};
    tl_status status = request_run(worker, job, &request);
    if (status == TL_ERR_CANCELLED || (!status && !strcmp(worker->reply.draft_id, draft->id)))
        return status;
    return FAIL_OBJECT(TL_ERR_IO, worker->store, request.key,
                       "its upload is gone (NoSuchUpload), and cannot be shown to have completed");
}

static tl_status commit(struct worker *worker, tl_job *job, struct draft *draft)
{
    struct string list = {0};
    string_add(&list,
               "<CompleteMultipartUpload xmlns=\"http://s3.amazonaws.com/doc/2006-03-01/\">");
    for (uint64_t i = 0; i < draft->part_count; i++)
        string_add(&list, "<Part><PartNumber>%" PRIu64 "</PartNumber><ETag>%s</ETag></Part>", i + 1,
                   draft->part_tags[i]);
    string_add(&list, "</CompleteMultipartUpload>");
    struct request request = {.method = "POST",
                              .key = draft->object->key,
                              .query = {{"uploadId", draft->upload_id}},
                              .xml = list.data,
                              .publishes = draft,
                              .result = "CompleteMultipartUploadResult"};
    tl_status status =
        list.is_broken ? FAIL_NO_MEMORY("a list of parts") : request_run(worker, job, &request);
    string_free(&list);
    /* Also after one attempt: libcurl repeats a request whose kept connection gave no answer. */
    if (status && request.attempts && !strcmp(worker->reply.code, "NoSuchUpload"))
        return confirm_commit(worker, job, draft);
    return status;
}

static bool abort_upload(struct worker *worker, struct draft *draft)
{
    int64_t deadline = clock_now() + ABORT_TIME;
    bool is_dropped = false;
    /* S3 may keep a part that was still arriving, and advises aborting again. */
    for (int rounds = draft->has_stray_part ? 2 : 1; rounds--;) {
        struct request request = {.method = "DELETE",
                                  .key = draft->object->key,
                                  .query = {{"uploadId", draft->upload_id}},
                                  .deadline = deadline};
        if (request_run(worker, NULL, &request))
            break;
        is_dropped = true;
    }
    return is_dropped;
}

const struct service s3_service = {
    .kind = "s3",
    .missing_object_code = "NoSuchKey",
    .commits_once = true,
    .min_part_size = 5 * MIB,
    .max_part_size = 5 * GIB,
    .most_parts = 10000,
    .configure = s3_configure,
    .sign = sign,
    .begin = begin,
    .put_part = put_part,
    .commit = commit,
    .abort = abort_upload,
};
