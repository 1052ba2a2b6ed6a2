#include "platform/curl/http_client.h"

#include "platform/fd.h"
#include "platform/text.h"
#include "platform/util.h"

#include <fcntl.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdio.h>
#include <sys/ioctl.h>
#include <unistd.h>

static CURLcode init_result;

static void init_libcurl(void)
{
    init_result = curl_global_init(CURL_GLOBAL_DEFAULT);
}

tl_status http_global_init(void)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, init_libcurl);
    if (init_result)
        return FAIL(TL_ERR_UNSUPPORTED, "cannot start libcurl: %s",
                    curl_easy_strerror(init_result));
    return TL_OK;
}

/* A system's libcurl knows where that system keeps its certificate authorities. The libcurl in a
 * wheel runs on any system, and has to be told. */
static const char *system_authorities(void)
{
#ifdef BUNDLED_LIBRARIES
    static const char *const files[] = {
        "/etc/ssl/certs/ca-certificates.crt",                /* Debian, Ubuntu, Arch */
        "/etc/pki/ca-trust/extracted/pem/tls-ca-bundle.pem", /* Red Hat, Fedora, Amazon */
        "/etc/ssl/ca-bundle.pem",                            /* SUSE */
        "/etc/ssl/cert.pem",
    };
    for (size_t i = 0; i < COUNT_OF(files); i++) {
        if (access(files[i], R_OK) == 0)
            return files[i];
    }
#endif
    return NULL;
}

static bool holds_unread_bytes(int fd)
{
    int unread = 0, unsent = 0;
    struct pollfd state = {fd, POLLIN};
    return (poll(&state, 1, 0) > 0 && state.revents & POLLIN) ||
           (!ioctl(fd, FIONREAD, &unread) && unread) || (!ioctl(fd, TIOCOUTQ, &unsent) && unsent);
}

/* libcurl does not say which descriptors it opened. Of the numbers that were forecast, this
 * keeps those that fill when the multi handle is woken, and drain when it polls. */
static void confirm_wake_fds(struct http_client *client)
{
    for (int step = 0; step < 4; step++) {
        bool is_woken = step % 2 == 0;
        if (is_woken)
            curl_multi_wakeup(client->multi);
        else
            curl_multi_poll(client->multi, NULL, 0, 0, NULL);
        for (int *fd = client->wake_fds; fd < client->wake_fds + 2; fd++) {
            if (*fd >= 0 && holds_unread_bytes(*fd) != is_woken)
                *fd = -1;
        }
    }
}

/* False if another thread took a forecast number first. libcurl opens a pair of descriptors, or
 * one eventfd, on which FIONREAD fails. */
static bool knows_wake_fds(const struct http_client *client)
{
    if (client->wake_fds[0] < 0)
        return curl_multi_wakeup(client->multi) != CURLM_OK;
    return client->wake_fds[1] >= 0 || ioctl(client->wake_fds[0], FIONREAD, &(int){0});
}

/* False if out of memory or descriptors. A few descriptors are reserved meanwhile, because
 * libcurl can do without being woken, but not without a socket. */
static bool open_multi(struct http_client *client)
{
    enum { RESERVED = 4, TRIES = 16 };
    int reserve[RESERVED];
    for (int *fd = reserve; fd < reserve + RESERVED; fd++)
        *fd = flag_open();
    fd_delay_forks();
    for (int tries = TRIES; tries-- && reserve[0] >= 0 && !client->multi;) {
        fd_forecast(client->wake_fds, 2);
        if (!(client->multi = curl_multi_init()))
            break;
        confirm_wake_fds(client);
        if (tries && !knows_wake_fds(client)) {
            curl_multi_cleanup(client->multi);
            client->multi = NULL;
        }
    }
    for (int *fd = client->wake_fds; fd < client->wake_fds + 2; fd++) {
        if (!client->multi)
            *fd = -1;
        else if (*fd >= 0 && fd_adopt(*fd))
            fcntl(*fd, F_SETFD, FD_CLOEXEC); /* which older versions leave out */
    }
    fd_allow_forks();
    for (int *fd = reserve; fd < reserve + RESERVED; fd++)
        fd_close(fd);
    return client->multi;
}

