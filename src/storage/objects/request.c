/* Retries, and what a failure means. Every request may safely be sent twice.
 *
 * Of a server's words, only its error code and the bucket's region reach a message: the rest of an
 * error's body may repeat a token or a signature.
 */
#include "platform/fd.h"
#include "pool.h"

#include <inttypes.h>
#include <stdio.h>
#include <string.h>
#include <sys/random.h>

#define MAX_ATTEMPTS 8
#define MAX_SILENCES 4 /* the store's own deadline does not help while other requests move */
#define FIRST_BACKOFF (40 * MILLISECOND)
#define MAX_BACKOFF (2 * SECOND)
#define MAX_SHOWN_KEY 400

void error_name_object(const struct store *store, const char *key)
{
    char shown[MAX_SHOWN_KEY + 1];
    size_t length = strnlen(key, MAX_SHOWN_KEY);
    while (length && (key[length] & 0xc0) == 0x80) /* not in the middle of a character */
        length--;
    for (size_t i = 0; i < length; i++)
        shown[i] = (char)((unsigned char)key[i] < ' ' ? '?' : key[i]);
    error_set("%s/%.*s%s: %s", store->name, (int)length, shown, key[length] ? "..." : "",
              tl_last_error());
}

static const char *advice_for(const struct store *store, const struct reply *reply,
                              const struct credential *credential)
{
    static const struct field advice[] = {
        {"NoSuchBucket", "; the bucket does not exist"},
        {"ContainerNotFound", "; the container does not exist"},
        {"RequestTimeTooSkewed", "; set this machine's clock"},
        {"ExpiredToken", "; give fresh credentials, or a profile or role that renews them"},
        {"AuthorizationHeaderMalformed", "; check the option region"},
        {"BadDigest", "; the bytes changed on their way, or while they were being written"},
        {"InvalidBlockList", "; another writer may have replaced the blob meanwhile"},
    };
    for (size_t i = 0; i < COUNT_OF(advice); i++) {
        if (reply_has_code(reply, advice[i].name))
            return advice[i].value;
    }
    if (reply->status == 401 || reply->status == 403)
        return !credential_is_anonymous(credential) ? "; check the credentials and what they permit"
               : store->anonymous == SWITCH_AUTO
                   ? "; the request was unsigned, because the instance's metadata service gave no "
                     "credentials"
                   : "; the request was unsigned, so give credentials";
    return reply->status / 100 == 3 ? "; redirects are not followed, so check the address" : "";
}

static tl_status explain_refusal(const struct worker *worker, const struct request *request)
{
    const struct reply *reply = &worker->reply;
    const struct store *store = worker->store;
    if (reply_has_code(reply, store->service->missing_object_code))
        return FAIL(TL_ERR_NOT_FOUND, "there is no such object");
    if (reply->status == 416 && request->download)
        return FAIL(TL_ERR_RANGE,
                    "cannot read %" PRIu64 " bytes at offset %" PRIu64 ", past its end",
                    request->download->size, request->download->offset);
    if (reply->status == 412 && *request->if_match)
        return FAIL(TL_ERR_IO, "it was replaced while it was being read");

    error_set("%s failed with HTTP %ld%s%s", request->method, reply->status,
              *reply->code ? " " : "", reply->code);
    if (request->attempts > 1)
        error_set("%s after %u attempts", tl_last_error(), request->attempts);
    if (*reply->region && request->route->region &&
        strcmp(reply->region, request->route->region) != 0)
        return FAIL(TL_ERR_IO, "%s; set the option region to %s", tl_last_error(), reply->region);
    bool is_denied =
        reply->status == 401 || reply->status == 403 || reply_rejects_credential(reply);
    return FAIL(is_denied ? TL_ERR_DENIED : TL_ERR_IO, "%s%s", tl_last_error(),
                advice_for(store, reply, request->credential));
}

static tl_status explain_wrong_range(const struct reply *reply, const struct request *request)
{
    const tl_extent *extent = request->download;
    int64_t size = reply->status == 200 ? reply->length : reply->total;
    if (*request->if_match && strcmp(request->if_match, reply->tag) != 0)
        return FAIL(TL_ERR_IO, "it was replaced while it was being read");
    if (size >= 0 && (uint64_t)size < extent->offset + extent->size)
        return FAIL(TL_ERR_RANGE,
                    "cannot read %" PRIu64 " bytes at offset %" PRIu64 ", past its end at %" PRId64,
                    extent->size, extent->offset, size);
    return FAIL(TL_ERR_IO, "the server did not honour the range %s (HTTP %ld)", request->range,
                reply->status);
}

static tl_status explain(const struct worker *worker, const struct request *request,
                         enum outcome outcome)
{
    const char *host = string_text(&request->route->address.host);
    switch (outcome) {
    case ANSWERED:
        return explain_refusal(worker, request);
    case WRONG_RANGE:
        return explain_wrong_range(&worker->reply, request);
    case CORRUPT:
        return FAIL(TL_ERR_IO,
                    "its bytes from %s did not match its checksum in %u attempts; write it again",
                    host, request->attempts);
    case UNTRUSTED:
        return FAIL(TL_ERR_DENIED,
                    "cannot verify the certificate of %s (%s); for a private authority, set the "
                    "option ca_bundle",
                    host, worker->failure);
    case CANCELLED:
        return FAIL(TL_ERR_CANCELLED, "the request was cancelled");
    case STARVED:
        return FAIL(TL_ERR_SYSTEM, FD_SHORTAGE);
    case NO_MEMORY:
        return FAIL_NO_MEMORY("a request");
    default:
        return FAIL(worker->reply.status >= 200 ? TL_ERR_IO : TL_ERR_UNREACHABLE,
                    "%s to %s failed after %u attempts: %s", request->method, host,
                    request->attempts, worker->failure);
    }
}

