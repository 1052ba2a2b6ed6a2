/* Which certificate authorities libcurl trusts, for the plugins that use it. */
#pragma once

#include "platform/util.h"

#include <curl/curl.h>
#include <unistd.h>

/* A system's libcurl knows where that system keeps them. The one in a wheel runs on any. */
static inline const char *authorities_of_system(void)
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

/* Only those in the PEM file, or the system's if it is NULL. False if out of memory. */
static inline bool authorities_set(CURL *easy, const char *file)
{
    if (!file && !(file = authorities_of_system()))
        return true;
    curl_easy_setopt(easy, CURLOPT_CAPATH, NULL);
    return !curl_easy_setopt(easy, CURLOPT_CAINFO, file);
}