static curl_socket_t open_socket(void *context, curlsocktype purpose, struct curl_sockaddr *address)
{
    (void)purpose;
    struct http_client *client = context;
    int fd = FD_OPEN(socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol));
    client->lacked_socket |= fd < 0 && fd_is_shortage(errno);
    client->lacked_spare |= fd_is_scarce();
    return fd;
}

static int close_socket(void *context, curl_socket_t fd)
{
    (void)context;
    fd_close(&fd);
    return 0;
}

bool http_client_open(struct http_client *client, const char *ca_file)
{
    *client = (struct http_client){.wake_fds = {-1, -1}};
    if (!open_multi(client) || !(client->easy = curl_easy_init()))
        return false;
    CURL *easy = client->easy;
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, client->error);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_socket);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETDATA, client);
    curl_easy_setopt(easy, CURLOPT_CLOSESOCKETFUNCTION, close_socket);
#if LIBCURL_VERSION_NUM >= 0x075700
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L); /* giving up does not wait for a name server */
#endif
    if (!ca_file && !(ca_file = system_authorities()))
        return true;
    curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    return !curl_easy_setopt(easy, CURLOPT_CAINFO, ca_file);
}

void http_client_close(struct http_client *client)
{
    http_client_reset(client);
    curl_easy_cleanup(client->easy);
    fd_delay_forks();
    fd_disown(client->wake_fds[0]);
    fd_disown(client->wake_fds[1]);
    curl_multi_cleanup(client->multi);
    fd_allow_forks();
}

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

bool http_client_start(struct http_client *client, const char *url)
{
    *client->error = '\0';
    client->result = CURLE_OK;
    client->lacked_socket = client->lacked_spare = false;
    client->is_running = !curl_easy_setopt(client->easy, CURLOPT_URL, url) &&
                         !curl_easy_setopt(client->easy, CURLOPT_HTTPHEADER, client->headers) &&
                         !curl_multi_add_handle(client->multi, client->easy);
    return client->is_running;
}

tl_status http_client_run(struct http_client *client, int stop_fd,
                          int64_t (*next_sleep)(void *context), void *context)
{
    while (client->is_running) {
        int count;
        if (curl_multi_perform(client->multi, &count))
            return FAIL_NO_MEMORY("an HTTP request");
        const CURLMsg *message = curl_multi_info_read(client->multi, &count);
        if (message) {
            client->is_running = false;
            client->result = message->data.result;
            break;
        }
        int64_t timeout = next_sleep(context);
        if (timeout <= 0)
            return TL_PENDING;
        int milliseconds = (int)((MIN(timeout, 3600 * SECOND) + MILLISECOND - 1) / MILLISECOND);
        struct curl_waitfd stop = {stop_fd, CURL_WAIT_POLLIN};
        if (curl_multi_poll(client->multi, &stop, stop_fd >= 0, milliseconds, NULL))
            return FAIL_NO_MEMORY("an HTTP request");
        if (stop.revents)
            return FAIL(TL_ERR_CANCELLED, "the request was cancelled");
    }
    return TL_OK;
}

void http_client_reset(struct http_client *client)
{
    if (!client->easy)
        return;
    curl_multi_remove_handle(client->multi, client->easy);
    curl_easy_setopt(client->easy, CURLOPT_HTTPHEADER, NULL);
    curl_slist_free_all(client->headers);
    client->headers = NULL;
    client->is_running = false;
}

const char *http_client_error(const struct http_client *client)
{
    if (*client->error)
        return client->error;
    return client->result ? curl_easy_strerror(client->result) : "the reply ended early";
}

bool http_client_was_starved(const struct http_client *client)
{
    switch (client->result) {
    case CURLE_COULDNT_CONNECT:
        return client->lacked_socket;
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_FAILED_INIT:
    case CURLE_OUT_OF_MEMORY:
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
    case CURLE_SSL_CERTPROBLEM:
        return client->lacked_spare || fd_is_scarce();
    default:
        return false;
    }
}

bool http_client_was_untrusted(const struct http_client *client)
{
    return client->result == CURLE_PEER_FAILED_VERIFICATION ||
           client->result == CURLE_SSL_CACERT_BADFILE;
}
