/* Endpoints as people type them: "host", "host:2379/" or "HTTPS://[::1]:2379", in a list. */
#include "gateway.h"
#include "platform/error.h"

#include <curl/curl.h>
#include <string.h>

static tl_status parse_one(const char *text, bool has_tls_files, char result[URL_SIZE])
{
    char whole[2 * URL_SIZE], *scheme = NULL, *host = NULL, *port = NULL, *path = NULL;
    const char *usual = has_tls_files ? "https://" : "http://";
    snprintf(whole, sizeof whole, "%s%s", strstr(text, "://") ? "" : usual, text);
    CURLU *url = curl_url();
    bool is_url = url && !curl_url_set(url, CURLUPART_URL, whole, 0) &&
                  !curl_url_get(url, CURLUPART_SCHEME, &scheme, 0) &&
                  !curl_url_get(url, CURLUPART_HOST, &host, 0) &&
                  !curl_url_get(url, CURLUPART_PATH, &path, 0);
    tl_status status = TL_OK;
    if (is_url)
        curl_url_get(url, CURLUPART_PORT, &port, 0);
    if (!is_url || strncmp(scheme, "http", 4) != 0 || strcmp(path, "/") != 0 ||
        strpbrk(text, "?#") || !text[strspn(text, "0123456789")] ||
        snprintf(result, URL_SIZE, "%s://%s:%s", scheme, host, port ?: "2379") >= URL_SIZE)
        status = FAIL(TL_ERR_INVALID,
                      "'%s' is not an endpoint of etcd; write host:port, https://host:port or "
                      "[IPv6]:port",
                      text);
    else if (has_tls_files && strcmp(scheme, "https") != 0)
        status = FAIL(TL_ERR_INVALID,
                      "etcd's endpoint '%s' has no TLS, yet ca or certificate is set", text);
    curl_free(scheme);
    curl_free(host);
    curl_free(port);
    curl_free(path);
    curl_url_cleanup(url);
    return status;
}

tl_status endpoints_parse(struct client *client)
{
    const char *list = client->setup.endpoints;
    if (strchr(list, '@')) /* a password, so no error may quote the list */
        return FAIL(TL_ERR_INVALID, "etcd's endpoints hold no credentials; use the options user "
                                    "and password");
    bool has_tls_files = *client->setup.ca || *client->setup.certificate;
    static const char separators[] = ",; \t\r\n";
    while (*(list += strspn(list, separators))) {
        if (client->endpoint_count == MAX_ENDPOINTS)
            return FAIL(TL_ERR_INVALID, "etcd may have at most %d endpoints", MAX_ENDPOINTS);
        char item[URL_SIZE];
        size_t length = strcspn(list, separators);
        snprintf(item, sizeof item, "%.*s", (int)length, list);
        list += length;
        tl_status status =
            parse_one(item, has_tls_files, client->endpoints[client->endpoint_count++].url);
        if (status)
            return status;
    }
    if (!client->endpoint_count)
        return FAIL(TL_ERR_INVALID, "say where etcd is, with the option endpoints or "
                                    "TOWLINE_ETCD_ENDPOINTS");
    return TL_OK;
}
