/* Retries, and what a failure means. Every request may safely be sent twice.
 *
 * Of a server's words, only its error code and the bucket's region reach a message: the rest of an
 * error's body may repeat a token or a signature.
 */
#include "http.h"

#include "platform/fd.h"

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

static bool has_code(const struct reply *reply, const char *code)
{
    return !strcmp(reply->code, code);
}

static const char *advice_for(const struct reply *reply)
{
    static const struct field advice[] = {
        {"NoSuchBucket", "; the bucket does not exist"},
        {"ContainerNotFound", "; the container does not exist"},
        {"RequestTimeTooSkewed", "; set this machine's clock"},
        {"ExpiredToken", "; open the store again with fresh credentials"},
        {"AuthorizationHeaderMalformed", "; check the option region"},
        {"InvalidBlockList", "; another writer may have replaced the blob meanwhile"},
    };
    for (size_t i = 0; i < COUNT_OF(advice); i++) {
        if (has_code(reply, advice[i].name))
            return advice[i].value;
    }
    if (reply->status == 401 || reply->status == 403)
        return "; check the credentials and what they permit";
    return reply->status / 100 == 3 ? "; redirects are not followed, so check the address" : "";
}

static tl_status explain_refusal(const struct worker *worker, const struct request *request)
{
    const struct reply *reply = &worker->reply;
    const struct store *store = worker->store;
    if (has_code(reply, store->service->missing_object_code))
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
    if (*reply->region && store->region && strcmp(reply->region, store->region) != 0)
        return FAIL(TL_ERR_IO, "%s; set the option region to %s", tl_last_error(), reply->region);
    bool is_denied = reply->status == 401 || reply->status == 403 ||
                     has_code(reply, "ExpiredToken") || has_code(reply, "InvalidToken") ||
                     has_code(reply, "InvalidTokenId");
    return FAIL(is_denied ? TL_ERR_DENIED : TL_ERR_IO, "%s%s", tl_last_error(), advice_for(reply));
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
    const char *host = string_text(&worker->store->host);
    switch (outcome) {
    case ANSWERED:
        return explain_refusal(worker, request);
    case WRONG_RANGE:
        return explain_wrong_range(&worker->reply, request);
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
           reply->status == 408 || reply->status == 429 || has_code(reply, "RequestTimeout") ||
           has_code(reply, "InternalError") || has_code(reply, "SlowDown") ||
           has_code(reply, "ServiceUnavailable") || has_code(reply, "OperationAborted");
}

/* Sleeps between a half and the whole of the interval, so that refused workers do not return
 * together. */
static void back_off(tl_job *job, const struct request *request)
{
    uint16_t chance;
    if (getrandom(&chance, sizeof chance, GRND_NONBLOCK) != sizeof chance)
        chance = (uint16_t)clock_now();
    int64_t half = MIN(FIRST_BACKOFF << (request->attempts - 1), MAX_BACKOFF) / 2;
    int64_t end = clock_now() + half + half * chance / UINT16_MAX;
    for (int64_t left; (left = end - clock_now()) > 0 && !(job && job->is_cancelled(job));) {
        struct timespec pause = clock_timespec(MIN(left, CANCEL_CHECK_INTERVAL));
        nanosleep(&pause, NULL);
    }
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
    request->attempts++;
    enum outcome outcome = http_exchange(worker, job, request, silence_timeout);
    if (!*reply->code && xml_find(reply->text, "Code", reply->code, sizeof reply->code) &&
        !is_made_of(reply->code, "."))
        *reply->code = '\0';
    return outcome;
}

tl_status request_run(struct worker *worker, tl_job *job, struct request *request)
{
    struct reply *reply = &worker->reply;
    reply->status = 0;
    *reply->code = '\0';
    for (unsigned silences = 0;;) {
        /* The timeout doubles, because the server may only be slow. */
        int64_t silence_timeout = worker->store->silence_timeout << silences;
        enum outcome outcome = attempt(worker, job, request, silence_timeout);
        if (outcome == ANSWERED && has_succeeded(reply, request))
            return TL_OK;
        bool should_retry =
            outcome == BROKEN || outcome == SILENT || (outcome == ANSWERED && is_transient(reply));
        silences += outcome == SILENT;
        if (!should_retry || request->attempts == MAX_ATTEMPTS || silences == MAX_SILENCES ||
            (request->deadline && clock_now() >= request->deadline)) {
            tl_status status = explain(worker, request, outcome);
            error_name_object(worker->store, request->key);
            return status;
        }
        back_off(job, request);
    }
}
