/* How every plugin that uses libcurl sets up a handle. */
#pragma once

#include "platform/fd.h"
#include "platform/util.h"

#include <curl/curl.h>
#include <unistd.h>

/* A system's libcurl knows where that system keeps them. The one in a wheel runs on any. */
static inline const char *system_authorities(void)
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

static inline curl_socket_t open_for_curl(void *context, curlsocktype purpose,
                                          struct curl_sockaddr *address)
{
    (void)context, (void)purpose;
    return FD_OPEN(socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol));
}

static inline int close_for_curl(void *context, curl_socket_t fd)
{
    (void)context;
    fd_close(&fd);
    return 0;
}

/* It trusts only the authorities in the PEM file, or the system's if that is NULL. False if out of
 * memory. */
static inline bool libcurl_set_up(CURL *easy, char failure[CURL_ERROR_SIZE],
                                  const char *authorities)
{
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, failure);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_for_curl);
    curl_easy_setopt(easy, CURLOPT_CLOSESOCKETFUNCTION, close_for_curl);
#if LIBCURL_VERSION_NUM >= 0x075700
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L); /* giving up does not wait for a name server */
#endif
    if (!authorities && !(authorities = system_authorities()))
        return true;
    curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    return !curl_easy_setopt(easy, CURLOPT_CAINFO, authorities);
}
