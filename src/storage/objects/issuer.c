#include "issuer.h"

#include "platform/fd.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#define MAX_REPLY (64 * KIB)
#define MAX_ATTEMPTS 3
#define FIRST_BACKOFF (100 * MILLISECOND)
#define LOCAL_CONNECT_MILLISECONDS 1000L

struct attempt {
    struct fetch *fetch;
    struct issuer_reply *reply;
    struct http_client http;
};

static size_t receive_header(char *data, size_t unit, size_t count, void *context)
{
    struct attempt *attempt = context;
    char line[64] = "";
    memcpy(line, data, MIN(unit * count, sizeof line - 1));
    time_t date = strncasecmp(line, "date:", 5) ? -1 : curl_getdate(line + 5, NULL);
    if (date > 0)
        attempt->fetch->clock_offset = date - time(NULL);
    return unit * count;
}

static size_t receive_body(char *data, size_t unit, size_t count, void *context)
{
    struct string *body = &((struct attempt *)context)->reply->body;
    if (body->length + unit * count > MAX_REPLY)
        return 0;
    string_add(body, "%.*s", (int)(unit * count), data);
    return body->is_broken ? 0 : unit * count;
}

static int64_t next_sleep(void *context)
{
    tl_job *job = &((struct attempt *)context)->fetch->job;
    return job->is_cancelled(job) ? 0 : CANCEL_CHECK_INTERVAL;
}

static bool add_headers(struct attempt *attempt, const struct issuer *issuer,
                        const struct issuer_request *request, const char *target)
{
    struct curl_slist **headers = &attempt->http.headers;
    const char *host = string_text(&issuer->address.host);
    bool is_added = http_add_header(headers, "Host: %s", host) &&
                    http_add_header(headers, "Expect:") &&
                    (request->body || http_add_header(headers, "Content-Type:"));
    if (request->signing) {
        struct aws_request plain = {request->method,    host,         target, request->headers,
                                    MAX_ISSUER_HEADERS, request->body};
        time_t now = time(NULL) + attempt->fetch->clock_offset;
        return is_added && aws_sign(request->signing, now, &plain, headers);
    }
    for (size_t i = 0; i < MAX_ISSUER_HEADERS && request->headers[i].name; i++)
        is_added = is_added && http_add_header(headers, "%s: %s", request->headers[i].name,
                                               request->headers[i].value);
    return is_added;
}

static bool start(struct attempt *attempt, const struct issuer *issuer,
                  const struct issuer_request *request)
{
    CURL *easy = attempt->http.easy;
    int64_t timeout = issuer->timeout ?: attempt->fetch->network->silence_timeout;
    curl_easy_setopt(easy, CURLOPT_TIMEOUT_MS, (long)(MAX(timeout, SECOND) / MILLISECOND));
    if (issuer->is_local)
        curl_easy_setopt(easy, CURLOPT_CONNECTTIMEOUT_MS, LOCAL_CONNECT_MILLISECONDS);
    if (strcmp(request->method, "GET") != 0)
        curl_easy_setopt(easy, CURLOPT_POSTFIELDS, request->body ?: "");
    curl_easy_setopt(easy, CURLOPT_HEADERFUNCTION, receive_header);
    curl_easy_setopt(easy, CURLOPT_HEADERDATA, attempt);
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, receive_body);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, attempt);

    struct string url = {0};
    address_print(&issuer->address, &url);
    size_t path_start = url.length - issuer->address.path.length;
    string_add(&url, "%s", request->target);
    bool is_started = !url.is_broken &&
                      (!issuer->is_local || !curl_easy_setopt(easy, CURLOPT_PROXY, "")) &&
                      !curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method) &&
                      add_headers(attempt, issuer, request, url.data + path_start) &&
                      http_client_start(&attempt->http, url.data);
    string_free(&url);
    return is_started;
}