/* S3 may begin a 200 and then fail, or stop. */
static bool has_succeeded(struct reply *reply, const struct request *request)
{
    return reply_is_success(reply) &&
           (!request->result || xml_find(reply->text, request->result, NULL, 0));
}

static bool is_transient(const struct reply *reply)
{
    if (reply_is_success(reply) && !*reply->code)
        return true;
    return (reply->status >= 500 && reply->status != 501 && reply->status != 507) ||
           reply->status == 408 || reply->status == 429 ||
           reply_has_code(reply, "RequestTimeout") || reply_has_code(reply, "InternalError") ||
           reply_has_code(reply, "SlowDown") || reply_has_code(reply, "ServiceUnavailable") ||
           reply_has_code(reply, "OperationAborted") || reply_has_code(reply, "BadDigest") ||
           reply_has_code(reply, "XAmzContentChecksumMismatch");
}

/* Sleeps between a half and the whole of the interval, so that refused workers do not return
 * together. */
static void back_off(tl_job *job, const struct request *request)
{
    uint16_t chance;
    if (getrandom(&chance, sizeof chance, GRND_NONBLOCK) != sizeof chance)
        chance = (uint16_t)clock_now();
    int64_t half = MIN(FIRST_BACKOFF << (request->attempts - 1), MAX_BACKOFF) / 2;
    job_sleep(job, half + half * chance / UINT16_MAX);
}

/* A download goes on where it stopped only if a strong ETag ties the rest to the same version. */
static void set_range(struct request *request, const struct reply *last)
{
    const tl_extent *extent = request->download;
    if (request->downloaded && !*request->if_match && *last->tag == '"')
        memcpy(request->if_match, last->tag, sizeof request->if_match);
    if (!*request->if_match || request->downloaded == extent->size)
        request->downloaded = 0;
    snprintf(request->range, sizeof request->range, "bytes=%" PRIu64 "-%" PRIu64,
             extent->offset + request->downloaded, extent->offset + extent->size - 1);
}

static enum outcome attempt(struct worker *worker, tl_job *job, struct request *request,
                            int64_t silence_timeout)
{
    struct reply *reply = &worker->reply;
    if (job && job->is_cancelled(job))
        return CANCELLED;
    if (request->download)
        set_range(request, reply);
    if (request->upload && request->checksum.name && !exchange_sum_upload(job, request))
        return CANCELLED;
    request->attempts++;
    enum outcome outcome = http_exchange(worker, job, request, silence_timeout);
    if (!*reply->code && xml_find(reply->text, "Code", reply->code, sizeof reply->code) &&
        !is_made_of(reply->code, "."))
        *reply->code = '\0';
    if (reply_has_code(reply, "AuthorizationHeaderMalformed") && !*reply->region &&
        xml_find(reply->text, "Region", reply->region, sizeof reply->region) &&
        !is_made_of(reply->region, "-_."))
        *reply->region = '\0';
    return outcome;
}

/* Takes the store's route, clock and credential as they are now. */
static tl_status prepare(struct store *store, tl_job *job, struct request *request)
{
    credential_release(request->credential);
    request->credential = NULL;
    TRY(credentials_get(store->credentials, job, request->deadline, &request->credential));
    request->route = store->moved_route;
    if (!request->route)
        request->route = &store->first_route;
    request->clock_offset = credentials_clock_offset(store->credentials);
    return TL_OK;
}

static tl_status run_attempts(struct worker *worker, tl_job *job, struct request *request)
{
    struct reply *reply = &worker->reply;
    for (unsigned silences = 0;;) {
        TRY(prepare(worker->store, job, request));
        /* The timeout doubles, because the server may only be slow. */
        int64_t silence_timeout = worker->store->network.silence_timeout << silences;
        enum outcome outcome = attempt(worker, job, request, silence_timeout);
        if (outcome == ANSWERED && has_succeeded(reply, request))
            return TL_OK;
        bool is_remedied = false;
        if (outcome == ANSWERED)
            TRY(request_remedy(worker, job, request, &is_remedied));
        bool should_retry = is_remedied || outcome == BROKEN || outcome == SILENT ||
                            outcome == CORRUPT || (outcome == ANSWERED && is_transient(reply));
        silences += outcome == SILENT;
        if (!should_retry || request->attempts == MAX_ATTEMPTS || silences == MAX_SILENCES ||
            (request->deadline && clock_now() >= request->deadline))
            return explain(worker, request, outcome);
        if (!is_remedied)
            back_off(job, request);
    }
}

tl_status request_run(struct worker *worker, tl_job *job, struct request *request)
{
    worker->reply.status = 0;
    *worker->reply.code = '\0';
    tl_status status = run_attempts(worker, job, request);
    credential_release(request->credential);
    request->credential = NULL;
    if (status)
        error_name_object(worker->store, request->key);
    else
        request_confirm_remedies(worker->store, request);
    return status;
}
