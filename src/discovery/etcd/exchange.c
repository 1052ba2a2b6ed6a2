#include "exchange.h"

#include "platform/error.h"
#include "platform/libcurl.h"
#include "platform/patience.h"
#include "platform/util.h"

#include <curl/curl.h>
#include <curl/mprintf.h>
#include <stdlib.h>
#include <string.h>

#define MAX_UNREAD (64 * MIB)
#define TIME_PER_BYTE (2 * MICROSECOND) /* allowed for etcd to take a large request in */

struct exchange {
    const struct client_setup *setup;
    struct libcurl_multi multi;
    CURL *easy;
    struct curl_slist *headers;
    char *request;
    char *unread;
    size_t unread_size;
    int64_t silent_at;
    bool is_running;
    CURLcode result;
    struct libcurl_failure failure;
};

static size_t take_in(const char *bytes, size_t one, size_t size, void *argument)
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

static bool set_lasting_options(struct exchange *exchange)
{
    const struct client_setup *setup = exchange->setup;
    CURL *easy = exchange->easy;
    curl_easy_setopt(easy, CURLOPT_WRITEFUNCTION, take_in);
    curl_easy_setopt(easy, CURLOPT_WRITEDATA, exchange);
    return !curl_easy_setopt(easy, CURLOPT_PROXY, "") &&
           libcurl_set_up(easy, &exchange->failure, *setup->ca ? setup->ca : NULL) &&
           (!*setup->certificate || !curl_easy_setopt(easy, CURLOPT_SSLCERT, setup->certificate)) &&
           (!*setup->key || !curl_easy_setopt(easy, CURLOPT_SSLKEY, setup->key)) &&
           !curl_easy_setopt(easy, CURLOPT_KEYPASSWD, ""); /* or OpenSSL asks at the terminal */
}

struct exchange *exchange_create(const struct client_setup *setup)
{
    struct exchange *exchange = calloc(1, sizeof *exchange);
    if (!exchange)
        return NULL;
    exchange->setup = setup;
    if (libcurl_multi_open(&exchange->multi) && (exchange->easy = curl_easy_init()) &&
        set_lasting_options(exchange))
        return exchange;
    exchange_destroy(exchange);
    return NULL;
}

tl_status exchange_is_lacking(void)
{
    return FAIL(TL_ERR_UNREACHABLE, "%s",
                fd_is_scarce() ? FD_SHORTAGE : "libcurl is out of memory");
}

static void abandon(struct exchange *exchange)
{
    curl_multi_remove_handle(exchange->multi.handle, exchange->easy);
    curl_slist_free_all(exchange->headers);
    if (exchange->request)
        explicit_bzero(exchange->request, strlen(exchange->request));
    free(exchange->request);
    free(exchange->unread);
    *exchange = (struct exchange){exchange->setup, exchange->multi, exchange->easy};
}

void exchange_destroy(struct exchange *exchange)
{
    if (!exchange)
        return;
    abandon(exchange);
    curl_easy_cleanup(exchange->easy);
    libcurl_multi_close(&exchange->multi);
    free(exchange);
}

static bool add_header(struct exchange *exchange, const char *name, const char *value)
{
    char *line = curl_maprintf("%s: %s", name, value);
    struct curl_slist *longer = line ? curl_slist_append(exchange->headers, line) : NULL;
    curl_free(line);
    if (longer)
        exchange->headers = longer;
    return longer;
}

tl_status exchange_begin(struct exchange *exchange, const char *endpoint, const char *path,
                         const char *token, const json_t *body)
{
    abandon(exchange);
    CURL *easy = exchange->easy;
    char *url = curl_maprintf("%s/v3/%s", endpoint, path);
    exchange->is_running = url && (exchange->request = json_dumps(body, JSON_COMPACT)) &&
                           add_header(exchange, "Content-Type", "application/json") &&
                           add_header(exchange, "Expect", "") &&
                           (!token || add_header(exchange, "Authorization", token)) &&
                           !curl_easy_setopt(easy, CURLOPT_URL, url) &&
                           !curl_easy_setopt(easy, CURLOPT_HTTPHEADER, exchange->headers) &&
                           !curl_easy_setopt(easy, CURLOPT_POSTFIELDS, exchange->request) &&
                           !curl_multi_add_handle(exchange->multi.handle, easy);
    curl_free(url);
    if (!exchange->is_running)
        return FAIL_NO_MEMORY("a request to etcd");
    exchange->silent_at =
        clock_now() + exchange->setup->silence + (int64_t)strlen(exchange->request) * TIME_PER_BYTE;
    return TL_OK;
}

