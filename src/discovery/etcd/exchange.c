#include "exchange.h"

#include "platform/curl/http_client.h"
#include "platform/fd.h"
#include "platform/patience.h"
#include "platform/text.h"

#include <curl/mprintf.h>
#include <stdlib.h>
#include <string.h>

#define MAX_UNREAD (64 * MIB)
#define TIME_PER_BYTE (2 * MICROSECOND) /* allowed for etcd to take a large request in */

struct exchange {
    const struct client_setup *setup;
    struct http_client http;
    char *request;
    char *unread;
    size_t unread_size;
    int64_t silent_at;
    bool has_answered; /* in JSON, ever */
};

static size_t receive(const char *bytes, size_t one, size_t size, void *argument)
{
    (void)one;
    struct exchange *exchange = argument;
    size_t total = exchange->unread_size + size;
    char *grown = total < MAX_UNREAD ? realloc(exchange->unread, total + 1) : NULL;
    if (!grown)
        return 0;
    memcpy(grown + exchange->unread_size, bytes, size);
    exchange->unread = grown;
    exchange->unread_size = total;
    exchange->silent_at = clock_now() + exchange->setup->silence;
    return size;
}

static bool configure(struct exchange *exchange, const struct client_setup *setup)
{
    exchange->setup = setup;
    CURL *easy = exchange->http.easy;
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, receive);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, exchange);
    return !curl_easy_setopt(easy, CURLOPT_PROXY, "") &&
           (!*setup->certificate || !curl_easy_setopt(easy, CURLOPT_SSLCERT, setup->certificate)) &&
           (!*setup->key || !curl_easy_setopt(easy, CURLOPT_SSLKEY, setup->key)) &&
           !curl_easy_setopt(easy, CURLOPT_KEYPASSWD, ""); /* or OpenSSL asks at the terminal */
}

tl_status exchange_create(const struct client_setup *setup, struct exchange **result)
{
    struct exchange *exchange = calloc(1, sizeof *exchange);
    if (exchange && http_client_open(&exchange->http, *setup->ca ? setup->ca : NULL) &&
        configure(exchange, setup)) {
        *result = exchange;
        return TL_OK;
    }
    exchange_destroy(exchange);
    return FAIL(TL_ERR_UNREACHABLE, "%s",
                fd_is_scarce() ? FD_SHORTAGE : "libcurl is out of memory");
}

static void reset(struct exchange *exchange)
{
    http_client_reset(&exchange->http);
    text_wipe(text_take(&exchange->request));
    free(text_take(&exchange->unread));
    exchange->unread_size = 0;
}

void exchange_destroy(struct exchange *exchange)
{
    if (!exchange)
        return;
    reset(exchange);
    http_client_close(&exchange->http);
    free(exchange);
}

tl_status exchange_begin(struct exchange *exchange, const char *endpoint, const char *path,
                         const char *token, const json_t *body)
{
    reset(exchange);
    struct http_client *http = &exchange->http;
    char *url = curl_maprintf("%s/v3/%s", endpoint, path);
    bool has_started = url && (exchange->request = json_dumps(body, JSON_COMPACT)) &&
                       http_add_header(&http->headers, "Content-Type: application/json") &&
                       http_add_header(&http->headers, "Expect:") &&
                       (!token || http_add_header(&http->headers, "Authorization: %s", token)) &&
                       !curl_easy_setopt(http->easy, CURLOPT_POSTFIELDS, exchange->request) &&
                       http_client_start(http, url);
    curl_free(url);
    if (!has_started)
        return FAIL_NO_MEMORY("a request to etcd");
    exchange->silent_at =
        clock_now() + exchange->setup->silence + (int64_t)strlen(exchange->request) * TIME_PER_BYTE;
    return TL_OK;
}