static tl_status explain_failure(struct attempt *attempt)
{
    struct http_client *http = &attempt->http;
    long sent = 0;
    curl_easy_getinfo(http->easy, CURLINFO_REQUEST_SIZE, &sent);
    attempt->reply->is_unreached = !sent;
    if (http_client_was_starved(http))
        return FAIL(TL_ERR_SYSTEM, FD_SHORTAGE);
    char cause[2 * CURL_ERROR_SIZE];
    network_describe_failure(http, cause, sizeof cause);
    if (http_client_was_untrusted(http))
        return FAIL(TL_ERR_DENIED, "%s; for a private authority, set the option ca_bundle", cause);
    return FAIL(TL_ERR_UNREACHABLE, "%s", cause);
}

static bool is_transient(long status)
{
    return (status >= 500 && status != 501) || status == 408 || status == 429;
}

static tl_status explain_refusal(struct issuer_reply *reply)
{
    char code[64] = "";
    struct string described = {0};
    if (reply->body.data && !xml_find(reply->body.data, "Code", code, sizeof code)) {
        /* Entra ID's descriptions begin with a code, as in "AADSTS70021: No matching ...". */
        json_find(reply->body.data, "error_description", &described);
        if (strncmp(string_text(&described), "AADSTS", 6) != 0) {
            string_free(&described);
            json_find(reply->body.data, "error", &described);
        }
        const char *text = string_text(&described);
        text_append(code, sizeof code, "%.*s", (int)strcspn(text, ":"), text);
    }
    string_free(&described);
    if (!is_made_of(code, "._"))
        *code = '\0';
    return FAIL(is_transient(reply->status) ? TL_ERR_UNREACHABLE : TL_ERR_DENIED, "HTTP %ld%s%s",
                reply->status, *code ? " " : "", code);
}

static tl_status ask_once(const struct issuer *issuer, struct fetch *fetch,
                          const struct issuer_request *request, struct issuer_reply *reply)
{
    struct attempt attempt = {fetch, reply};
    string_free(&reply->body);
    *reply = (struct issuer_reply){0};
    tl_status status;
    if (!network_open_client(fetch->network, &attempt.http))
        status = fd_is_scarce() ? FAIL(TL_ERR_SYSTEM, FD_SHORTAGE) : FAIL_NO_MEMORY("a request");
    else if (!start(&attempt, issuer, request))
        status = FAIL_NO_MEMORY("a request");
    else
        status = http_client_run(&attempt.http, -1, next_sleep, &attempt);
    if (status == TL_PENDING)
        status = FAIL(TL_ERR_CANCELLED, "the store was closed");
    if (!status && attempt.http.result)
        status = explain_failure(&attempt);
    if (!status) {
        curl_easy_getinfo(attempt.http.easy, CURLINFO_RESPONSE_CODE, &reply->status);
        status = reply->status == 200 ? TL_OK : explain_refusal(reply);
    }
    http_client_close(&attempt.http);
    return status;
}

tl_status issuer_ask(const struct issuer *issuer, struct fetch *fetch,
                     const struct issuer_request *request, struct issuer_reply *reply)
{
    for (unsigned attempts = 1;; attempts++) {
        time_t assumed_offset = fetch->clock_offset;
        tl_status status = ask_once(issuer, fetch, request, reply);
        if (!status)
            return TL_OK;
        bool was_skewed = request->signing && clock_is_skewed(assumed_offset, fetch->clock_offset);
        /* Outside a cloud, each attempt at a metadata service costs a timeout. */
        unsigned most = issuer->is_local && !reply->status ? 2 : MAX_ATTEMPTS;
        if (attempts >= most || !(was_skewed || status == TL_ERR_UNREACHABLE))
            return FAIL(status, "cannot get credentials from %s at %s: %s", issuer->name,
                        string_text(&issuer->address.host), tl_last_error());
        if (!was_skewed)
            job_sleep(&fetch->job, FIRST_BACKOFF << (attempts - 1));
    }
}
