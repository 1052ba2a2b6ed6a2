/* How every plugin that uses libcurl sets up a handle. */
#pragma once

#include "platform/fd.h"
#include "platform/util.h"

#include <curl/curl.h>
#include <fcntl.h>
#include <poll.h>
#include <sys/ioctl.h>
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

/* A multi handle keeps connections, and opens up to two descriptors of its own to be woken by. */
struct libcurl_multi {
    CURLM *handle;
    int wake_ups[2];
};

static inline bool holds_unread_bytes(int fd)
{
    int unread = 0, unsent = 0;
    struct pollfd state = {fd, POLLIN};
    return (poll(&state, 1, 0) > 0 && state.revents & POLLIN) ||
           (!ioctl(fd, FIONREAD, &unread) && unread) || (!ioctl(fd, TIOCOUTQ, &unsent) && unsent);
}

/* libcurl does not say which descriptors it opened. Of those that it should have been given, they
 * are the ones that fill when the handle is woken, and drain when it polls. */
static inline void confirm_wake_ups(struct libcurl_multi *multi)
{
    for (int step = 0; step < 4; step++) {
        bool is_woken = step % 2 == 0;
        if (is_woken)
            curl_multi_wakeup(multi->handle);
        else
            curl_multi_poll(multi->handle, NULL, 0, 0, NULL);
        for (int *fd = multi->wake_ups; fd < multi->wake_ups + 2; fd++) {
            if (*fd >= 0 && holds_unread_bytes(*fd) != is_woken)
                *fd = -1;
        }
    }
}

/* False if another thread took one of the numbers first. An eventfd needs no partner. */
static inline bool knows_wake_ups(const struct libcurl_multi *multi)
{
    if (multi->wake_ups[0] < 0)
        return curl_multi_wakeup(multi->handle) != CURLM_OK;
    return multi->wake_ups[1] >= 0 || ioctl(multi->wake_ups[0], FIONREAD, &(int){0});
}

static inline void libcurl_multi_close(struct libcurl_multi *multi)
{
    fd_delay_forks();
    fd_disown(multi->wake_ups[0]);
    fd_disown(multi->wake_ups[1]);
    curl_multi_cleanup(multi->handle);
    fd_allow_forks();
    *multi = (struct libcurl_multi){NULL, {-1, -1}};
}

/* False if out of memory or descriptors. Some are held back meanwhile: libcurl can do without
 * being woken, but not without a socket. */
static inline bool libcurl_multi_open(struct libcurl_multi *multi)
{
    enum { RESERVED = 4, TRIES = 16 };
    int reserve[RESERVED];
    for (int *fd = reserve; fd < reserve + RESERVED; fd++)
        *fd = flag_open();
    *multi = (struct libcurl_multi){NULL, {-1, -1}};
    fd_delay_forks();
    for (int tries = TRIES; tries-- && reserve[0] >= 0 && !multi->handle;) {
        fd_forecast(multi->wake_ups, 2);
        if (!(multi->handle = curl_multi_init()))
            break;
        confirm_wake_ups(multi);
        if (tries && !knows_wake_ups(multi)) {
            curl_multi_cleanup(multi->handle);
            multi->handle = NULL;
        }
    }
    for (int *fd = multi->wake_ups; fd < multi->wake_ups + 2; fd++) {
        if (!multi->handle)
            *fd = -1;
        else if (*fd >= 0 && fd_adopt(*fd))
            fcntl(*fd, F_SETFD, FD_CLOEXEC); /* which older versions leave out */
    }
    fd_allow_forks();
    for (int *fd = reserve; fd < reserve + RESERVED; fd++)
        fd_close(fd);
    return multi->handle;
}

/* What libcurl leaves to be known about a request that failed. */
struct libcurl_failure {
    char text[CURL_ERROR_SIZE];
    bool lacked_socket;
    bool lacked_spare; /* the socket was one of the last descriptors */
};

/* Whether a lack of descriptors explains it. Certificates and name servers need them too. */
static inline bool libcurl_was_starved(const struct libcurl_failure *failure, CURLcode result)
{
    switch (result) {
    case CURLE_COULDNT_CONNECT:
        return failure->lacked_socket;
    case CURLE_COULDNT_RESOLVE_HOST:
    case CURLE_COULDNT_RESOLVE_PROXY:
    case CURLE_FAILED_INIT:
    case CURLE_OUT_OF_MEMORY:
    case CURLE_PEER_FAILED_VERIFICATION:
    case CURLE_SSL_CACERT_BADFILE:
    case CURLE_SSL_CERTPROBLEM:
        return failure->lacked_spare || fd_is_scarce();
    default:
        return false;
    }
}

static inline curl_socket_t open_for_curl(void *context, curlsocktype purpose,
                                          struct curl_sockaddr *address)
{
    (void)purpose;
    struct libcurl_failure *failure = context;
    int fd = FD_OPEN(socket(address->family, address->socktype | SOCK_CLOEXEC, address->protocol));
    failure->lacked_socket |= fd < 0 && fd_is_shortage(errno);
    failure->lacked_spare |= fd_is_scarce();
    return fd;
}

static inline int close_for_curl(void *context, curl_socket_t fd)
{
    (void)context;
    fd_close(&fd);
    return 0;
}

/* It trusts only the authorities in the PEM file, or the system's if that is NULL. False if out of
 * memory. */
static inline bool libcurl_set_up(CURL *easy, struct libcurl_failure *failure,
                                  const char *authorities)
{
    curl_easy_setopt(easy, CURLOPT_NOSIGNAL, 1L);
    curl_easy_setopt(easy, CURLOPT_HTTP_VERSION, (long)CURL_HTTP_VERSION_1_1);
    curl_easy_setopt(easy, CURLOPT_ERRORBUFFER, failure->text);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETFUNCTION, open_for_curl);
    curl_easy_setopt(easy, CURLOPT_OPENSOCKETDATA, failure);
    curl_easy_setopt(easy, CURLOPT_CLOSESOCKETFUNCTION, close_for_curl);
#if LIBCURL_VERSION_NUM >= 0x075700
    curl_easy_setopt(easy, CURLOPT_QUICK_EXIT, 1L); /* giving up does not wait for a name server */
#endif
    if (!authorities && !(authorities = system_authorities()))
        return true;
    curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    return !curl_easy_setopt(easy, CURLOPT_CAINFO, authorities);
}