static tl_status wait_for_news(struct exchange *exchange, const struct limits *limits,
                               int64_t until)
{
    int64_t left = MIN(until - clock_now(), patience_slice(limits->patience, 3600 * SECOND));
    if (left <= 0)
        return TL_PENDING;
    struct curl_waitfd stop = {limits->stop_flag, CURL_WAIT_POLLIN};
    if (curl_multi_poll(exchange->multi.handle, &stop, stop.fd >= 0, (int)(left / MILLISECOND) + 1,
                        NULL))
        return FAIL(TL_ERR_UNREACHABLE, "libcurl cannot wait for etcd");
    if (stop.revents || patience_is_interrupted(limits->patience))
        return FAIL(TL_ERR_CANCELLED, "the call to etcd was interrupted");
    return TL_OK;
}

static tl_status advance(struct exchange *exchange)
{
    int count;
    if (curl_multi_perform(exchange->multi.handle, &count))
        return FAIL_NO_MEMORY("a request to etcd");
    const CURLMsg *message = curl_multi_info_read(exchange->multi.handle, &count);
    if (message) {
        exchange->is_running = false;
        exchange->result = message->data.result;
    }
    return TL_OK;
}

static tl_status explain_end(const struct exchange *exchange)
{
    CURLcode result = exchange->result;
    const char *failure =
        *exchange->failure.text ? exchange->failure.text : curl_easy_strerror(result);
    if (libcurl_was_starved(&exchange->failure, result))
        return FAIL(TL_ERR_UNREACHABLE, FD_SHORTAGE);
    if (result == CURLE_PEER_FAILED_VERIFICATION || result == CURLE_SSL_CACERT_BADFILE)
        return FAIL(TL_ERR_DENIED, "%s; see the option ca", failure);
    if (result == CURLE_SSL_CERTPROBLEM || (strstr(failure, "alert") && strstr(failure, "cert")))
        return FAIL(TL_ERR_DENIED, "%s; see the options certificate and key", failure);
    if (result == CURLE_WRITE_ERROR)
        return FAIL(TL_ERR_UNREACHABLE, "its reply is larger than %zu MiB", MAX_UNREAD / MIB);
    bool hints_at_tls = result == CURLE_GOT_NOTHING || result == CURLE_SSL_CONNECT_ERROR;
    return FAIL(TL_ERR_UNREACHABLE, "%s%s", result ? failure : "it ended its reply",
                hints_at_tls ? "; check whether it speaks http or https" : "");
}

static tl_status take_line(struct exchange *exchange, size_t size, json_t **line)
{
    *line = json_loadb(exchange->unread, size, JSON_DISABLE_EOF_CHECK, NULL);
    memmove(exchange->unread, exchange->unread + size, exchange->unread_size -= size);
    if (*line)
        return TL_OK;
    long code = 0;
    curl_easy_getinfo(exchange->easy, CURLINFO_RESPONSE_CODE, &code);
    if (code == 400 && *exchange->setup->certificate)
        return FAIL(TL_ERR_DENIED, "it answered HTTP 400, as etcd does when it has users and the "
                                   "client's certificate has a common name");
    return FAIL(TL_ERR_UNREACHABLE, "it answered HTTP %ld, but not as etcd's JSON gateway does",
                code);
}

static const char *end_of_line(const struct exchange *exchange)
{
    return exchange->unread_size ? memchr(exchange->unread, '\n', exchange->unread_size) : NULL;
}

tl_status exchange_next(struct exchange *exchange, const struct limits *limits, json_t **line)
{
    while (!end_of_line(exchange)) {
        if (!exchange->is_running)
            return explain_end(exchange);
        tl_status status = advance(exchange);
        if (!status && exchange->is_running && !end_of_line(exchange))
            status = wait_for_news(exchange, limits, limits->deadline);
        if (status)
            return status;
    }
    return take_line(exchange, (size_t)(end_of_line(exchange) + 1 - exchange->unread), line);
}

tl_status exchange_finish(struct exchange *exchange, const struct limits *limits, json_t **reply)
{
    tl_status status = advance(exchange);
    while (!status && exchange->is_running) {
        status = wait_for_news(exchange, limits, MIN(limits->deadline, exchange->silent_at));
        if (!status)
            status = advance(exchange);
    }
    if (!status)
        status = exchange->result || !exchange->unread_size
                     ? explain_end(exchange)
                     : take_line(exchange, exchange->unread_size, reply);
    abandon(exchange);
    return status;
}
