/* Signing for S3, and writing objects. A multipart upload whose id is known is either completed or
 * aborted. */
#include "s3.h"

#include "aws_sign.h"
#include "http.h"

#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

/* How long a cancelled upload may hold its worker, to learn its id and then to abort it. */
#define BEGIN_GRACE (3 * SECOND)
#define ABORT_TIME (5 * SECOND)

/* An object's bytes are not hashed: SHA-256 is many times slower than their checksum. */
static bool sign(const struct request *request, const char *path, struct string *query,
                 struct curl_slist **headers)
{
    const struct route *route = request->route;
    const struct field own[] = {request->header, request->checksum};
    struct string target = {0};
    string_add(&target, "%s%s%s", path, query->length ? "?" : "", string_text(query));
    struct aws_signing signing = {request->credential, route->signing_name, route->region,
                                  route->is_multi_region};
    struct aws_request plain = {.method = request->method,
                                .host = string_text(&route->address.host),
                                .target = target.data,
                                .headers = own,
                                .header_count = COUNT_OF(own),
                                .body = request->xml,
                                .has_unsigned_body = request->upload};
    bool is_done = !target.is_broken &&
                   aws_sign(&signing, time(NULL) + request->clock_offset, &plain, headers);
    string_free(&target);
    return is_done;
}

static tl_status reroute(const struct store *store, const char *region, struct route *route)
{
    return s3_find_route(store->bucket, region, route);
}

static void close_bucket(struct store *store)
{
    if (!store->bucket)
        return;
    free(store->bucket->name);
    free(store->bucket->prefix);
    free(store->bucket->endpoint);
    free(store->bucket);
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
    if (worker->store->write_checksums)
        request.checksum = (struct field){"x-amz-checksum-algorithm", "CRC32C"};
    tl_status status = request_run(worker, job, &request);
    draft->has_checksums = request.checksum.name;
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
    if (draft->has_checksums)
        request.checksum.name = CRC32C_HEADER;
    tl_status status = request_run(worker, job, &request);
    if (status || request.attempts > 1)
        draft->has_stray_part = true;
    if (status)
        return status;
    if (!*worker->reply.tag)
        return FAIL_OBJECT(TL_ERR_IO, worker->store, request.key,
                           "the server gave no usable ETag for part %s", number);
    struct part *part = &draft->parts[index];
    /* A server that does not repeat the checksum would not know it in the list of parts either. */
    if (request.checksum.name && worker->reply.checksum_kind == CRC32C)
        memcpy(part->checksum, request.upload_checksum, sizeof part->checksum);
    part->tag = strdup(worker->reply.tag);
    return part->tag ? TL_OK : FAIL_NO_MEMORY("a part's tag");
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
    for (uint64_t i = 0; i < draft->part_count; i++) {
        const struct part *part = &draft->parts[i];
        string_add(&list, "<Part><PartNumber>%" PRIu64 "</PartNumber><ETag>%s</ETag>", i + 1,
                   part->tag);
        if (*part->checksum)
            string_add(&list, "<ChecksumCRC32C>%s</ChecksumCRC32C>", part->checksum);
        string_add(&list, "</Part>");
    }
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
    .close = close_bucket,
    .reroute = reroute,
    .sign = sign,
    .begin = begin,
    .put_part = put_part,
    .commit = commit,
    .abort = abort_upload,
};
