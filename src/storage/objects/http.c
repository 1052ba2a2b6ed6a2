/* Drives libcurl. An attempt notices within CANCEL_CHECK_INTERVAL that it is cancelled or that its
 * connection is silent. Paths go out exactly as they were signed, bodies always state their length,
 * and a redirect is never followed, so credentials reach only the configured host.
 */
#include "exchange.h"
#include "platform/libcurl.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* For each direction, shared among a store's connections. */
#define BUFFER_BUDGET (8 * MIB)
#define LARGEST_BUFFER (256 * KIB)

bool http_add_header(struct curl_slist **headers, const char *format, ...)
{
    char *line;
    va_list arguments;
    va_start(arguments, format);
    int length = vasprintf(&line, format, arguments);
    va_end(arguments);
    if (length < 0)
        return false;
    struct curl_slist *longer = curl_slist_append(*headers, line);
    secret_free(line);
    if (longer)
        *headers = longer;
    return longer;
}

uint64_t request_body_size(const struct request *request)
{
    if (request->upload)
        return request->upload->size;
    return request->xml ? strlen(request->xml) : 0;
}

static bool set_lasting_options(struct connection *connection)
{
    const struct store *store = connection->store;
    CURL *easy = connection->easy;
    long buffer_size = (long)MIN(LARGEST_BUFFER, BUFFER_BUDGET / store->connections);
    curl_easy_setopt(easy, CURLOPT_PATH_AS_IS, 1L);
    curl_easy_setopt(easy, CURLOPT_SUPPRESS_CONNECT_HEADERS, 1L);
    curl_easy_setopt(easy, CURLOPT_TCP_KEEPALIVE, 1L);
    curl_easy_setopt(easy, CURLOPT_BUFFERSIZE, buffer_size);
    curl_easy_setopt(easy, CURLOPT_UPLOAD_BUFFERSIZE, buffer_size);
    curl_easy_setopt(easy, CURLOPT_USERAGENT, "towline/" TL_VERSION);
    return libcurl_set_up(easy, connection->failure, store->ca_bundle.data);
}

tl_status connection_open(struct store *store, struct connection **connection)
{
    struct connection *made = calloc(1, sizeof *made);
    if (!made)
        return FAIL_NO_MEMORY("a connection");
    made->store = store;
    made->multi = curl_multi_init();
    made->easy = curl_easy_init();
    if (!made->multi || !made->easy || !set_lasting_options(made)) {
        connection_close(made);
        return FAIL(TL_ERR_SYSTEM, "%s: libcurl is out of memory or descriptors", store->name);
    }
    *connection = made;
    return TL_OK;
}

void connection_close(struct connection *connection)
{
    curl_easy_cleanup(connection->easy);
    curl_multi_cleanup(connection->multi);
    free(connection);
}

static bool add_plain_headers(const struct store *store, const struct request *request,
                              struct curl_slist **headers)
{
    /* Asking first costs a round trip. But a server that refuses a body may hang up in the middle
     * of it, and then only asking brings out its reason. */
    bool asks_first = request->attempts > 1 && request->upload && request->upload->size;
    return http_add_header(headers, "Host: %s", string_text(&store->host)) &&
           http_add_header(headers, "Expect:%s", asks_first ? " 100-continue" : "") &&
           (!*request->range || http_add_header(headers, "Range: %s", request->range)) &&
           (!*request->if_match || http_add_header(headers, "If-Match: %s", request->if_match));
}

static bool set_target(struct connection *connection, const struct request *request,
                       struct curl_slist **headers)
{
    const struct store *store = connection->store;
    struct string path = {0}, query = {0}, url = {0};
    string_add(&path, "%s/", string_text(&store->path));
    string_add_escaped(&path, request->key, "/");
    for (size_t i = 0; i < COUNT_OF(request->query) && request->query[i].name; i++) {
        string_add(&query, "%s%s=", i ? "&" : "", request->query[i].name);
        string_add_escaped(&query, request->query[i].value, "");
    }
    bool is_set = add_plain_headers(store, request, headers) &&
                  store->service->sign(store, request, string_text(&path), &query, headers);
    string_add(&url, "%s://%s%s%s%s", store->is_secure ? "https" : "http",
               string_text(&store->host), string_text(&path), query.length ? "?" : "",
               string_text(&query));
    is_set = is_set && !path.is_broken && !query.is_broken && !url.is_broken &&
             !curl_easy_setopt(connection->easy, CURLOPT_URL, url.data);
    string_free(&path);
    string_free(&query);
    string_free(&url);
    return is_set;
}

