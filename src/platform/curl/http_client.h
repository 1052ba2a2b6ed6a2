/* One HTTP/1.1 request at a time on libcurl, over a connection that is kept between requests.
 *
 * The client follows no redirect and raises no signal, and a forked child keeps none of its
 * descriptors. Users set the method and the callbacks on `easy`. One thread at a time uses a
 * client.
 */
#pragma once

#include "platform/error.h"

#include <curl/curl.h>
#include <stdbool.h>

struct http_client {
    CURL *easy;
    struct curl_slist *headers; /* of the next or current request; see http_add_header() */
    bool is_running;
    CURLcode result; /* once the request has ended */
    char error[CURL_ERROR_SIZE];

    CURLM *multi;
    int wake_fds[2]; /* which libcurl opens for curl_multi_wakeup(); or -1 */
    bool lacked_socket;
    bool lacked_spare; /* the socket was one of the process's last descriptors */
};

/* Initialises libcurl, once for the process. */
tl_status http_global_init(void);

/* The client trusts only the authorities in the PEM file `ca_file`, or the system's if that is
 * NULL. False if out of memory or descriptors. Close the client either way, and never move it. */
bool http_client_open(struct http_client *client, const char *ca_file);
void http_client_close(struct http_client *client);

/* These two return false if out of memory. */
PRINTF_LIKE(2) bool http_add_header(struct curl_slist **headers, const char *format, ...);
bool http_client_start(struct http_client *client, const char *url);

/* Drives the request until it has ended, and then returns TL_OK, whatever its `result`. Before each
 * sleep, `next_sleep` gives the most nanoseconds to sleep; 0 or less returns TL_PENDING instead.
 * Errors: TL_ERR_CANCELLED once `stop_fd` (or -1) is readable, and TL_ERR_NO_MEMORY. */
tl_status http_client_run(struct http_client *client, int stop_fd,
                          int64_t (*next_sleep)(void *context), void *context);

/* Forgets the request and its headers. That closes the connection unless the reply was whole. */
void http_client_reset(struct http_client *client);

/* Why the request ended, in libcurl's words. */
const char *http_client_error(const struct http_client *client);
/* Whether the request failed for lack of descriptors, which certificates and DNS need too. */
bool http_client_was_starved(const struct http_client *client);
/* Whether the request failed because the server's certificate could not be verified. */
bool http_client_was_untrusted(const struct http_client *client);
