/* Drives libcurl. An attempt notices within CANCEL_CHECK_INTERVAL that it is cancelled or that its
 * connection is silent. Paths go out exactly as they were signed, bodies always state their length,
 * and a redirect is never followed, so credentials reach only the configured host.
 *
 * A request that has been sent whole cannot be called back, and hanging up would hide when it
 * lands. So one that would publish a draft keeps its connection until the server answers.
 */
#include "channel.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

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
    text_wipe(line);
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

static bool set_target(const struct store *store, struct channel *channel,
                       const struct request *request)
{
    struct curl_slist **headers = &channel->headers;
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
             !curl_easy_setopt(channel->easy, CURLOPT_URL, url.data);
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

static enum outcome judge(struct connection *connection, struct channel *channel, CURLcode result)
{
    struct exchange *exchange = &channel->exchange;
    if (exchange->verdict != ANSWERED)
        return exchange->verdict;
    if (libcurl_was_starved(&channel->failure, result))
        return STARVED;
    memcpy(connection->failure, channel->failure.text, sizeof connection->failure);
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

static bool has_sent_headers(const struct channel *channel)
{
    long size = 0;
    curl_easy_getinfo(channel->easy, CURLINFO_REQUEST_SIZE, &size);
    return size > 0 || channel->exchange.events;
}

static void set_starved(struct connection *connection, tl_job *job, bool is_starved)
{
    if (job && connection->is_starved != is_starved)
        job->set_starved(job, is_starved);
    connection->is_starved = is_starved;
}

static enum outcome drive(struct connection *connection, struct channel *channel, int64_t patience)
{
    struct exchange *exchange = &channel->exchange;
    CURLM *multi = channel->multi.handle;
    const struct request *request = exchange->request;
    int64_t silent_at = clock_after(clock_now(), patience), cancelled_at = NEVER;
    for (uint64_t events = 0;;) {
        int count;
        if (curl_multi_perform(multi, &count))
            return NO_MEMORY;
        const CURLMsg *message = curl_multi_info_read(multi, &count);
        exchange->has_ended = message;
        if (message)
            return judge(connection, channel, message->data.result);
        if (connection->is_starved && has_sent_headers(channel))
            set_starved(connection, exchange->job, false);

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
        if (curl_multi_poll(multi, NULL, 0, CANCEL_CHECK_INTERVAL / MILLISECOND, NULL))
            return NO_MEMORY;
    }
}

static bool may_still_land(const struct channel *channel)
{
    const struct exchange *exchange = &channel->exchange;
    return exchange->request->publishes && !exchange->has_ended && has_sent_headers(channel) &&
           exchange->sent == request_body_size(exchange->request);
}

/* Takes the channel. */
static enum outcome exchange_on(struct connection *connection, struct channel *channel, tl_job *job,
                                struct request *request, int64_t patience)
{
    CURL *easy = channel->easy;
    channel->exchange =
        (struct exchange){.job = job, .request = request, .reply = &connection->reply};
    channel->failure = (struct libcurl_failure){0};
    exchange_attach(&channel->exchange, easy);
    bool has_begun = set_target(connection->store, channel, request) && set_method(easy, request) &&
                     !curl_easy_setopt(easy, CURLOPT_HTTPHEADER, channel->headers) &&
                     !curl_multi_add_handle(channel->multi.handle, easy);
    enum outcome outcome = has_begun ? drive(connection, channel, patience) : NO_MEMORY;
    if (has_begun && job && may_still_land(channel)) {
        channel->exchange = (struct exchange){0};
        channel->next = request->publishes->doubts;
        request->publishes->doubts = channel;
        job->note_doubt(job);
    } else if (outcome == STARVED) {
        channel_close(channel); /* its own descriptors may be what another needs */
    } else {
        channel_hang_up(channel);
        channel_give_back(connection->store, channel);
    }
    return outcome;
}

enum outcome http_exchange(struct connection *connection, tl_job *job, struct request *request,
                           int64_t patience)
{
    *connection->failure = '\0';
    reply_clear(&connection->reply);
    enum outcome outcome;
    for (;;) {
        struct channel *channel = channel_take(connection->store, connection->is_starved);
        outcome = channel ? exchange_on(connection, channel, job, request, patience) : STARVED;
        if (outcome != STARVED || (request->deadline && clock_now() >= request->deadline))
            break;
        set_starved(connection, job, true);
        channel_await(connection->store);
        if (job && job->is_cancelled(job)) {
            outcome = CANCELLED;
            break;
        }
    }
    set_starved(connection, job, false);
    return outcome;
}

static bool is_answered(struct channel *channel)
{
    int running = 0;
    CURLM *multi = channel->multi.handle;
    curl_multi_poll(multi, NULL, 0, CANCEL_CHECK_INTERVAL / MILLISECOND, NULL);
    return !curl_multi_perform(multi, &running) && !running;
}

void http_settle(struct store *store, tl_job *job, struct draft *draft, int64_t deadline)
{
    for (struct channel *channel; (channel = draft->doubts);) {
        while (clock_now() < deadline && !job->is_cancelled(job) && !is_answered(channel))
            continue;
        draft->doubts = channel->next;
        channel_hang_up(channel);
        channel_give_back(store, channel);
    }
}