static bool set_method(CURL *easy, const struct request *request)
{
    curl_easy_setopt(easy, CURLOPT_HTTPGET, 1L); /* undoes the two below */
    if (request->upload || request->xml) {
        curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, (curl_off_t)request_body_size(request));
    } else if (!strcmp(request->method, "HEAD")) {
        curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
    }
    return !curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method);
}

static void word_failure(struct connection *connection, CURLcode result)
{
    char *failure = connection->failure;
    /* libcurl repeats the address of a proxy that it cannot use, with its password. */
    if (strchr(failure, '@'))
        snprintf(failure, sizeof connection->failure, "the proxy's address cannot be used");
    else if (!*failure)
        snprintf(failure, sizeof connection->failure, "%s",
                 result ? curl_easy_strerror(result) : "the reply ended early");
    size_t length = strlen(failure);
    if (result == CURLE_SSL_CONNECT_ERROR)
        snprintf(failure + length, sizeof connection->failure - length,
                 "; if the server has no TLS, begin its address with http://");
}

static enum outcome judge(struct connection *connection, struct exchange *exchange, CURLcode result)
{
    if (exchange->verdict != ANSWERED)
        return exchange->verdict;
    word_failure(connection, result);
    if (result == CURLE_OUT_OF_MEMORY)
        return NO_MEMORY;
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE)
        return UNTRUSTED;
    const struct reply *reply = exchange->reply;
    /* A refusal stands even if the server hung up on the body, but a cut one may lack its cause. */
    if (reply->status >= 300 && result != CURLE_PARTIAL_FILE)
        return ANSWERED;
    if (result || !reply_is_success(reply) || exchange->sent < request_body_size(exchange->request))
        return BROKEN;
    return exchange->request->download ? exchange_finish_download(exchange) : ANSWERED;
}

static enum outcome drive(struct connection *connection, struct exchange *exchange,
                          int64_t patience)
{
    const struct request *request = exchange->request;
    int64_t silent_at = clock_after(clock_now(), patience), cancelled_at = NEVER;
    for (uint64_t events = 0;;) {
        int count;
        if (curl_multi_perform(connection->multi, &count))
            return NO_MEMORY;
        const CURLMsg *message = curl_multi_info_read(connection->multi, &count);
        if (message)
            return judge(connection, exchange, message->data.result);

        int64_t now = clock_now();
        if (events != exchange->events)
            silent_at = clock_after(now, patience);
        events = exchange->events;
        if (cancelled_at == NEVER && exchange->job && exchange->job->is_cancelled(exchange->job))
            cancelled_at = now + request->grace;
        if (now >= cancelled_at)
            return CANCELLED;
        if (now >= silent_at || (request->deadline && now >= request->deadline)) {
            snprintf(connection->failure, sizeof connection->failure, "the connection went silent");
            return SILENT;
        }
        if (curl_multi_poll(connection->multi, NULL, 0, CANCEL_CHECK_INTERVAL / MILLISECOND, NULL))
            return NO_MEMORY;
    }
}

enum outcome http_exchange(struct connection *connection, tl_job *job, struct request *request,
                           int64_t patience)
{
    CURL *easy = connection->easy;
    struct exchange exchange = {.job = job, .request = request, .reply = &connection->reply};
    struct curl_slist *headers = NULL;
    enum outcome outcome = NO_MEMORY;
    *connection->failure = '\0';
    exchange_attach(&exchange, easy);
    if (set_target(connection, request, &headers) && set_method(easy, request) &&
        !curl_easy_setopt(easy, CURLOPT_HTTPHEADER, headers) &&
        !curl_multi_add_handle(connection->multi, easy)) {
        outcome = drive(connection, &exchange, patience);
        curl_multi_remove_handle(connection->multi, easy);
    }
    curl_easy_setopt(easy, CURLOPT_HTTPHEADER, NULL);
    curl_slist_free_all(headers);
    return outcome;
}
