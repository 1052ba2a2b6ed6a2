/* Drives libcurl. An attempt notices within CANCEL_CHECK_INTERVAL that it is cancelled or that its
 * connection is silent. Paths go out exactly as they were signed, bodies always state their length,
 * and a redirect is never followed, so credentials reach only the configured host.
 *
 * A request that has been sent whole cannot be called back, and hanging up would hide when it
 * lands. So one that would publish a draft keeps its connection until the server answers.
 */
#include "channel.h"

#include <stdio.h>
#include <string.h>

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

/* Signs the request and starts it. */
static bool start(const struct store *store, struct channel *channel, const struct request *request)
{
    struct curl_slist **headers = &channel->http.headers;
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
             http_client_start(&channel->http, url.data);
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

static void describe_failure(struct connection *connection, const struct http_client *http)
{
    const char *error = http_client_error(http);
    /* libcurl repeats the address of a proxy that it cannot use, with its password. */
    snprintf(connection->failure, sizeof connection->failure, "%s",
             strchr(error, '@') ? "the proxy's address cannot be used" : error);
    if (http->result == CURLE_SSL_CONNECT_ERROR)
        text_append(connection->failure, sizeof connection->failure,
                    "; if the server has no TLS, begin its address with http://");
}

static enum outcome judge(struct connection *connection, struct channel *channel)
{
    struct exchange *exchange = &channel->exchange;
    CURLcode result = channel->http.result;
    if (exchange->verdict != ANSWERED)
        return exchange->verdict;
    if (http_client_was_starved(&channel->http))
        return STARVED;
    describe_failure(connection, &channel->http);
    if (result == CURLE_OUT_OF_MEMORY)
        return NO_MEMORY;
    if (http_client_was_untrusted(&channel->http))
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
    curl_easy_getinfo(channel->http.easy, CURLINFO_REQUEST_SIZE, &size);
    return size > 0 || channel->exchange.events;
}

static void set_starved(struct connection *connection, tl_job *job, bool is_starved)
{
    if (job && connection->is_starved != is_starved)
        job->set_starved(job, is_starved);
    connection->is_starved = is_starved;
}

struct watch {
    struct connection *connection;
    struct channel *channel;
    int64_t patience, silent_at, cancelled_at;
    uint64_t events;
};

static int64_t next_sleep(void *context)
{
    struct watch *watch = context;
    const struct exchange *exchange = &watch->channel->exchange;
    tl_job *job = exchange->job;
    if (watch->connection->is_starved && has_sent_headers(watch->channel))
        set_starved(watch->connection, job, false);
    int64_t now = clock_now(), deadline = exchange->request->deadline ?: NEVER;
    if (watch->events != exchange->events)
        watch->silent_at = clock_after(now, watch->patience);
    watch->events = exchange->events;
    if (watch->cancelled_at == NEVER && job && job->is_cancelled(job))
        watch->cancelled_at = now + exchange->request->grace;
    return now < MIN(deadline, MIN(watch->silent_at, watch->cancelled_at)) ? CANCEL_CHECK_INTERVAL
                                                                           : 0;
}

static enum outcome drive(struct connection *connection, struct channel *channel, int64_t patience)
{
    struct watch watch = {connection, channel, patience, clock_after(clock_now(), patience), NEVER};
    tl_status status = http_client_run(&channel->http, -1, next_sleep, &watch);
    if (status != TL_PENDING)
        return status ? NO_MEMORY : judge(connection, channel);
    if (clock_now() >= watch.cancelled_at)
        return CANCELLED;
    snprintf(connection->failure, sizeof connection->failure, "the connection went silent");
    return SILENT;
}

static bool may_still_land(const struct channel *channel)
{
    const struct exchange *exchange = &channel->exchange;
    return exchange->request->publishes && channel->http.is_running && has_sent_headers(channel) &&
           exchange->sent == request_body_size(exchange->request);
}

/* Takes the channel. */
static enum outcome exchange_on(struct connection *connection, struct channel *channel, tl_job *job,
                                struct request *request, int64_t patience)
{
    CURL *easy = channel->http.easy;
    channel->exchange =
        (struct exchange){.job = job, .request = request, .reply = &connection->reply};
    exchange_attach(&channel->exchange, easy);
    bool has_begun = set_method(easy, request) && start(connection->store, channel, request);
    enum outcome outcome = has_begun ? drive(connection, channel, patience) : NO_MEMORY;
    if (has_begun && job && may_still_land(channel)) {
        channel->exchange = (struct exchange){0};
        channel->next = request->publishes->doubts;
        request->publishes->doubts = channel;
        job->note_doubt(job);
    } else if (outcome == STARVED) {
        channel_close(channel); /* its own descriptors may be what another needs */
    } else {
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

struct settling {
    tl_job *job;
    int64_t deadline;
};

static int64_t next_settling_sleep(void *context)
{
    const struct settling *settling = context;
    return settling->job->is_cancelled(settling->job)
               ? 0
               : MIN(settling->deadline - clock_now(), CANCEL_CHECK_INTERVAL);
}

void http_settle(struct store *store, tl_job *job, struct draft *draft, int64_t deadline)
{
    struct settling settling = {job, deadline};
    for (struct channel *channel; (channel = draft->doubts);) {
        /* Giving up after a passing error would let the request land behind a later write. */
        while (http_client_run(&channel->http, -1, next_settling_sleep, &settling) < 0 &&
               next_settling_sleep(&settling) > 0)
            continue;
        draft->doubts = channel->next;
        channel_give_back(store, channel);
    }
}