static tl_status explain_end(const struct exchange *exchange)
{
    CURLcode result = exchange->http.result;
    const char *failure = http_client_error(&exchange->http);
    if (http_client_was_starved(&exchange->http))
        return FAIL(TL_ERR_UNREACHABLE, FD_SHORTAGE);
    if (http_client_was_untrusted(&exchange->http))
        return FAIL(TL_ERR_DENIED, "%s; see the option ca", failure);
    if (result == CURLE_SSL_CERTPROBLEM || (strstr(failure, "alert") && strstr(failure, "cert")))
        return FAIL(TL_ERR_DENIED, "%s; see the options certificate and key", failure);
    if (result == CURLE_WRITE_ERROR)
        return FAIL(TL_ERR_UNREACHABLE, "its reply is larger than %zu MiB", MAX_UNREAD / MIB);
    /* A port that speaks only gRPC answers in HTTP/2, or hangs up. */
    bool hints_at_grpc = result == CURLE_OK || result == CURLE_UNSUPPORTED_PROTOCOL ||
                         result == CURLE_WEIRD_SERVER_REPLY || result == CURLE_GOT_NOTHING ||
                         result == CURLE_RECV_ERROR || result == CURLE_SEND_ERROR ||
                         result == CURLE_HTTP2 || result == CURLE_HTTP2_STREAM ||
                         strstr(failure, "application protocol");
    bool hints_at_tls = result == CURLE_GOT_NOTHING || result == CURLE_SSL_CONNECT_ERROR;
    return FAIL(TL_ERR_UNREACHABLE, "%s%s%s", result ? failure : "it ended its reply",
                hints_at_tls ? "; check whether it speaks http or https" : "",
                hints_at_grpc && !exchange->has_answered ? NO_GATEWAY : "");
}

static tl_status take_line(struct exchange *exchange, size_t size, json_t **line)
{
    *line = json_loadb(exchange->unread, size, JSON_DISABLE_EOF_CHECK, NULL);
    memmove(exchange->unread, exchange->unread + size, exchange->unread_size -= size);
    exchange->has_answered |= *line != NULL;
    if (*line)
        return TL_OK;
    long code = 0;
    curl_easy_getinfo(exchange->http.easy, CURLINFO_RESPONSE_CODE, &code);
    if (code == 400 && *exchange->setup->certificate)
        return FAIL(TL_ERR_DENIED, "it answered HTTP 400, as etcd does when it has users and the "
                                   "client's certificate has a common name");
    return FAIL(TL_ERR_UNREACHABLE,
                "it answered HTTP %ld, but not as etcd's JSON gateway does" NO_GATEWAY, code);
}

static const char *end_of_line(const struct exchange *exchange)
{
    return exchange->unread_size ? memchr(exchange->unread, '\n', exchange->unread_size) : NULL;
}

struct wait {
    const struct exchange *exchange;
    const struct limits *limits;
    bool wants_line; /* and not the whole reply; a watch may be silent for any length of time */
    bool is_interrupted;
};

static int64_t next_sleep(void *context)
{
    struct wait *wait = context;
    const struct limits *limits = wait->limits;
    int64_t until = MIN(limits->deadline, wait->wants_line ? NEVER : wait->exchange->silent_at);
    int64_t left = until - clock_now();
    if (left <= 0 || (wait->wants_line && end_of_line(wait->exchange)))
        return 0;
    wait->is_interrupted = patience_is_interrupted(limits->patience);
    return wait->is_interrupted ? 0 : patience_slice(limits->patience, left);
}

static tl_status await(struct exchange *exchange, const struct limits *limits, bool wants_line)
{
    struct wait wait = {exchange, limits, wants_line};
    tl_status status = http_client_run(&exchange->http, limits->stop_flag, next_sleep, &wait);
    if (status == TL_ERR_CANCELLED || wait.is_interrupted)
        return FAIL(TL_ERR_CANCELLED, "the call to etcd was interrupted");
    return status;
}

tl_status exchange_next(struct exchange *exchange, const struct limits *limits, json_t **line)
{
    tl_status status = end_of_line(exchange) ? TL_OK : await(exchange, limits, true);
    const char *end = end_of_line(exchange);
    if (end)
        return take_line(exchange, (size_t)(end + 1 - exchange->unread), line);
    return status ?: explain_end(exchange);
}

tl_status exchange_finish(struct exchange *exchange, const struct limits *limits, json_t **reply)
{
    tl_status status = await(exchange, limits, false);
    if (!status)
        status = exchange->http.result || !exchange->unread_size
                     ? explain_end(exchange)
                     : take_line(exchange, exchange->unread_size, reply);
    reset(exchange);
    return status;
}
