/* An attempt notices within CANCEL_CHECK_INTERVAL that it is cancelled or that its connection is
 * silent. Paths go out exactly as they were signed, bodies always state their length, and a
 * redirect is never followed, so credentials reach only the configured host.
 *
 * A request that has been sent whole cannot be called back, and hanging up would hide when it
 * lands. So a request that would publish a draft keeps its connection until the server answers.
 */
#include "pool.h"

#include <stdio.h>
#include <string.h>

uint64_t request_body_size(const struct request *request)
{
    if (request->upload)
        return request->upload->size;
    return request->xml ? strlen(request->xml) : 0;
}

static bool add_plain_headers(const struct request *request, struct curl_slist **headers)
{
    /* 100-continue costs a round trip, so only retries use it. A server that refuses a body may
     * hang up in the middle of it, and then its reason is lost. */
    bool expects_continue = request->attempts > 1 && request->upload && request->upload->size;
    return http_add_header(headers, "Host: %s", string_text(&request->route->address.host)) &&
           http_add_header(headers, "Expect:%s", expects_continue ? " 100-continue" : "") &&
           (!*request->range || http_add_header(headers, "Range: %s", request->range)) &&
           (!*request->if_match || http_add_header(headers, "If-Match: %s", request->if_match));
}

/* Signs the request and starts it. */
static bool start(const struct store *store, struct connection *connection,
                  const struct request *request)
{
    struct curl_slist **headers = &connection->http.headers;
    struct string path = {0}, query = {0}, url = {0};
    const struct address *address = &request->route->address;
    string_add(&path, "%s/", string_text(&address->path));
    string_add_escaped(&path, request->key, "/");
    for (size_t i = 0; i < COUNT_OF(request->query) && request->query[i].name; i++) {
        string_add(&query, "%s%s=", i ? "&" : "", request->query[i].name);
        string_add_escaped(&query, request->query[i].value, "");
    }
    bool is_set = add_plain_headers(request, headers) &&
                  store->service->sign(request, string_text(&path), &query, headers);
    string_add(&url, "%s://%s%s%s%s", address->is_secure ? "https" : "http",
               string_text(&address->host), string_text(&path), query.length ? "?" : "",
               string_text(&query));
    is_set = is_set && !path.is_broken && !query.is_broken && !url.is_broken &&
             http_client_start(&connection->http, url.data);
    string_free(&path);
    string_free(&query);
    string_free(&url);
    return is_set;
}

static bool set_method(CURL *easy, const struct request *request)
{
    curl_easy_setopt(easy, CURLOPT_HTTPGET, 1L); /* undoes UPLOAD and NOBODY */
    if (request->upload || request->xml) {
        curl_easy_setopt(easy, CURLOPT_UPLOAD, 1L);
        curl_easy_setopt(easy, CURLOPT_INFILESIZE_LARGE, (curl_off_t)request_body_size(request));
    } else if (!strcmp(request->method, "HEAD")) {
        curl_easy_setopt(easy, CURLOPT_NOBODY, 1L);
    }
    return !curl_easy_setopt(easy, CURLOPT_CUSTOMREQUEST, request->method);
}

static enum outcome classify(struct worker *worker, struct connection *connection)
{
    struct exchange *exchange = &connection->exchange;
    CURLcode result = connection->http.result;
    if (exchange->stop_reason != ANSWERED)
        return exchange->stop_reason;
    if (http_client_was_starved(&connection->http))
        return STARVED;
    network_describe_failure(&connection->http, worker->failure, sizeof worker->failure);
    if (result == CURLE_OUT_OF_MEMORY)
        return NO_MEMORY;
    if (http_client_was_untrusted(&connection->http))
        return UNTRUSTED;
    const struct reply *reply = exchange->reply;
    /* A refusal stands even if the server hung up on the body, but a cut reply may lack its
     * cause. */
    if (reply->status >= 300 && result != CURLE_PARTIAL_FILE)
        return ANSWERED;
    if (result || !reply_is_success(reply) || exchange->sent < request_body_size(exchange->request))
        return BROKEN;
    return exchange->request->download ? exchange_finish_download(exchange) : ANSWERED;
}

static bool has_sent_headers(const struct connection *connection)
{
    long size = 0;
    curl_easy_getinfo(connection->http.easy, CURLINFO_REQUEST_SIZE, &size);
    return size > 0 || connection->exchange.events;
}

static void set_starved(struct worker *worker, tl_job *job, bool is_starved)
{
    if (job && worker->is_starved != is_starved)
        job->set_starved(job, is_starved);
    worker->is_starved = is_starved;
}

struct timers {
    struct worker *worker;
    struct connection *connection;
    int64_t silence_timeout, silent_at, cancelled_at;
    uint64_t events;
};

static int64_t next_sleep(void *context)
{
    struct timers *timers = context;
    const struct exchange *exchange = &timers->connection->exchange;
    tl_job *job = exchange->job;
    if (timers->worker->is_starved && has_sent_headers(timers->connection))
        set_starved(timers->worker, job, false);
    int64_t now = clock_now(), deadline = exchange->request->deadline ?: NEVER;
    if (timers->events != exchange->events)
        timers->silent_at = clock_after(now, timers->silence_timeout);
    timers->events = exchange->events;
    if (timers->cancelled_at == NEVER && job && job->is_cancelled(job))
        timers->cancelled_at = now + exchange->request->grace;
    return now < MIN(deadline, MIN(timers->silent_at, timers->cancelled_at)) ? CANCEL_CHECK_INTERVAL
                                                                             : 0;
}

static enum outcome drive(struct worker *worker, struct connection *connection,
                          int64_t silence_timeout)
{
    struct timers timers = {worker, connection, silence_timeout,
                            clock_after(clock_now(), silence_timeout), NEVER};
    tl_status status = http_client_run(&connection->http, -1, next_sleep, &timers);
    if (status != TL_PENDING)
        return status ? NO_MEMORY : classify(worker, connection);
    if (clock_now() >= timers.cancelled_at)
        return CANCELLED;
    snprintf(worker->failure, sizeof worker->failure, "the connection went silent");
    return SILENT;
}

static bool may_still_land(const struct connection *connection)
{
    const struct exchange *exchange = &connection->exchange;
    return exchange->request->publishes && connection->http.is_running &&
           has_sent_headers(connection) && exchange->sent == request_body_size(exchange->request);
}

/* Makes the attempt, and then passes the connection to the pool or the draft, or closes it. */
static enum outcome exchange_on(struct worker *worker, struct connection *connection, tl_job *job,
                                struct request *request, int64_t silence_timeout)
{
    CURL *easy = connection->http.easy;
    connection->exchange =
        (struct exchange){.job = job, .request = request, .reply = &worker->reply};
    exchange_attach(&connection->exchange, easy);
    bool has_begun = set_method(easy, request) && start(worker->store, connection, request);
    enum outcome outcome = has_begun ? drive(worker, connection, silence_timeout) : NO_MEMORY;
    if (has_begun && job && may_still_land(connection)) {
        connection->exchange = (struct exchange){0};
        connection->next = request->publishes->unacknowledged;
        request->publishes->unacknowledged = connection;
        job->note_doubt(job);
    } else if (outcome == STARVED) {
        connection_close(connection); /* another worker may need its descriptors */
    } else {
        pool_put(worker->store, connection);
    }
    return outcome;
}

enum outcome http_exchange(struct worker *worker, tl_job *job, struct request *request,
                           int64_t silence_timeout)
{
    *worker->failure = '\0';
    reply_clear(&worker->reply);
    enum outcome outcome;
    for (;;) {
        struct connection *connection = pool_take(worker->store, worker->is_starved);
        outcome =
            connection ? exchange_on(worker, connection, job, request, silence_timeout) : STARVED;
        if (outcome != STARVED || (request->deadline && clock_now() >= request->deadline))
            break;
        set_starved(worker, job, true);
        pool_wait(worker->store);
        if (job && job->is_cancelled(job)) {
            outcome = CANCELLED;
            break;
        }
    }
    set_starved(worker, job, false);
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
    for (struct connection *connection; (connection = draft->unacknowledged);) {
        /* Giving up after a transient error would let the request land behind a later write. */
        while (http_client_run(&connection->http, -1, next_settling_sleep, &settling) < 0 &&
               next_settling_sleep(&settling) > 0)
            continue;
        draft->unacknowledged = connection->next;
        pool_put(store, connection);
    }
}
